"""What a call of a whole function promises. A graph device compiles it, and any other runs it."""

from typing import Any

import pytest
import torch

from conformance.api import STANDARD_DTYPES, Device, assert_same, home_of
from conformance.suites.device.common import sample


def put(device: Device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device.card, copy=True)


def copies(x: torch.Tensor) -> Any:
    return x.clone(), torch.cat([x, x])


@pytest.mark.op("to")
@pytest.mark.parametrize("dtype", STANDARD_DTYPES)
def test_results_come_home_in_their_dtype(device: Device, dtype: torch.dtype) -> None:
    if device.has("eager"):
        pytest.skip("an eager device's copies have cases of their own")
    for shape in ((1,), (2, 3), (3, 67)):
        device.check(copies, sample(*shape, dtype=dtype))


def test_results_keep_their_order_and_their_nesting(device: Device) -> None:
    def function(x: torch.Tensor, y: torch.Tensor) -> Any:
        return y - x, [x + x, x - y]

    x, y = sample(2, 3), sample(2, 3) * 3
    first, (second, third) = device.execute(function, put(device, x), put(device, y))
    for actual, expected in (first, y - x), (second, x + x), (third, x - y):
        assert_same(actual, expected, on=device.card)


def test_a_function_that_reads_its_inputs_leaves_them_alone(device: Device) -> None:
    """A compiler is tempted to reuse the memory of an input that it has finished with."""

    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x + y).mul_(y).add_(x)

    x, y = put(device, sample(4, 33)), put(device, -sample(4, 33))
    assert_same(device.execute(function, x, y), sample(4, 33))
    assert_same(x, sample(4, 33), on=device.card)
    assert_same(y, -sample(4, 33), on=device.card)


def test_a_write_changes_no_other_input(device: Device) -> None:
    """Only a device that promises it must show the write itself to the caller."""

    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x.add_(y) + y

    x, y = put(device, sample(2, 3)), put(device, sample(2, 3) * 2)
    assert_same(device.execute(function, x, y), sample(2, 3) * 5)
    assert_same(y, sample(2, 3) * 2)
    is_shown = device.has("eager") or device.has("graph_in_place")
    is_unchanged = torch.equal(x.cpu(), sample(2, 3))
    assert_same(x, sample(2, 3) if is_unchanged and not is_shown else sample(2, 3) * 3)


def test_a_later_call_leaves_earlier_results_alone(device: Device) -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        return x + x

    results = [device.execute(function, put(device, sample(2, 3) + step)) for step in range(3)]
    for step, result in enumerate(results):
        assert_same(result, (sample(2, 3) + step) * 2)


def test_a_result_does_not_follow_its_input(device: Device) -> None:
    """The caller reuses its buffer, as a data loader does. A cache by address would miss that."""

    def function(x: torch.Tensor) -> torch.Tensor:
        return x.clone().add_(0)

    x = put(device, sample(2, 3))
    first = device.execute(function, x)
    x.copy_(-sample(2, 3))
    assert_same(device.execute(function, x), -sample(2, 3))
    assert_same(first, sample(2, 3))


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_no_value_is_baked_in(device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """Tracers mistake small tensors for constants, above all when they hold 0 or 1."""

    def function(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x * y + y

    x = sample(2, 3, dtype=dtype)
    for value in (0, 1, 5, -3):
        y = torch.full(shape, value, dtype=dtype)
        assert_same(device.execute(function, put(device, x), put(device, y)), x * y + y)


@pytest.mark.parametrize("change", ["longer", "shorter", "transposed", "rank", "dtype"])
def test_a_new_signature_is_compiled_or_refused(device: Device, change: str) -> None:
    """PopTorch refuses one. No device may run the code that it has made for the old one."""

    def function(x: torch.Tensor) -> torch.Tensor:
        return x + x * len(x)

    first = sample(4, 6)
    second = {
        "longer": sample(7, 6),
        "shorter": sample(1, 6),
        "transposed": sample(6, 4),
        "rank": sample(24),
        "dtype": sample(4, 6, dtype=torch.int32),
    }[change]
    assert_same(device.execute(function, put(device, first)), function(first))
    try:
        result = device.execute(function, put(device, second))
    except Exception:
        if device.has("eager") or device.has("graph_reuse"):
            raise
    else:
        assert_same(result, function(second))
    assert_same(device.execute(function, put(device, first)), function(first))


@pytest.mark.parametrize("op", ["rand_like", "randn_like"])
def test_a_seed_repeats_the_draws_of_a_function(device: Device, op: str) -> None:
    draw = getattr(torch, op)

    def function(x: torch.Tensor) -> Any:
        return draw(x), draw(x)

    def draws(seed: int) -> torch.Tensor:
        torch.manual_seed(seed)
        calls = [device.execute(function, put(device, sample(256))) for _ in range(2)]
        assert {home_of(tensor) for call in calls for tensor in call} == {device.card}
        return torch.stack([tensor.cpu() for call in calls for tensor in call])

    draws(1)  # Compiling may draw numbers too.
    first = draws(7)
    assert len(first.unique(dim=0)) == 4, "two draws gave the same values, with no seed between"
    assert_same(draws(7), first)
    assert not torch.equal(draws(8), first), "two seeds gave the same values"
