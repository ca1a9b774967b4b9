"""Scaled dot-product attention: each size across the tile edges, masks, and shared heads."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attention

from conformance.api import Device
from conformance.suites.common.families import FLOATS, each_dtype, float32_for_smoke, standard, tame

pytestmark = [
    pytest.mark.op("nn.functional.scaled_dot_product_attention", "scaled_dot_product_attention"),
    pytest.mark.sweep,
]

SEQUENCES = (1, 2, 8, 9, 31, 33, 64, 65, 127, 129, 257, 1024, 1025, 4097)
SIZES = {
    "batch": (1, 3, 33, 257),
    "heads": (1, 3, 33),
    "queries": SEQUENCES,
    "keys": SEQUENCES,
    "width": (1, 7, 8, 32, 40, 64, 72, 80, 96, 128, 129, 256, 264),
    "value_width": (1, 8, 64, 65),
}


def operands(dtype: torch.dtype, **sizes: int) -> list[torch.Tensor]:
    """Query, key and value. The last key draws much of the attention, so that losing it shows."""
    size = {"batch": 2, "heads": 2, "queries": 5, "keys": 7, "width": 64} | sizes
    shared = size["batch"], size.get("key_heads", size["heads"]), size["keys"]
    query = tame((size["batch"], size["heads"], size["queries"], size["width"]), dtype) / 2
    key = tame((*shared, size["width"]), dtype) / 2
    query[..., 0], key[..., -1, 0] = 2, 3 * size["width"] ** 0.5
    return [query, key, tame((*shared, size.get("value_width", size["width"])), dtype)]


@pytest.mark.parametrize("axis", SIZES)
@each_dtype(*FLOATS)
@standard
def test_each_size(device: Device, axis: str, dtype: torch.dtype) -> None:
    for size in SIZES[axis]:
        small = {"batch": 1, "heads": 1} if size > 1000 else {}
        device.check(attention, *operands(dtype, **{**small, axis: size}))


@each_dtype(*FLOATS)
@standard
def test_decoding(device: Device, dtype: torch.dtype) -> None:
    """A few queries over many keys have kernels of their own, which split the keys."""
    for queries, keys, width in ((1, 1025, 128), (4, 2051, 64), (1, 4099, 96)):
        sizes = {"batch": 1, "heads": 4, "key_heads": 2, "queries": queries, "width": width}
        device.check(attention, *operands(dtype, keys=keys, **sizes), enable_gqa=True)


@each_dtype(*FLOATS)
@float32_for_smoke
def test_causal(device: Device, dtype: torch.dtype) -> None:
    """With unequal lengths, the mask starts from the top left corner."""
    for queries, keys in ((5, 5), (1, 9), (3, 9), (9, 3), (65, 65), (33, 130), (130, 33)):
        device.check(attention, *operands(dtype, queries=queries, keys=keys), is_causal=True)


@each_dtype(*FLOATS)
@float32_for_smoke
def test_masks(device: Device, dtype: torch.dtype) -> None:
    for queries, keys in ((5, 7), (1, 1030), (33, 70)):
        tensors = operands(dtype, queries=queries, keys=keys)
        for shape in (
            (queries, keys),
            (2, 1, 1, keys),
            (1, 2, queries, keys),
            (2, 2, queries, keys),
        ):
            allowed = torch.rand(shape) < 0.5
            allowed[..., : keys // 2], allowed[..., -2] = False, True  # Whole tiles are masked.
            device.check(attention, *tensors, attn_mask=allowed)
            bias = tame(shape, dtype).masked_fill(~allowed, -torch.inf)
            device.check(attention, *tensors, attn_mask=bias)


@each_dtype(*FLOATS)
@standard
def test_a_query_that_may_see_nothing(device: Device, dtype: torch.dtype) -> None:
    """It gives zeros, not NaN."""
    allowed = torch.ones(5, 7, dtype=torch.bool).tril(-1)
    device.check(attention, *operands(dtype), attn_mask=allowed)


@each_dtype(*FLOATS)
@float32_for_smoke
def test_scale_and_shared_heads(device: Device, dtype: torch.dtype) -> None:
    for scale in (0.05, 1.0, 10.0):  # The last overflows any exponential that is taken directly.
        device.check(attention, *operands(dtype), scale=scale)
    for key_heads in (1, 2, 3):
        device.check(attention, *operands(dtype, heads=6, key_heads=key_heads), enable_gqa=True)
    device.check(attention, *(tensor[0] for tensor in operands(dtype)))
    device.check(attention, *(tensor.expand(3, *tensor.shape) for tensor in operands(dtype)))


@each_dtype(*FLOATS)
@float32_for_smoke
def test_gradients(device: Device, dtype: torch.dtype) -> None:
    for queries, keys in ((5, 7), (65, 65), (2, 257)):
        tensors = [
            t.requires_grad_() for t in operands(dtype, queries=queries, keys=keys, width=16)
        ]
        device.check_gradients(attention, *tensors)
        device.check_gradients(attention, *tensors, is_causal=True)
        device.check_gradients(attention, *tensors, attn_mask=tame((queries, keys), dtype))
