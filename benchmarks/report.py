"""Size and speed of the HTML report, on made-up results: python benchmarks/report.py"""

import base64
import inspect
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from conformance.declarations import DTYPES
from conformance.gate import evaluate_run
from conformance.program import helpers
from conformance.reports.folder import PAGE, write_page
from conformance.reports.lineup import Lineup
from conformance.reports.payload import payload
from conformance.reports.scripts import save_script
from conformance.results import CORE_SUITES, Case, DeviceInfo, Element, Failure, Results, Run

USUAL, LARGE = 1_500, 100_000
FAILURE_RATE = 0.05
LARGE_SCRIPT_RATE = 0.004
REPEATS = 5
MOST_MEGABYTES, MOST_OPENING_MS, MOST_FILTER_MS = 10, 2000, 200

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
  const isDrawn = document.querySelector(".matrix");
  requestAnimationFrame(() => (isDrawn ? done(performance.now()) : poll(done)));
})"""


def make_results(size: int, folder: Path) -> Results:
    draw = random.Random(0)
    pairs = list(itertools.product(DTYPES, DTYPES))
    failing = set(draw.sample(range(size), round(size * FAILURE_RATE)))
    cases = []
    for number in range(size):
        test, (source, target) = number // len(pairs), pairs[number % len(pairs)]
        suite = CORE_SUITES[test % len(CORE_SUITES)]
        case = Case(
            id=f"{suite}/test_{test}[source={source},target={target}]",
            suite=suite,
            op=f"op_{test}",
            status="pass",
            checks=draw.randrange(1, 200),
            params={"source": source, "target": target},
        )
        cases.append(make_fail(case, draw, folder) if number in failing else case)
    device, run = DeviceInfo(name="npu", emulated=False), Run(suites=list(CORE_SUITES))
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


def time_in_browser(browser: Browser, report: Path) -> tuple[float, float]:
    """Milliseconds to open, and for the slowest filter. Each is a median over fresh pages."""
    openings, filters = [], []
    for _ in range(REPEATS):
        page = browser.new_page()
        page.goto(report.as_uri(), wait_until="commit")
        openings.append(page.evaluate(TIME_THE_OPENING))
        filters.append([page.evaluate(TIME_A_FILTER, step) for step in STEPS])
        page.close()
    return statistics.median(openings), max(map(statistics.median, zip(*filters, strict=True)))


def measure(size: int, browser: Browser, folder: Path) -> bool:
    sources = [(make_results(size, folder), folder)]
    start = time.perf_counter()
    write_page(sources, folder)
    writing = time.perf_counter() - start
    megabytes = (folder / PAGE).stat().st_size / 1e6
    scripts = [path.stat().st_size for path in folder.glob("repro/*")]
    embedded = sum(map(len, payload(Lineup(sources)).slots))
    opening, filtering = time_in_browser(browser, folder / PAGE)
    print(f"{size:,} cases, {len(scripts):,} failures, {sum(scripts) / 1e6:.1f} MB of scripts")
    print(f"  write          {writing:7.2f} s")
    print(f"  size           {megabytes:7.2f} MB, with {embedded:,} scripts")
    print(f"  open           {opening:7.0f} ms")
    print(f"  slowest filter {filtering:7.0f} ms")
    return megabytes < MOST_MEGABYTES and opening < MOST_OPENING_MS and filtering < MOST_FILTER_MS


def main() -> int:
    if not (chromium := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        sys.exit("no Chromium: run .ci/install-browser, or set CHROMIUM to its path")
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as scratch:
        browser = playwright.chromium.launch(executable_path=chromium)
        held = [measure(size, browser, Path(scratch, str(size))) for size in (USUAL, LARGE)]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
