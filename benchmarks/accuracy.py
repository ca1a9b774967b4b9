"""The smallest uniform error that a check catches, for eight ops at a small and a large size.

The faulty result is the exact one, too large or too small by one factor everywhere, and then
rounded to the dtype. Both directions must fail. It exits 1 if a figure is over its limit.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from conformance.api import random_tensor
from conformance.engine.judge import Actual, compare
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program.building import ProgramBuilder
from conformance.suites.common.families import exactly_summable
from conformance.torchapi.dtypes import numbers

LIMITS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# From 10% down to a millionth, in steps of a twentieth.
ERRORS = [0.1 / 1.05**step for step in range(237)]

Maker = Callable[[torch.dtype], tuple[Any, ...]]


def random(*arguments: Any, low: float = -2) -> Maker:
    """Each tuple stands for a random tensor of that shape."""
    return lambda dtype: tuple(
        random_tensor(each, dtype, low, 2) if isinstance(each, tuple) else each
        for each in arguments
    )


def long_sum(dtype: torch.dtype) -> tuple[Any, ...]:
    """With the terms that the suites give to their longest sums."""
    return (exactly_summable((2**22,), 0, dtype),)


CALLS: dict[str, tuple[Callable[..., Any], Maker]] = {
    "sum, 256 sums of 16 terms": (torch.sum, random((256, 16), 1, low=0)),
    "sum, one of 2^22 whole numbers": (torch.sum, long_sum),
    "mean, 256 of 16 terms": (torch.mean, random((256, 16), 1, low=0)),
    "mean, 256 of 16,384 terms": (torch.mean, random((256, 16384), 1, low=-1.9)),
    "cumsum, 16 rows of 16": (torch.cumsum, random((16, 16), 1)),
    "cumsum, 4 rows of 65,536": (torch.cumsum, random((4, 65536), 1)),
    "mm, 16 x 16 x 16": (torch.mm, random((16, 16), (16, 16))),
    "mm, 32 x 16,384 x 32": (torch.mm, random((32, 16384), (16384, 32))),
    "softmax, 64 rows of 16": (torch.softmax, random((64, 16), 1)),
    "softmax, 65,536 rows of 4": (torch.softmax, random((65536, 4), 1)),
    "softmax, 4 rows of 8,192": (torch.softmax, random((4, 8192), 1)),
    "conv2d, 3 channels of 10 x 10": (functional.conv2d, random((2, 3, 10, 10), (8, 3, 3, 3))),
    "conv2d, 256 channels of 16 x 16": (
        functional.conv2d,
        random((4, 256, 16, 16), (32, 256, 3, 3)),
    ),
    "conv2d, 3 taps in a batch of 65,536": (
        functional.conv2d,
        random((65536, 1, 1, 4), (4, 1, 1, 3)),
    ),
    "layer_norm, 32 rows of 16": (functional.layer_norm, random((32, 16), [16])),
    "layer_norm, 64 rows of 16,384": (functional.layer_norm, random((64, 16384), [16384])),
    "attention, 16 keys": (
        functional.scaled_dot_product_attention,
        random(*[(2, 2, 16, 16)] * 3),
    ),
    "attention, 1,024 keys": (
        functional.scaled_dot_product_attention,
        random(*[(1, 2, 1024, 64)] * 3),
    ),
}


def smallest_caught(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    """The last of `ERRORS` before the first that passes."""
    call = call_of(function, arguments, {}, "op", ReferenceOracle(), ProgramBuilder())
    stages = [call.expected]
    while stages[-1].looser:
        stages.append(stages[-1].looser())
    exact = function(*(each.double() if torch.is_tensor(each) else each for each in arguments))

    def passes(factor: float) -> bool:
        dtype, shape = stages[0].parts[0].dtype, tuple(exact.shape)
        actual = Actual(dtype, shape, numbers((exact * factor).to(dtype)))
        return any(compare(actual, stage.parts[0]) is None for stage in stages)

    assert passes(1), "the exact result fails"
    first_to_pass = bisect_left(ERRORS, True, key=lambda e: passes(1 + e) or passes(1 - e))
    return ERRORS[first_to_pass - 1] if first_to_pass else float("inf")


def main() -> int:
    torch.manual_seed(0)
    print(f"{'':38}", *(f"{str(dtype).removeprefix('torch.'):>9}" for dtype in LIMITS))
    is_within_limits = True
    for name, (function, make) in CALLS.items():
        caught = {dtype: smallest_caught(function, make(dtype)) for dtype in LIMITS}
        is_within_limits &= all(caught[dtype] <= LIMITS[dtype] for dtype in LIMITS)
        print(f"{name:38}", *(f"{100 * error:8.2g}%" for error in caught.values()), flush=True)
    print(f"{'The limit':38}", *(f"{100 * limit:8.2g}%" for limit in LIMITS.values()))
    return 0 if is_within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
