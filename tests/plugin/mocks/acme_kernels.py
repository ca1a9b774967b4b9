"""A vendor's custom ops. `scale` is 1% high on the npu, and `save` takes the name of a file."""

from pathlib import Path

import torch

library = torch.library.Library("acme", "FRAGMENT")
library.define("scale(Tensor x, float factor) -> Tensor")
library.impl("scale", lambda x, factor: x * factor, "CPU")
library.impl("scale", lambda x, factor: x * factor * 1.01, "PrivateUse1")


@torch.library.custom_op("acme::gate_", mutates_args=["x"])
def gate(x: torch.Tensor, by: torch.Tensor) -> None:
    x.mul_(by.sigmoid())


@torch.library.custom_op("acme::save", mutates_args=[])
def save(x: torch.Tensor, name: str) -> torch.Tensor:
    Path(name).touch()
    return x.clone()
