"""Reads a baseline file, which lists the failures that a vendor knows of."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from conformance.errors import SetupError
from conformance.files import explaining
from conformance.files.toml import TomlFile
from conformance.formats.migration import release_of_unsigned_entries
from conformance.formats.results import DeviceInfo, Kind, Level, Severity
from conformance.gate import inventory
from conformance.gate.inventory import SuiteInventory
from conformance.gate.patterns import matcher
from conformance.gate.skips import Skip
from conformance.gate.unjudged import Share

FORMAT = 1

ListedStatus = Literal["fail", "crash", "timeout", "flaky", "unsupported", "unjudged"]


class CaseSeverity(Severity, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Says how badly one of an entry's cases went wrong when it was listed."""

    case: str
    unjudged: Share = 0.0  # In an `unjudged` entry: the share of its checks that were not made.


class Entry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    """Lists cases that are known to go wrong in one way."""

    cases: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]  # Ids or patterns.
    excluded: tuple[str, ...] = msgspec.field(default=(), name="except")  # Ids.
    outcome: ListedStatus = "fail"
    kinds: tuple[Kind, ...] = ()  # Empty accepts any, here and in `variations`.
    variations: tuple[str, ...] = ()
    reason: str = ""
    link: str = ""
    when: dict[str, str] = {}  # Conditions on "chip", or on a name in the device's versions.
    run: bool = True
    level: Level | None = None  # This and `seed` default to the baseline's.
    seed: int | None = None
    harness: str = ""  # The release that wrote it. Empty if a person did.
    counterexamples: dict[str, str] = {}  # By case id.
    severity: tuple[CaseSeverity, ...] = ()

    def __post_init__(self) -> None:
        if not self.run and not self.reason.strip():
            raise ValueError("an entry with `run = false` needs a `reason`")
        for condition in filter(_is_range, self.when.values()):
            try:
                SpecifierSet(condition)
            except InvalidSpecifier:
                raise ValueError(f"`when`: {condition!r} is no range like '>=2.9,<2.11'") from None
        try:
            Version(self.harness or "0")
        except InvalidVersion:
            raise ValueError(f"`harness`: {self.harness!r} is no version like '0.2.0'") from None

    @cached_property
    def severity_by_case(self) -> dict[str, CaseSeverity]:
        return {each.case: each for each in self.severity}

    def is_of_another_release(self, harness: str) -> bool:
        """Such a release may pick other variations and draw other inputs, as another seed does."""
        return self.harness not in ("", harness)

    def applies_to(self, device: DeviceInfo) -> bool:
        facts = facts_of(device)
        return all(
            (fact := facts.get(name.lower())) is not None and _satisfies(fact, condition)
            for name, condition in self.when.items()
        )


class Baseline(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    device: str
    emulated: bool
    level: Level | None = None  # None is any, here and in `seed`.
    seed: int | None = None
    known: tuple[Entry, ...] = ()
    skips: tuple[Skip, ...] = ()
    inventory: dict[str, SuiteInventory] = {}

    def check_device(self, device: DeviceInfo) -> None:
        """Raises a `SetupError` unless this baseline is about that device."""
        if (self.device.strip().lower(), self.emulated) != (device.name.lower(), device.emulated):
            raise SetupError(
                f"the baseline is for {_describe(self.device, self.emulated)}, but this run is on "
                f"{_describe(device.name, device.emulated)}. Keep a baseline file for each."
            )


def load_baseline(path: Path, *, missing_ok: bool = False) -> Baseline | None:
    """Reads a baseline. With `missing_ok`, a file that is absent or empty gives None."""
    with explaining("read", path):
        missing = not path.exists()
    if missing:
        if missing_ok:
            return None
        raise SetupError(f"there is no baseline {path}. Create it with --update-baseline.")
    file = TomlFile.read(path)
    if not file.text.strip() and not missing_ok:
        raise SetupError(f"the baseline {path} is empty. Fill it with --update-baseline.")
    return None if missing_ok and not file.parse() else parse_baseline(file)


def parse_baseline(file: TomlFile) -> Baseline:
    data = file.parse()
    if (version := str(data.get("format", FORMAT))) != str(FORMAT):
        cause = f"this version reads format {FORMAT}, not {version}. Upgrade device-conformance."
        raise file.error(("format",), cause)
    baseline = file.convert(data, Baseline)
    if excess := inventory.exceeded_limit(baseline.inventory):
        raise file.error(("inventory",), f"more than the limit of {excess}")
    release = release_of_unsigned_entries(baseline.inventory)
    known = (replace(entry, harness=entry.harness or release) for entry in baseline.known)
    return replace(baseline, known=tuple(known))


def facts_of(device: DeviceInfo) -> dict[str, str]:
    """Gathers what a condition may ask about."""
    return {name.lower(): value for name, value in device.versions.items()} | {"chip": device.chip}


def _describe(name: str, emulated: bool) -> str:
    return f"{'an emulated' if emulated else 'a real'} {name}"


def _is_range(condition: str) -> bool:
    return condition.lstrip().startswith(("<", ">", "=", "!", "~"))


def _satisfies(fact: str, condition: str) -> bool:
    if _is_range(condition):
        # Drivers number themselves freely, so only the leading release is compared.
        release = re.search(r"\d+(\.\d+)*", fact)
        return release is not None and release[0] in SpecifierSet(condition)
    matches = matcher(condition.strip().lower())
    return any(matches(text.lower()) for text in (fact, fact.partition("+")[0]))
