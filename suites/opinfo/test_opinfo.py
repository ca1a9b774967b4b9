"""Puts OpInfo's samples through `check`, which adds the layouts, forms and special values."""

import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pytest
import torch

from conformance.api import Device, InvalidCall, is_asked_for
from conformance.suites.common.canonical import CANONICAL
from conformance.suites.common.families import first_result
from conformance.suites.opinfo.database import Entry, Sample, entries
from conformance.suites.opinfo.exceptions import LEFT_OUT, NO_UNIQUE_GRADIENT, for_any_device
from conformance.suites.pairwise.cases import op_of
from conformance.suites.pairwise.draw import RECIPES

pytestmark = pytest.mark.sweep

MOST_SAMPLES = 24  # Some entries have a thousand, which differ little. Exhaustive runs them all.
FEW_SAMPLES = 8
MOST_ELEMENTS = 2**16  # Large inputs are the families' business.
STANDARD = {
    "test_samples": {
        *(torch.bool, torch.uint8, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    },
    "test_gradients": {torch.float32, torch.bfloat16},
}

_OPS_WITH_A_RECIPE = set(map(op_of, RECIPES))

TAKES_INDICES = {
    *("__getitem__", "index_fill", "index_reduce", "put", "scatter_reduce", "take_along_dim"),
    *("cross_entropy", "embedding", "embedding_bag", "multi_margin_loss", "nll_loss"),
}


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test, cases = metafunc.function.__name__, []
    for entry in entries().values():
        aliases = entry.name, *entry.aliases
        if not is_asked_for(metafunc.config, *aliases):
            continue
        op = pytest.mark.op(*aliases)
        for values, level in _cases_of(test, entry):
            if is_asked_for(metafunc.config, *aliases, level=level):
                marks = [op, pytest.mark.level(level)]
                cases.append(pytest.param(entry.variant, *values, marks=marks))
    names = [name for name in ("op", "dtype") if name in metafunc.fixturenames]
    metafunc.parametrize(names, cases)


def _cases_of(test: str, entry: Entry) -> Iterator[tuple[tuple[torch.dtype, ...], Any]]:
    if _why_left_out(entry):
        if test == "test_left_out":
            yield (), "smoke"
    elif test == "test_invalid_calls":
        if entry.has_invalid_calls:
            yield (), "standard"
    elif test == "test_index_out_of_range":
        if entry.name.removeprefix("nn.functional.") in TAKES_INDICES:
            yield (), "standard"
    elif test == "test_extremes":
        # A recipe's op has such a case already. It also reaches the norms' own kernels, which
        # count on it to keep empty tensors from them.
        if entry.name not in _OPS_WITH_A_RECIPE and entry.function is not first_result:
            yield (_main_dtype(entry),), "standard"
    elif test != "test_left_out":
        if test == "test_gradients" and entry.name in NO_UNIQUE_GRADIENT:
            return
        dtypes = entry.gradient_dtypes if test == "test_gradients" else entry.dtypes
        for dtype in dtypes:
            level = "standard" if dtype in STANDARD.get(test, ()) else "exhaustive"
            yield (
                (dtype,),
                "smoke" if level == "standard" and dtype == _main_dtype(entry) else level,
            )


def _why_left_out(entry: Entry) -> str:
    no_kernel = "" if entry.dtypes else "the CPU has no kernel for it in a standard dtype"
    return LEFT_OUT.get(entry.variant, no_kernel)


def _main_dtype(entry: Entry) -> torch.dtype:
    usual = (torch.float32, torch.int64, torch.complex64, *entry.dtypes)
    return next(dtype for dtype in usual if dtype in entry.dtypes)


def _usable(entry: Entry, samples: list[Sample], most: int | None = MOST_SAMPLES) -> list[Sample]:
    usable = list(filter(None, (for_any_device(entry.name, sample) for sample in samples)))
    if not usable:
        pytest.skip("OpInfo has no sample of it that a script could hold")
    if most is None:
        return usable
    usable = [sample for sample in usable if _size(sample) <= MOST_ELEMENTS] or usable[:1]
    if len(usable) <= most:
        return usable
    return [usable[at] for at in sorted(random.Random(0).sample(range(len(usable)), most))]


def _share_of(entry: Entry, dtype: torch.dtype, samples: list[Sample]) -> list[Sample]:
    """The main dtype gets all. The others share them out, since few samples differ by dtype."""
    if dtype == _main_dtype(entry) or len(samples) <= FEW_SAMPLES:
        return samples
    shares = -(-len(samples) // FEW_SAMPLES)
    return samples[entry.dtypes.index(dtype) % shares :: shares]


def _size(sample: Sample) -> int:
    return sum(arg.numel() for arg in sample.args if torch.is_tensor(arg))


def _check_each(device: Device, entry: Entry, samples: list[Sample]) -> None:
    for args, kwargs in samples:
        with suppress(InvalidCall):  # Not every sample is valid in every dtype.
            device.check(entry.function, *args, canonical=CANONICAL.get(entry.name), **kwargs)


def test_samples(device: Device, op: str, dtype: torch.dtype) -> None:
    entry = entries()[op]
    _check_each(device, entry, _share_of(entry, dtype, _usable(entry, entry.samples(dtype))))


def test_every_sample(device: Device, op: str, dtype: torch.dtype) -> None:
    entry = entries()[op]
    _check_each(device, entry, _usable(entry, entry.samples(dtype, further=True), most=None))


def test_gradients(device: Device, op: str, dtype: torch.dtype) -> None:
    entry = entries()[op]
    samples = _usable(entry, entry.samples(dtype, requires_grad=True), MOST_SAMPLES // 2)
    for args, kwargs in _share_of(entry, dtype, samples):
        with suppress(InvalidCall):
            device.check_gradients(entry.function, *args, **kwargs)


@pytest.mark.extremes
def test_extremes(device: Device, op: str, dtype: torch.dtype) -> None:
    entry = entries()[op]
    _check_each(device, entry, _fullest(_usable(entry, entry.samples(dtype)), 3))
    if dtype in entry.gradient_dtypes and entry.name not in NO_UNIQUE_GRADIENT:
        for args, kwargs in _fullest(_usable(entry, entry.samples(dtype, requires_grad=True)), 2):
            with suppress(InvalidCall):
                device.check_gradients(entry.function, *args, **kwargs)


def _fullest(samples: list[Sample], count: int) -> list[Sample]:
    """Picks those whose tensors have the most dimensions with several elements."""

    def dimensions(sample: Sample) -> int:
        tensors = filter(torch.is_tensor, sample.args)
        return sum(size > 1 for each in tensors if each.numel() for size in each.shape)

    return sorted(samples, key=dimensions, reverse=True)[:count]


def test_invalid_calls(device: Device, op: str) -> None:
    entry = entries()[op]
    invalid = [call for call in _usable(entry, entry.invalid_calls()) if _is_invalid(entry, call)]
    if not invalid:
        pytest.skip("its invalid calls need overlapping memory, or a dtype that the CPU lacks")
    _check_each(device, entry, _usable(entry, entry.samples(_main_dtype(entry)), most=1))
    for args, kwargs in invalid:
        device.check_raises(entry.function, *args, **kwargs)


def test_index_out_of_range(device: Device, op: str) -> None:
    def spoiled(index: int, tensor: torch.Tensor) -> torch.Tensor:
        is_index = tensor.dtype == torch.int64 and tensor.numel()
        return tensor.put(torch.tensor(-1), torch.tensor(index)) if is_index else tensor

    entry = entries()[op]
    for sample in _usable(entry, entry.samples(torch.float32), most=12):
        _check_each(device, entry, [sample])
        for index in (1000, -1000):
            call = Sample(_map_tensors(partial(spoiled, index), sample.args), sample.kwargs)
            if _is_invalid(entry, call):
                device.check_raises(entry.function, *call.args, **call.kwargs)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if torch.is_tensor(value) else value


def _is_invalid(entry: Entry, call: Sample) -> bool:
    """Even with fresh tensors, which is how a device gets them, and not just on the CPU."""
    fresh = partial(_map_tensors, lambda tensor: tensor.contiguous().clone())
    try:
        entry.function(*fresh(call.args), **{k: fresh(v) for k, v in call.kwargs.items()})
    except Exception as error:
        return not isinstance(error, NotImplementedError) and "not implemented" not in str(error)
    return False


def test_left_out(op: str) -> None:
    pytest.skip(_why_left_out(entries()[op]))
