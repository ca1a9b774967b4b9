"""PyTorch's optimizers, with the options that its own database lists, and steps with them."""

from functools import cache
from typing import Any, NamedTuple

import pytest
import torch

from conformance.api import Device
from conformance.suites.training.common import Shape, away_from_zero
from conformance.torchapi.opinfo import optimizer_database

Options = dict[str, Any]
OptimizerClass = Any

# A matrix, a length that is no multiple of a vector's, and a scalar.
SHAPES: tuple[Shape, ...] = ((4, 6), (19,), ())
_FORMS: dict[str, Options] = {
    "single": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
# The database's rates are so small that a 16-bit parameter would not move.
_LEARNING_RATE = 0.25
# A fused kernel may round a beta to float32 before it takes it from 1. These lose nothing by that.
_BETAS = (0.875, 0.96875)
_OWN_BACKENDS = ("cpu", "cuda", "mps", "xpu")  # The database says which of these have fused forms.


class Optimizer(NamedTuple):
    """One form of one optimizer."""

    name: str  # As "Adam".
    form: str
    info: Any

    @property
    def kind(self) -> OptimizerClass:
        return self.info.optim_cls

    @property
    def op(self) -> str:
        """A fused form is one kernel, which a vendor may declare unsupported."""
        return f"_fused_{self.name.lower()}" if self.form == "fused" else self.name

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((4, 6), (5, 3)) if self.name == "Muon" else SHAPES  # It takes only matrices.

    def every_options(self) -> list[Options]:
        """The plainest come first, and the one with the most options last."""
        form = _FORMS[self.form] if self.info.supported_impls else {}
        betas = {"betas": _BETAS} if self.name in ("Adam", "AdamW") else {}
        found: list[Options] = []
        for listed in self.info.optim_inputs_func(device="cpu"):
            options = {**listed.kwargs, "lr": _LEARNING_RATE, **betas, **form}
            if options not in found:
                found.append(options)
        return sorted(found, key=len)

    def require(self, device: Device) -> None:
        if not device.has("eager"):
            pytest.skip("needs the feature `eager`")
        is_listed = device.type in self.info.supports_fused_on or device.type not in _OWN_BACKENDS
        if self.form == "fused" and not is_listed:
            pytest.skip("PyTorch has no such fused optimizer for this backend")


@cache
def optimizers() -> dict[tuple[str, str], Optimizer]:
    """By name and form. Those that take dense gradients, and need no closure."""
    found = {}
    for info in optimizer_database():
        name = info.optim_cls.__name__
        if not (info.only_supports_sparse_grads or info.step_requires_closure):
            for form in ("single", *(each for each in _FORMS if each in info.supported_impls)):
                found[name, form] = Optimizer(name, form, info)
    return found


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Gives a test that takes `optimizer` and `form` each pair of them."""
    if "optimizer" in metafunc.fixturenames:
        cases = [
            pytest.param(*key, marks=pytest.mark.op(each.op, each.name))
            for key, each in optimizers().items()
        ]
        metafunc.parametrize(("optimizer", "form"), cases)


def in_single_form(options: Options) -> Options:
    """The reference for every form is the plain loop over the parameters."""
    plain = {name: value for name, value in options.items() if name not in ("foreach", "fused")}
    return plain if plain == options else {**plain, "foreach": False}


def parameters_and_gradients(
    shapes: tuple[Shape, ...], dtype: torch.dtype, steps: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Each parameter's gradients, one for each step, are stacked in one tensor."""
    parameters = [away_from_zero(shape, dtype) for shape in shapes]
    return parameters, [away_from_zero((steps, *shape), dtype) for shape in shapes]


def set_gradients(parameters: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
    """As autograd does, it gives each the layout of its parameter."""
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient)


def parameters_and_state(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    """But for state with no dimensions: each form keeps its counters on a device of its choice."""
    found = {}
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for at, parameter in enumerate(parameters):
        found[f"parameter {at}"] = parameter.detach()
        for name, value in optimizer.state.get(parameter, {}).items():
            if torch.is_tensor(value) and value.ndim:
                found[f"{name} of parameter {at}"] = value
    return found


def after_steps(
    kind: OptimizerClass,
    options: Options,
    parameters: list[torch.Tensor],
    gradients: list[torch.Tensor],
    steps_taken: int = 0,
) -> dict[str, torch.Tensor]:
    """The first step makes the state. With `steps_taken`, its counter is then set forward."""
    parameters = [parameter.clone() for parameter in parameters]
    optimizer = kind(parameters, **options)
    for step in range(len(gradients[0])):
        set_gradients(parameters, [stacked[step] for stacked in gradients])
        optimizer.step()
        for state in optimizer.state.values() if steps_taken and step == 0 else ():
            if "step" in state:
                state["step"].fill_(steps_taken)
    return parameters_and_state(optimizer)


def after_single_steps(kind: OptimizerClass, options: Options, *tensors: Any) -> Any:
    return after_steps(kind, in_single_form(options), *tensors)
