"""Turns a live call into a `RecordedCall`, which holds none of its values, and into words."""

import math
from collections.abc import Callable, Hashable, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

import torch
from msgspec.structs import replace

from conformance.devices.torch_private import Op, overload_named, qualified_name
from conformance.errors import SetupError, Unjudgeable, unknown
from conformance.formats.results import Failure, Where
from conformance.formats.workload import (
    CARD,
    HOST,
    Argument,
    Complex,
    Constant,
    RecordedCall,
    Tensor,
)
from conformance.program.data import Far, Place, View
from conformance.program.printing import literal
from conformance.torchapi.dtypes import FLOAT4, name_of

_ALIGNMENT = 64  # Elements. Offsets that differ by a multiple of this are alike to a kernel.
_FAR = 2**30  # Bytes.
_LARGEST_ORDINARY = 1e30  # Beyond this, or half of what the dtype holds, a value is a mask's fill.
_TORCHS = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS: dict[str, Any] = {
    CARD.name: Place.CARD,
    HOST.name: Place.HOST,
    **{repr(number): number for number in (math.inf, -math.inf, math.nan)},
    **{name: value for name, value in vars(torch).items() if isinstance(value, _TORCHS)},
}
LAUNCHES = "triton"  # The namespace in which an audit presents the launches of Triton kernels.
_MOST_ITEMS = 4  # Of a list of tensors, as an optimizer has hundreds.


def signature_of(value: Any) -> Hashable:
    """Arguments have one signature if they differ only in tensors' values and in float scalars."""
    if type(value) is int:  # Most are, and an audit asks about every call.
        return value
    if isinstance(value, torch.Tensor):
        if not is_dense(value):
            return value.dtype, value.layout
        return (
            value.dtype,
            value.shape,
            value.stride(),
            _kind_of_offset(value),
            value.is_cpu,
        )
    if isinstance(value, list | tuple):
        return tuple(map(signature_of, value))
    if isinstance(value, float):
        return float, value == 0  # A dropout of 0 is not random.
    is_kept = value is None or isinstance(value, (int, str, torch.device, *_TORCHS))
    return value if is_kept else type(value).__name__


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def small_offset(offset: int) -> int:
    """Gives an offset that is as good to a kernel, and needs little memory."""
    return offset if offset < _ALIGNMENT else _ALIGNMENT + offset % _ALIGNMENT


def is_far(offset: int, itemsize: int) -> bool:
    """Tells whether a tensor that starts there may reach past 2^31 bytes, where offsets wrap."""
    return offset * itemsize >= _FAR


def _kept_offset(tensor: torch.Tensor) -> int:
    offset = int(tensor.storage_offset())
    return offset if is_far(offset, tensor.itemsize) else small_offset(offset)


def _kind_of_offset(tensor: torch.Tensor) -> Hashable:
    """Far offsets are alike if the tensors start and end between the same powers of two."""
    if (offset := _kept_offset(tensor)) < 2 * _ALIGNMENT:
        return offset
    return small_offset(offset), offset.bit_length(), View.of(tensor).span.bit_length()


def describe(op: Op, arguments: Mapping[str, Any], *, has_a_host: bool) -> RecordedCall:
    """Raises `Unjudgeable` for an argument that a workload cannot hold.

    Without `has_a_host`, the CPU stands in for a device, and so its tensors are on the card.
    """
    described = {name: _described(value, has_a_host) for name, value in arguments.items()}
    return RecordedCall(qualified_name(op), described)


def _described(value: Any, has_a_host: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return describe_tensor(value, has_a_host=has_a_host)
    if isinstance(value, list | tuple):
        return tuple(_described(item, has_a_host) for item in value)
    if isinstance(value, torch.device):
        return HOST if has_a_host and value.type == "cpu" else CARD
    if isinstance(value, _TORCHS):
        return Constant(str(value).removeprefix("torch."))
    if isinstance(value, complex):
        return Complex(_number(value.real), _number(value.imag))
    if isinstance(value, float):
        return _number(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, torch.Generator):
        return None
    raise Unjudgeable(f"an argument is a {type(value).__name__}")


def _number(value: float) -> float | Constant:
    return value if math.isfinite(value) else Constant(repr(value))


def describe_tensor(tensor: torch.Tensor, *, has_a_host: bool) -> Tensor:
    if not is_dense(tensor):
        raise Unjudgeable("only dense tensors are judged")
    return Tensor(
        dtype=name_of(tensor.dtype),
        shape=tuple(tensor.shape),
        strides=None if tensor.is_contiguous() else tensor.stride(),
        offset=_kept_offset(tensor),
        place="host" if has_a_host and tensor.is_cpu else "card",
    )


def map_tensors(call: RecordedCall, change: Callable[[Tensor], Tensor]) -> RecordedCall:
    """It meets the tensors in the order of `call.tensors`."""

    def changed(value: Argument) -> Any:
        if isinstance(value, tuple):
            return tuple(map(changed, value))
        return change(value) if isinstance(value, Tensor) else value

    return replace(call, arguments={name: changed(each) for name, each in call.arguments.items()})


def with_ranges(call: RecordedCall, tensors: list[torch.Tensor]) -> RecordedCall:
    """Widens each range to hold the values of its tensor, which is on the CPU."""
    remaining = iter(tensors)
    return map_tensors(call, lambda described: with_range(described, next(remaining)))


def with_range(described: Tensor, tensor: torch.Tensor) -> Tensor:
    if (
        tensor.is_meta
        or tensor.is_complex()
        or tensor.dtype in (torch.bool, FLOAT4)
        or not tensor.numel()
    ):
        return described
    if not tensor.is_floating_point():
        least, most = map(int, tensor.long().aminmax())
        low: float = -(2 ** (-least - 1).bit_length()) if least < 0 else min(least, 1)
        high: float = 2 ** max(most, 0).bit_length() - 1
    else:
        limit = min(_LARGEST_ORDINARY, torch.finfo(tensor.dtype).max / 2)
        values = tensor.float() if tensor.itemsize == 1 else tensor
        low, high = map(float, values.aminmax())
        if not -limit < low <= high < limit:
            is_ordinary = values.abs() < limit
            fill = float(values[~is_ordinary][0])
            is_data = abs(fill) < torch.finfo(tensor.dtype).max  # No mask has such a value.
            described = replace(described, fill=_rounded(fill) if is_data else _number(fill))
            if not is_ordinary.any():
                return described
            low, high = map(float, values[is_ordinary].aminmax())
        low, high = _rounded(low, ROUND_FLOOR), _rounded(high, ROUND_CEILING)
    if low == high == 0:  # Zeros, as in a fresh optimizer's state, would test next to nothing.
        return described
    earlier = described.range or (low, high)
    return replace(described, range=(min(low, earlier[0]), max(high, earlier[1])))


def _rounded(value: float, rounding: str = "ROUND_DOWN") -> float:
    """Rounds to one digit, so that a range gives no element away."""
    return float(Context(prec=1, rounding=rounding).plus(Decimal(value)))


def op_of(call: RecordedCall) -> Op:
    if (op := overload_named(call.op)) is None:
        raise SetupError(f"torch {torch.__version__} has no ATen op {call.op!r}")
    return op


def dtype_of(tensor: Tensor) -> torch.dtype:
    dtypes = {name: each for name, each in _CONSTANTS.items() if isinstance(each, torch.dtype)}
    if (dtype := dtypes.get(tensor.dtype)) is None:
        raise unknown("dtype", tensor.dtype, dtypes)
    return dtype


def value_of(argument: Argument, of_tensor: Callable[[Tensor], Any]) -> Any:
    """Gives what an argument stands for. A device is a `Place`."""
    match argument:
        case tuple():
            return [value_of(item, of_tensor) for item in argument]
        case Tensor():
            return of_tensor(argument)
        case Complex(real, imag):
            return complex(value_of(real, of_tensor), value_of(imag, of_tensor))
        case Constant(name):
            if name not in _CONSTANTS:
                raise unknown("constant", name, _CONSTANTS)
            return _CONSTANTS[name]
    return argument


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[at + 1 :]) for at in range(len(shape)))


def view_of(tensor: Tensor) -> View:
    """Says how it lies in the storage that is made for it, which starts where `far_of` says."""
    offset = small_offset(tensor.offset) if far_of(tensor) else tensor.offset
    return View(tensor.shape, tensor.strides or _contiguous_strides(tensor.shape), offset)


def far_of(tensor: Tensor) -> Far | None:
    if tensor.offset and is_far(tensor.offset, dtype_of(tensor).itemsize):
        return Far(tensor.offset - small_offset(tensor.offset))
    return None


def call_in_words(call: RecordedCall, where: Where | None = None) -> Failure:
    """Names the call and describes its tensors. What is wrong with it is left to be filled in."""
    spelled, tensors = [], {}
    for name, argument in call.arguments.items():
        items = argument if isinstance(argument, tuple) else (argument,)
        if any(isinstance(item, Tensor) for item in items):
            spelled.append(name)
            tensors[name] = _in_words(argument)
        else:
            spelled.append(f"{name}={_in_words(argument)}")
    op = f"aten.{call.op}" if call.namespace == "aten" else call.op
    if call.namespace == LAUNCHES:  # Its overload means nothing to a reader.
        op = op.partition(".")[0]
    text = f"{'the gradient of ' if call.backward else ''}{op}({', '.join(spelled)})"
    return Failure(call=text, arguments=tensors, where=where)


def brief(call: RecordedCall) -> str:
    """Puts a call in few words, as in "mm(float32[2, 3], float32[3, 4])"."""
    shapes = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in call.tensors]
    more = ["..."] if len(shapes) > 2 * _MOST_ITEMS else []
    return f"{call.name}({', '.join([*shapes[: 2 * _MOST_ITEMS], *more])})"


def _in_words(argument: Argument) -> str:
    if isinstance(argument, Tensor):
        traits = [
            f"{argument.dtype}{list(argument.shape)}",
            f"strides {list(argument.strides)}" if argument.strides else "",
            f"offset {argument.offset}" if argument.offset else "",
            "on the host" if argument.place == "host" else "",
        ]
        return " ".join(filter(None, traits))
    if isinstance(argument, tuple):
        is_long = len(argument) > _MOST_ITEMS and not isinstance(argument[0], int)
        items = [*map(_in_words, argument[:_MOST_ITEMS] if is_long else argument)]
        more = f", and {len(argument) - _MOST_ITEMS} more" if is_long else ""
        return f"[{', '.join(items)}{more}]"
    value = value_of(argument, str)
    return value.value if isinstance(value, Place) else literal(value)
