"""The page in Firefox, where one is installed. It must show what Chromium shows.

Playwright drives only its own build of Firefox, so this speaks Marionette, which every one has.
"""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

FOLLOW_LINKS = Path(__file__).with_name("follow_links.js").read_text("utf-8")
READ_EVERY_VIEW = """async () => {
  const problems = [];
  addEventListener("error", ({ message }) => problems.push(message));
  while (document.querySelector("#controls").hidden) await new Promise(requestAnimationFrame);
  const views = {};
  for (const { dataset } of document.querySelectorAll("nav a")) {
    await new Promise((done) => {
      addEventListener("hashchange", done, { once: true });
      location.hash = `view=${dataset.view}`;
    });
    document.querySelectorAll("#view details").forEach((details) => details.reveal());
    const fits = document.documentElement.scrollWidth <= innerWidth;
    const parts = document.querySelectorAll("#view :is(summary, th, td, dd, figcaption)");
    views[dataset.view] = [fits, ...[...parts].map((part) => part.textContent)];
  }
  return { views, problems };
}"""
SECONDS_TO_START = 60


class Firefox:
    """Sends commands to a running browser. Each message is its length, a colon, and JSON."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()  # It greets first.
        self._send("WebDriver:NewSession")

    def open(self, report):
        self._send("WebDriver:Navigate", url=report.as_uri())

    def evaluate(self, function, argument=None):
        script = f"return (\n{function}\n)(arguments[0])"
        return self._send("WebDriver:ExecuteScript", script=script, args=[argument])["value"]

    def _send(self, command, **parameters):
        message = json.dumps([0, 1, command, parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)) != b":":
            assert byte, "Firefox has closed the connection"
            length += byte
        return json.loads(self._stream.read(int(length)))


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    names = os.environ.get("FIREFOX", "firefox"), "firefox-esr"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no Firefox: put one on PATH, or set FIREFOX to its path")
    profile = tmp_path_factory.mktemp("firefox")
    # It then takes a free port, and writes its number to a file.
    (profile / "user.js").write_text('user_pref("marionette.port", 0);\n')
    port, deadline = profile / "MarionetteActivePort", time.monotonic() + SECONDS_TO_START
    command = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command) as process:
        try:
            while not (port.exists() and port.read_text().strip()):
                assert process.poll() is None and time.monotonic() < deadline, "it did not start"
                time.sleep(0.1)
            address = "127.0.0.1", int(port.read_text())
            with socket.create_connection(address, SECONDS_TO_START) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()


@pytest.mark.parametrize("name", ["report", "nights"])
def test_firefox_shows_the_views_and_follows_the_links_as_chromium_does(
    firefox, visit, request, name
):
    report = request.getfixturevalue(name)
    page = visit(report)
    firefox.open(report)
    shown = firefox.evaluate(READ_EVERY_VIEW)
    assert shown == page.evaluate(READ_EVERY_VIEW)
    assert shown["problems"] == [] and len(shown["views"]["failures"]) > 3
    links = "overview", ".score a, .culprit a"
    assert firefox.evaluate(FOLLOW_LINKS, links) == page.evaluate(FOLLOW_LINKS, list(links))
