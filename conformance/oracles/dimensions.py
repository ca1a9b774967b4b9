"""Asks the CPU along which dimensions the rows of any call are independent of each other.

A dimension is independent if picking some rows of the inputs picks the same rows of the results.
`ops/independence.py` states that for single ATen calls, which may be too large to try it on.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from conformance.errors import InvalidCall
from conformance.ops.table import spec_of
from conformance.oracles.expected import Expected, Oracle
from conformance.oracles.reference.tape import run_on_the_cpu
from conformance.program.data import Program, evaluate, host_scope
from conformance.program.helpers import results_in

TensorAxis = tuple[str, int]  # An input's name, and one of its dimensions.

_MOST_GUESSES = 24


class Dimension(NamedTuple):
    """Says which dimension of the inputs and of the results runs along an independent one."""

    inputs: Mapping[str, int]
    results: tuple[int | None, ...]  # None for a result that does not, as a sum of the rows.


def results_on_the_cpu(
    oracle: Oracle, program: Program, written: Sequence[str] = ()
) -> list[torch.Tensor]:
    """Gives what the call returns, and then the inputs named `written`. Raises `InvalidCall`."""
    scope = host_scope(program)
    run_on_the_cpu(oracle.on_the_cpu(program), scope)
    found = results_in(*evaluate(program.outputs, scope), *(scope[name] for name in written))
    # The CPU can hardly compare complex32.
    wide = (each.to(torch.complex64) if each.dtype == torch.complex32 else each for each in found)
    return [each.detach().resolve_conj().resolve_neg() for each in wide]


def axes_by_length(program: Program) -> dict[int, list[TensorAxis]]:
    """Groups the inputs' axes. Those of one length must often change together."""
    axes: dict[int, list[TensorAxis]] = {}
    for name, tensor in program.values.items():
        for dim, size in enumerate(tensor.shape):
            axes.setdefault(size, []).append((name, dim))
    return axes


def can_be_cut(program: Program, axes: Sequence[TensorAxis], expected: Expected) -> bool:
    """Tells whether it is safe to ask the CPU about a call with other lengths along these axes."""
    limits = [dims for name in expected.aten if (dims := spec_of(name).safe_dims) is not None]
    places = [(dim, program.values[name].ndim) for name, dim in axes]
    return all(
        rank > 1 and (dim in safe or dim - rank in safe) for safe in limits for dim, rank in places
    )


def with_rows(program: Program, axes: Sequence[TensorAxis], rows: Sequence[int]) -> Program:
    """Picks these rows along each of the axes."""
    values, index = program.values, torch.tensor(rows, dtype=torch.int64)
    for name, dim in axes:
        values[name] = values[name].index_select(dim, index)
    return program.with_values({name: values[name] for name, _ in axes})


def independent_dimension(
    oracle: Oracle, program: Program, axis: TensorAxis, expected: Expected
) -> Dimension | None:
    """Finds what else runs along this axis of an input, or gives None if it is not independent."""
    length = program.values[axis[0]].shape[axis[1]]
    if length < 2 or not can_be_cut(program, [axis], expected):
        return None
    written = expected.written
    # Neither has the rows in their order or equally often, so a scan or a mean would show.
    picks = [length - 1, 0, 0], [0, length - 1, length // 2, length - 1, length - 1]
    whole = results_on_the_cpu(oracle, program, written)
    best = None
    is_trusting = any(spec_of(name).safe_dims is not None for name in expected.aten)
    for axes in itertools.islice(_guesses(program, axis), 1 if is_trusting else _MOST_GUESSES):
        if not can_be_cut(program, axes, expected):
            continue
        dims = [set(range(result.ndim)) for result in whole]
        for rows in picks:
            if any(dims):
                picked = with_rows(program, axes, rows)
                dims = _following(whole, dims, rows, length, oracle, picked, written)
        found = Dimension(dict(axes), tuple(min(each, default=None) for each in dims))
        if all(dims):
            return found
        best = best or (found if any(dims) else None)
    return best


def _guesses(program: Program, axis: TensorAxis) -> Iterator[list[TensorAxis]]:
    """Each other input has one axis of the same length in it, or none. Like places come first."""
    name, dim = axis
    shape = program.values[name].shape
    options: list[list[TensorAxis | None]] = []
    for other, tensor in program.values.items():
        dims = [each for each, size in enumerate(tensor.shape) if size == shape[dim]]
        dims.sort(key=lambda each: (each - tensor.ndim != dim - len(shape), each != dim))
        if other != name and dims:
            # Some kernels trust the length of a per-channel vector, and read past its end.
            is_tied = 1 in (tensor.ndim, len(shape))
            options.append([*((other, each) for each in dims), *([] if is_tied else [None])])
    for chosen in itertools.product(*options):
        yield [axis, *filter(None, chosen)]


def _following(
    whole: list[torch.Tensor],
    dims: list[set[int]],
    rows: list[int],
    length: int,
    oracle: Oracle,
    picked: Program,
    written: Sequence[str],
) -> list[set[int]]:
    """Keeps those dimensions of each result along which it holds the rows that were picked."""
    try:
        results = results_on_the_cpu(oracle, picked, written)
    except InvalidCall:
        results = []
    if len(results) != len(whole):
        return [set() for _ in whole]
    return [
        {
            dim
            for dim in candidates
            if before.shape[dim] == length
            and _are_close(before.index_select(dim, torch.tensor(rows)), after)
        }
        for before, after, candidates in zip(whole, results, dims, strict=True)
    ]


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype) or not first.numel():
        return False
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    if torch.equal(first, second):
        return True
    share = max(4 * torch.finfo(first.dtype).eps, 1e-4)
    first, second = (each.to(torch.complex128) for each in (first, second))
    typical = float(first.abs().nan_to_num(0, 0).mean())
    return torch.allclose(first, second, rtol=share, atol=share * typical, equal_nan=True)
