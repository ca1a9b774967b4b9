"""Copying, pickling, saving and loading keep a tensor's values, card and sharing."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any

import pytest
import torch

from conformance.api import STANDARD_DTYPES, Device, assert_same
from conformance.suites.device.common import card_of, each_card, sample


def save_and_load(value: Any, **options: Any) -> Any:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


COPIERS: dict[str, Callable[[Any], Any]] = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "save": save_and_load,
}
each_copier = pytest.mark.parametrize("how", COPIERS)


@each_copier
@each_card
def test_copy_stays_on_its_card(device: Device, how: str, card: str) -> None:
    home, x = card_of(device, card), sample(3, 4)
    assert_same(COPIERS[how](x.to(home)), x, on=home)


@each_copier
def test_copy_of_a_view(device: Device, how: str) -> None:
    device.require("eager")
    x = sample(3, 4)
    for view in (lambda t: t.t(), lambda t: t[1:, ::2], lambda t: t[2, 1], lambda t: t[:0]):
        assert_same(COPIERS[how](view(x.to(device.card))), view(x), on=device.card)


@each_copier
def test_copy_of_a_lazy_conjugate(device: Device, how: str) -> None:
    device.require("eager")
    x = sample(3, dtype=torch.complex64)
    assert_same(COPIERS[how](x.to(device.card).conj()), x.conj())
    assert_same(COPIERS[how](x.to(device.card).conj().imag), -x.imag)


@pytest.mark.parametrize("dtype", STANDARD_DTYPES)
def test_dtype_survives(device: Device, dtype: torch.dtype) -> None:
    device.require("eager")
    x = sample(5, dtype=dtype)
    assert_same(copy.deepcopy(x.to(device.card)), x)
    assert_same(save_and_load(x.to(device.card)), x)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "save"])
def test_copy_is_independent(device: Device, how: str) -> None:
    device.require("eager")
    x = sample(4).to(device.card)
    COPIERS[how](x).copy_(torch.zeros(4))
    assert_same(x, sample(4))


@each_copier
def test_copy_of_a_parameter(device: Device, how: str) -> None:
    device.require("eager")
    copied = COPIERS[how](torch.nn.Parameter(sample(4).to(device.card)))
    assert isinstance(copied, torch.nn.Parameter)
    assert copied.requires_grad
    assert_same(copied, sample(4), on=device.card)


def test_deepcopy_keeps_the_gradient_and_attributes(device: Device) -> None:
    device.require("eager")
    x = sample(4).to(device.card).requires_grad_()
    x.grad = (2 * sample(4)).to(device.card)
    vars(x)["note"] = "kept"
    copied = copy.deepcopy(x)
    assert copied.requires_grad
    assert vars(copied)["note"] == "kept"
    assert copied.grad is not None
    assert_same(copied.grad, 2 * sample(4), on=device.card)


@pytest.mark.parametrize("how", ["deepcopy", "save"])
def test_copies_of_two_views_share_as_they_did(device: Device, how: str) -> None:
    device.require("eager")
    x = sample(3, 4).to(device.card)
    whole, row = COPIERS[how]([x, x[1]])
    row.copy_(torch.zeros(4))
    assert_same(whole, sample(3, 4).index_fill(0, torch.tensor(1), 0))


@each_card
def test_map_location(device: Device, card: str) -> None:
    home, x = card_of(device, card), sample(3, 4)
    for origin in ("cpu", device.card):
        for location in (home, torch.device(home), {origin: home}):
            assert_same(save_and_load(x.to(origin), map_location=location), x, on=home)
    assert_same(save_and_load(x.to(home), map_location="cpu"), x, on="cpu")


def test_copies_ignore_the_current_card(device: Device) -> None:
    device.require("current_card")
    x = sample(4)
    with device.module.device(device.other_index):
        for copier in COPIERS.values():
            assert_same(copier(x.to(device.card)), x, on=device.card)
        assert_same(save_and_load(x, map_location=device.type), x, on=device.other_card)
