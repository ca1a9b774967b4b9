"""What a fault is, and how it takes the place of a step of an emulator."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import torch

from conformance.devices import torch_private
from conformance.errors import SetupError, unknown

Step = Callable[..., Any]
Suite = Literal[
    "bincount", "cast", "histc", "bucketize", "device", "training", "programs", "lowp", "all"
]

PYTORCH = "https://github.com/pytorch/pytorch"
FLAGGEMS = "https://github.com/flagos-ai/FlagGems"
TT_METAL = "https://github.com/tenstorrent/tt-metal"


@dataclass(frozen=True)
class Fault:
    name: str
    suite: Suite  # The suite that should notice.
    summary: str
    url: str = ""  # The public report, if there is one.
    devices: tuple[str, ...] = ("npu", "cuda")  # The emulators that can carry it.
    legal: bool = False  # It differs from the CPU and is correct: no suite may blame it.
    blind: bool = False  # It was chosen and written with no sight of the suites.
    is_in_compiler: bool = False  # It shows only with `--compile=emulator`.
    is_rare: bool = False  # It takes so many calls to meet that only the exhaustive level does.
    # The functions in which a user meets it, named as OpInfo names them, or would.
    ops: tuple[str, ...] = ()
    aten_ops: set[str] = field(default_factory=set, compare=False)  # Whose kernels it overrides.
    replacements: dict[Step, Step] = field(default_factory=dict, repr=False, compare=False)
    # By ATen op and dispatch key, for ops that torch would take apart before any step saw them.
    kernels: dict[tuple[str, str], Step] = field(default_factory=dict, repr=False, compare=False)

    @property
    def device(self) -> str:
        """The emulator that carries it by default."""
        return self.devices[0]

    def replaces(self, step: Step) -> Callable[[Step], Step]:
        """Register a faulty version of `step`. It is given the clean one, then the arguments."""

        def register(replacement: Step) -> Step:
            self.enlist()
            self.replacements[step] = replacement
            return replacement

        return register

    def enlist(self) -> None:
        if FAULTS.setdefault(self.name, self) is not self:
            raise ValueError(f"two faults are named {self.name!r}")


FAULTS: dict[str, Fault] = {}

_replaced: list[tuple[object, str, Step]] = []
_libraries: list[torch.library.Library] = []  # Their kernels last only as long as they do.


def choose(names: Sequence[str], device: str) -> list[Fault]:
    """The faults with these names, all of which the emulator `device` must be able to carry."""
    for name in names:
        if name not in FAULTS:
            raise unknown("fault", name, FAULTS)
        if device not in FAULTS[name].devices:
            raise SetupError(
                f"the {device} emulator cannot carry the fault {name!r}. "
                f"Use --device={FAULTS[name].device}."
            )
    return [FAULTS[name] for name in dict.fromkeys(names)]


def switch_on(faults: Sequence[Fault]) -> None:
    """Switch these faults on, and all others off."""
    while _replaced:
        setattr(*_replaced.pop())
    _libraries.clear()
    for fault in faults:
        for step, replacement in fault.replacements.items():
            _replace(step, replacement)
        for (op, key), kernel in fault.kernels.items():
            if not torch_private.has_kernel(op, key):  # Else the op arrives whole already.
                _libraries.append(torch.library.Library("aten", "IMPL"))
                _libraries[-1].impl(op, kernel, key)


def _replace(step: Step, replacement: Step) -> None:
    *classes, name = step.__qualname__.split(".")
    owner = reduce(getattr, classes, sys.modules[step.__module__])
    inner = getattr(owner, name)  # Another fault may be there already.
    _replaced.append((owner, name, inner))
    setattr(owner, name, lambda *args, **kwargs: replacement(inner, *args, **kwargs))
