"""Modules move whole, and gradients flow back across a move."""

import copy

import torch

from conformance.api import Device, assert_same
from conformance.suites.device.common import card_of, each_card, sample


def small_model() -> torch.nn.Linear:
    """With small whole weights, so that its arithmetic is exact in any precision."""
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": sample(2, 3), "bias": sample(2)})
    model.register_buffer("steps", sample(2, dtype=torch.int32))
    return model


def assert_model_on(model: torch.nn.Module, card: str) -> None:
    __tracebackhide__ = True
    for name, expected in small_model().state_dict().items():
        assert_same(model.state_dict()[name], expected, on=card)
    assert all(isinstance(p, torch.nn.Parameter) and p.requires_grad for p in model.parameters())


@each_card
def test_module_moves(device: Device, card: str) -> None:
    home = card_of(device, card)
    model = small_model().to(home)
    assert_model_on(model, home)
    assert_model_on(copy.deepcopy(model), home)
    assert_model_on(model.cpu(), "cpu")


@each_card
def test_named_method_moves_a_module(device: Device, card: str) -> None:
    device.require("named_method")
    home = card_of(device, card)
    assert_model_on(getattr(small_model(), device.type)(torch.device(home).index), home)


def test_module_cast_spares_integers(device: Device) -> None:
    device.require("eager")
    state = small_model().to(device.card, torch.float16).state_dict()
    assert_same(state["weight"], sample(2, 3).half(), on=device.card)
    assert_same(state["steps"], sample(2, dtype=torch.int32), on=device.card)


def test_tied_weights_stay_tied(device: Device) -> None:
    device.require("eager")
    first, second = small_model(), small_model()
    second.weight = first.weight
    torch.nn.Sequential(first, second).to(device.card)
    with torch.no_grad():
        first.weight.copy_(torch.zeros(2, 3))
    assert_same(second.weight, torch.zeros(2, 3), on=device.card)


@each_card
def test_state_dict_loads_in_place(device: Device, card: str) -> None:
    home = card_of(device, card)
    model = small_model().to(home)
    model.load_state_dict({name: 2 * t for name, t in small_model().state_dict().items()})
    assert_same(model.weight, 2 * sample(2, 3), on=home)
    on_host = small_model()
    on_host.load_state_dict(model.state_dict())
    assert_same(on_host.weight, 2 * sample(2, 3), on="cpu")


@each_card
def test_a_training_step(device: Device, card: str) -> None:
    home = card_of(device, card)
    actual, expected = small_model().to(home), small_model()
    for model, x in ((actual, sample(2, 3).to(home)), (expected, sample(2, 3))):
        model(x).sum().backward()
    for ours, theirs in zip(actual.parameters(), expected.parameters(), strict=True):
        assert ours.grad is not None and theirs.grad is not None
        assert_same(ours.grad, theirs.grad, on=home)


@each_card
def test_gradient_returns_to_its_leaf(device: Device, card: str) -> None:
    home = card_of(device, card)
    for start, end in (("cpu", home), (home, "cpu"), (device.card, home), (home, device.card)):
        for dtype in (torch.float32, torch.float16):
            leaf = sample(2, 3).to(start).requires_grad_()
            for _ in range(2):  # The second pass accumulates.
                (leaf.to(end, dtype).t() * sample(3, 2, dtype=dtype).to(end)).sum().backward()
            assert leaf.grad is not None
            assert_same(leaf.grad, 2 * sample(3, 2).t(), on=start)


def test_a_move_obeys_the_grad_mode(device: Device) -> None:
    device.require("eager", "own_memory")
    leaf = sample(3).requires_grad_()
    assert leaf.to(device.card).requires_grad
    assert not leaf.to(device.card).is_leaf
    assert not leaf.to(device.card, torch.int32).requires_grad
    with torch.no_grad():
        assert not leaf.to(device.card).requires_grad
    with torch.inference_mode():
        assert_same(sample(3).to(device.card)[1:], sample(3)[1:], on=device.card)
