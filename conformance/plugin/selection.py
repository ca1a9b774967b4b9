"""Gives each collected item its case, and chooses those that a run covers."""

import hashlib
from collections import Counter
from collections.abc import Set
from typing import Any

import pytest
import torch
from msgspec.structs import replace

from conformance.declarations import short_name
from conformance.devices import torch_private
from conformance.errors import SetupError, unknown
from conformance.formats.results import LEVELS, MODEL_SUITES, Case, Level
from conformance.formats.settings import meanings_of, ops_with_main_kernel
from conformance.formats.workload import read_workload
from conformance.plugin.assignment import SUITES, Assignment, suite_of
from conformance.plugin.priority import Usage, in_order
from conformance.torchapi.dtypes import FLOAT8_DTYPES, name_of

CASE = pytest.StashKey[Case]()


def identify(items: list[pytest.Item]) -> None:
    seen = Counter[str]()
    # pytest makes one skipped item of a test that `--op` has left with no parameters.
    items[:] = [item for item in items if not (suite_of(item.path) and _is_placeholder(item))]
    for item in items:
        suite = suite_of(item.path) or item.path.stem
        owner = f"{cls.__name__}." if (cls := getattr(item, "cls", None)) else ""
        name = getattr(item, "originalname", item.name).removeprefix("test_")
        values = _params(item)
        params = {key: text for key, value in values.items() if (text := _name(value))}
        if len(params) == len(values):
            suffix = ",".join(f"{key}={text}" for key, text in params.items())
        else:  # A vendor's own test, with a value that has no name.
            suffix = item.callspec.id  # type: ignore[attr-defined]
        case_id = f"{suite}/{owner}{name}" + (f"[{suffix}]" if suffix else "")
        seen[case_id] += 1
        item.stash[CASE] = Case(
            id=case_id if seen[case_id] == 1 else f"{case_id}#{seen[case_id]}",
            suite=suite,
            op=_op_names(item, suite)[0],
            status="skipped",
            level=_level(item),
            params=params,
            is_property=hasattr(getattr(item, "obj", None), "hypothesis")
            or item.get_closest_marker("hypothesis") is not None,
        )
        item.extra_keyword_matches.add(case_id)


def choose(items: list[pytest.Item], assignment: Assignment, float8: Set[str]) -> list[pytest.Item]:
    settings, shard = assignment.settings, assignment.run.shard
    ops_of = {item: set(_op_names(item, item.stash[CASE].suite)) for item in items}
    known_ops, ids = set().union(*ops_of.values()), {item.stash[CASE].id for item in items}
    if missing := sorted(set(settings.case) - ids):
        raise unknown("case", missing[0], ids)
    # `--case` overrides `--op`, and only the suites that it names have been collected.
    asked = () if settings.case else settings.op
    ops = {op for spelling in asked for op in _ops_meant(spelling, known_ops, assignment)}
    lacking = {name_of(dtype) for dtype in FLOAT8_DTYPES}.difference(float8)

    def is_chosen(item: pytest.Item) -> bool:
        case = item.stash[CASE]
        if settings.case:
            return case.id in settings.case
        # A model needs its float8 calls, whether or not the device can cast to that dtype.
        is_needed = suite_of(item.path) in (None, *MODEL_SUITES)
        return (
            LEVELS.index(case.level) <= LEVELS.index(settings.level)
            and (not ops or not ops.isdisjoint(ops_of[item]))
            and (is_needed or lacking.isdisjoint(case.params.values()))
            and (shard is None or _shard_of(case.id, shard[1]) == shard[0])
        )

    # The lower levels go first, since they find most bugs soonest.
    return sorted(filter(is_chosen, items), key=lambda item: LEVELS.index(item.stash[CASE].level))


def most_telling_first(
    chosen: list[pytest.Item], items: list[pytest.Item], assignment: Assignment, float8: Set[str]
) -> list[pytest.Item]:
    """Orders the cases of all shards as one, so that the shards share the first ones out."""
    whole = replace(assignment, run=replace(assignment.run, shard=None))
    cases = [item.stash[CASE] for item in choose(items, whole, float8)]
    models = map(read_workload, sorted(SUITES.glob("models/*.json")))
    usage, settings = Usage.of([*models, *assignment.workloads]), assignment.settings
    ordered = in_order(cases, usage, settings.seed, are_named=bool(settings.op))
    positions = {case.id: position for position, case in enumerate(ordered)}
    return sorted(chosen, key=lambda item: positions[item.stash[CASE].id])


def _ops_meant(spelling: str, known: Set[str], assignment: Assignment) -> set[str]:
    """Returns the names that cases have for an op, or for the ops whose main kernel it is.

    It may be spelled as an overload, or as done in place.
    """
    for name in meanings_of(spelling):
        if ops := {name, *ops_with_main_kernel(name)}.intersection(known):
            return ops
    is_narrow = assignment.run.suites and "all" not in assignment.settings.suite
    advice = " Other ops need --suite=all." if is_narrow else ""
    aten_names = set(map(torch_private.name_of, torch_private.aten_overloads()))
    if aten_names.isdisjoint(meanings_of(spelling)):
        raise SetupError(f"{unknown('op', spelling, known)}{advice}")
    whose = "no chosen suite" if is_narrow else "no suite"
    advice = advice or " The cases of other ops may reach it, as a report's Coverage shows."
    raise SetupError(f"{spelling!r} is an ATen op, but {whose} has a case for it.{advice}")


def _is_placeholder(item: pytest.Item) -> bool:
    return any(
        "empty parameter set" in m.kwargs.get("reason", "") for m in item.iter_markers("skip")
    )


def _shard_of(case_id: str, shards: int) -> int:
    """Goes by the id alone, so that no filter and no new case moves a case to another shard."""
    return int.from_bytes(hashlib.sha256(case_id.encode()).digest()[:8], "big") % shards + 1


def _params(item: pytest.Item) -> dict[str, Any]:
    """Gives the item's parameters, in the order of the function's own."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    names = [*getattr(item, "fixturenames", ()), *params]
    return {name: params[name] for name in names if name in params}


def _name(value: object) -> str | None:
    if isinstance(value, torch.dtype):
        return name_of(value)
    if isinstance(value, tuple) and all(type(size) is int for size in value):
        return "x".join(map(str, value)) or "()"
    return str(value) if isinstance(value, str | int | float | None) else None


def _op_names(item: pytest.Item, suite: str) -> tuple[str, ...]:
    marker = item.get_closest_marker("op")
    if marker:
        return marker.args
    if isinstance(op := _params(item).get("op"), str):
        return op, short_name(op)
    return (suite,)


def _level(item: pytest.Item) -> Level:
    marker = item.get_closest_marker("level")
    if marker is None:
        return "smoke"
    level: Level = marker.args[0]
    if level not in LEVELS:
        raise unknown(f"level in {item.name}", level, LEVELS)
    smoke, params = marker.kwargs.get("smoke"), _params(item)
    return "smoke" if smoke and all(params[name] in smoke[name] for name in smoke) else level
