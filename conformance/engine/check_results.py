"""How a check ends. Each ends as exactly one of these, which never changes afterwards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from conformance.oracles.expected import Gap, Unjudgeable
from conformance.results import FIRST_RELEASE, Execution, Failure, Kind


@dataclass(frozen=True, kw_only=True)
class Notes:
    """What else a check showed of the device, however it ended."""

    aten_ops: Mapping[str, Execution] = field(default_factory=dict)  # And where each ran.
    declared: Mapping[str, bool] = field(default_factory=dict)  # And whether each held.
    observed: Mapping[str, str] = field(default_factory=dict)  # Its choices, where it is free.


@dataclass(frozen=True, kw_only=True)
class Passed:
    """The device did what PyTorch demands."""

    notes: Notes | None = None
    is_by_the_test: bool = False  # The test's own assertions judged it, so it counts as no check.
    free_elements: int = 0  # PyTorch lets these hold any value.


@dataclass(frozen=True, kw_only=True)
class Deviated:
    """The device differs from PyTorch exactly as it declares."""

    names: tuple[str, ...]
    notes: Notes | None = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """A failure as the report shows it."""

    failure: Failure
    script: str
    warnings: tuple[str, ...] = ()  # About the script.


@dataclass(frozen=True, kw_only=True)
class Failed:
    """The device did something else."""

    variation: str = "plain"  # The smallest that fails in this way.
    since: str = FIRST_RELEASE  # The release that first had that variation.
    kinds: frozenset[Kind]
    is_flaky: bool = False  # The same call passed when it was repeated.
    share_wrong: float = 0.0
    relative_error: float | None = None
    explanation: Explanation | None = None  # Only those that the case might show have one.
    notes: Notes | None = None
    is_by_the_test: bool = False


@dataclass(frozen=True, kw_only=True)
class Refused:
    """The device raised for a valid call, and does so for the simplest one like it."""

    reason: str  # With the device's own error.
    excuse: str  # Why that passes the gate, or "" if nothing excuses it.
    ends_the_test: bool = False
    explanation: Explanation | None = None
    notes: Notes | None = None

    def explained_by(self, explain: Callable[[], Explanation]) -> "Refused":
        """With no excuse it fails the gate, so the report must show the call."""
        return self if self.excuse else replace(self, explanation=explain())


class Extent(Enum):
    """How much was left unchecked."""

    VARIATION = auto()
    CALL = auto()
    REST_OF_THE_TEST = auto()


@dataclass(frozen=True)
class NotChecked:
    """The check was not made, or showed nothing. That is no verdict on the device."""

    reason: str
    extent: Extent = Extent.VARIATION
    gap: Gap = Gap.COUNTED

    @classmethod
    def of(cls, error: Unjudgeable, extent: Extent = Extent.VARIATION) -> "NotChecked":
        return cls(str(error), extent, error.gap)


@dataclass(frozen=True)
class Errored:
    """No result of a check: the test or the harness went wrong on the way to one."""

    message: str


CheckResult = Passed | Deviated | Failed | Refused | NotChecked | Errored

PASSED = Passed()
