"""Measures how far a case's float results lie from the exact ones, whether or not they pass."""

from collections import defaultdict

import numpy as np

from conformance.engine.trial import Trial
from conformance.formats.results import Accuracy
from conformance.oracles.expected import Expected, ExpectedTensor
from conformance.torchapi.dtypes import Array, format_of, name_of, numbers

_MOST_SAMPLED = 255  # Elements of one result. So a large call does not outweigh the others.


class AccuracyMeter:
    """Gathers the errors of one case's trials, by op and by the dtype of the result."""

    def __init__(self) -> None:
        self._measured: dict[tuple[str, bool, str], list[tuple[float, float, Array]]]
        self._measured = defaultdict(list)

    def add(self, trial: Trial) -> None:
        judgement, call = trial.judgement, trial.call
        # Most variations give the bits of the one before, and so share its judgement.
        if judgement is call.memo.get(AccuracyMeter) or not isinstance(
            judgement.expected, Expected
        ):
            return
        call.memo[AccuracyMeter] = judgement
        for output, part in zip(trial.seen.outputs, judgement.expected.on_device, strict=False):
            is_comparable = part.exact and (output.dtype, output.shape) == (part.dtype, part.shape)
            if is_comparable and (errors := errors_in_ulp(numbers(output.on_host), part)):
                self._measured[call.op, call.is_gradient, name_of(part.dtype)].append(errors)

    @property
    def figures(self) -> list[Accuracy]:
        found = []
        for (op, is_gradient, dtype), results in sorted(self._measured.items()):
            worst, bound, _ = max(results, key=lambda each: each[:2])
            sample = np.sort(np.concatenate([each[2] for each in results]))
            found.append(
                Accuracy(
                    op=op,
                    dtype=dtype,
                    is_gradient=is_gradient,
                    worst=_three_digits(worst),
                    typical=_three_digits(sample[sample.size // 2]),
                    bound=_three_digits(bound),
                    samples=sample.size,
                )
            )
        return found


def errors_in_ulp(actual: Array, expected: ExpectedTensor) -> tuple[float, float, Array] | None:
    """Gives the worst error, the bound on that element, and a sample of all the errors.

    It gives None if no element has an error to measure. That takes a finite result, and an exact
    one that is a normal number, the only right answer, and more than rounding could make of zero.
    """
    assert expected.exact
    exact, bounds, stored = expected.exact.values, expected.values, format_of(expected.dtype)
    if actual.size != exact.size:
        return None
    with np.errstate(all="ignore"):
        sizes, errors = np.abs(exact), np.abs(actual - exact)
        if expected.dtype.is_complex:  # Either part may err by as much as the larger.
            sizes = np.maximum(sizes[::2], sizes[1::2]).repeat(2)
        counted = (sizes >= stored.smallest_normal) & (sizes <= stored.largest)
        counted &= np.isfinite(errors) & (bounds.high - bounds.low < sizes)
        if bounds.others:
            counted &= ~bounds.has_others()
        if not (positions := counted.nonzero()[0]).size:
            return None
        if positions.size < exact.size:
            sizes, errors = sizes[positions], errors[positions]
        step = -(-positions.size // _MOST_SAMPLED)
        if expected.exact.may_cancel:
            # A sum near zero errs as much as its neighbours, which is any number of its own ulp.
            sample = np.sort(sizes[::step])
            sizes = np.maximum(sizes, sample[sample.size // 2])
        ulp = stored.spacing(sizes)
        errors = np.minimum(errors / ulp, Accuracy.MOST)
        worst = errors.argmax()
        at = positions[worst]
        bound = max(bounds.high[at] - exact[at], exact[at] - bounds.low[at]) / ulp[worst]
    return float(errors[worst]), min(float(bound), Accuracy.MOST), errors[::step].copy()


def _three_digits(number: float) -> float:
    return float(f"{number:.3g}")
