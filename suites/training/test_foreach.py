"""Every `_foreach_*` op, on lists that are short, long, mixed, or hold empty tensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, cycle, islice
from typing import Any

import pytest
import torch

from conformance.api import Device, InvalidCall, is_asked_for, random_tensor
from conformance.suites.common.families import standard
from conformance.suites.opinfo.database import Sample
from conformance.suites.training.common import Function, Shape, away_from_zero, requiring_grad
from conformance.torchapi.opinfo import foreach_database

pytestmark = pytest.mark.sweep

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32)
USUAL: tuple[Shape, ...] = ((5, 7), (), (33,))
WITH_EMPTY: tuple[tuple[Shape, ...], ...] = (
    ((3,), (4, 2), (0,)),
    ((0,), (3,), (2, 0), (5,)),
    ((0,), (0, 3)),
)
# CUDA puts at most 110 tensors in one launch, and cuts each into chunks of 2^16 elements.
LONG: tuple[Shape, ...] = tuple((1 + at % 5,) for at in range(113))
ODD_ITEMS: tuple[Shape, ...] = ((0,), (2**16 + 3,), ())

_DOMAINS = {"acos": (-0.9, 0.9), "asin": (-0.9, 0.9), "tan": (-1.2, 1.2)}
_DOMAINS |= dict.fromkeys(("log", "log10", "log1p", "log2", "pow", "rsqrt", "sqrt"), (0.5, 2))


@cache
def families() -> dict[str, str]:
    """Of each op, as "binary" for "_foreach_add"."""
    found = {info.name: family for family, infos in foreach_database().items() for info in infos}
    return found | ({"_foreach_powsum": "reduce"} if hasattr(torch, "_foreach_powsum") else {})


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    ops = [op for op in families() if is_asked_for(metafunc.config, op)]
    if metafunc.function is test_foreach_gradients:
        infos = chain(*foreach_database().values())
        ops = [
            i.name
            for i in infos
            if i.name in ops and i.supports_autograd and hasattr(torch, i.name)
        ]
    metafunc.parametrize("op", ops)


def forms_of(op: str) -> list[Function]:
    """In place first, as optimizers call it."""
    return [getattr(torch, name) for name in (f"{op}_", op) if hasattr(torch, name)]


def samples_of(op: str, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Iterator[Sample]:
    """One for each overload. The tensors of a list take the dtypes by turns."""
    name, family = op.removeprefix("_foreach_"), families()[op]

    def tensor(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        if not dtype.is_floating_point:
            return random_tensor(shape, dtype, 1, 5)
        if name in _DOMAINS:
            return random_tensor(shape, dtype, *_DOMAINS[name])
        return away_from_zero(shape, dtype)

    def tensors(shapes: Sequence[Shape] = shapes) -> list[torch.Tensor]:
        return list(map(tensor, shapes, cycle(dtypes)))

    scalar = 1.25 if dtypes[0].is_floating_point else 3
    # No launch holds a multiple of seven tensors, so one that starts at the first scalar shows.
    scalars = [scalar + at % 7 % 4 for at in range(len(shapes))]
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((), {})]
    if name == "mm":
        rows = [max(shape, default=1) % 7 for shape in shapes]
        yield Sample((tensors([(n, 8) for n in rows]), tensors([(8, n + 1) for n in rows])), {})
        return
    if name == "copy":
        calls = [((tensors(),), {}), (([each.float() for each in tensors()],), {})]
    elif name == "lerp":
        weights = [each / 4 for each in scalars], 0.25, 0.75, tensors()
        calls = [((tensors(), weight), {}) for weight in weights]
    elif name in ("norm", "powsum"):
        calls = [((order,), {}) for order in (2, 1, torch.inf, 0, 3)]
        calls.append(((2,), {"dtype": torch.float32}))
    elif family == "pointwise":
        calls = [((tensors(), tensors(), value), {}) for value in (scalars, -scalar, 1)]
    elif family == "binary":
        calls = [((other,), {}) for other in (scalars, tensors(), scalar, 2)]
        if name in ("add", "sub"):
            calls.append(((tensors(),), {"alpha": -scalar}))
        if name in ("add", "mul", "div"):
            calls.append(((tensor((), dtypes[0]),), {"alpha": scalar} if name == "add" else {}))
    for args, kwargs in calls:
        yield Sample((tensors(), *args), kwargs)
    if name == "pow":
        yield Sample((scalar, tensors()), {})


def check(device: Device, function: Function, sample: Sample) -> None:
    __tracebackhide__ = True
    with suppress(InvalidCall):  # Such as a float result for an integer list, in place.
        device.check(function, *sample.args, **sample.kwargs)


@pytest.mark.level("standard", smoke={"op": ["_foreach_add"], "dtype": [torch.float32]})
@pytest.mark.parametrize("dtype", DTYPES)
def test_foreach(device: Device, op: str, dtype: torch.dtype) -> None:
    if op == "_foreach_mm" and not dtype.is_floating_point:
        pytest.skip("PyTorch has no integer matrix product for accelerators")
    for sample in samples_of(op, USUAL, [dtype]):
        for function in forms_of(op):
            check(device, function, sample)


@standard
def test_foreach_on_odd_lists(device: Device, op: str) -> None:
    forms, wide = forms_of(op), [torch.float32]
    for shapes in WITH_EMPTY:
        for sample, function in zip(samples_of(op, shapes, wide), cycle(forms), strict=False):
            check(device, function, sample)
    for dtypes in ([torch.float32, torch.float16], [torch.bfloat16, torch.float32]):
        for sample, function in zip(samples_of(op, USUAL, dtypes), cycle(forms), strict=False):
            check(device, function, sample)


@standard
@pytest.mark.modes
def test_foreach_on_long_lists(device: Device, op: str) -> None:
    """Each overload gets one, and each odd item comes at the start, the middle and the end."""
    forms, count = forms_of(op), len(list(samples_of(op, USUAL, [torch.float32])))
    for turn in range(max(count, len(ODD_ITEMS))):
        first, middle, last = (ODD_ITEMS[(turn + at) % len(ODD_ITEMS)] for at in range(3))
        shapes = (first, *LONG[:56], middle, *LONG[56:], last)
        samples = samples_of(op, shapes, [torch.bfloat16 if turn == 1 else torch.float32])
        function = forms[-1] if turn == 2 else forms[0]
        check(device, function, next(islice(samples, turn % count, None)))


@standard
def test_foreach_gradients(device: Device, op: str) -> None:
    for args, kwargs in samples_of(op, USUAL[::2], [torch.float32]):
        # PyTorch has no gradient for a lone tensor beside the lists.
        leaves = [requiring_grad(arg) if isinstance(arg, list) else arg for arg in args]
        with suppress(InvalidCall):
            device.check_gradients(getattr(torch, op), *leaves, **kwargs)
