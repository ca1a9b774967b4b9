"""Cuts a large call down to a part that the oracle has time for.

Bounds take dozens of times as long as the call. So every element is first compared with the CPU's,
which is quick, and the part holds the elements that are furthest off, with others at random.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op, map_leaves, tensors_in
from conformance.errors import InvalidCall, in_brief
from conformance.ops import independence
from conformance.ops.independence import EVERY_RESULT, Dimension, Split
from conformance.ops.spec import AtenCall
from conformance.ops.table import is_elementwise, spec_for
from conformance.oracles.custom_ops import are_the_same
from conformance.oracles.kernel.snapshot import (
    Outputs,
    Snapshot,
    largest_errors,
    looks_biased,
    on_the_cpu,
    scaled_errors,
    to_float64,
    with_arguments,
)
from conformance.torchapi.dtypes import Array, is_inexact

# A part's result has at most so many elements. It has fewer if its operands would be too large,
# but still enough for their errors to be judged together.
_PART_SIZES = (2048, 1024, 512, 256, 128, 64)
_MOST_OPERANDS = 2**16  # Elements.
_BLOCK_SIZE = 2**16  # Elements that are compared at a time. In float64 they fit a core's cache.
_LARGEST_RESULT = 2**22  # Elements. The bounds of each take about 150 bytes.
_WORST_ELEMENTS, _OTHER_ELEMENTS = 64, 4096  # That stand for a larger one, which cannot be cut.
_SUSPECT_ROWS = 4
_FEW_ROWS = 4  # So many are taken at random, of a call that is cut by trial.
# A matrix product with more multiplications than this has only some of its blocks compared element
# by element. A core makes them in about a second.
_MOST_PRODUCTS = 2**34

Selection = slice | torch.Tensor  # Of the indices along one dimension.


def splits_of(op: Op, arguments: Mapping[str, Any]) -> list[Split]:
    """Each dimension names only the arguments that have it, and are not broadcast along it."""
    spec = spec_for(op)
    splitter = spec.splits or (independence.elementwise if is_elementwise(op) else None)
    outs = torch_private.out_names(op)
    if splitter is None or not all(each.numel() for each in tensors_in(list(arguments.values()))):
        return [Split([])]
    splits = []
    for split in splitter({name: each for name, each in arguments.items() if name not in outs}):
        dimensions = []
        for given in split.dimensions:
            dimension = given | {n: _dim_of_result(given, at) for at, n in enumerate(outs)}
            sizes = {key: _size(arguments.get(str(key)), dim) for key, dim in dimension.items()}
            if (size := max(sizes.values())) > 1:
                is_result = {key: isinstance(key, int) or key == EVERY_RESULT for key in sizes}
                dimensions.append(
                    {k: dim for k, dim in dimension.items() if is_result[k] or sizes[k] == size}
                )
        splits.append(Split(dimensions, split.results))
    return splits


def _dim_of_result(dimension: Dimension, at: int) -> int:
    return dimension.get(at, dimension.get(EVERY_RESULT, 0))


def _size(argument: Any, dim: int) -> int:
    """Gives 0 if the argument has no such dimension."""
    tensors = tensors_in(argument)
    sizes = tensors[0].shape if tensors else [argument] if type(argument) is int else argument or ()
    return int(sizes[dim]) if -len(sizes) <= dim < len(sizes) else 0


def size_along(dimension: Dimension, arguments: Mapping[str, Any]) -> int:
    return max(_size(arguments.get(str(key)), dim) for key, dim in dimension.items())


@dataclass(frozen=True)
class Part:
    """Holds a call that is made of some indices of a larger one."""

    snapshot: Snapshot
    # For each of its outputs, the indices that it has kept along each dimension that was cut.
    kept: Mapping[str | int, Mapping[int, torch.Tensor]] = field(default_factory=dict)
    is_sampled: bool = False  # Some rows of the larger call were compared only by their sums.
    # For each output that is still too large, the flat positions of the elements that stand for it.
    picked: Mapping[str | int, torch.Tensor] = field(default_factory=dict)

    @property
    def outputs(self) -> dict[str | int, list[torch.Tensor]]:
        """Gives those elements of its outputs that get bounds."""
        outputs = self.snapshot.outputs
        return outputs | {key: [outputs[key][0].flatten()[at]] for key, at in self.picked.items()}

    def in_the_whole(self, key: str | int, shape: tuple[int, ...], flat: Array) -> list[list[int]]:
        """Finds the indices that elements of one output have along each dimension of the whole."""
        kept = self.kept.get(key, {})
        if key in self.picked:
            parts = shape[1:]  # A complex number has two.
            element, part = np.divmod(flat, math.prod(parts))
            flat = self.picked[key].numpy()[element] * math.prod(parts) + part
            shape = (*self.snapshot.outputs[key][0].shape, *parts)
        indices = np.unravel_index(flat, shape) if shape else ()
        return [(kept[d].numpy()[at] if d in kept else at).tolist() for d, at in enumerate(indices)]


def parts_of(call: Snapshot, *, in_float64: bool) -> Iterator[Part]:
    """Yields one part for each set of results that can be cut along the same dimensions."""
    for split in splits_of(call.op, call.before):
        try:
            part = _Cutter(call, split).part(in_float64=in_float64)
            part = _some_elements_of(part, in_float64=in_float64)
        except RuntimeError as error:
            raise InvalidCall(in_brief(error)) from None
        if tensors_in(list(part.snapshot.outputs.values())):
            yield part


def part_by_trial(call: Snapshot, references: Outputs) -> Part:
    """Cuts a call of which no split is known, given what the CPU makes of all of it.

    Most custom ops treat each token on its own. So a few rows are tried, and they stand for the
    call if the CPU gives the very same bits for them as it did in the whole.
    """
    outputs = {key: tensors for key, tensors in call.outputs.items() if tensors}
    largest = max(tensors_in(list(outputs.values())), key=torch.numel)
    fits = all(
        [each.shape for each in outputs[key]] == [references[key][0].shape] for key in outputs
    )
    leading = (dim for dim, size in enumerate(largest.shape[:-1]) if size > _FEW_ROWS)
    dim = next(leading, None)
    if fits and dim is not None and largest.numel() > _BLOCK_SIZE:
        for least_rank in (dim + 1, largest.ndim):  # A weight may be as long as the batch is.
            if part := _some_rows_of(call, references, largest, dim, least_rank):
                return part
    return _some_elements_of(Part(call), in_float64=False)


def _some_rows_of(
    call: Snapshot, references: Outputs, largest: torch.Tensor, dim: int, least_rank: int
) -> Part | None:
    def has_rows(value: Any, rank: int = least_rank) -> bool:
        is_tensor = isinstance(value, torch.Tensor) and value.ndim >= rank
        return is_tensor and value.shape[: dim + 1] == largest.shape[: dim + 1]

    outputs = {key: tensors for key, tensors in call.outputs.items() if tensors}
    if not all(has_rows(tensors[0], dim + 1) for tensors in outputs.values()):
        return None
    size = largest.shape[dim]
    count = min(size, max(_FEW_ROWS, _PART_SIZES[0] * size // largest.numel()))
    chosen = set(np.random.default_rng(0).choice(size, count, replace=False).tolist())
    for key, (actual,) in outputs.items():
        errors = largest_errors(actual, references[key][0]) if actual.numel() else ()
        chosen.update(int(np.unravel_index(flat, actual.shape)[dim]) for _, flat in errors)
    rows = torch.tensor(sorted(chosen))
    small = with_arguments(call, lambda _, v: _selected(v, dim, rows) if has_rows(v) else v)
    small = replace(small, results=map_leaves(lambda t: _selected(t, dim, rows), call.results))
    try:
        theirs = on_the_cpu(small, in_float64=False)
    except Exception:  # The reference takes no such call, so the rows depend on each other.
        return None
    if all(are_the_same(theirs[key], _selected(references[key], dim, rows)) for key in outputs):
        return Part(small, {key: {dim: rows} for key in outputs})
    return None


def _some_elements_of(part: Part, *, in_float64: bool) -> Part:
    """Picks the worst elements of a result that is still too large, and others at random."""
    outputs = part.snapshot.outputs.items()
    large = {
        k: each[0] for k, each in outputs if len(each) == 1 and each[0].numel() > _LARGEST_RESULT
    }
    references = on_the_cpu(part.snapshot, in_float64=in_float64) if large else {}
    generator, picked = torch.Generator().manual_seed(0), {}
    for key, actual in large.items():
        if [actual.shape] == [each.shape for each in references.get(key, ())]:
            errors = scaled_errors(actual, references[key][0])
            worst = [each.flatten().topk(_WORST_ELEMENTS).indices for each in errors]
            others = torch.randint(actual.numel(), (_OTHER_ELEMENTS,), generator=generator)
            picked[key] = torch.cat([*worst, others]).unique()
    return replace(part, picked=picked)


class _Cutter:
    """Makes smaller calls of one split of a call."""

    def __init__(self, snapshot: Snapshot, split: Split) -> None:
        self._whole = whole = _with_only(snapshot, split.results)
        self._dimensions = split.dimensions
        self._looks_biased = False
        self._sizes = [size_along(each, whole.before) for each in split.dimensions]
        # For each output, its own dimension that runs along each of the split's, if one does.
        self._dims = {
            key: self._dims_of(key, tensors[0]) for key, tensors in whole.outputs.items() if tensors
        }

    def _dims_of(self, key: str | int, output: torch.Tensor) -> dict[int, int]:
        dims = {}
        for at, dimension in enumerate(self._dimensions):
            dim = dimension.get(key, dimension.get(EVERY_RESULT) if isinstance(key, int) else None)
            if dim is not None and _size(output, dim) == self._sizes[at]:
                dims[at] = dim % output.ndim
        return dims

    def part(self, *, in_float64: bool) -> Part:
        """It is all of the call if that is small, or has no dimension to cut along."""
        outputs = self._whole.outputs
        if not (self._dimensions and self._dims):
            return Part(self._whole)
        key = max(self._dims, key=lambda key: outputs[key][0].numel())
        uncut = outputs[key][0].numel() // math.prod(self._sizes[at] for at in self._dims[key])
        options = [_shared_out(size / max(uncut, 1), self._sizes) for size in _PART_SIZES]
        counts = next(
            (each for each in options if self._operands(each) <= _MOST_OPERANDS), options[-1]
        )
        if counts == self._sizes:
            return Part(self._whole)
        blocks, is_sampled = self._blocks(products=outputs[key][0].numel() * self._terms())
        if (worst := self._furthest_off(blocks, in_float64)) is None:
            return Part(self._whole)
        if self._looks_biased:  # It takes many elements to tell a small bias from chance.
            counts = options[0]
        generator = np.random.default_rng(0)
        chosen = {}
        for at, (size, count) in enumerate(zip(self._sizes, counts, strict=True)):
            at_random = generator.choice(size, count, replace=False).tolist()
            indices = {*at_random, *(place[at] for place in worst if at in place)}
            chosen[at] = torch.tensor(sorted(indices))
        kept = {
            key: {dim: chosen[at] for at, dim in dims.items()} for key, dims in self._dims.items()
        }
        return Part(self._cut(self._whole, chosen), kept, is_sampled)

    def _operands(self, counts: list[int]) -> float:
        """Counts the operands' elements, with these many indices along each dimension."""
        total = 0.0
        for name, value in self._whole.before.items():
            shares = zip(counts, self._sizes, self._dimensions, strict=True)
            share = math.prod(count / size for count, size, each in shares if name in each)
            total += share * sum(tensor.numel() for tensor in tensors_in(value))
        return total

    def _terms(self) -> int:
        """Gives the inner size of a product of matrices, and 0 for any other call."""
        whole = self._whole
        if not (whole.spec.terms and whole.spec.splits is independence.rows_and_columns):
            return 0
        if not {-1, -2} <= {each[EVERY_RESULT] for each in self._dimensions}:
            return 0
        results = tensors_in(whole.results)
        call = AtenCall(whole.op, whole.before, whole.operands, results, whole.operands[0].dtype)
        return int(np.max(whole.spec.terms(call)))

    def _blocks(self, products: int) -> tuple[list[tuple[int, slice]], bool]:
        """Ranges along the longest dimension, and whether they leave some of it out."""
        at = self._sizes.index(size := max(self._sizes))
        cut, uncut = 0, 0
        for name, value in self._whole.before.items():
            elements = sum(tensor.numel() for tensor in tensors_in(value))
            if name in self._dimensions[at]:
                cut = max(cut, elements)
            else:
                uncut += elements
        cut = max(cut, *(self._whole.outputs[key][0].numel() for key in self._dims))
        # What is not cut is read again for each block, so blocks are at least as large as that.
        length = max(1, size * max(_BLOCK_SIZE, uncut) // cut)
        if products > _MOST_PRODUCTS:
            length = min(length, max(1, size * _MOST_PRODUCTS // products // 4))
        starts = list(range(0, size, length))
        if step := products // _MOST_PRODUCTS:
            suspects = (starts[index // length] for index in self._suspects_along(at))
            starts = sorted({*starts[:: step + 1], starts[-1], *suspects})
        blocks = [(at, slice(start, min(start + length, size))) for start in starts]
        return blocks, len(starts) * length < size

    def _suspects_along(self, at: int) -> list[int]:
        """Finds the rows of a product that are furthest off, for the cost of reading it once.

        This is Freivalds' check: a sum of the result's columns with random signs must be the
        product with the same sum of the right factor's columns.
        """
        (key, dims), whole = next(iter(self._dims.items())), self._whole
        other = max(each for each in dims if each != at)
        alternating = 1.0 - 2 * (np.arange(self._sizes[other]) % 2)
        signs = torch.from_numpy(np.random.default_rng(0).permutation(alternating))
        signs[signs.argmax()] += 1 - signs.sum()  # A bias that is broadcast is then added once.
        is_float = is_inexact(whole.outputs[key][0].dtype)

        def summed(tensor: torch.Tensor, dim: int) -> torch.Tensor:
            wide = to_float64(tensor).movedim(dim, -1)
            total: torch.Tensor = wide @ signs.to(wide.dtype)
            return total.unsqueeze(dim)

        along = self._dimensions[other]
        small = with_arguments(whole, lambda n, v: summed(v, along[n]) if n in along else v)
        reference = on_the_cpu(small, in_float64=is_float)[key][0]
        actual = whole.outputs[key][0]
        error = (summed(actual, dims[other]) - reference).abs()
        sizes = to_float64(actual).abs().sum(dims[other], keepdim=True) + reference.abs()
        shares = (error / sizes).where(error != 0, 0).nan_to_num(math.inf)
        by_index = shares.movedim(dims[at], 0).flatten(1).amax(1)
        return list(map(int, by_index.topk(min(_SUSPECT_ROWS, len(by_index))).indices))

    def _furthest_off(
        self, blocks: list[tuple[int, slice]], in_float64: bool
    ) -> list[dict[int, int]] | None:
        """Finds where the worst elements lie, or gives None if a shape is not the CPU's."""
        along = self._dimensions[blocks[0][0]]
        whole = self._whole
        if in_float64:  # Once, for what every block shares.
            whole = with_arguments(whole, lambda n, v: v if n in along else to_float64(v))
        worst: dict[tuple[str | int, int], tuple[float, dict[int, int]]] = {}
        for at, rows in blocks:
            block = self._cut(whole, {at: rows})
            references = on_the_cpu(block, in_float64=in_float64)
            for key, dims in self._dims.items():
                actual, reference = block.outputs[key][0], references.get(key, [])
                if [actual.shape] != [each.shape for each in reference]:
                    return None
                if rows.start == 0:
                    self._looks_biased |= looks_biased(actual, reference[0])
                for measure, (error, flat) in enumerate(largest_errors(actual, reference[0])):
                    if error > worst.get((key, measure), (0,))[0]:
                        index = np.unravel_index(flat, actual.shape)
                        place = {each: int(index[dim]) for each, dim in dims.items()}
                        place |= {at: place[at] + rows.start} if at in place else {}
                        worst[key, measure] = error, place
        return [place for _, place in worst.values()]

    def _cut(self, whole: Snapshot, selections: Mapping[int, Selection]) -> Snapshot:
        def argument(name: str, value: Any) -> Any:
            for at, selection in selections.items():
                if name in self._dimensions[at]:
                    value = _selected(value, self._dimensions[at][name], selection)
            return value

        results = list(whole.results)
        for key, dims in self._dims.items():
            for at, selection in selections.items():
                if isinstance(key, int) and at in dims:
                    results[key] = _selected(results[key], dims[at], selection)
        return replace(with_arguments(whole, argument), results=results)


def _with_only(snapshot: Snapshot, wanted: tuple[int, ...] | None) -> Snapshot:
    if wanted is None:
        return snapshot
    results = [each if at in wanted else None for at, each in enumerate(snapshot.results)]
    mask = [each is not None for each in results]
    masked = with_arguments(snapshot, lambda name, value: mask if name == "output_mask" else value)
    return replace(masked, results=results)


def _shared_out(elements: float, sizes: list[int]) -> list[int]:
    """Says how many indices to keep of each size, so that their product is about `elements`."""
    counts = [1] * len(sizes)
    for done, at in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        counts[at] = min(sizes[at], max(1, round(elements ** (1 / (len(sizes) - done)))))
        elements /= counts[at]
    return counts


def _selected(value: Any, dim: int, selection: Selection) -> Any:
    is_range = isinstance(selection, slice)
    count = selection.stop - selection.start if isinstance(selection, slice) else len(selection)
    if type(value) is int:
        return count
    if not tensors_in(value):
        return [count if at == dim % len(value) else size for at, size in enumerate(value)]

    def select(tensor: torch.Tensor) -> torch.Tensor:
        if is_range:
            return tensor[(slice(None),) * (dim % tensor.ndim) + (selection,)]
        return tensor.movedim(dim, 0)[selection].movedim(0, dim)

    return map_leaves(select, value)
