"""Works out what a run is asked to do, from the options and the `[tool.conformance]` table."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
import pytest
from msgspec.structs import replace

from conformance.declarations import short_name
from conformance.errors import SetupError, unknown
from conformance.formats.project import project_settings
from conformance.formats.results import DEFAULT_SUITES, LEVELS, Level, Policy
from conformance.formats.workload import Workload

Emulate = Literal["auto", "never", "always"]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**6)]
_FORMER_KEYS = {"case-timeout": "call-timeout"}
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) *([hms]) *")
_PATHS = ("report_dir", "baseline", "declarations")


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    """Has a field for each option, of the same name."""

    device: str = ""
    device_import: tuple[str, ...] = ()
    compile: str = ""
    emulate: Emulate = "auto"
    fault: tuple[str, ...] = ()
    suite: tuple[str, ...] = ()
    workload: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    case: tuple[str, ...] = ()
    level: Level = "standard"
    budget: str = "none"
    seed: int = 0
    shard: str = ""
    build_id: str = ""
    call_timeout: Seconds = 120
    report_dir: str = "conformance-report"
    declarations: str = ""
    baseline: str = ""
    update_baseline: bool = False
    require_reasons: bool = False
    forbid_fallback: bool = False
    skip_unsafe_calls: bool = False

    @property
    def policy(self) -> Policy:
        return Policy(require_reasons=self.require_reasons, forbid_fallback=self.forbid_fallback)

    @property
    def baseline_path(self) -> Path | None:
        return Path(self.baseline) if self.baseline else None

    @property
    def shard_of(self) -> tuple[int, int] | None:
        if not self.shard:
            return None
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", self.shard.strip())
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SetupError(f"bad --shard={self.shard}. Write I/N, with I from 1 to N.")
        return int(match[1]), int(match[2])

    @property
    def budget_seconds(self) -> float | None:
        text = self.budget.strip().lower()
        if text == "none":
            return None
        if not text or _DURATION.sub("", text):
            raise SetupError(
                f"bad --budget={self.budget}. Give a number and s, m or h, as in 90s, 10m or 1.5h."
            )
        seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION.findall(text))
        if seconds < 1:
            raise SetupError(f"--budget={self.budget} is too short to judge anything. Try 2m.")
        return seconds

    @property
    def op_names(self) -> set[str]:
        """Gives the names of the ops that `--case`, or else `--op`, may mean."""
        in_cases = [name for case in self.case for name in re.findall(r"\bop=([^],]+)", case)]
        names = {each for op in (in_cases if self.case else self.op) for each in meanings_of(op)}
        return names if self.case else names.union(*map(ops_with_main_kernel, names))

    @property
    def rerun(self) -> Iterator[str]:
        """Yields the options that make another run meet the same device and the same inputs."""
        yield f"--device={self.device}"
        yield from (f"--device-import={target}" for target in self.device_import)
        yield from (f"--fault={fault}" for fault in self.fault)
        yield from (f"--workload={file}" for file in self.workload)
        defaults = Settings()
        for name in ("compile", "emulate", "level", "seed", "declarations"):
            if (value := getattr(self, name)) != getattr(defaults, name):
                yield f"--{name}={value}"

    def suites_among(self, installed: list[str]) -> list[str]:
        """The suite `workload` runs if, and only if, `--workload` is given."""
        installed = [name for name in installed if name != "workload"]
        groups = {"core": DEFAULT_SUITES, "all": installed} | {name: [name] for name in installed}
        for name in self.suite:
            if name not in groups:
                raise unknown("suite", name, groups)
        asked = {suite for name in self.suite for suite in groups[name]}
        return sorted(asked | {"workload"} if self.workload else asked or DEFAULT_SUITES)


SETTINGS = pytest.StashKey[Settings]()
WORKLOADS = pytest.StashKey[list[Workload]]()


def meanings_of(op: str) -> list[str]:
    """Lists what a name may mean, likeliest first. A dot may start an overload, or may not."""
    name = op.removeprefix("aten::").removeprefix("aten.")
    bare = name.partition(".")[0]
    return [name, bare, bare if bare.endswith("__") else bare.removesuffix("_")]


def ops_with_main_kernel(kernel: str) -> set[str]:
    """Returns the names of the ops whose work this ATen kernel does, forwards or backwards."""
    ops = _main_kernels().get(kernel, [])
    return {*ops, *map(short_name, ops)}


@cache
def _main_kernels() -> dict[str, list[str]]:
    """Deriving the table takes a minute, so `tests/plugin/derive_main_kernels.py` has done it."""
    data = resources.files("conformance").joinpath("formats/main_kernels.json").read_bytes()
    return msgspec.json.decode(data, type=dict[str, list[str]])


def is_asked_for(config: pytest.Config, *op_names: str, level: Level = "smoke") -> bool:
    """Tells whether a run may include such a case. A large suite need collect no other."""
    settings = config.stash[SETTINGS]
    if (settings.op or settings.case) and settings.op_names.isdisjoint(op_names):
        return False
    # Every level of a named op is collected, so that a name is never taken as unknown.
    return bool(settings.op or settings.case) or LEVELS.index(level) <= LEVELS.index(settings.level)


def resolve(options: Mapping[str, Any], start: Path) -> Settings:
    """Lays the command line's options, given by field name, over the project's settings."""
    file, table = project_settings(start)
    settings = Settings()
    if file:
        table = {_FORMER_KEYS.get(key.lower(), key): value for key, value in table.items()}
        settings = file.convert(table, Settings)
        named = (name for name in _PATHS if name.replace("_", "-") in map(str.lower, table))
        given = {name: getattr(settings, name) for name in named}
        paths = {name: str(file.path.parent / path) for name, path in given.items() if path}
        workloads = tuple(str(file.path.parent / name) for name in settings.workload)
        settings = replace(settings, workload=workloads, **paths)
    settings = replace(settings, **{name: _parse(name, value) for name, value in options.items()})
    if settings.update_baseline and not settings.baseline:
        raise SetupError("--update-baseline needs --baseline=FILE")
    if settings.case and "budget" not in options:  # A project's budget would drag out a rerun.
        settings = replace(settings, budget="none")
    if settings.budget_seconds and not (settings.suite or settings.workload):
        settings = replace(settings, suite=("all",))
    lists = {name: _split(map(str.lower, getattr(settings, name))) for name in ("suite", "fault")}
    return replace(settings, op=_split(settings.op), **lists)


def _split(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, ",".join(values).split(","))))


def report_folder(options: Mapping[str, Any], start: Path) -> Path:
    """Finds where the report was to go, even if some other setting is wrong."""
    if options.get("report_dir"):
        return Path(options["report_dir"])
    file, table = project_settings(start, lenient=True)
    for key, value in table.items():
        if file and key.lower() == "report-dir" and isinstance(value, str):
            return file.path.parent / value
    return Path(Settings().report_dir)


def _parse(name: str, value: Any) -> Any:
    option = f"--{name.replace('_', '-')}"
    if choices := {"level": LEVELS, "emulate": get_args(Emulate)}.get(name):
        if value.lower() not in choices:
            raise unknown(f"{option} value", value, choices)
        return value.lower()
    if value == "" and name in ("device", "compile", "report_dir"):
        raise SetupError(f"{option} needs a value")
    kind = next(field.type for field in msgspec.structs.fields(Settings) if field.name == name)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        wanted = "a whole number" if kind is int else "a positive number of seconds"
        raise SetupError(f"bad {option}={value}. Give {wanted}.") from None
