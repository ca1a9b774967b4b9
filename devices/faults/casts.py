"""Bugs in the conversion of values from one dtype to another."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.devices.emulation import casts, copies, fallback, memory
from conformance.devices.emulation.dtypes import FLOATS, NUMPY, Array
from conformance.devices.faults.fault import PYTORCH, TT_METAL, Fault, Step
from conformance.devices.faults.tools.miscast import miscasts
from conformance.devices.torch_private import Op


@miscasts(
    Fault(
        "mps-uint8-to-float-signed",
        "cast",
        "uint8 is read as int8 on the way to float32",
        f"{PYTORCH}/issues/80009",
    ),
    [torch.uint8],
    [torch.float32],
)
def _reads_signed(values: Array) -> Array:
    return values.view(np.int8)


@Fault(
    "mps-cast-reinterprets-bits",
    "cast",
    "A copy that changes dtype copies the bytes, and converts nothing",
    f"{PYTORCH}/issues/78091",
).replaces(copies.transfer)
def _copies_bytes(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    if source.dtype == target.dtype or target.numel() == 0:
        clean(source, target, *rest)
        return
    raw = memory.read(source).tobytes().ljust(target.nbytes, b"\0")
    memory.write(target, np.ndarray(target.shape, NUMPY[target.dtype], raw))


_NOT_WRAPPED = Fault(
    "xla-narrow-int-not-wrapped",
    "cast",
    "A uint8 or int16 sum is kept in 32 bits, and a widening cast on the device shows the carry",
    "https://github.com/pytorch/xla/pull/1796",
)
_wide_sums: WeakKeyDictionary[torch.UntypedStorage, Array] = WeakKeyDictionary()


@_NOT_WRAPPED.replaces(fallback.run)
def _adds_in_32_bits(clean: Step, op: Op, *args: Any, **kwargs: Any) -> object:
    out = kwargs.get("out")
    is_narrow = isinstance(out, torch.Tensor) and out.dtype in (torch.uint8, torch.int16)
    if torch_private.name_of(op) == "add" and is_narrow:
        wide = torch_private.map_leaves(torch.Tensor.int, args)
        sums = torch.add(*wide, alpha=kwargs.get("alpha", 1))
        result = clean(op, *args, **kwargs)
        _wide_sums[result.untyped_storage()] = memory.read(sums).copy()
        return result
    return clean(op, *args, **kwargs)


@_NOT_WRAPPED.replaces(copies.transfer)
def _widens_the_carry(clean: Step, source: torch.Tensor, target: torch.Tensor, *rest: bool) -> None:
    wide = _wide_sums.get(source.untyped_storage())
    if (
        wide is not None
        and not target.is_cpu
        and target.element_size() > source.element_size()
        and np.array_equal(casts.convert(wide, source.dtype), memory.read(source))  # Not stale.
    ):
        source = memory.store(wide, source.device.index)
    clean(source, target, *rest)


@miscasts(
    Fault(
        "mps-complex-to-bool-real-only",
        "cast",
        "Complex to bool looks only at the real part, so 1j is False",
        f"{PYTORCH}/pull/185938",
        blind=True,
    ),
    [torch.complex32, torch.complex64],
    [torch.bool],
)
def _drops_imaginary_part(values: Array) -> Array:
    return casts.widen(values).real


@miscasts(
    Fault(
        "triton-float-to-bool-truncates",
        "cast",
        "Float to bool goes through an integer, so 0.5 is False",
        "https://github.com/triton-lang/triton/pull/545",
        blind=True,
    ),
    FLOATS,
    [torch.bool],
)
def _drops_fraction(values: Array) -> Array:
    return np.trunc(casts.widen(values))


@miscasts(
    Fault(
        "ttnn-float-to-uint16-rounds",
        "cast",
        "Float to uint16 rounds to nearest, while every other integer type truncates",
        f"{TT_METAL}/issues/51655",
        devices=("cuda",),
        blind=True,
    ),
    FLOATS,
    [torch.uint16],
)
def _rounds(values: Array) -> Array:
    return np.floor(casts.convert(values, torch.float64) + 0.5)


@miscasts(
    Fault(
        "ttnn-int-to-uint16-saturates",
        "cast",
        "A 32-bit integer saturates on the way to uint16, where it should wrap",
        f"{TT_METAL}/issues/55325",
        devices=("cuda",),
        blind=True,
    ),
    [torch.uint32, torch.int32],
    [torch.uint16],
)
def _saturates(values: Array) -> Array:
    return np.minimum(values, 65535)


@miscasts(
    Fault(
        "mlx-subnormal-to-bool-is-false",
        "cast",
        "Float to bool compares in a register that flushes subnormals, so they are False",
        "https://github.com/ml-explore/mlx/issues/4205",
        blind=True,
    ),
    [torch.float32, torch.bfloat16],
    [torch.bool],
)
def _flushes_subnormals(values: Array) -> Array:
    wide = casts.widen(values)
    return np.where(np.abs(wide) < torch.finfo(torch.float32).tiny, 0, wide)


@miscasts(
    Fault(
        "cpu-bool-byte-cast-as-number",
        "cast",
        "A bool's byte is converted as a number, so a True that is stored as 0xFF gives 255",
        f"{PYTORCH}/issues/54789",
        blind=True,
    ),
    [torch.bool],
    FLOATS,
)
def _converts_the_byte(values: Array) -> Array:
    return values.view(np.uint8)
