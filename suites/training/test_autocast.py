"""Under autocast, an op must give what it gives when its arguments are cast by hand."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any

import pytest
import torch
from torch.nn import functional

from conformance.api import CastPolicy, Device, InvalidCall, is_asked_for, rejected
from conformance.suites.opinfo.database import Sample
from conformance.suites.training.cast_lists import GIVEN_A_DTYPE, calls_of, policies
from conformance.suites.training.common import (
    LOW_DTYPES,
    Function,
    away_from_zero,
    floats_in,
    map_floats,
    require_autocast,
    requiring_grad,
    some_of,
)

pytestmark = pytest.mark.sweep
each_low_dtype = pytest.mark.parametrize("dtype", LOW_DTYPES)

SAMPLES = 3  # Of each op. Other suites see to its values, so a few show its casts.
# `vmap` takes many ops apart before autocast sees them, so `linear` adds its bias in float32.
KEPT_WHOLE = ("atan2", "bmm", "cumsum", "exp", "log", "mm", "rsqrt")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "op" in metafunc.fixturenames:
        ops = KEPT_WHOLE if metafunc.function is test_autocast_in_other_modes else policies()
        metafunc.parametrize("op", [op for op in ops if is_asked_for(metafunc.config, op)])


def under_autocast(
    device: str, dtype: torch.dtype, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(torch.device(device).type, dtype):
        return function(*args, **kwargs)


def cast_by_hand(
    policy: CastPolicy, dtype: torch.dtype, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """The call as autocast to `dtype` must make it. Autocast never casts float64."""
    floats = floats_in((args, kwargs))
    has_float32 = any(tensor.dtype == torch.float32 for tensor in floats)
    if policy == "float32" or (policy == "widest" and has_float32):
        dtype = torch.float32
    if policy != "none":
        args, kwargs = map_floats(
            lambda tensor: tensor if tensor.dtype == torch.float64 else tensor.to(dtype),
            (args, kwargs),
        )
    with torch.autocast(floats[0].device.type, enabled=False):
        return function(*args, **kwargs)


def in_each_mix(sample: Sample, dtype: torch.dtype) -> Iterator[Sample]:
    """With all tensors in float32, all in `dtype`, and then in the two by turns."""
    mixes = [(torch.float32,), (dtype,), (torch.float32, dtype), (dtype, torch.float32)]
    for mix in mixes if len(floats_in(tuple(sample))) > 1 else mixes[:2]:
        turns = cycle(mix)
        yield Sample(*map_floats(lambda t, turns=turns: t.to(next(turns)), tuple(sample)))  # type: ignore[misc]


def telling_calls(op: str) -> list[tuple[Function, Sample]]:
    """Those with the most float tensors first, since they can be mixed in the most ways."""

    def is_telling(sample: Sample) -> bool:
        sizes = [tensor.numel() for tensor in floats_in(tuple(sample))]
        return bool(sizes) and min(sizes) > 0 and 1 < max(sizes) < 2**12

    calls = [call for call in calls_of(op) if is_telling(call[1])]
    fullest = max(calls, key=lambda call: len(floats_in(tuple(call[1]))))
    return [fullest, *some_of([call for call in calls if call is not fullest], SAMPLES - 1)]


def as_autocast_must(
    op: str,
    policy: CastPolicy,
    _: str,
    dtype: torch.dtype,
    function: Function,
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    if policy == "float32" and op in GIVEN_A_DTYPE and args[0].dtype != torch.float64:
        return function(*args, **kw, dtype=torch.float32)
    return cast_by_hand(policy, dtype, function, *args, **kw)


@pytest.mark.level("standard", smoke={"op": ["linear"], "dtype": [torch.float16]})
@each_low_dtype
def test_autocast(device: Device, op: str, dtype: torch.dtype) -> None:
    require_autocast(device, dtype)
    policy = device.cast_policy(op, policies()[op])
    by_hand = partial(as_autocast_must, op, policy)
    under = under_autocast, device.card, dtype
    (function, first), *others = telling_calls(op)
    for args, kwargs in in_each_mix(first, dtype):
        with suppress(InvalidCall):
            # This shows that the device has the op, so that an error below is autocast's.
            control = cast_by_hand, policy, dtype, function, *args
            device.check(*under, *control, reference=without_autocast, **kwargs)
            device.check(*under, function, *args, reference=by_hand, **kwargs)
            leaves = requiring_grad(args)
            device.check_gradients(*under, function, *leaves, reference=by_hand, **kwargs)
    in_float64 = function, Sample(*map_floats(torch.Tensor.double, tuple(first)))
    mixed = [(other, each) for other, sample in others for each in in_each_mix(sample, dtype)]
    for function, (args, kwargs) in [*mixed, in_float64]:
        with suppress(InvalidCall):
            device.check(*under, function, *args, reference=by_hand, **kwargs)


@pytest.mark.modes
@pytest.mark.level("standard")
@each_low_dtype
def test_autocast_in_other_modes(device: Device, op: str, dtype: torch.dtype) -> None:
    require_autocast(device, dtype)
    policy = device.cast_policy(op, policies()[op])
    function, sample = telling_calls(op)[0]
    # The tensors are in a dtype that autocast has to change.
    args, kwargs = list(in_each_mix(sample, dtype))[
        -1 if policy == "widest" else policy == "float32"
    ]
    with suppress(InvalidCall):
        by_hand = partial(as_autocast_must, op, policy)
        device.check(
            under_autocast, device.card, dtype, function, *args, reference=by_hand, **kwargs
        )


def without_autocast(_: str, __: torch.dtype, function: Function, /, *args: Any, **kw: Any) -> Any:
    return function(*args, **kw)


def in_nested_regions(
    dtypes: list[torch.dtype | None], input: torch.Tensor, weight: torch.Tensor
) -> list[torch.Tensor]:
    """A product on the way into each region, and on the way out. None switches autocast off."""
    if not dtypes:
        return []
    with torch.autocast(input.device.type, dtypes[0], enabled=dtypes[0] is not None):
        before = torch.mm(input, weight)
        inside = in_nested_regions(dtypes[1:], input, weight)
        return [before, *inside, torch.mm(input, weight)]


@pytest.mark.op("mm")
@pytest.mark.level("standard")
@each_low_dtype
def test_nested_autocast(device: Device, dtype: torch.dtype) -> None:
    require_autocast(device, dtype)
    policy = device.cast_policy("mm", "lower-precision")

    def by_hand(dtypes: list[torch.dtype | None], *operands: torch.Tensor) -> list[torch.Tensor]:
        regions = [each or torch.float32 for each in (*dtypes, *reversed(dtypes))]
        return [cast_by_hand(policy, each, torch.mm, *operands) for each in regions]

    operands = away_from_zero((3, 4)), away_from_zero((4, 5))
    for dtypes in ([dtype, dtype], [dtype, None], [None, dtype], [dtype, None, dtype]):
        device.check(in_nested_regions, dtypes, *operands, reference=by_hand)
    # Autocast keeps its casts of leaves, and must tell those of one region from another's.
    leaves = requiring_grad(operands)
    device.check_gradients(in_nested_regions, [dtype, None, dtype], *leaves, reference=by_hand)


@pytest.mark.op("mm")
@pytest.mark.level("standard")
def test_autocast_to_two_dtypes(device: Device) -> None:
    for dtype in LOW_DTYPES:
        require_autocast(device, dtype)
    policy = device.cast_policy("mm", "lower-precision")

    def by_hand(dtypes: list[torch.dtype], *operands: torch.Tensor) -> list[torch.Tensor]:
        return [cast_by_hand(policy, d, torch.mm, *operands) for d in (*dtypes, *reversed(dtypes))]

    for dtypes in (list(LOW_DTYPES), list(reversed(LOW_DTYPES))):
        operands = away_from_zero((3, 4)), away_from_zero((4, 5))
        device.check(in_nested_regions, dtypes, *operands, reference=by_hand)


def products_that_are_not_cast(input: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    """Autocast leaves alone a call that writes to a tensor, and one that names its dtype."""
    return [
        torch.mm(input, weight, out=torch.empty_like(input)),
        input.clone().addmm_(input, weight),
        input.clone().exp_(),
        input.sum(1, dtype=input.dtype),
        input.softmax(1, dtype=input.dtype),
    ]


@pytest.mark.op("mm")
@pytest.mark.level("standard")
@each_low_dtype
def test_autocast_spares_out_and_dtype(device: Device, dtype: torch.dtype) -> None:
    require_autocast(device, dtype)
    for given in (torch.float32, dtype):
        operands = away_from_zero((3, 4), given), away_from_zero((4, 4), given)
        call = device.card, dtype, products_that_are_not_cast, *operands
        device.check(under_autocast, *call, reference=without_autocast)


def products_around_updates(
    dtype: torch.dtype, input: torch.Tensor, weight: torch.Tensor
) -> list[torch.Tensor]:
    weight, products = weight.clone().requires_grad_(), []
    for _ in range(2):
        with torch.autocast(input.device.type, dtype):
            products += [torch.mm(input, weight).detach() for _ in range(2)]
        with torch.no_grad():
            weight.neg_()
    return products


@pytest.mark.op("mm")
@pytest.mark.level("standard")
@each_low_dtype
def test_autocast_sees_updated_weights(device: Device, dtype: torch.dtype) -> None:
    require_autocast(device, dtype)
    policy = device.cast_policy("mm", "lower-precision")

    def by_hand(dtype: torch.dtype, input: torch.Tensor, weight: torch.Tensor) -> list[Any]:
        weights = weight, weight, -weight, -weight
        return [cast_by_hand(policy, dtype, torch.mm, input, each) for each in weights]

    operands = away_from_zero((3, 4)), away_from_zero((4, 5))
    device.check(products_around_updates, dtype, *operands, reference=by_hand)


@pytest.mark.op("binary_cross_entropy")
@pytest.mark.level("standard")
@each_low_dtype
def test_autocast_forbids_an_unsafe_loss(device: Device, dtype: torch.dtype) -> None:
    require_autocast(device, dtype)
    operands = torch.rand(8), torch.rand(8)
    policy = device.cast_policy("binary_cross_entropy", "forbidden")
    if policy == "forbidden":
        device.run(functional.binary_cross_entropy, *operands)
        moved = [operand.to(device.card) for operand in operands]
        with torch.autocast(device.type, dtype), rejected("binary_cross_entropy under autocast"):
            functional.binary_cross_entropy(moved[0], moved[1])
    else:
        call = device.card, dtype, functional.binary_cross_entropy, *operands
        device.check(under_autocast, *call, reference=lambda _, *rest: cast_by_hand(policy, *rest))
