"""What a fault is, and how it takes the place of one step of an emulator."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from conformance.errors import SetupError, unknown

Step = Callable[..., Any]
Suite = Literal["bincount", "cast", "histc", "bucketize", "device"]


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    suite: Suite  # The suite that should notice.
    devices: tuple[str, ...]  # The emulators that can carry it.
    summary: str
    url: str  # The public report, if there is one.
    legal: bool  # It differs from the CPU and is correct: no suite may blame it.
    blind: bool  # It was written by someone who had not seen the suites.
    step: Step  # The function of the emulator that it replaces.
    replacement: Step  # Called with that function first, and then with its arguments.

    @property
    def device(self) -> str:
        """The emulator that carries it by default."""
        return self.devices[0]


FAULTS: dict[str, Fault] = {}

_replaced: list[tuple[object, str, Step]] = []


def fault(
    name: str,
    suite: Suite,
    step: Step,
    summary: str,
    url: str = "",
    *,
    devices: tuple[str, ...] = ("npu", "cuda"),
    legal: bool = False,
    blind: bool = False,
) -> Callable[[Step], Step]:
    """Register the decorated function as a faulty version of `step`."""

    def register(replacement: Step) -> Step:
        FAULTS[name] = Fault(
            name=name,
            suite=suite,
            devices=devices,
            summary=summary,
            url=url,
            legal=legal,
            blind=blind,
            step=step,
            replacement=replacement,
        )
        return replacement

    return register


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
    for chosen in faults:
        module, name = sys.modules[chosen.step.__module__], chosen.step.__name__
        clean = getattr(module, name)
        _replaced.append((module, name, clean))
        setattr(module, name, partial(chosen.replacement, clean))
