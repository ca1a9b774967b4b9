"""Finds the elements of a call that PyTorch leaves open, so that no device is held to the CPU's.

Each public function takes a call, and returns what is open in it, or None if nothing is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.devices.torch_private import call_by_name, name_of, out_names, tensors_in
from conformance.errors import Gap
from conformance.ops.spec import AtenCall, Opening, OpenResults, Options, UnsettledOperand
from conformance.torchapi.dtypes import is_inexact

RANDOM = OpenResults("the result is random", Gap.HARMLESS)
UNINITIALISED = OpenResults("the result is uninitialised", Gap.HARMLESS)
_TIES = "the order of ties is free"
_TWO_WRITES = "which of two writes to one element wins is free"
_TO_INTEGER = "how a computed value becomes an integer is free"

_MOST_OPTIONS = 2**22  # In one call. A sort of n equal values has n² of them.
_TOO_MANY_TIES = OpenResults("there are too many ties to list", Gap.COUNTED, results=(1,))
# CUDA finds the integers of `linspace` and `logspace` in float32, whose `pow` may be 16 ulp off,
# of an exponent that is itself rounded.
_FLOAT32_ERROR = 2.0**-16


def ties(call: AtenCall) -> Opening | None:
    """Lists the indices along `dim` that hold the same value as each one that the CPU chose."""
    if not _has_indices(call) or call.arguments.get("stable"):
        return None
    dim = call.arguments.get("dim", -1)
    source, indices = _comparable(call.arguments["self"]), call.results[1]
    places = torch.arange(indices.numel()).view(indices.shape)
    if indices.ndim < source.ndim:
        indices, places = indices.unsqueeze(dim), places.unsqueeze(dim)
    source, indices, places = (
        each.movedim(dim, -1).reshape(-1, each.shape[dim]).contiguous()
        for each in (source, indices, places)
    )
    in_order, order = source.sort(stable=True)
    if not (in_order[:, 1:] == in_order[:, :-1]).any():
        return None
    chosen = source.gather(1, indices)
    first = torch.searchsorted(in_order, chosen)
    counts = (torch.searchsorted(in_order, chosen, right=True) - first).flatten()
    if counts.sum() > _MOST_OPTIONS:
        return _TOO_MANY_TIES
    owner = torch.repeat_interleave(counts)
    rank = torch.arange(len(owner)) - (counts.cumsum(0) - counts)[owner]
    tied = order[owner // indices.shape[1], first.flatten()[owner] + rank]
    if name_of(call.op) in ("cummax", "cummin"):  # A scan sees nothing that comes later.
        is_seen = tied <= owner % indices.shape[1]
        owner, tied = owner[is_seen], tied[is_seen]
    options = _options(_TIES, 1, places.flatten()[owner], tied)
    if options and name_of(call.op) in ("sort", "topk"):
        return options._replace(distinct_along=dim)
    return options


def ties_in_windows(call: AtenCall) -> Opening | None:
    """Lists the places in each window of a pooling op that hold its maximum."""
    if not _has_indices(call):
        return None
    source, dims = call.arguments["self"], 3 if "3d" in name_of(call.op) else 2
    planes = _comparable(source).flatten(-dims).flatten(0, -2)
    indices = call.results[1].reshape(len(planes), -1)
    largest = planes.gather(1, indices)
    sizes = source.shape[-dims:]
    first, last = (_corner_of_each_window(call, dims, sign).view_as(indices) for sign in (-1, 1))
    starts, ends = (torch.stack(torch.unravel_index(each, sizes), -1) for each in (first, last))
    dilation = torch.tensor(call.arguments.get("dilation", 1)).expand(dims)
    extents = ((ends - starts).flatten(0, 1).amax(0) + 1).tolist()
    strides = torch.tensor([math.prod(sizes[at + 1 :]) for at in range(dims)])
    steps = torch.cartesian_prod(*map(torch.arange, [0] * dims, extents, dilation.tolist()))
    if len(steps) * indices.numel() > _MOST_OPTIONS:
        return _TOO_MANY_TIES
    is_inside = (starts.unsqueeze(2) + steps <= ends.unsqueeze(2)).all(-1)
    candidates = (first.unsqueeze(2) + (steps * strides).sum(-1)) * is_inside
    held = planes.gather(1, candidates.flatten(1)).view_as(candidates)
    is_tied = is_inside & (held == largest.unsqueeze(2))
    is_tied &= is_tied.sum(2, keepdim=True) > 1
    plane, window, _ = is_tied.nonzero(as_tuple=True)
    tied = candidates[is_tied]
    options = _options(_TIES, 1, plane * indices.shape[1] + window, tied)
    return options and options._replace(are_apart=not _has_repeats(plane * planes.shape[1] + tied))


def _corner_of_each_window(call: AtenCall, dims: int, sign: int) -> Tensor:
    """Pools a ramp, whose maximum is at the last place of a window, or with -1, at the first."""
    source = call.arguments["self"]
    ramp = sign * torch.arange(math.prod(source.shape[-dims:]), dtype=torch.float32)
    ramp = ramp.view(source.shape[-dims:]).expand(source.shape).contiguous()
    given = {"self": ramp}
    if "random_samples" in call.arguments:
        given["random_samples"] = call.arguments["random_samples"].to(source.dtype)
        given = {
            name: each.double() if source.dtype == torch.float64 else each.float()
            for name, each in given.items()
        }
    corners: Tensor = _call_again(call, given)[1]
    return corners.contiguous()


def _call_again(call: AtenCall, changed: dict[str, Any]) -> Any:
    """Calls the op again with some other arguments, and leaves the recorded results alone."""
    outs = out_names(call.op)
    given = {name: value for name, value in call.arguments.items() if name not in outs} | changed
    return call.op.overloadpacket(**given) if outs else call_by_name(call.op, given)


def _has_indices(call: AtenCall) -> bool:
    return len(call.results) == 2 and call.arguments["self"].ndim and call.results[1].numel() > 0


def _comparable(tensor: Tensor) -> Tensor:
    """Gives numbers in the same order, among which one NaN equals another."""
    if not tensor.is_floating_point():
        return tensor.long()
    return tensor.detach().double().nan_to_num(math.inf)


def order(call: AtenCall) -> Opening | None:
    if call.arguments.get("sorted", True):
        return None
    return OpenResults("an unsorted result needs `canonical` to be compared", Gap.COUNTED)


def order_or_ties(call: AtenCall) -> Opening | None:
    return order(call) or ties(call)


def singular_matrix(call: AtenCall) -> Opening | None:
    """Whether its last pivot comes out as 0, or as a tiny number of either sign, is an accident."""
    matrices = call.arguments["A"]
    is_finite = matrices.isfinite().flatten(-2).all(-1)
    is_singular = torch.linalg.matrix_rank(matrices.nan_to_num(0, 0, 0)) < matrices.shape[-1]
    reason = "the sign and the logarithm of a singular matrix's determinant depend on rounding"
    return _unsettled(reason, "A", [(is_singular & is_finite)[..., None, None]])


def repeated_values(call: AtenCall) -> Opening | None:
    """Any basis of the space of a repeated eigenvalue or singular value will do."""
    matrices, is_svd = call.arguments["A"], len(call.results) == 3
    values = call.results[1 if is_svd else 0].detach()
    if not (values.numel() and call.results[-1].numel()):
        return None
    rounding = (
        max(matrices.shape[-2:]) * torch.finfo(values.dtype).eps * values.abs().amax(-1, True)
    )
    if is_svd:  # A singular value of 0 is repeated by its own negative.
        values = torch.cat([values, -values[..., -1:]], -1)
    is_repeated = (values.diff().abs() <= rounding).any(-1)
    reason = "the vectors of a repeated eigenvalue or singular value are not unique"
    return _unsettled(reason, "A", [is_repeated[..., None, None]])


def rows_of_no_group(call: AtenCall) -> Opening | None:
    """A grouped product does not write the part of its result that lies past the last group."""
    left, right, ends = (call.arguments.get(name) for name in ("self", "mat2", "offs"))
    if left is None or right is None or ends is None or left.ndim == right.ndim:
        return None
    if ends.numel() and ends[-1] == (left.shape[0] if left.ndim == 2 else right.shape[1]):
        return None
    return OpenResults("a part of the result is in no group, and so is uninitialised", Gap.COUNTED)


def rounding_to_integers(call: AtenCall) -> Opening | None:
    """An integer image may be resampled in fixed point, and is rounded after each dimension."""
    if is_inexact(call.results[0].dtype):
        return None
    if "bicubic" in name_of(call.op):  # It overshoots, and may be clamped after each dimension.
        return OpenResults(_TO_INTEGER, Gap.COUNTED)
    return _nearby_integers(call.results[0], 2.0)


def uneven_integer_steps(call: AtenCall) -> Opening | None:
    result = call.results[0]
    if is_inexact(result.dtype) or len(set(result.diff().tolist())) <= 1:
        return None
    return _nearby_integers(result, 1 + _FLOAT32_ERROR * result.double().abs().max())


def integer_powers(call: AtenCall) -> Opening | None:
    """A power that does not fit the dtype may become any integer."""
    result = call.results[0]
    if is_inexact(result.dtype) or not result.numel():
        return None
    exact = _call_again(call, {"dtype": torch.float64})
    slack = 1 + _FLOAT32_ERROR * exact.abs()
    fits = _fits(exact + slack * exact.sign(), result.dtype) & (exact - result).abs().le(slack)
    return _nearby_integers(result, slack.where(fits, math.inf))


def _nearby_integers(result: Tensor, slack: Tensor | float) -> Options:
    limits, values = torch.iinfo(result.dtype), result.flatten().double()
    ends = torch.cat([values - slack, values + slack])
    # The largest int64 is no float64, and so cannot be clamped to before the cast.
    integers = ends.clamp(limits.min, limits.max).to(result.dtype)
    integers[ends >= limits.max] = limits.max
    return Options(_TO_INTEGER, 0, torch.arange(len(values)).repeat(2), integers, are_ends=True)


def float_beyond_integer(call: AtenCall) -> Opening | None:
    name = "src" if "src" in call.arguments else "self"
    pairs = zip(tensors_in(call.arguments[name]), call.results, strict=False)
    misfits = [~_fits(source, result.dtype) for source, result in pairs]
    return _unsettled("a float that does not fit an integer type is undefined", name, misfits)


def _fits(source: Tensor, dtype: torch.dtype) -> Tensor:
    if is_inexact(dtype) or dtype == torch.bool or not is_inexact(source.dtype):
        return torch.tensor(True)
    values, limits = source.real.double().trunc(), torch.iinfo(dtype)
    return (values >= limits.min) & (values < float(limits.max) + 1)


def partial_product_overflows(call: AtenCall) -> Opening | None:
    result, factors, dim = call.results[0], call.arguments["self"], call.arguments.get("dim")
    if not result.is_floating_point():
        return None
    reason = "in some order, a partial product overflows"
    exponents = factors.double().abs().log2().nan_to_num(0, 0, 0).clamp(min=0)
    if factors.dtype == torch.float64:  # Nothing wider is at hand to find the exact product with.
        return _unsettled(reason, "self", [exponents.sum(dim, keepdim=True) >= 1024])
    totals = exponents.cumsum(dim) if name_of(call.op) == "cumprod" else exponents.sum(dim)
    overflows = totals.flatten() >= 128  # Any narrower float works in 32 bits.
    positions = overflows.nonzero().flatten()
    # An infinite partial product may then meet a zero, or one that has underflowed.
    values = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0], dtype=result.dtype)
    return _options(
        reason, 0, positions.repeat(len(values)), values.repeat_interleave(len(positions))
    )


def square_overflows(call: AtenCall) -> Opening | None:
    """A norm's statistics may then be infinite, NaN or right, as the order of its sums has it."""
    input = call.arguments["input"]
    largest = torch.finfo(torch.promote_types(input.dtype, torch.float32)).max
    if input.dtype == torch.float16:
        return None
    overflows = input.detach().abs().nan_to_num(0, 0, 0) > largest**0.5
    return _unsettled("the square of an element overflows", "input", [overflows])


