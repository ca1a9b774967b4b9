"""Finds the calls whose result PyTorch leaves open, so that no device is held to the CPU's."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from conformance.dtypes import is_inexact

if TYPE_CHECKING:
    from conformance.oracles.reference.tape import Tape

Arguments = Mapping[str, Any]

RANDOM = "the result is random"
_TIES = "the order of ties is free"
_PICKS_AMONG_TIES = {
    *("sort", "topk", "kthvalue", "median", "nanmedian", "mode", "cummax", "cummin"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d", "max_pool2d_with_indices"),
    *("max_pool3d_with_indices", "fractional_max_pool2d", "fractional_max_pool3d"),
}
_MAKES_EMPTY = {"empty", "empty_like", "empty_permuted", "empty_strided"}
_MAKES_EMPTY |= {"new_empty", "new_empty_strided"}
_ROUNDS_TO_INTEGERS = {"linspace", "logspace", "upsample_bicubic2d", "upsample_bilinear2d"}
_ROUNDS_TO_INTEGERS |= {"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}


def choice_in(name: str, given: Arguments, results: list[torch.Tensor]) -> str:
    """What is left open in one ATen call, or ""."""
    if name in ("topk", "_unique", "_unique2") and not given.get("sorted", True):
        return "the order of an unsorted result is free"
    if name in _PICKS_AMONG_TIES and len(results) == 2 and not given.get("stable"):
        return _TIES if _has_repeats(given["self"].double().nan_to_num()) else ""
    if name in _ROUNDS_TO_INTEGERS and not is_inexact(results[0].dtype):
        if name == "linspace" and len(set(results[0].diff().tolist())) <= 1:  # Whole steps.
            return ""
        return "how a computed value becomes an integer is free"
    if name in ("_to_copy", "copy") and _overflows(given.get("src", given["self"]), results[0]):
        return "a float that does not fit an integer type is undefined"
    if name in ("prod", "cumprod") and results[0].is_floating_point() and _may_overflow(given):
        return "in some order, a partial product overflows"
    if not (given.get("accumulate") or given.get("reduce")) and _writes_twice(name, given):
        return "which of two writes to one element wins is free"
    return ""


def left_open(tape: "Tape", *, has_canonical: bool) -> str:
    """Why the tape's results are not unique, or "". A choice that they do not use is harmless."""
    if has_canonical:
        return RANDOM * any(step.choice == RANDOM for step in tape.steps)
    reasons: dict[int, str] = {}
    untouched: set[int] = set()
    for step in tape.steps:
        if step.choice and step.choice != _TIES:
            return step.choice
        if inherited := next(filter(None, map(reasons.get, step.operands)), ""):
            reasons |= dict.fromkeys(step.results, inherited)
        elif step.choice:
            reasons[step.results[1]] = step.choice
        is_alias = step.name == "detach" and step.operands[0] in untouched
        untouched.difference_update(step.operands)
        if (is_alias or step.name in _MAKES_EMPTY) and tape.tensors[step.results[0]].numel():
            untouched.add(step.results[0])
    reasons |= dict.fromkeys(untouched, "the result is uninitialised")
    return next(filter(None, map(reasons.get, tape.results)), "")


def _has_repeats(values: torch.Tensor) -> bool:
    return bool(values.unique().numel() < values.numel())


def _overflows(source: Any, result: torch.Tensor) -> bool:
    is_integer = not is_inexact(result.dtype) and result.dtype != torch.bool
    if not (is_integer and torch.is_tensor(source) and is_inexact(source.dtype)):
        return False
    values, limits = source.real.double(), torch.iinfo(result.dtype)
    return not bool(((values >= limits.min) & (values < float(limits.max) + 1)).all())


def _may_overflow(given: Arguments) -> bool:
    logs = given["self"].double().abs().log2().nan_to_num(0, 0, 0).clamp(min=0)
    most = 1024 if given["self"].dtype == torch.float64 else 128
    return bool((logs.sum(given.get("dim")) >= most).any())


def _writes_twice(name: str, given: Arguments) -> bool:
    if name in ("index_copy", "put"):
        size = given["self"].numel() if name == "put" else 2**62
        return _has_repeats(given["index"] % max(size, 1))
    if name in ("max_unpool2d", "max_unpool3d"):
        planes = given["indices"].flatten(-int(name[-2])).sort().values
        return bool((planes.diff() == 0).any())
    if name == "scatter" and "src" in given:
        index = given["index"]
        return index.numel() > 1 and bool(
            (index.sort(given["dim"])[0].diff(1, given["dim"]) == 0).any()
        )
    if name == "index_put" and given["values"].numel() > 1:
        places = torch.arange(given["self"].numel()).view(given["self"].shape)
        return _has_repeats(torch.ops.aten.index(places, given["indices"]))
    return False
