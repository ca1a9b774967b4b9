"""Which cases a baseline's skips cover, and which skips a run shows to be needless."""

from collections import defaultdict
from collections.abc import Iterable

from conformance.declarations import DTYPES, short_name
from conformance.gate.baseline import Skip
from conformance.results import Case, DeviceInfo, Results, Run


class SkipIndex:
    """The skips that apply to one device."""

    def __init__(self, skips: Iterable[Skip], device: DeviceInfo) -> None:
        self._by_op: dict[str, list[Skip]] = defaultdict(list)
        for skip in sorted(skips, key=lambda each: not each.dtype):
            if skip.applies_to(device):
                self._by_op[short_name(skip.op)].append(skip)

    def covering(self, case: Case) -> list[Skip]:
        """Those for one of its dtypes come before those for every dtype."""
        skips = self._by_op.get(short_name(case.op), []) if self._by_op else []
        return [skip for skip in skips if not skip.dtype or skip.dtype in _dtypes_of(case)]

    def needless(self, results: Results) -> dict[Skip, int]:
        """Those whose cases all work in this run, each with the number of its cases."""
        if results.why_incomplete or results.run.is_shard:  # The other cases may fail.
            return {}
        working: dict[Skip, int] = defaultdict(int)
        needed: set[Skip] = set()
        for case in results.cases:
            for skip in self.covering(case):
                if case.status in ("pass", "deviation"):
                    working[skip] += 1
                elif case.status != "skipped":
                    needed.add(skip)
        return {skip: count for skip, count in working.items() if skip not in needed}


def can_retire_skips(run: Run) -> bool:
    """Whether it puts each op that it runs through the samples of PyTorch's own tests."""
    is_whole = all(each.startswith("--op=") for each in run.filters)
    return is_whole and "opinfo" in run.suites and run.level != "smoke"


def _dtypes_of(case: Case) -> set[str]:
    """Those among its parameters. If it has none, those of the call that failed."""
    named = set(case.params.values()).intersection(DTYPES)
    if named or not case.failure:
        return named
    arguments = {text.partition("[")[0] for text in case.failure.arguments.values()}
    return arguments or {case.failure.dtype}
