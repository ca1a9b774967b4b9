"""Puts the cases of a run with a budget in order, with the most telling first.

The order needs nothing of a case but its id, op, level and parameters, so a new suite takes its
place with no change here. It knows no fault, and no timing.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Set
from typing import NamedTuple

from conformance.declarations import short_name
from conformance.formats.results import DEFAULT_SUITES, LEVELS, MODEL_SUITES, Case
from conformance.formats.settings import ops_with_main_kernel
from conformance.formats.workload import Workload
from conformance.gate.patterns import stem

_WEIGHT_OF_USED_OPS = 3  # The tests of an op that models use go deep this many times as fast.


class Usage(NamedTuple):
    """Names what models use."""

    ops: Set[str]  # By `short_name`: their kernels, and the functions that stand for those.
    dtypes: Set[str]

    @classmethod
    def of(cls, workloads: Iterable[Workload]) -> "Usage":
        calls = [call for workload in workloads for call in workload.calls]
        kernels = {call.name for call in calls}
        # The gradients of many rare functions end in a kernel such as `slice_backward`.
        ops = kernels.union(*(ops_with_main_kernel(k) for k in kernels if "_backward" not in k))
        return cls(set(map(short_name, ops)), {call.dtype for call in calls})

    def includes(self, case: Case) -> bool:
        return case.suite in MODEL_SUITES or short_name(case.op) in self.ops


def in_order(cases: Iterable[Case], usage: Usage, seed: int, *, are_named: bool) -> list[Case]:
    """Sorts cases into these stages. `are_named` says that the user asked for each of their ops.

    1. One case for each kernel of the models, at its real sizes.
    2. One for each other suite or named op, and the smoke level of the default suites.
    3. The rest of the smoke level, and then each higher level.

    In a stage the suites take turns, and in a suite every test of every op has one case before
    any has a second. A larger suite or test gets more turns, by the square root of its size, since
    it has more to ask but must not crowd the others out.
    """

    def luck(case: Case) -> bytes:
        return hashlib.sha256(f"{seed} {case.id}".encode(errors="replace")).digest()

    def plainness(case: Case) -> tuple[int, bool, bool, bytes]:
        is_rare = "dtype" in case.params and case.params["dtype"] not in usage.dtypes
        return LEVELS.index(case.level), is_rare, not usage.includes(case), luck(case)

    plainest_first = sorted(cases, key=plainness)
    stages = _stages(plainest_first, are_named=are_named)

    in_its_test: dict[str, tuple[float, bool, bytes]] = {}
    for test in _grouped(plainest_first, lambda case: (stem(case.id), case.op)):
        is_used = usage.includes(test[0])
        pace = math.sqrt(len(test)) * (_WEIGHT_OF_USED_OPS if is_used else 1)
        for rank, case in enumerate(_spread_out(test)):
            in_its_test[case.id] = rank / pace, not is_used, luck(case)

    broadest_first = sorted(plainest_first, key=lambda case: in_its_test[case.id])
    in_its_suite = {
        case.id: rank / math.sqrt(len(suite))
        for suite in _grouped(broadest_first, lambda case: (stages[case.id], case.suite))
        for rank, case in enumerate(suite)
    }
    return sorted(broadest_first, key=lambda case: (stages[case.id], in_its_suite[case.id]))


def _stages(plainest_first: list[Case], *, are_named: bool) -> dict[str, int]:
    stages: dict[str, int] = {}
    opened: set[tuple[str, str]] = set()
    for case in plainest_first:
        is_of_a_model = case.suite in MODEL_SUITES
        subject = case.suite, case.op if is_of_a_model or are_named else ""
        if subject not in opened:
            stages[case.id] = 1 if is_of_a_model else 2
        elif case.suite in DEFAULT_SUITES and case.level == "smoke":  # They take only seconds.
            stages[case.id] = 2
        else:
            stages[case.id] = 3 + LEVELS.index(case.level)
        opened.add(subject)
    return stages


def _grouped(cases: list[Case], key: Callable[[Case], Hashable]) -> Iterable[list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups.values()


def _spread_out(cases: list[Case]) -> list[Case]:
    """Within each level, puts first the cases that bring a new value of some parameter."""
    seen = Counter[tuple[str, str]]()
    ranks = {}
    for case in cases:
        repeats = min((seen[param] for param in case.params.items()), default=0)
        ranks[case.id] = LEVELS.index(case.level), repeats
        seen.update(case.params.items())
    return sorted(cases, key=lambda case: ranks[case.id])
