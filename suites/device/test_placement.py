"""Moving tensors, the current card, and what happens when devices are mixed."""

import pytest
import torch

from conformance.api import Device, assert_same, rejected
from conformance.suites.device.common import card_of, each_card, sample


@each_card
def test_to_in_every_form(device: Device, card: str) -> None:
    home, x = card_of(device, card), sample(2, 3)
    assert_same(x.to(home), x, on=home)
    assert_same(x.to(torch.device(home), torch.int32), x.int(), on=home)
    assert_same(x.to(x.int().to(home)), x.int(), on=home)
    assert_same(x.type_as(x.int().to(home)), x.int(), on=home)
    assert_same(x.to(home).to(None, torch.int32), x.int(), on=home)
    assert_same(x.to(home).to(device.card), x, on=device.card)
    assert_same(x.to(home).to(x), x, on="cpu")
    assert_same(x.to(home).cpu(), x, on="cpu")


@each_card
def test_to_copies_only_when_it_must(device: Device, card: str) -> None:
    home = card_of(device, card)
    x = sample(4).to(home)
    assert x.to(home) is x
    assert x.to(x.dtype) is x
    for copy in (x.to(home, copy=True), x.clone(), x.to("cpu", copy=True)):
        copy.copy_(torch.zeros(4))
        assert_same(x, sample(4))


def test_a_moved_tensor_is_independent(device: Device) -> None:
    device.require("eager", "own_memory")
    host = sample(4)
    moved = host.to(device.card)
    host.zero_()
    back = moved.cpu()
    assert_same(moved, sample(4))
    moved.copy_(host)
    assert_same(back, sample(4))
    assert_same(moved, host)


@each_card
def test_named_method(device: Device, card: str) -> None:
    """`Tensor.npu()` and its like."""
    device.require("named_method")
    where, x = torch.device(card_of(device, card)), sample(2, 3)
    move = getattr(x, device.type)
    for spelling in (where.index, where, str(where)):
        assert_same(move(spelling), x, on=str(where))
    for current in ((), (None,), (torch.device(device.type),)):
        assert_same(move(*current), x, on=device.card)
    assert getattr(move(), f"is_{device.type}")
    assert not getattr(x, f"is_{device.type}")


@each_card
def test_device_attribute(device: Device, card: str) -> None:
    device.require("own_memory")
    where = torch.device(card_of(device, card))
    x = sample(2).to(where)
    assert x.device == where == torch.device(x.device) == torch.device(device=str(where))
    assert x.device == torch.device(type=device.type, index=where.index)
    assert x.get_device() == where.index
    assert not x.is_cpu


def test_set_device(device: Device) -> None:
    device.require("current_card", cards=device.cards)
    for index in (*range(device.cards), device.index):
        where = torch.device(device.type, index)
        for spelling in (index, where, str(where)):
            device.module.set_device((index + 1) % device.cards)
            device.module.set_device(spelling)
            assert device.module.current_device() == index
            assert_same(torch.ones(2, device=device.type), torch.ones(2), on=str(where))
            assert_same(torch.ones(2).to(device.type), torch.ones(2), on=str(where))


def test_card_context(device: Device) -> None:
    device.require("current_card")
    before = sample(2).to(device.card)
    with device.module.device(device.other_index):
        assert_same(torch.ones(2, device=device.type), torch.ones(2), on=device.other_card)
        assert_same(before + before, 2 * sample(2), on=device.card)
        assert_same(torch.zeros_like(before), torch.zeros(2), on=device.card)
        with device.module.device(device.index):
            assert device.module.current_device() == device.index
        assert device.module.current_device() == device.other_index
    assert device.module.current_device() == device.index
    with rejected("a raise inside the context"), device.module.device(device.other_index):
        raise KeyError
    assert device.module.current_device() == device.index


def test_work_on_another_card_leaves_the_current_one(device: Device) -> None:
    device.require("current_card")
    x = torch.ones(2, device=device.other_card)
    assert_same((x + x).to(device.card).to(device.other_card), torch.full((2,), 2.0))
    assert device.module.current_device() == device.index


def test_rejects_a_current_card_that_is_not_there(device: Device) -> None:
    device.require("current_card")
    device.module.set_device(device.index)
    with rejected(f"set_device({device.cards})"):
        device.module.set_device(device.cards)
    assert device.module.current_device() == device.index


@pytest.mark.parametrize("op", ["add", "mul", "maximum"])
@pytest.mark.parametrize("other", ["host", "card"])
def test_rejects_mixed_devices(device: Device, op: str, other: str) -> None:
    device.require("eager", "own_memory")
    function, x = getattr(torch, op), sample(3).to(device.card)
    assert_same(function(x, x), function(sample(3), sample(3)))
    # Only a 0-dim tensor on the host is a scalar.
    for shape in [(3,), (1,), ()] if other == "card" else [(3,), (1,)]:
        stranger = sample(*shape).to("cpu" if other == "host" else device.other_card)
        for pair in ((x, stranger), (stranger, x)):
            with rejected(f"{op} of tensors on {pair[0].device} and {pair[1].device}"):
                function(*pair).cpu()


@pytest.mark.parametrize("op", ["add", "mul", "sub"])
@each_card
def test_a_0_dim_cpu_tensor_is_a_scalar(device: Device, op: str, card: str) -> None:
    function, home, x = getattr(torch, op), card_of(device, card), sample(3)
    for scalar in (torch.tensor(2.0), sample(5)[3], torch.tensor(2)):
        assert_same(function(x.to(home), scalar), function(x, scalar), on=home)
        assert_same(function(scalar, x.to(home)), function(scalar, x), on=home)


def test_an_index_may_be_on_the_host(device: Device) -> None:
    device.require("eager")
    x, index = sample(4, 3), torch.tensor([3, 0, 3])
    assert_same(x.to(device.card)[index], x[index], on=device.card)


def test_a_move_can_change_the_memory_format(device: Device) -> None:
    device.require("eager")
    x = sample(2, 3, 4, 5)
    for start in (x, x.to(device.card)):
        last = start.to(device.card, memory_format=torch.channels_last)
        assert_same(last, x, on=device.card)
        for target in (device.card, "cpu"):
            assert_same(last.to(target, memory_format=torch.contiguous_format, copy=True), x)


def test_rejects_numpy_of_a_device_tensor(device: Device) -> None:
    device.require("eager", "own_memory")
    x = sample(3).to(device.card)
    assert x.cpu().numpy().tolist() == [1, 2, 3]
    with rejected("numpy() of a tensor that is not on the CPU"):
        x.numpy()
