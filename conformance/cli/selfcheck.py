"""`conformance selfcheck` shows that the suites catch each fault, and blame no correct device."""

import argparse
import multiprocessing
import os
import runpy
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from conformance.devices.faults import FAULTS, NOT_CARRIED, Fault
from conformance.errors import SetupError, unknown
from conformance.formats.results import LEVELS, Case
from conformance.reports import read_results

# Starting a process polls all the others. Of two threads that read one exit status, one gets 255.
_POLLING = threading.Lock()


@dataclass
class _Score:
    """Records how the suites did on one fault."""

    fault: Fault
    blamed: list[Case] = field(default_factory=list)
    missed_on: list[str] = field(default_factory=list)  # Those of its ops in which no case failed.
    repros: int = 0
    bad_repros: list[str] = field(default_factory=list)

    @property
    def is_caught(self) -> bool:
        return bool(self.blamed) and not self.missed_on

    @property
    def is_right(self) -> bool:
        return not self.blamed if self.fault.legal else self.is_caught and not self.bad_repros

    def __str__(self) -> str:
        if not self.blamed:
            return "legal, and passed" if self.fault.legal else "MISSED"
        verb = "LEGAL, BUT BLAMED" if self.fault.legal else "caught"
        more = f" and {len(self.blamed) - 1} more" if len(self.blamed) > 1 else ""
        missed = f", but MISSED on {', '.join(self.missed_on)}" if self.missed_on else ""
        bad = "".join(f"\n    BAD REPRO: {problem}" for problem in self.bad_repros)
        return f"{verb} by {self.blamed[0].id}{more}{missed}{bad}"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("faults", nargs="*", metavar="FAULT", help="default: every fault and legal variant")
    add("--level", choices=LEVELS, default="standard")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="faults to try at once")
    add("--every-case", action="store_true", help="go on past the first case that catches a fault")
    add("--list", action="store_true", help="only describe the faults")


def run(options: argparse.Namespace) -> int:
    if unknown_names := [name for name in options.faults if name not in FAULTS]:
        raise unknown("fault", unknown_names[0], FAULTS)
    faults = [FAULTS[name] for name in options.faults or FAULTS]
    width = max(len(fault.name) for fault in faults)
    if options.list:
        for fault in faults:
            print(f"{fault.name:{width}}  {fault.suite:9}  {fault.summary}  {fault.url}".rstrip())
        return 0
    print("EMULATED: this tests the suites, and is no evidence about hardware.")
    outcomes = []
    with ThreadPoolExecutor(max(options.jobs, 1)) as pool:
        for outcome in pool.map(lambda fault: _score_fault(fault, options), faults):
            rare = " (rare, so left to the exhaustive level)" if outcome.fault.is_rare else ""
            print(f"{outcome.fault.name:{width}}  {outcome}{rare}", flush=True)
            outcomes.append(outcome)
    for name, reason in () if options.faults else NOT_CARRIED.items():
        print(f"{name:{width}}  not carried: {reason}")
    print(_totals(outcomes, options.level))
    return 0 if all(outcome.is_right for outcome in outcomes) else 1


def _totals(outcomes: Sequence[_Score], level: str) -> str:
    bugs = [each.is_caught for each in outcomes if not each.fault.legal]
    legal = [not each.blamed for each in outcomes if each.fault.legal]
    repros = sum(each.repros for each in outcomes)
    sound = repros - sum(len(each.bad_repros) for each in outcomes)
    return (
        f"\nAt level {level}: {sum(bugs)} of {len(bugs)} faults caught, "
        f"{sum(legal)} of {len(legal)} legal variants passed, "
        f"{sound} of {repros} repros exit 1 with their fault and 0 without."
    )


def _score_fault(fault: Fault, options: argparse.Namespace) -> _Score:
    """A fault is caught only if it is caught on each op that it strikes."""
    level = "exhaustive" if fault.is_rare and options.level == "standard" else options.level
    arguments = [f"--level={level}", f"--seed={options.seed}"]
    if not options.every_case:
        arguments.append("-x")
    score, is_by_op = _Score(fault), bool(fault.ops) and not fault.legal
    for ops in [(op,) for op in fault.ops] if is_by_op else [fault.ops]:
        with tempfile.TemporaryDirectory() as folder:
            blamed = blamed_cases(replace(fault, ops=ops), folder, arguments)
            failed = [case for case in blamed if case.status != "unsupported"]
            problems = (_problem_with_repro(case, Path(folder), fault) for case in failed)
            score.bad_repros += filter(None, problems)
        score.blamed += blamed
        score.missed_on += ops if is_by_op and not blamed else ()
        score.repros += len(failed)
    return score


def blamed_cases(fault: Fault, folder: str, arguments: list[str]) -> list[Case]:
    """Runs the fault's own suite, or ops, with it, and returns the cases that fail the gate."""
    command = [f"--device={fault.device}", "--emulate=always", f"--fault={fault.name}"]
    command += [f"--suite={fault.suite}", *(f"--op={op}" for op in fault.ops)]
    command += ["--compile=emulator"] if fault.is_in_compiler else []
    command += ["--report-dir=.", *arguments]
    status = forked(_run_pytest, folder, [*command, "-n0"])
    if status not in (0, 1):  # The fault kills its process, so it takes a worker.
        status = forked(_run_pytest, folder, command)
    if status not in (0, 1):
        raise SetupError(f"`pytest {' '.join(command)}` ended with status {status}")
    results = read_results(Path(folder))
    assert results.gate
    at_fault = {case_id for finding in results.gate.findings for case_id in finding.cases}
    return [case for case in results.cases if case.id in at_fault]


def _problem_with_repro(case: Case, folder: Path, fault: Fault) -> str:
    if not case.repro:
        return f"{case.id} has none"
    script = str(folder / case.repro)
    with_it, without = (forked(_run_repro, script, faults) for faults in (fault.name, ""))
    if (with_it, without) == (1, 0):
        return ""
    return f"{case.id} exits {with_it} with the fault and {without} without"


def forked(job: Callable[..., None], *arguments: object) -> int | None:
    """Runs a job in a fork and returns its exit status. The fork is spared importing torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "conformance.cli.preloaded"])
    process = context.Process(target=_run_quietly, args=(job, *arguments))
    with _POLLING:
        process.start()
    wait([process.sentinel])
    with _POLLING:
        process.join()
        return process.exitcode


def _run_quietly(job: Callable[..., None], *arguments: object) -> None:
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    job(*arguments)


def _run_pytest(folder: str, arguments: list[str]) -> None:
    os.chdir(folder)
    sys.exit(pytest.main(arguments))


def _run_repro(script: str, faults: str) -> None:
    os.environ["CONFORMANCE_FAULTS"] = faults
    runpy.run_path(script, run_name="__main__")
