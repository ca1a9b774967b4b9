"""Makes, on the CPU, the sizes, shapes and values where kernels go wrong."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from conformance.torchapi.dtypes import (
    FLOAT_DTYPES,
    Array,
    format_of,
    from_bytes,
    from_numbers,
    is_inexact,
    numbers,
    numpy_dtype,
    part_of,
    raw_bytes,
)

# Just below, at and above each power of two, and some that are near none.
SIZES = tuple(
    sorted({2**power + step for power in range(18) for step in (-1, 0, 1)} | {100, 1000, 50_000})
)
SHAPES: tuple[tuple[int, ...], ...] = (
    (),
    (0,),
    (1,),
    (7,),
    (0, 3),
    (3, 0),
    (1, 5),
    (5, 1),
    (4, 4),
    (33, 65),
    (4, 3, 1),
    (2, 0, 3),
    (2, 3, 4),
    (2, 3, 4, 5),
    (2, 3, 2, 2, 3),
    (2, 1, 2, 1, 2, 1, 2, 3),
)

# Where some integer dtype ends, or some float dtype stops holding every integer.
_POWERS = (7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
_WHOLE = (0, 1, 2, 3, 42, 200, 300, 70_000, *(2**p + s for p in _POWERS for s in (-1, 0, 1)))
# Each is just past a tie of a narrower float, by less than float32 or float64 can see.
_PAST_A_TIE = (2**24 + 2**16 + 1, 2**24 + 3, 2**60 + 2**36 + 1, 1 + 2**-11 + 2**-30)
_FRACTIONS = (0.1, 0.25, 0.5, 0.99999, 1.5, 2.5, 3.14, 42.8, 127.5, 255.5, 448, 480, 65519, 65520)


def edge_values(dtype: torch.dtype) -> torch.Tensor:
    """Gives every special value of the dtype, and its nearest to the limits of each other dtype."""
    if dtype == torch.bool:
        return torch.tensor([False, True, True, False, False, True])
    if not is_inexact(dtype):
        limits = torch.iinfo(dtype)
        signed = {sign * int(value) for value in _WHOLE + _PAST_A_TIE for sign in (1, -1)}
        return torch.tensor(sorted(v for v in signed if limits.min <= v <= limits.max), dtype=dtype)
    sizes = [*_WHOLE, *_PAST_A_TIE, *_FRACTIONS, math.inf]
    for other in map(format_of, (dtype, *FLOAT_DTYPES)):
        least = other.smallest_normal * other.roundoff * 2
        sizes += [other.largest, other.smallest_normal, other.smallest_normal - least, least]
        sizes += [least / 2, least * 0.75]
    held = np.unique(format_of(dtype).round(np.array(sizes, np.float64)))
    values = np.concatenate([-held[::-1], held, [np.nan]])
    if dtype in FLOAT_DTYPES:
        return torch.cat([from_numbers(values, dtype, values.shape), _odd_nans(dtype)])
    if not dtype.is_complex:
        return from_numbers(values, dtype, values.shape)
    pairs = np.stack([values, np.roll(values, 7)], axis=1)
    pairs = np.concatenate([pairs, [[0, 0], [0, 1], [1, 0], [0, np.nan], [-0.0, -0.0]]])
    return from_numbers(pairs, dtype, (len(pairs),))


def _odd_nans(dtype: torch.dtype) -> torch.Tensor:
    """Makes the least and greatest NaN of each sign, which rounding by bits turns to numbers."""
    unsigned, sign = f"u{dtype.itemsize}", 1 << (8 * dtype.itemsize - 1)
    infinity = int(raw_bytes(torch.tensor([math.inf], dtype=dtype)).view(unsigned)[0])
    bits = [infinity + 1, sign - 1, sign + infinity + 1, 2 * sign - 1]
    return from_bytes(np.array(bits, unsigned), dtype, (4,))


def every_value(dtype: torch.dtype) -> torch.Tensor:
    """Gives each bit pattern of an 8- or 16-bit dtype."""
    count = 256**dtype.itemsize
    return from_bytes(np.arange(count).astype(f"u{dtype.itemsize}"), dtype, (count,))


def neighbours(values: torch.Tensor) -> torch.Tensor:
    """Gives the values, with the next below and above each. Those that overflow are left out."""
    if values.is_floating_point():
        bits = raw_bytes(values).view(f"u{values.dtype.itemsize}")
        three = np.concatenate([bits - 1, bits, bits + 1])
        around = from_bytes(three, values.dtype, three.shape)
        return around[torch.from_numpy(np.isfinite(numbers(around)))]
    limits, flat = torch.iinfo(values.dtype), values.flatten()
    return torch.cat([flat[flat > limits.min] - 1, flat, flat[flat < limits.max] + 1])


def rounding_ties(source: torch.dtype, target: torch.dtype) -> torch.Tensor:
    """Gives each value halfway between two of a narrow float dtype, with both its neighbours."""
    values = numbers(every_value(target))
    held = np.unique(np.abs(values[np.isfinite(values)]))
    ties = held + format_of(target).spacing(held) * (held > 0) / 2
    ties[0] = held[1] / 2
    return neighbours(from_numbers(np.concatenate([ties, -ties]), source, (2 * ties.size,)))


def random_tensor(
    shape: int | tuple[int, ...], dtype: torch.dtype, low: float = -100, high: float = 100
) -> torch.Tensor:
    """Draws evenly from `low` to `high`, as far as the dtype reaches. Each case has its seed."""
    shape = (shape,) if isinstance(shape, int) else shape
    count = math.prod(shape) * (1 + dtype.is_complex)
    if is_inexact(dtype):
        values = torch.rand(count, dtype=torch.float64).mul_(high - low).add_(low)
    else:
        least, most = _whole_range(dtype, low, high)
        values = torch.randint(least, most + 1, (count,))
    return from_numbers(values.numpy(), dtype, shape)


def _whole_range(dtype: torch.dtype, low: float | None, high: float | None) -> tuple[int, int]:
    least, most = 0, 1
    if dtype != torch.bool:
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return (
        least if low is None else max(least, math.ceil(low)),
        most if high is None else min(most, math.floor(high)),
    )


def tensors(
    dtypes: torch.dtype | Sequence[torch.dtype],
    *,
    ndim: int | None = None,
    min_size: int = 0,
    min_value: float | None = None,
    max_value: float | None = None,
) -> st.SearchStrategy[torch.Tensor]:
    """Makes a Hypothesis strategy for small tensors. Unbounded floats include NaN and infinity."""
    shapes = array_shapes(
        min_dims=ndim or 0,
        max_dims=4 if ndim is None else ndim,
        min_side=min_size,
        max_side=40 if ndim == 1 else 5,
    )

    def strategy_for(dtype: torch.dtype) -> st.SearchStrategy[torch.Tensor]:
        def build(values: Array) -> torch.Tensor:
            return from_numbers(values, dtype, values.shape[: values.ndim - dtype.is_complex])

        held: np.dtype[np.generic] = np.dtype(np.float64)
        elements: st.SearchStrategy[float]
        if not is_inexact(dtype):
            held = numpy_dtype(dtype)
            elements = st.integers(*_whole_range(dtype, min_value, max_value))
        elif min_value is None and max_value is None:
            width = {torch.float64: 64, torch.float16: 16}.get(part_of(dtype), 32)
            elements = st.floats(width=width)  # type: ignore[arg-type]
        else:
            elements = st.floats(min_value, max_value, allow_nan=False)
        with_parts = shapes.map(lambda shape: (*shape, 2) if dtype.is_complex else shape)
        return arrays(held, with_parts, elements=elements).map(build)

    return st.one_of(*map(strategy_for, [dtypes] if isinstance(dtypes, torch.dtype) else dtypes))
