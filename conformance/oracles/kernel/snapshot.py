"""A snapshot holds one ATen call's arguments and results on the CPU.

The functions here compare every element of it with the CPU's own, quickly and with no bounds.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.ops.spec import OpSpec
from conformance.ops.table import spec_for, writable_names
from conformance.oracles import custom_ops
from conformance.program.helpers import leaves_of, results_in
from conformance.torchapi.dtypes import is_inexact

Outputs = dict[str | int, list[torch.Tensor]]


@dataclass(frozen=True)
class Snapshot:
    op: Op
    before: Mapping[str, Any]  # Its arguments, by name.
    after: Mapping[str, Any]  # The same afterwards.
    results: list[torch.Tensor | None]  # None for one that is absent, or is among the arguments.
    follows_its_forward: bool = True  # False if a script has called a backward op itself.
    reference: Callable[..., Any] | None = None  # Stands for an op that the CPU lacks.

    @property
    def spec(self) -> OpSpec:
        return spec_for(self.op)

    @property
    def written(self) -> list[str]:
        return [name for name in self.before if name in writable_names(self.op)]

    @property
    def operands(self) -> list[torch.Tensor]:
        return tensors_in(list(self.before.values()))

    @property
    def outputs(self) -> dict[str | int, list[torch.Tensor]]:
        """Gives each result by its position, and each written argument by its name."""
        found: dict[str | int, list[torch.Tensor]] = {
            at: [result] for at, result in enumerate(self.results) if result is not None
        }
        found.update({name: tensors_in(self.after[name]) for name in self.written})
        return found


def with_arguments(snapshot: Snapshot, change: Callable[[str, Any], Any]) -> Snapshot:
    """Applies `change` to each argument, given its name, both before and after the call."""
    before = {name: change(name, value) for name, value in snapshot.before.items()}
    after = before | {name: change(name, snapshot.after[name]) for name in snapshot.written}
    return replace(snapshot, before=before, after=after)


def to_float64(value: Any) -> Any:
    def widen(each: Any) -> Any:
        dtype = each if isinstance(each, torch.dtype) else each.dtype
        wide = torch.complex128 if dtype.is_complex else torch.float64
        return each if not is_inexact(dtype) else wide if each is dtype else each.to(wide)

    return map_leaves(widen, value, (torch.Tensor, torch.dtype))


def on_the_cpu(snapshot: Snapshot, *, in_float64: bool) -> Outputs:
    """Makes the call on the CPU, and keys what it gives as `Snapshot.outputs` does."""
    is_custom = custom_ops.is_custom(snapshot.op) and not snapshot.reference
    is_wide = in_float64 and not is_custom  # A vendor's kernel may misread any other dtype.
    arguments = {n: to_float64(v) if is_wide else v for n, v in snapshot.before.items()}
    arguments |= {name: map_leaves(torch.clone, arguments[name]) for name in snapshot.written}
    call = custom_ops.call_on_the_cpu if is_custom else torch_private.call_by_name
    reference = snapshot.reference
    leaves = leaves_of(reference(**arguments) if reference else call(snapshot.op, arguments))
    written = {id(each) for name in snapshot.written for each in tensors_in(arguments[name])}
    outputs: Outputs = {
        at: results_in(leaf)
        for at, leaf in enumerate(leaves)
        if leaf is not None and id(leaf) not in written
    }
    outputs.update({name: tensors_in(arguments[name]) for name in snapshot.written})
    return outputs


def looks_biased(actual: torch.Tensor, reference: torch.Tensor) -> bool:
    """Tells whether a typical element is off by over half of a rounding. This blames nobody."""
    if actual.dtype not in (torch.float16, torch.bfloat16):  # In others it shows in each element.
        return False
    bias = (actual / reference.double()).nanmedian() - 1
    return bool(bias.abs() > torch.finfo(actual.dtype).eps / 4)


def scaled_errors(actual: torch.Tensor, reference: torch.Tensor) -> Iterator[torch.Tensor]:
    """Gives the error of each element, by each of two measures.

    Against the element itself, one that is small and wrong stands out, but so does any whose
    terms cancel. Against its row as well, only a large error does.
    """
    if not (is_inexact(actual.dtype) and is_inexact(reference.dtype)):
        yield (actual != reference.to(actual.dtype)).byte()
        return
    error, size = errors_and_sizes(actual, reference)
    yield error / size
    yield error.div_(size.add_(size.mean(-1, keepdim=True)))


def largest_errors(actual: torch.Tensor, reference: torch.Tensor) -> Iterator[tuple[float, int]]:
    """Gives the size and the position of the largest error, by each measure."""
    for scaled in scaled_errors(actual, reference):
        flat = int(scaled.numpy().argmax())
        yield float(scaled.numpy().flat[flat]), flat


def errors_and_sizes(
    actual: torch.Tensor, reference: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Works in float64. A NaN or an infinity that only one side has is an infinite error."""
    reference = reference.to(torch.complex128 if reference.is_complex() else torch.float64)
    error, size = actual.to(reference.dtype, copy=True).sub_(reference), reference.abs()
    error = error.abs() if error.is_complex() else error.abs_()
    if not error.sum().isfinite():
        rounded = to_float64(reference.to(actual.dtype))
        agree = (to_float64(actual) == rounded) | (to_float64(actual).isnan() & rounded.isnan())
        error = error.nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
        size = size.nan_to_num(0, 0)
    is_float = is_inexact(actual.dtype)
    return error, size.add_(torch.finfo(actual.dtype).smallest_normal if is_float else 1)
