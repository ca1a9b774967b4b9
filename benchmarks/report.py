"""Size and speed of the HTML report, on made-up results.

    python benchmarks/report.py [--against=COMMIT]

With a commit, its page of the same results is timed too, in turns with this one's.
"""

import argparse
import base64
import inspect
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from playwright.sync_api import Browser, sync_playwright

from conformance.declarations import DTYPES
from conformance.formats.results import (
    DEFAULT_SUITES,
    Case,
    DeviceInfo,
    Element,
    Failure,
    Results,
    Run,
)
from conformance.gate import evaluate_run
from conformance.program import helpers
from conformance.reports.folder import PAGE
from conformance.reports.scripts import save_script
from conformance.reports.storage import RESULTS, encode

USUAL, LARGE = 1_500, 100_000
FAILURE_RATE = 0.05
LARGE_SCRIPT_RATE = 0.004
REPEATS = 5
MOST_MEGABYTES, MOST_OPENING_MS, MOST_FILTER_MS = 10, 2000, 200
NIGHTS, NIGHTLY_CASES = 100, 10_000
CHANGES_A_NIGHT = 20  # So many failures begin each night, and as many end.
MOST_TREND_OPENING_MS = 3000
NOISE = 1.1  # A page may seem this much slower than the commit's, and be as fast.

HELPERS = inspect.getsource(helpers).split("\n\n\n")
VARIATIONS = ("plain", "input=strided", "input=offset+route=to_host", "state=other_card")
STEPS = [  # A view, a field and its value.
    (view, field, value)
    for view in ("cases", "overview", "failures")
    for field, value in (("q", "float32 test_1"), ("status", "pass"), ("dtype", "int8"), ("q", ""))
]

# From the change of a field to the frame that shows it.
TIME_A_FILTER = """async ([view, name, value]) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  location.hash = `view=${view}`;
  await new Promise((done) => setTimeout(done, 300));
  const field = document.querySelector(`#filters [name=${name}]`);
  const start = performance.now();
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  await frame();
  return performance.now() - start;
}"""
TIME_THE_OPENING = """() => new Promise(function poll(done) {
  const isDrawn = document.querySelector(".matrix, .trends");
  requestAnimationFrame(() => (isDrawn ? done(performance.now()) : poll(done)));
})"""


class Timing(NamedTuple):
    """In milliseconds. Each is a median over fresh pages."""

    opening: float
    slowest_filter: float


def make_results(size: int, folder: Path) -> Results:
    draw = random.Random(0)
    pairs = list(itertools.product(DTYPES, DTYPES))
    failing = set(draw.sample(range(size), round(size * FAILURE_RATE)))
    cases = []
    for number in range(size):
        test, (source, target) = number // len(pairs), pairs[number % len(pairs)]
        suite = DEFAULT_SUITES[test % len(DEFAULT_SUITES)]
        case = Case(
            id=f"{suite}/test_{test}[source={source},target={target}]",
            suite=suite,
            op=f"op_{test}",
            aten_ops={f"op_{test}": "fallback" if test % 10 == 0 else "native"},
            status="pass",
            checks=draw.randrange(1, 200),
            params={"source": source, "target": target},
        )
        cases.append(make_fail(case, draw, folder) if number in failing else case)
    device, run = DeviceInfo(name="npu", emulated=False), Run(suites=list(DEFAULT_SUITES))
    results = Results(device=device, run=run, cases=sorted(cases, key=lambda case: case.id))
    results.gate = evaluate_run(results)
    return results


def make_fail(case: Case, draw: random.Random, folder: Path) -> Case:
    """Random digits do not compress, so these cost more than most real failures."""
    values = [repr(draw.random()) for _ in range(16)]
    elements = [Element([at], value, value, value, False) for at, value in enumerate(values)]
    elements[3] = Element([3], repr(draw.random()), values[3], values[3], True)
    detail = f"result[3] is {elements[3].actual}, expected {values[3]} (1 of 16 wrong)"
    case.status, case.message = "fail", f"value: input.to(target): {detail}"
    case.variations = [draw.choice(VARIATIONS)]
    case.failure = Failure(
        kind="value", call="input.to(target)", detail=detail, dtype="float64", elements=elements
    )
    steps = [f"# {case.id}\n# {detail}", *(f"{name} = {values}" for name in ("input", "expected"))]
    if draw.random() < LARGE_SCRIPT_RATE:
        steps.append(f"weights = {base64.b64encode(draw.randbytes(225_000))!r}")
    used = [helper for helper in HELPERS if draw.random() < 0.8]
    case.repro = save_script(case.id, "\n\n\n".join([*steps, *used]), folder)
    return case