def repeated_index(call: AtenCall) -> Opening | None:
    given = call.arguments
    return _two_writes(call, lambda at: at.index_select(given["dim"], given["index"]), "source")


def repeated_flat_index(call: AtenCall) -> Opening | None:
    return _two_writes(call, lambda at: at.take(call.arguments["index"]), "source")


def repeated_indices(call: AtenCall) -> Opening | None:
    return _two_writes(
        call, lambda at: torch.ops.aten.index(at, call.arguments["indices"]), "values"
    )


def repeated_index_in_a_plane(call: AtenCall) -> Opening | None:
    dims, indices = len(call.arguments["output_size"]), call.arguments["indices"]
    return _two_writes(
        call, lambda at: at.flatten(-dims).gather(-1, indices.flatten(-dims)), "self"
    )


def repeated_index_along_dim(call: AtenCall) -> Opening | None:
    given = call.arguments
    if "src" not in given or given.get("reduce") or given["index"].numel() <= 1:
        return None
    used = torch.atleast_1d(given["src"])[tuple(map(slice, given["index"].shape))]
    trimmed = call._replace(arguments={**given, "src": used})
    return _two_writes(trimmed, lambda at: at.gather(given["dim"], given["index"].long()), "src")


def _two_writes(call: AtenCall, read: Callable[[Tensor], Tensor], source: str) -> Options | None:
    """`read` takes from a tensor those elements that the op would write the `source` to."""
    result, values = call.results[0], call.arguments[source].detach()
    if call.arguments.get("accumulate") or values.numel() <= 1 or not result.numel():
        return None
    places = read(torch.arange(result.numel()).view(result.shape))
    if values.numel() != places.numel():
        values = values.reshape(values.shape[-places.ndim :]).expand(places.shape)
    return _options(_TWO_WRITES, 0, places.flatten(), values.flatten())


def _options(reason: str, result: int, positions: Tensor, values: Tensor) -> Options | None:
    """Keeps the elements that have more than one option."""
    is_open = positions.bincount()[positions] > 1
    return Options(reason, result, positions[is_open], values[is_open]) if is_open.any() else None


def _unsettled(reason: str, operand: str, masks: list[Tensor]) -> UnsettledOperand | None:
    return UnsettledOperand(reason, operand, masks) if any(map(torch.any, masks)) else None


def _has_repeats(values: Tensor) -> bool:
    return bool(values.unique().numel() < values.numel())
