"""Plants faults in the npu emulator, and measures whether the culprits are their kernels.

A trial of the suites is narrowed to the ops of its faults, some ops that call their kernels, and
some that do not. A trial of generated programs has three faults, and is run eagerly and compiled.
No kernel can be traced in a compiled graph, so that is where most guesses are made.
"""

import argparse
import random
import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import planted_kernels
import pytest

from conformance.cli.selfcheck import forked
from conformance.devices.faults import FAULTS, Fault
from conformance.formats.results import LEVELS, Results
from conformance.reports import read_results

BAR = 0.9
# A fault in programs may fail none of them, or only those that another fault fails first.
WITH_A_BAR = ONE, THREE = "One fault", "Three faults"
FOLDER = Path(__file__).parents[1] / "build" / "culprits"
# Each failing program is shrunk, and compiled at each step, so a trial takes only part of them.
PROGRAMS = "--suite=programs", "--shard=1/4", "--device-import=planted_kernels"
CALLERS, UNRELATED = 2, 1  # How many such ops join each fault's own.


def _pytest(options: list[str]) -> None:
    sys.exit(pytest.main(options))


def _run(name: str, *options: str) -> Results:
    folder = FOLDER / name
    command = ["--device=npu", "--emulate=always", f"--report-dir={folder}", *options]
    if forked(_pytest, [*command, "-n0"]) not in (0, 1):  # A fault that crashes takes a worker.
        status = forked(_pytest, [*command, "-n1"])
        assert status in (0, 1), f"`pytest {' '.join(command)}` ended with status {status}"
    return read_results(folder)


def _kernels_by_op() -> dict[str, set[str]]:
    """What each of OpInfo's ops reaches, from a clean run that is made once."""
    is_made = (FOLDER / "clean" / "report.html").exists()
    clean = (
        read_results(FOLDER / "clean")
        if is_made
        else _run("clean", "--suite=opinfo", "--level=smoke")
    )
    kernels: dict[str, set[str]] = {}
    for case in clean.cases:
        if case.aten_ops:
            kernels.setdefault(case.op, set()).update(case.aten_ops)
    return kernels


def _ops_for(fault: Fault, kernels: dict[str, set[str]], seed: int) -> list[str]:
    rng = random.Random(f"{seed} {fault.name}")
    others = sorted(kernels.keys() - set(fault.ops))
    callers = [op for op in others if kernels[op] & fault.aten_ops]
    unrelated = [op for op in others if op not in callers]
    chosen = rng.sample(callers, min(CALLERS, len(callers))) + rng.sample(unrelated, UNRELATED)
    return [*fault.ops, *chosen]


@dataclass
class Scores:
    """Counts how the culprits of all trials compare with the faults that were planted."""

    found: dict[str, list[bool]] = field(default_factory=dict)  # By the sort of trial.
    # These are by whether the report was sure, and whether it was right.
    culprits: Counter[tuple[bool, bool]] = field(default_factory=Counter)
    cases: Counter[tuple[bool, bool]] = field(default_factory=Counter)

    def trial(self, sort: str, faults: list[Fault], *options: str) -> bool:
        """Runs with these faults, and tells whether any case failed.

        They count as found if each has a kernel among as many culprits as there are faults.
        """
        names = [fault.name for fault in faults]
        results = _run(
            f"{sort}/{'+'.join(names)}", *(f"--fault={name}" for name in names), *options
        )
        if not any(case.is_failure for case in results.cases):
            print(f"no failure at this level: {' + '.join(names)}", flush=True)
            return False
        faulty = set().union(*(fault.aten_ops for fault in faults))
        ranking = []
        for culprit in results.culprits:
            is_right, is_sure = culprit.op in faulty, culprit.is_confirmed
            self.culprits[is_sure, is_right] += 1
            self.cases.update((name not in culprit.guessed, is_right) for name in culprit.cases)
            hedge, verdict = "" if is_sure else "probably ", "" if is_right else ", WRONG"
            ranking.append(f"{hedge}{culprit.op} ({len(culprit.cases)}{verdict})")
        leading = {culprit.op for culprit in results.culprits[: len(faults)]}
        is_found = all(fault.aten_ops & leading for fault in faults)
        self.found.setdefault(sort, []).append(is_found)
        outcome = "found" if is_found else "missed"
        print(f"{sort}, {outcome}: {' + '.join(names)}: {', '.join(ranking)}", flush=True)
        return True

    def print_totals(self) -> None:
        for sort, found in self.found.items():
            bar = f" (bar: {BAR:.0%})" if sort in WITH_A_BAR else ""
            print(f"{sort}: {sum(found)} of {len(found)} found{bar}.")
        for what, counts in ("Culprits", self.culprits), ("Cases", self.cases):
            for is_sure, words in (True, "not marked as a guess"), (False, "marked as a guess"):
                right, wrong = counts[is_sure, True], counts[is_sure, False]
                print(f"{what} {words}: {right} of {right + wrong} right.")

    @property
    def meet_the_bars(self) -> bool:
        rates = (self.found.get(sort, []) for sort in WITH_A_BAR)
        are_found = all(found and sum(found) >= BAR * len(found) for found in rates)
        return are_found and not self.culprits[True, False]


def _triples(faults: list[Fault]) -> list[list[Fault]]:
    """On one kernel each, and no two on the same, so that just three culprits are right."""
    narrow = [fault for fault in faults if len(fault.aten_ops) == 1]
    return [
        list(three)
        for three in combinations(narrow, 3)
        if len(set().union(*(fault.aten_ops for fault in three))) == 3
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--singles", type=int, default=30)
    parser.add_argument("--triples", type=int, default=10)
    parser.add_argument("--programs", type=int, default=6)
    parser.add_argument("--suite", choices=("all", "opinfo"), default="all")
    parser.add_argument("--level", choices=LEVELS, default="smoke")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("EMULATED: this tests the ranking, and is no evidence about hardware.")
    rng, scores, kernels = random.Random(options.seed), Scores(), _kernels_by_op()

    def in_suites(sort: str, faults: list[Fault]) -> bool:
        ops = {op for fault in faults for op in _ops_for(fault, kernels, options.seed)}
        # The pairwise suite would take most of the time.
        chosen = f"--suite={options.suite}", f"--level={options.level}", "-m", "not pairwise"
        return scores.trial(sort, faults, *chosen, *(f"--op={op}" for op in sorted(ops)))

    real = [f for f in FAULTS.values() if f.aten_ops and not f.legal and f.suite != "programs"]
    if options.suite == "opinfo":
        real = [fault for fault in real if kernels.keys() >= set(fault.ops)]
    drawn = rng.sample(real, min(options.singles, len(real)))
    failing = [fault for fault in drawn if in_suites(ONE, [fault])]
    triples = _triples(failing)
    for three in rng.sample(triples, min(options.triples, len(triples))):
        in_suites(THREE, three)
    for _ in range(options.programs):
        three = rng.sample(planted_kernels.FAULTS, 3)
        scores.trial("Eager programs", three, *PROGRAMS)
        scores.trial("Compiled programs", three, *PROGRAMS, "--compile=emulator")

    print(f"{len(drawn) - len(failing)} of {len(drawn)} faults made no case fail at this level.")
    scores.print_totals()
    return 0 if scores.meet_the_bars else 1


if __name__ == "__main__":
    sys.exit(main())