def make_nights(folder: Path) -> Iterator[Results]:
    """A series of runs in which failures come and go, and the driver changes weekly."""
    draw = random.Random(1)
    first = make_results(NIGHTLY_CASES, folder)
    cases = first.cases
    for night in range(NIGHTS):
        cases = list(cases)
        failing = [at for at, case in enumerate(cases) if case.failure]
        passing = [at for at, case in enumerate(cases) if not case.failure]
        for at in draw.sample(failing, CHANGES_A_NIGHT):
            cases[at] = replace(
                cases[at], status="pass", message="", failure=None, variations=[], repro=None
            )
        for at in draw.sample(passing, CHANGES_A_NIGHT):
            cases[at] = make_fail(replace(cases[at]), draw, folder)
        day = date(2026, 1, 1) + timedelta(night)
        results = Results(
            device=replace(first.device, versions={"driver": f"8.{night // 7}"}),
            run=replace(first.run, started=f"{day}T01:00:00+00:00"),
            cases=cases,
        )
        results.gate = evaluate_run(results)
        yield results


def check_out(commit: str, folder: Path) -> Path:
    """The commit's package, laid out as it is installed. Returns the folder to import it from."""
    folder.mkdir()
    command = ["git", "archive", commit, "conformance", "devices", "reports", "suites"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for name in ("devices", "reports", "suites"):
        (folder / name).rename(folder / "conformance" / name)
    return folder


def write_report(files: list[Path], folder: Path, package: Path | None = None) -> float:
    """Returns the seconds that `conformance report` takes, as installed or from `package`."""
    code = "import sys, conformance.cli as cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", code, "report", *files, f"--report-dir={folder}"]
    start = time.perf_counter()
    subprocess.run(command, cwd=package or files[0].parent, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def time_in_browser(browser: Browser, reports: list[Path]) -> list[Timing]:
    """The pages take turns, so that other work on the machine slows them alike."""
    openings: dict[Path, list[float]] = {report: [] for report in reports}
    filters: dict[Path, list[list[float]]] = {report: [] for report in reports}
    for report in reports * REPEATS:
        page = browser.new_page()
        page.goto(report.as_uri(), wait_until="commit")
        openings[report].append(page.evaluate(TIME_THE_OPENING))
        filters[report].append([page.evaluate(TIME_A_FILTER, step) for step in STEPS])
        page.close()
    return [
        Timing(
            statistics.median(openings[report]),
            max(map(statistics.median, zip(*filters[report], strict=True))),
        )
        for report in reports
    ]


def print_figures(title: str, report: Path, writing: float, timing: Timing) -> None:
    print(title)
    print(f"  write          {writing:7.2f} s")
    print(f"  size           {report.stat().st_size / 1e6:7.2f} MB")
    print(f"  open           {timing.opening:7.0f} ms")
    print(f"  slowest filter {timing.slowest_filter:7.0f} ms")


def is_within_limits(report: Path, timing: Timing, most_opening_ms: int) -> bool:
    return (
        report.stat().st_size / 1e6 < MOST_MEGABYTES
        and timing.opening < most_opening_ms
        and timing.slowest_filter < MOST_FILTER_MS
    )


def measure_one_run(size: int, browser: Browser, folder: Path, earlier: Path | None) -> bool:
    results = make_results(size, folder)
    (folder / RESULTS).write_bytes(encode(results))
    packages = {"now": None} | ({"at the commit": earlier} if earlier else {})
    reports = [folder / name / PAGE for name in packages]
    writings = [write_report([folder / RESULTS], folder / n, p) for n, p in packages.items()]
    timings = time_in_browser(browser, reports)
    scripts = [path.stat().st_size for path in folder.glob("repro/*")]
    title = f"{size:,} cases, {len(scripts):,} failures, {sum(scripts) / 1e6:.1f} MB of scripts"
    for name, report, writing, timing in zip(packages, reports, writings, timings, strict=True):
        print_figures(f"{title}, {name}" if earlier else title, report, writing, timing)
    is_no_slower = all(
        now <= then * NOISE for now, then in zip(timings[0], timings[-1], strict=True)
    )
    return is_within_limits(reports[0], timings[0], MOST_OPENING_MS) and is_no_slower


def measure_a_trend(browser: Browser, folder: Path) -> bool:
    files = [folder / f"{night}.json" for night in range(NIGHTS)]
    for file, results in zip(files, make_nights(folder), strict=True):
        file.write_bytes(encode(results))
    writing = write_report(files, folder)
    [timing] = time_in_browser(browser, [folder / PAGE])
    print_figures(f"{NIGHTS} runs of {NIGHTLY_CASES:,} cases", folder / PAGE, writing, timing)
    return is_within_limits(folder / PAGE, timing, MOST_TREND_OPENING_MS)


def main() -> int:
    parser = argparse.ArgumentParser(description="Size and speed of the HTML report.")
    parser.add_argument("--against", metavar="COMMIT", help="also time that commit's largest page")
    commit = parser.parse_args().against
    if not (chromium := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        sys.exit("no Chromium: run .ci/install-browser, or set CHROMIUM to its path")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=chromium)
        earlier = check_out(commit, Path(scratch, "earlier")) if commit else None
        held = [
            measure_one_run(USUAL, browser, Path(scratch, "usual"), None),
            measure_one_run(LARGE, browser, Path(scratch, "large"), earlier),
            measure_a_trend(browser, Path(scratch, "nights")),
        ]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
