"""Finds what is wrong with a workload's calls, before any kernel runs. It may be a stranger's."""

import math
from contextlib import suppress
from typing import Any

import msgspec
import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import map_leaves, tensors_in
from conformance.errors import SetupError, in_brief, unknown
from conformance.program.data import Place
from conformance.recorded.description import dtype_of, op_of, span_of, value_of, view_of
from conformance.workload import RecordedCall, Tensor, Workload

MOST_BYTES = 2**33  # Of the arguments of one call, and of its results.
_FORBIDDEN = {"from_file", "_print"}  # They reach a file and the terminal.


def validate_workloads(workloads: list[Workload]) -> None:
    for workload in workloads:
        for number, call in enumerate(workload.calls, start=1):
            try:
                validate(call)
            except SetupError as error:
                raise SetupError(f"the workload {workload.name}, call {number}: {error}") from None


def validate(call: RecordedCall) -> None:
    """Raises `SetupError` unless it names an op and that op's parameters, within the limits."""
    if call.name in _FORBIDDEN:
        raise SetupError(f"a workload may not call {call.name}, which reaches outside the process")
    parameters = torch_private.required_names(op_of(call))
    for name in call.arguments.keys() - parameters.keys():
        raise unknown(f"argument of {call.op}:", name, parameters)
    for name, is_required in parameters.items():
        if is_required and name not in call.arguments:
            raise SetupError(f"{call.op} needs the argument {name!r}")
    for tensor in call.tensors:
        if tensor.strides is not None and len(tensor.strides) != len(tensor.shape):
            raise SetupError(
                f"a tensor of shape {list(tensor.shape)} needs one stride for each size"
            )
        if tensor.range and tensor.range[0] > tensor.range[1]:
            raise SetupError(f"the range {list(tensor.range)} is reversed")
    sizes = (max(span_of(t), math.prod(t.shape)) * dtype_of(t).itemsize for t in call.tensors)
    if sum(sizes) > MOST_BYTES:
        raise SetupError(f"its tensors exceed the limit of {MOST_BYTES // 2**30} GiB for one call")
    if reason := torch_private.why_mistyped(op_of(call), meta_arguments(call)):
        raise SetupError(reason)


def why_not_replayable(call: RecordedCall) -> str:
    """Why a workload that held this call would be refused, or ""."""
    try:
        validate(msgspec.json.decode(msgspec.json.encode(call), type=RecordedCall))
    except (SetupError, msgspec.ValidationError) as error:
        return str(error)
    return ""


def meta_arguments(call: RecordedCall) -> dict[str, Any]:
    """With tensors that have sizes and no memory."""

    def on_meta(tensor: Tensor) -> torch.Tensor:
        storage = torch.empty(span_of(tensor), dtype=dtype_of(tensor), device="meta")
        return storage.as_strided(*view_of(tensor))

    arguments = {name: value_of(each, on_meta) for name, each in call.arguments.items()}
    placed = {n: map_leaves(lambda _: "meta", v, Place) for n, v in arguments.items()}
    is_a_factory = "device" in torch_private.required_names(op_of(call))
    return placed | {"device": "meta"} if is_a_factory else placed


def bytes_of(call: RecordedCall) -> int:
    """Counts the memory that its tensors take, and its results too if their shapes are known."""
    total = sum(span_of(tensor) * dtype_of(tensor).itemsize for tensor in call.tensors)
    with suppress(Exception):
        results = torch_private.call_by_name(op_of(call), meta_arguments(call))
        total += sum(tensor.nbytes for tensor in tensors_in(results))
    return total


def why_invalid(call: RecordedCall) -> str:
    """By its shapes and dtypes alone, or "". Some of the CPU's kernels trust those, and crash."""
    op = op_of(call)
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    try:
        result = torch_private.call_by_name(op, meta_arguments(call))
    except Exception as error:
        is_unknown = isinstance(error, NotImplementedError) or needs_values.intersection(op.tags)
        return "" if is_unknown else in_brief(error)
    if sum(tensor.nbytes for tensor in tensors_in(result)) > MOST_BYTES:
        return f"its results exceed the limit of {MOST_BYTES // 2**30} GiB for one call"
    return ""
