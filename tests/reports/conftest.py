import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from conformance.reports import read_results

BROWSERS = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")


@pytest.fixture
def sample_path():
    return Path(__file__).parents[1] / "samples" / "results-1.json"


@pytest.fixture
def sample(sample_path):
    """An emulated run that passed its gate, with two known failures and a case not to be run."""
    return read_results(sample_path)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if not path:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("no Chromium: run .ci/install-browser, or set CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a report. The test fails if the page logs a problem or asks for any other file."""
    problems, pages = [], []

    def open_page(report, fragment="", **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.set_default_timeout(15_000)
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda r: r.url.startswith(report.as_uri()) or problems.append(r.url))
        page.goto(report.as_uri() + fragment)
        if options.get("java_script_enabled", True):
            page.locator("#controls").wait_for()
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []
