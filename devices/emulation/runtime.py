"""Registers an emulated chip with torch, as its one PrivateUse1 backend."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.emulation import (
    attention,
    autocast,
    batch_norm,
    bincount,
    chips,
    copies,
    device_module,
    fallback,
    histc,
    memory,
    quantized,
    recurrent,
    search,
    views,
)
from conformance.errors import SetupError

KERNELS: dict[str, tuple[ModuleType, str]] = {
    "empty.memory_format": (memory, "empty"),
    "empty_strided": (memory, "empty_strided"),
    "resize_": (memory, "resize"),
    "set_": (memory, "release"),
    "_has_compatible_shallow_copy_type": (memory, "can_swap_data"),
    "_copy_from": (copies, "copy_from"),
    "_to_copy": (copies, "to_copy"),
    "bincount": (bincount, "kernel"),
    "histc": (histc, "kernel"),
    "histc.out": (histc, "kernel"),
    **{name: (quantized, step) for name, step in quantized.KERNELS.items()},
    **{
        f"{op}.{overload}": (search, op)
        for op in ("bucketize", "searchsorted")
        for overload in ("Tensor", "Tensor_out", "Scalar", "Scalar_out")
    },
}
_CUDA_KERNELS: dict[str, tuple[ModuleType, str]] = {
    "cudnn_batch_norm": (batch_norm, "forward"),
    "cudnn_batch_norm_backward": (batch_norm, "backward"),
    "_scaled_dot_product_efficient_attention": (attention, "efficient"),
    "_scaled_dot_product_efficient_attention_backward": (attention, "efficient_backward"),
    "_scaled_dot_product_flash_attention": (attention, "flash"),
    "_scaled_dot_product_flash_attention_backward": (attention, "flash_backward"),
}
# PyTorch chooses those kernels in these composite ops, but only for a real CUDA tensor. It chooses
# `native_dropout` and the fused cells of LSTM and GRU for a custom backend too.
CUDA_ROUTERS = {"_batch_norm_impl_index": batch_norm, "scaled_dot_product_attention": attention}
# For a backend without these, torch raises, on all inputs or some, and tries no fallback.
_FORCED_FALLBACKS = (
    *("conj_physical_", "convolution", "convolution_backward", "mode.values", "native_group_norm"),
    "_convolution",
    "_trilinear",  # Its generic kernel calls several ops for each row, which takes minutes here.
    *("mse_loss", "smooth_l1_loss"),  # Their `out` forms would warn of a resize at each call.
)

_libraries: list[torch.library.Library] = []  # Their kernels last only as long as they do.


def is_installed(chip: chips.Chip) -> bool:
    return bool(_libraries) and chips.installed is chip


def check_installable(chip: chips.Chip) -> None:
    if not torch_private.can_emulate():
        raise SetupError(
            f"torch {torch.__version__} is too old to emulate {chip.name}. "
            "Install torch 2.13 or later, in an environment of its own."
        )
    holder = torch_private.custom_backend_name()
    if holder and not is_installed(chip):
        raise SetupError(
            f"cannot emulate {chip.name}: torch allows one custom backend, and {holder!r} is "
            "loaded. Do not import it, and set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )


def install(chip: chips.Chip) -> None:
    """Make `chip` a torch device, for the rest of this process."""
    check_installable(chip)
    if is_installed(chip):
        return
    chips.installed = chip
    torch_private.register_backend(chip.type, device_module)
    _register_kernels()
    _allocate_storages(chip.type)
    _keep_new_tensors_on_their_card()
    # Autograd has a thread for card 0 only, as it cannot count a Python backend's cards.
    torch.autograd.set_multithreading_enabled(False)


def _register_kernels() -> None:
    aten, every_op = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, every_op])
    for name, step in KERNELS.items():
        aten.impl(name, _late(*step), "PrivateUse1")
    for module, names in ((views, views.OPS), (fallback, _FORCED_FALLBACKS)):
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(name, _late(module, "run", op), "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Resolving these is itself a copy, without end.
        aten.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for name in recurrent.KERNELS:
        aten.impl(name, _late(recurrent, "run", name), "PrivateUse1")
    if chips.installed.dispatches_as_cuda:
        for name, step in _CUDA_KERNELS.items():
            aten.impl(name, _late(*step), "PrivateUse1")
        for name, module in CUDA_ROUTERS.items():
            op = getattr(torch.ops.aten, name).default
            torch_private.reroute(op, "PrivateUse1", _late(module, "route"))
    every_op.fallback(_late(fallback, "run"), "PrivateUse1")
    for op in autocast.ops():
        aten.impl(op, _late(autocast, "run", op), "AutocastPrivateUse1")
    every_op.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _late(module: ModuleType, name: str, *first: object) -> Callable[..., Any]:
    """Looks the step up at each call, so that a fault can replace it."""
    return lambda *args, **kwargs: getattr(module, name)(*first, *args, **kwargs)


def _allocate_storages(device_type: str) -> None:
    """A Python backend has no allocator, and `deepcopy` and `torch.load` would crash on that."""
    original = torch.UntypedStorage.__new__

    def new(cls: type[torch.UntypedStorage], *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != device_type:
            return original(cls, *args, **kwargs)
        if not args or isinstance(args[0], int):
            return memory.new_storage(args[0] if args else 0, device)
        return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment]


def _keep_new_tensors_on_their_card() -> None:
    """`new_tensor` finds its card through the device guard, which is fixed to card 0."""
    original: Callable[..., torch.Tensor] = torch.Tensor.new_tensor

    def new_tensor(self: torch.Tensor, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        return original(self, *args, device=self.device if device is None else device, **kwargs)

    torch.Tensor.new_tensor = new_tensor  # type: ignore[assignment, method-assign]
