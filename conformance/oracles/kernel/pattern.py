"""Says what the wrong values of a result look like, since that points to the bug's cause."""

import torch

from conformance.oracles.kernel.snapshot import Snapshot, errors_and_sizes, on_the_cpu
from conformance.torchapi.dtypes import is_inexact

_MOSTLY = 0.9  # The share of the wrong elements that a pattern must fit.
_MINOR = 1 / 16  # Of the largest error. Smaller ones are taken for rounding.


def pattern_of(call: Snapshot, key: str | int) -> str:
    """Describes one output. It quotes no element's value, since those may be a customer's."""
    actual = call.outputs[key][0]
    reference = on_the_cpu(call, in_float64=is_inexact(actual.dtype))[key][0]
    return pattern_between(actual, reference)


def pattern_between(actual: torch.Tensor, reference: torch.Tensor) -> str:
    actual, reference = (_as_real(each) for each in (actual, reference.reshape(actual.shape)))
    error, size = errors_and_sizes(actual, reference)
    roundoff = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    actual, reference = actual.double(), reference.double()
    if (is_special := error.isinf() & ~actual.isfinite()).any():
        what = "NaN" if actual[is_special].isnan().any() else "infinite"
        return f"{what}: {_how_many(is_special)} {what}, and should not be{_where(is_special)}"
    scaled = error / (size + size.mean())
    is_wrong = scaled > min(float(scaled.max()) * _MINOR, 64 * roundoff)
    if not is_wrong.any():
        return "a zero has the wrong sign"
    found, right = actual[is_wrong], reference[is_wrong]
    if _mostly(found == 0):
        return f"zeros: {_how_many(is_wrong)} zero, and should not be{_where(is_wrong)}"
    if _are_reordered(found, right):
        return f"a wrong layout: the values are right, but {_how_many(is_wrong)} in the wrong place"
    where = _where(is_wrong)
    factor, shift = (found / right).nanmedian(), (found - right).nanmedian()
    if len(found) > 1 and _mostly((found - factor * right).abs() < (found - right).abs() / 2):
        share = _how_many(is_wrong) if where else "the elements are"
        return f"scaled: {share} {_to_its_error(float(factor))} times the right value{where}"
    if len(found) > 1 and _mostly((found - right - shift).abs() < shift.abs() / 2):
        return f"shifted: {_how_many(is_wrong)} off by about {float(shift):.2g}{where}"
    typical = float(((found - right).abs() / size[is_wrong]).median())
    label = "one tail" if "the last" in where else "scattered" if not where else "one region"
    return f"{label}: {_how_many(is_wrong)} off, typically by {100 * typical:.2g}%{where}"


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real if real.ndim else real.unsqueeze(0)


def _mostly(fits: torch.Tensor) -> bool:
    return bool(fits.double().mean() >= _MOSTLY)


def _are_reordered(found: torch.Tensor, right: torch.Tensor) -> bool:
    """Sorting brings any two sets of like values nearer, but only the same set this near."""
    apart = (found.sort().values - right.sort().values).abs().mean()
    return len(found) > 1 and bool(apart < (found - right).abs().mean() / 200)


def _to_its_error(factor: float) -> str:
    """Writes a factor with two digits of its distance from 1."""
    return f"{1 + float(f'{factor - 1:.2g}'):.12g}"


def _how_many(is_wrong: torch.Tensor) -> str:
    count = int(is_wrong.sum())
    return f"{count:,} of {is_wrong.numel():,} elements {'is' if count == 1 else 'are'}"


def _where(is_wrong: torch.Tensor) -> str:
    """Says ", all in the last 3 of 1,027 along dimension 1", or "" if they lie all over."""
    for dim, size in reversed(list(enumerate(is_wrong.shape))):
        indices = is_wrong.movedim(dim, 0).reshape(size, -1).any(1).nonzero()
        first, last = int(indices[0]), int(indices[-1])
        if last - first + 1 <= size / 2:
            if last == size - 1:
                return f", all in the last {size - first:,} of {size:,} along dimension {dim}"
            return f", all from {first:,} to {last:,} of {size:,} along dimension {dim}"
    return ""
