"""The cards: which is current, which a device argument means, and whether tensors share one."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from conformance.devices import torch_private
from conformance.devices.emulation import chips

COUNT = 2
DeviceLike = torch.device | str | int | None

_thread = threading.local()


def current() -> int:
    return getattr(_thread, "card", 0)


def index_of(device: DeviceLike) -> int:
    """The card that a device argument names. With no index it is the current card."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != chips.installed.type:
            raise ValueError(f"Expected a {chips.installed.type} device, but got: {device}")
        device = device.index
    if device is None:
        return current()
    if not 0 <= device < COUNT:
        raise RuntimeError(f"invalid device index {device}: there are {COUNT} cards")
    return device


def select(device: DeviceLike) -> None:
    """Make a card current. A negative index changes nothing."""
    if isinstance(device, int) and device < 0:
        return
    _thread.card = index_of(device)
    torch_private.set_function_mode(_FILL_IN_CARD, active=_thread.card != 0)


class selected:
    """Makes a card current inside a `with` block. One object serves any number of blocks."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = device
        self.previous: list[int] = []

    def __enter__(self) -> None:
        self.previous.append(current())
        select(self.device)

    def __exit__(self, *error: object) -> None:
        select(self.previous.pop())


def common(op: str, *tensors: torch.Tensor | None) -> int:
    """The one card that holds all these tensors."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) > 1:
        first, second, *_ = sorted(map(str, devices), reverse=True)
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}! (in {op})"
        )
    return devices.pop().index


class _FillInCard(TorchFunctionMode):
    """Gives a bare device its index, since torch takes a Python backend to be always on card 0."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.to:
            args = [_with_index(argument) for argument in args]
        if func in _FROM_DATA and kwargs.get("device") is None:
            kwargs["device"] = torch_private.default_device()
        if "device" in kwargs:
            kwargs["device"] = _with_index(kwargs["device"])
        return func(*args, **kwargs)


def _with_index(value: object) -> object:
    bare = chips.installed.type
    if isinstance(value, str | torch.device) and str(value) == bare:
        return f"{bare}:{current()}"
    return value


_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_FILL_IN_CARD = _FillInCard()
