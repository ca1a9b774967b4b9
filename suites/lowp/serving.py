"""The sizes and the scales that a served model gives a product, one at a time to stay cheap."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance.api import Product

# Rows and columns end in a ragged tile. The inner size is that of Llama 3 8B's down projection.
SIZES = {"rows": 2051, "inner": 14336, "columns": 4112}
# There are more than a byte can count, and fewer than the 1,024 that CUDA refuses.
EXPERTS = (2, 0, 1, 3) * 65
OPPOSED: list[Any] = [("tiny", "huge"), ("huge", "tiny")]
MAGNITUDES: list[Any] = [*OPPOSED, ("tiny", "tiny"), ("huge", "huge")]


def at_serving_sizes(product: Product) -> Iterator[Product]:
    """Makes each dimension large in turn, while the others stay small."""
    small = replace(product, rows=3, inner=32, columns=16, is_varied=False)
    for name, size in SIZES.items():
        is_cut = product.groups and product.cut == name
        change: dict[str, Any] = {"groups": (3, size, 5)} if is_cut else {name: size}
        yield replace(small, **change)
    if product.groups:
        yield replace(small, groups=EXPERTS)


def with_far_scales(product: Product) -> Iterator[Product]:
    """Powers of two move the scales, so exact values still have one right answer."""
    for magnitudes in MAGNITUDES:
        yield replace(product, magnitudes=magnitudes, is_varied=False)
    for magnitudes in OPPOSED:
        yield replace(product, magnitudes=magnitudes, values="random", is_varied=False)
