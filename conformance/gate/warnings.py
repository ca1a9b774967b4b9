"""What a vendor should look at, though it does not fail the gate."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from conformance.declarations import UNSUPPORTED, short_name
from conformance.gate.baseline import facts_of
from conformance.gate.matching import Comparison
from conformance.gate.patterns import matching, suite_of
from conformance.results import CORE_SUITES, LENIENCY, Case, Results

# No other op of PyTorch has a name like those of these suites, as `sinh` has like `sin`.
_SUITES_OF_DISTINCT_OPS = set(CORE_SUITES) - {"device"}


def warnings(comparison: Comparison) -> list[str]:
    cases = comparison.results.cases
    return [
        *_needless_skips(comparison),
        *_vague_skips(comparison),
        *_untrue_declarations(cases),
        *_misspelt_ops(comparison.results),
        *_idle_entries(comparison),
        *sorted(f"{c.id}: {c.observed[LENIENCY]}" for c in cases if LENIENCY in c.observed),
        *sorted(f"{case.id}: {warning}" for case in cases for warning in case.warnings),
    ]


def _needless_skips(comparison: Comparison) -> Iterator[str]:
    for skip, count in comparison.index.skips.needless(comparison.results).items():
        cases = "its case passes" if count == 1 else f"its {count:,} cases pass"
        tests = f". It came from {', '.join(skip.tests)}" if skip.tests else ""
        yield f"the skip of {skip.name} is no longer needed: {cases} in this run{tests}"


def _vague_skips(comparison: Comparison) -> Iterator[str]:
    for skip in comparison.baseline.skips:
        if not (skip.tests or skip.covers):
            yield (
                f"the skip of {skip.name} names no test, so it covers only refusals. "
                'Say what it is for, as in covers = ["values"]'
            )


def _untrue_declarations(cases: Iterable[Case]) -> Iterator[str]:
    """A deviation need only show somewhere. What is unsupported must be refused everywhere."""
    held: set[str] = set()
    broken: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        for name, holds in case.declared.items():
            if holds:
                held.add(name)
            else:
                broken[name].append(case.id)
    for name, ids in sorted(broken.items()):
        if name not in held or name.startswith(UNSUPPORTED):
            yield f"the declaration '{name}' proved untrue, as in {min(ids)}"


def _misspelt_ops(results: Results) -> Iterator[str]:
    """A declared op with no case may just lie outside the run, so only a near miss is reported."""
    run, declarations = results.run, results.device.declarations
    declared = {op for d in (*declarations.unsupported, *declarations.tolerances) for op in d.ops}
    declared |= {op for each in declarations.autocast for op in each.ops}
    has_every_op = "opinfo" in run.suites and not (run.why_partial or results.why_incomplete)
    ops = {c.op for c in results.cases if has_every_op or c.suite in _SUITES_OF_DISTINCT_OPS}
    matched = set(map(short_name, {case.op for case in results.cases}))
    for name in sorted(op for op in declared if short_name(op) not in matched):
        # A vendor's `npu_bincount` is another op, and no slip of the finger.
        alike = [op for op in ops if abs(len(op) - len(name)) <= 1]
        for near in difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.8):
            yield f"the declared op '{name}' matches no case. Did you mean '{near}'?"


def _idle_entries(comparison: Comparison) -> Iterator[str]:
    for entry in comparison.index.entries:
        for name in entry.cases:
            if comparison.is_idle(name, entry) or _misspelt_suite(name, comparison):
                yield f"the baseline entry {name} matches no case"
    facts = facts_of(comparison.results.device)
    asked = {name.lower() for entry in comparison.baseline.known for name in entry.when}
    for name in sorted(asked - facts.keys()):
        yield f"a baseline condition asks for '{name}', but the device has only {', '.join(facts)}"


def _misspelt_suite(name: str, comparison: Comparison) -> bool:
    """Whether neither a full run nor the inventory knows a case by this name."""
    results = comparison.results
    return (
        bool(comparison.sections)
        and suite_of(name) not in results.run.suites
        and not (results.run.why_partial or results.why_incomplete)
        and not any(matching(name, comparison.ids))
    )
