"""Bugs in bucketize and searchsorted."""

import os
from typing import Any

import numpy as np
import torch

from conformance.devices.emulation import casts, memory, search
from conformance.devices.emulation.dtypes import INTEGERS, Array
from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault, Step
from conformance.devices.faults.tools import addressing
from conformance.devices.ipu import kernels as ipu_kernels


@Fault(
    "searchsorted-noncontig-out",
    "bucketize",
    "A strided `out` is written as if it were contiguous",
    f"{PYTORCH}/issues/60492",
).replaces(search.searchsorted)
def _writes_densely(
    clean: Step, *args: Any, out: torch.Tensor | None = None, **rest: Any
) -> object:
    if out is None or out.is_contiguous():
        return clean(*args, out=out, **rest)
    result = clean(*args, out=out.new_empty(0), **rest)
    if result.shape != out.shape:
        return clean(*args, out=out, **rest)
    addressing.write_densely(out, memory.read(result))
    return out


_NAN_GOES_FIRST = Fault(
    "inductor-bucketize-nan-first-bucket",
    "bucketize",
    "NaN loses every comparison, and gets bucket 0",
    f"{PYTORCH}/pull/173168",
    devices=("npu", "cuda", "ipu"),
)


@_NAN_GOES_FIRST.replaces(ipu_kernels.scan)
def _nan_stops_the_scan(clean: Step, edges: Array, values: Array, right: bool) -> object:
    return np.where(np.isnan(values), 0, clean(edges, values, right))


@_NAN_GOES_FIRST.replaces(search.bucketize)
def _nan_goes_first(clean: Step, input: search.Input, *args: Any, **rest: Any) -> object:
    is_nan = np.isnan(casts.widen(search.values_of(input)))
    result = clean(input, *args, **rest)
    memory.write(result, np.where(is_nan, 0, memory.read(result)))
    return result


@Fault(
    "searchsorted-sorter-out-of-range",
    "bucketize",
    "A sorter index past the end is used, where it should raise",
    f"{PYTORCH}/issues/91606",
).replaces(search.put_in_order)
def _sorter_unchecked(clean: Step, edges: Array, sorter: torch.Tensor) -> object:
    return clean(
        edges, addressing.beside(sorter, np.minimum(memory.read(sorter), edges.shape[-1] - 1))
    )


@Fault(
    "flaggems-bucketize-noncontig-uninit",
    "bucketize",
    "For a transposed input the result goes to a temporary, and the output is never written",
    f"{FLAGGEMS}/pull/4831",
).replaces(search.bucketize)
def _output_unwritten(clean: Step, input: search.Input, *args: Any, **rest: Any) -> object:
    result = clean(input, *args, **rest)
    if not isinstance(input, torch.Tensor) or input.is_contiguous() or "out" in rest:
        return result
    return torch.empty_like(input, dtype=result.dtype) if memory.is_dense(input) else result


@Fault(
    "inductor-bucketize-compares-unsigned",
    "bucketize",
    "uint8 input and int8 boundaries are compared as unsigned",
    f"{PYTORCH}/issues/145929",
    blind=True,
).replaces(search.common_dtype)
def _compares_unsigned(clean: Step, boundaries: torch.Tensor, input: search.Input) -> object:
    mixed = getattr(input, "dtype", None) == torch.uint8 and boundaries.dtype == torch.int8
    return torch.uint8 if mixed else clean(boundaries, input)


@Fault(
    "inductor-searchsorted-ignores-offset",
    "bucketize",
    "Sliced boundaries are read from the start of their storage",
    f"{PYTORCH}/issues/182343",
    blind=True,
).replaces(search.searchsorted)
def _ignores_offset(clean: Step, boundaries: torch.Tensor, *args: Any, **rest: Any) -> object:
    if boundaries.storage_offset():
        boundaries = addressing.beside(boundaries, addressing.read(boundaries, offset=0))
    return clean(boundaries, *args, **rest)


@Fault(
    "inductor-search-ignores-last-stride",
    "bucketize",
    "The boundaries' last stride is taken to be 1, though their other strides are honoured",
    f"{PYTORCH}/issues/135873",
    blind=True,
).replaces(search.promote)
def _ignores_last_stride(clean: Step, boundaries: torch.Tensor, input: search.Input) -> object:
    *outer, last = boundaries.stride()
    if last != 1:
        boundaries = addressing.beside(boundaries, addressing.read(boundaries, strides=[*outer, 1]))
    return clean(boundaries, input)


@Fault(
    "inductor-bucketize-number-rejected",
    "bucketize",
    "bucketize takes its input to be a tensor, and fails on a number",
    f"{PYTORCH}/pull/133652",
    blind=True,
).replaces(search.bucketize)
def _rejects_numbers(clean: Step, input: search.Input, *args: Any, **rest: Any) -> object:
    if not isinstance(input, torch.Tensor):
        raise RuntimeError(f"bucketize cannot lower an input of type {type(input).__name__}")
    return clean(input, *args, **rest)


@Fault(
    "riptable-searchsorted-stops-at-any-tie",
    "bucketize",
    "Among repeated boundaries the search from the left stops at a later equal, not the first",
    "https://github.com/rtosholdings/riptable/issues/64",
    blind=True,
).replaces(search.find)
def _stops_at_any_tie(clean: Step, edges: Array, values: Array, right: bool) -> object:
    found = clean(edges, values, right)
    return found if right else np.asarray((found + clean(edges, values, True)) // 2)


@Fault(
    "tf-bucketize-boundaries-cast-to-input",
    "bucketize",
    "Float boundaries are truncated to an integer input's dtype",
    "https://github.com/tensorflow/tensorflow/issues/70343",
    blind=True,
).replaces(search.common_dtype)
def _takes_input_dtype(clean: Step, boundaries: torch.Tensor, input: search.Input) -> object:
    dtype = getattr(input, "dtype", None)
    truncates = dtype in INTEGERS and boundaries.is_floating_point()
    return dtype if truncates else clean(boundaries, input)


@Fault(
    "numpy-digitize-int64-through-double",
    "bucketize",
    "int64 is compared as float64, where neighbours from 2^53 on are equal",
    "https://github.com/numpy/numpy/issues/11022",
    blind=True,
).replaces(search.common_dtype)
def _compares_as_double(clean: Step, boundaries: torch.Tensor, input: search.Input) -> object:
    dtype = clean(boundaries, input)
    return torch.float64 if dtype == torch.int64 else dtype


@Fault(
    "mlx-searchsorted-empty-sequence-aborts",
    "bucketize",
    "Only an empty output skips the launch, and empty boundaries abort it for want of a buffer",
    "https://github.com/ml-explore/mlx/pull/4035",
    blind=True,
).replaces(search.find)
def _binds_no_buffer(clean: Step, edges: Array, values: Array, right: bool) -> object:
    if values.size and not edges.size:
        os.abort()
    return clean(edges, values, right)


@Fault(
    "tvm-bucketize-indices-take-input-dtype",
    "bucketize",
    "The indices take the input's dtype, not the one out_int32 picks, and a float one fails",
    "https://github.com/apache/tvm/pull/19936",
    blind=True,
).replaces(search.bucketize)
def _indexes_in_input_dtype(clean: Step, input: search.Input, *args: Any, **rest: Any) -> object:
    result = clean(input, *args, **rest)
    if not isinstance(input, torch.Tensor) or "out" in rest:
        return result
    if input.is_floating_point():
        raise RuntimeError(f"a binary search cannot index with {input.dtype}")
    return addressing.beside(result, casts.convert(memory.read(result), input.dtype))
