"""A view reads, and writes, exactly the elements of its base that it would on the CPU."""

from collections.abc import Callable
from contextlib import suppress

import pytest
import torch

from conformance.api import STANDARD_DTYPES, Device, assert_same, edge_values
from conformance.suites.device.common import sample

Step = Callable[..., torch.Tensor]

VIEWS: dict[str, Step] = {
    "row": lambda x: x[2],
    "column": lambda x: x[:, 1],
    "element": lambda x: x[3, 2],
    "head": lambda x: x[:2],
    "run": lambda x: x.view(-1)[3:10],
    "block": lambda x: x[1:4, 2:5],
    "steps": lambda x: x[1::2, ::3],
    "nothing": lambda x: x[2:2],
    "transpose": lambda x: x.t(),
    "permute": lambda x: x.view(5, 2, 3).permute(2, 0, 1)[1:],
    "diagonal": lambda x: x.diagonal(1),
    "view_of_a_view": lambda x: x[1:][1:, 1:].t()[2],
    "as_strided": lambda x: x.as_strided((2, 3), (13, 2), 5),
}
WRITES: dict[str, Step] = {
    "copy_from_host": lambda view, new: view.copy_(new),
    "copy_from_device": lambda view, new: view.copy_(new.to(view.device)),
    "fill_": lambda view, new: view.fill_(1),
    "zero_": lambda view, new: view.zero_(),
}
# One of each width.
WIDTHS = (torch.float32, torch.bool, torch.uint8, torch.float16, torch.int64)


@pytest.mark.parametrize("view", VIEWS)
def test_reading(device: Device, view: str) -> None:
    device.require("eager")
    for dtype in WIDTHS:
        x = sample(5, 6, dtype=dtype)
        actual, expected = VIEWS[view](x.to(device.card)), VIEWS[view](x)
        assert_same(actual, expected, on=device.card)
        assert_same(actual.clone(), expected)
        assert_same(actual.reshape(-1), expected.reshape(-1))
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.level("standard", smoke={"view": ["column", "run"]})
def test_writing(device: Device, view: str, write: str) -> None:
    device.require("eager")
    for dtype in WIDTHS:
        expected = sample(5, 6, dtype=dtype)
        actual = expected.to(device.card, copy=True)
        earlier_view = actual[1:]
        new = VIEWS[view](sample(5, 6, dtype=dtype).flip(0, 1).contiguous()).contiguous()
        for base in (actual, expected):
            WRITES[write](VIEWS[view](base), new)
        assert_same(actual, expected)
        assert_same(earlier_view, expected[1:])


@pytest.mark.parametrize("dtype", STANDARD_DTYPES)
def test_item(device: Device, dtype: torch.dtype) -> None:
    device.require("eager")
    values = edge_values(dtype)
    moved = values.to(device.card)
    items = [moved[at].item() for at in range(len(values))]
    assert type(items[0]) is type(values[0].item())
    assert_same(torch.tensor(items, dtype=dtype), values)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1, 1, 1)])
def test_one_element_is_a_number(device: Device, shape: tuple[int, ...]) -> None:
    device.require("eager")
    # The last is the one that a device without float64 may be unable to print.
    for x in (sample(5, dtype=torch.int32)[3:4], torch.zeros(1), sample(5)[3:4]):
        moved = x.to(device.card).view(shape)
        for number in (torch.Tensor.item, float, int, bool):
            assert number(moved) == number(x)
        assert moved.tolist() == x.view(shape).tolist()
        printed = repr(x.view(shape)).removeprefix("tensor(").partition(",")[0].rstrip(")")
        assert printed in text_of(moved).partition("device=")[0]  # A subclass has its own name.


def text_of(tensor: torch.Tensor) -> str:
    try:
        return repr(tensor)
    except RuntimeError:
        # PyTorch prints floats by way of float64, and hides those calls from any observer. If the
        # same calls raise the same error in the open, the harness can tell what was refused.
        with suppress(Exception):
            tensor.double().min()
        raise


REBINDINGS: dict[str, Callable[..., object]] = {
    "data": lambda x, other: setattr(x, "data", other),
    "set_": lambda x, other: x.set_(other),
    "t_": lambda x, other: x.t_(),
    "unsqueeze_": lambda x, other: x.unsqueeze_(0),
}


@pytest.mark.parametrize("how", REBINDINGS)
def test_rebinding_leaves_earlier_views_alone(device: Device, how: str) -> None:
    device.require("eager")
    x, model = sample(2, 3).to(device.card, copy=True), sample(2, 3)
    earlier = x[1:]
    REBINDINGS[how](x, (-sample(2, 3)).to(device.card))
    REBINDINGS[how](model, -sample(2, 3))
    assert_same(x, model, on=device.card)
    assert_same(earlier, sample(2, 3)[1:])


@pytest.mark.parametrize("alias", ["detach", "data", "view_as", "contiguous"])
def test_an_alias_shares_its_memory(device: Device, alias: str) -> None:
    device.require("eager")
    x = sample(2, 3).to(device.card, copy=True)
    aliases = {"detach": x.detach, "data": lambda: x.data, "view_as": lambda: x.view_as(x)}
    aliases.get(alias, x.contiguous)().copy_(-sample(2, 3))
    assert_same(x, -sample(2, 3))


@pytest.mark.parametrize("source", ["number", "host", "device"])
def test_assignment(device: Device, source: str) -> None:
    device.require("eager")
    for where in (1, (2, 3), (slice(1, None), 1), (..., slice(None, None, 2))):
        expected = sample(5, 6)
        actual = expected.to(device.card, copy=True)
        new = -9 if source == "number" else -expected[where].int()
        expected[where] = new
        actual[where] = torch.as_tensor(new).to(device.card) if source == "device" else new
        assert_same(actual, expected)


def test_copy_within_one_tensor(device: Device) -> None:
    device.require("eager")
    expected = sample(4, 6)
    actual = expected.to(device.card, copy=True)
    for x in (actual, expected):
        x[0].copy_(x[3])
        x[:, 1].copy_(x[:, 4])
        x.copy_(x)
    assert_same(actual, expected)


def test_reinterpreting_the_bits(device: Device) -> None:
    device.require("eager")
    x = sample(3, 4)
    for dtype in (torch.int32, torch.uint8):
        assert_same(x.to(device.card)[1:].view(dtype), x[1:].view(dtype))


def test_parts_of_a_conjugate(device: Device) -> None:
    device.require("eager")
    x = sample(2, 3, dtype=torch.complex64)
    conjugate = x.to(device.card).conj()
    assert_same(conjugate.real, x.real)
    assert_same(conjugate.imag, -x.imag)
    assert_same(conjugate.imag.clone(), -x.imag)
    assert conjugate[1, 1].item() == x[1, 1].conj().item()


def test_resize_keeps_the_values(device: Device) -> None:
    device.require("eager")
    x = sample(6).to(device.card, copy=True)
    assert_same(x.resize_(5000)[:6], sample(6), on=device.card)
    assert_same(x.resize_(2, 2), sample(2, 2))
