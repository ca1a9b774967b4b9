"""Counts the results of one case of an audit, in memory that does not grow with the script."""

from collections import Counter

from msgspec import structs

from conformance.engine.check_results import (
    CheckResult,
    Deviated,
    Errored,
    Failed,
    NotChecked,
    Passed,
    Refused,
)
from conformance.engine.summary import summarize
from conformance.oracles.expected import Gap
from conformance.results import Case
from conformance.workload import MOST_MODULES

_MOST_REFUSALS = 10  # Different ones. An error's text may hold a number that is new each time.


class Tally:
    """It keeps the first result of each sort, for `summarize`, and only counts the others."""

    def __init__(self, case: Case) -> None:
        self.id, self._case = case.id, case
        self._distinct: dict[str, CheckResult] = {}
        self._checks = self._free_elements = 0
        self._unchecked, self._unjudged = Counter[str](), Counter[str]()
        self._refused = Counter[str]()
        self._modules: dict[str, None] = {}
        self.calls = 0
        self.repro: str | None = None
        self.unexplained: Failed | None = None  # While it is explained, which may crash.

    def note_call(self, module: str) -> None:
        self.calls += 1
        if module and len(self._modules) < MOST_MODULES:
            self._modules[module] = None

    def add(self, result: CheckResult) -> None:
        match result:
            case NotChecked():
                self._unchecked[key := result.reason] += 1
                if result.gap is not Gap.HARMLESS:
                    self._unjudged[key] += 1
            case Refused():
                is_listed = result.reason in self._refused or len(self._refused) < _MOST_REFUSALS
                self._refused[key := result.reason if is_listed else "other errors"] += 1
            case Errored():
                key = "error"
            case Failed():
                self._checks += 1
                key = f"failed with {sorted(result.kinds)}"
            case Passed():
                self._checks += 1
                self._free_elements += result.free_elements
                key = repr(result.notes)
            case Deviated():
                self._checks += 1
                key = repr(result)
        self._distinct.setdefault(key, result)

    @property
    def has_failed(self) -> bool:
        return any(isinstance(result, Failed) for result in self._distinct.values())

    @property
    def case(self) -> Case:
        results = [*self._distinct.values(), *filter(None, [self.unexplained])]
        return structs.replace(
            summarize(self._case, results),
            checks=self._checks,
            unchecked=dict(self._unchecked),
            unjudged=dict(self._unjudged),
            free_elements=self._free_elements,
            refused=dict(self._refused),
            severity=None,  # It would follow the script's data, and so fail a gate by chance.
            calls=self.calls,
            modules=list(self._modules),
            repro=self.repro,
        )
