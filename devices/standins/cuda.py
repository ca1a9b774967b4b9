"""Makes `.cuda()`, `torch.cuda` and the device "cuda" mean the emulated GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from conformance.devices.cuda.emulator import CHIP
from conformance.devices.emulation import cards, device_module
from conformance.devices.standins.layer import Layer, patched

_CARD_FUNCTIONS = (
    *("is_available", "device_count", "current_device", "set_device", "device", "get_device_name"),
    *("manual_seed", "manual_seed_all", "initial_seed", "get_rng_state", "set_rng_state"),
    *("synchronize", "stream", "current_stream", "default_stream", "set_stream"),
)


def _emulated(value: Any) -> Any:
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda":
        return str(value).replace("cuda", CHIP.type)
    return value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_emulated, args), **{k: _emulated(v) for k, v in kwargs.items()})

    return call


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _redirected(func)(*args, **(kwargs or {}))


def _cuda(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    card = cards.index_of(_emulated(device))
    return tensor.to(f"{CHIP.type}:{card}", non_blocking=non_blocking, **options)


@contextmanager
def _patches() -> Iterator[None]:
    functions = {name: _redirected(getattr(device_module, name)) for name in _CARD_FUNCTIONS}
    with (
        cards.selected(cards.current()),
        patched(torch.Tensor, cuda=_cuda, is_cuda=property(lambda t: t.device.type == CHIP.type)),
        patched(
            torch.cuda,
            **functions,
            Stream=device_module.Stream,
            Event=device_module.Event,
            is_bf16_supported=lambda including_emulation=True: True,
        ),
        _Redirect(),
    ):
        yield


LAYER = Layer("megablocks", "megablocks_ops", patches=_patches)
