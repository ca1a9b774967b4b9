"""How often the first culprits are the kernels that were given a fault.

Each trial is a run of the suites on the npu emulator. To fit in minutes, it is narrowed to the ops
of its faults, some ops that call their kernels, and some that do not.
"""

import argparse
import random
import sys
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest

from conformance.cli.selfcheck import forked
from conformance.devices.faults import FAULTS, Fault
from conformance.formats.results import LEVELS, Results
from conformance.reports import read_results

BAR = 0.9
FOLDER = Path(__file__).parents[1] / "build" / "culprits"
SUITES = "--suite=all", "-m", "not pairwise"  # That one would take most of the time.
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


def _is_found(
    faults: list[Fault], kernels: dict[str, set[str]], level: str, seed: int
) -> bool | None:
    """Whether each fault has a kernel among as many culprits as there are faults.

    None if no case fails, so that there is nothing to rank.
    """
    ops = {op for fault in faults for op in _ops_for(fault, kernels, seed)}
    names = [fault.name for fault in faults]
    options = [f"--fault={name}" for name in names] + [f"--op={op}" for op in sorted(ops)]
    results = _run("+".join(names), *SUITES, f"--level={level}", *options)
    if not any(case.is_failure for case in results.cases):
        print(f"no failure at this level: {' + '.join(names)}", flush=True)
        return None
    leading = {culprit.op for culprit in results.culprits[: len(faults)]}
    is_found = all(fault.aten_ops & leading for fault in faults)
    ranking = ", ".join(f"{culprit.op} ({len(culprit.cases)})" for culprit in results.culprits)
    print(f"{'found' if is_found else 'MISSED'}: {' + '.join(names)}: {ranking}", flush=True)
    return is_found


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
    parser.add_argument("--level", choices=LEVELS, default="smoke")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("EMULATED: this tests the ranking, and is no evidence about hardware.")
    faults = [fault for fault in FAULTS.values() if fault.aten_ops and not fault.legal]
    trial = partial(_is_found, kernels=_kernels_by_op(), level=options.level, seed=options.seed)
    rng = random.Random(options.seed)

    drawn = rng.sample(faults, min(options.singles, len(faults)))
    alone = {fault: found for fault in drawn if (found := trial([fault])) is not None}
    triples = _triples(list(alone))
    together = [trial(each) for each in rng.sample(triples, min(options.triples, len(triples)))]

    print(f"{len(drawn) - len(alone)} of {len(drawn)} faults made no case fail at this level.")
    outcomes = {"One fault": list(alone.values()), "Three faults": list(map(bool, together))}
    for what, found in outcomes.items():
        print(f"{what}: {sum(found)} of {len(found)} found (bar: {BAR:.0%}).")
    return 0 if all(found and sum(found) >= BAR * len(found) for found in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
