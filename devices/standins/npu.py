"""What importing torch_npu does to torch, beyond giving it a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from conformance.devices.emulation import cards, device_module
from conformance.devices.standins.layer import Layer, patched

_Device = torch.device


class _LegacyDeviceType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        if not cls._is_in_place():
            return _Device(*args, **kwargs)
        if [*args, *kwargs.values()] == [None]:
            return _Device("cpu")
        device = _Device(*args, **kwargs)
        return _Device("npu", device.index) if device.type == "xla" else device

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Device) and not (value.type == "xla" and cls._is_in_place())

    def _is_in_place(cls) -> bool:
        """A module that was first imported under the patch keeps the proxy afterwards."""
        return cast(object, torch.device) is cls


# Before torch 2.1, torch_npu borrowed the device type xla. Named so that pickle finds it.
_LegacyDevice = _LegacyDeviceType("device", (), {"__module__": "torch"})


class _Config:
    """Options can be set and never read. The emulator has one storage format, and needs none."""

    def __setattr__(self, name: str, value: object) -> None:
        pass


class _CompileMode:
    is_jit = False

    def set(self, jit_compile: bool = False) -> None:
        self.is_jit = jit_compile


_compile_mode = _CompileMode()


@contextmanager
def _patches() -> Iterator[None]:
    with (
        cards.selected(cards.current()),  # Their tests change it, and leave it changed.
        patched(torch, device=_LegacyDevice, new_device=_LegacyDevice),
        patched(
            device_module,
            config=_Config(),
            set_compile_mode=_compile_mode.set,
            is_jit_compile_false=lambda: not _compile_mode.is_jit,
            is_bf16_supported=lambda including_emulation=False: True,
            is_support_inf_nan=lambda: True,
            empty_cache=lambda: None,
        ),
    ):
        yield


LAYER = Layer("torch_npu", patches=_patches)
