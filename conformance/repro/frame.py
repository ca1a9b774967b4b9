"""All of a repro script that surrounds its steps: the heading, the set-up and the ending."""

import textwrap
from dataclasses import dataclass

from conformance import __version__
from conformance.devices import Adapter
from conformance.repro.extraction import Extract
from conformance.results import Failure
from conformance.wording import in_words

_FLAKY_RUNS = 200  # A bug that strikes one call in forty shows in 99 scripts of a hundred.
_SECONDS_TO_START = 20  # For a child process to import torch and open the device.

_REST = "# The rest readies the device, holds the data and the helpers, and calls `reproduce`."

_BEFORE_THE_SETUP = """\
def set_up_failed(kind, error, traceback):
    print(f"NOT RUN: the set-up failed with {error!r}")
    sys.exit(2)


sys.excepthook = set_up_failed  # Until `reproduce` is called, an error is not the bug."""

_ISOLATION = """\
if "--here" not in sys.argv:  # The bug kills or hangs its process, so that is a child.
    command = [sys.executable, "-X", "faulthandler", __file__, "--here"]
    try:
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout={seconds})
    except subprocess.TimeoutExpired:
        sys.exit("FAILED: expected the call to return, but it hung for {seconds} s")
    print(child.stdout, end="")
    if child.returncode == 2 and "NOT RUN" in child.stdout:
        sys.exit(2)
    has_passed = child.returncode == 0 and child.stdout.endswith("passed\\n")
    sys.exit(0 if has_passed else f"FAILED: the process ended with status {{child.returncode}}")"""

_ENDING = """\
sys.excepthook = sys.__excepthook__
try:
    {run}
except AssertionError as mismatch:
    if not hasattr(mismatch, "kind"):
        raise
    raise SystemExit(f"FAILED ({{mismatch.kind}}): {{mismatch}}") from None{refusal}
print("passed")"""

_MAY_REFUSE = """
except RuntimeError as error:
    if not refuses_determinism(error):
        raise"""


def comment(case_id: str, failure: Failure, adapter: Adapter, usage: str) -> str:
    """What the bug is, and where it was seen. `usage` says what the script's exit status means."""
    where = f"an EMULATED {adapter.name}, not hardware" if adapter.emulated else adapter.name
    versions = {**adapter.versions, "harness": __version__}
    seen_with = [] if adapter.emulated or not adapter.chip else [adapter.chip]
    seen_with += [f"{name} {version}" for name, version in versions.items()]
    # Python reads an encoding from the first two lines, so they hold no one else's text.
    text = f"{usage}\n\n{in_words(failure, wrong_shown=1)}\n"
    text += f"Seen in {case_id}, on {where}, with {', '.join(seen_with)}."
    # Escaped, so that a device's message cannot end the comment.
    lines = (line.encode("unicode_escape").decode() for line in text.split("\n"))
    return "\n".join(f"# {line}".rstrip() for line in lines)


def block(opening: str, lines: list[str]) -> list[str]:
    return [opening, *(textwrap.indent(line, "    ") for line in lines)]


@dataclass(frozen=True, kw_only=True)
class Frame:
    """How a script runs its `reproduce` function."""

    is_flaky: bool = False  # It makes many attempts.
    hang_limit: float = 0  # If the call may never return: how many seconds a child process gets.
    may_refuse_determinism: bool = False

    def around(self, heading: str, first: list[str], adapter: Adapter, extract: Extract) -> str:
        """`first` holds the definitions that show the bug, of which one is `reproduce`."""
        run = "reproduce()"
        if self.is_flaky:
            run = f"for _ in range({_FLAKY_RUNS}):\n        reproduce()"
        if self.may_refuse_determinism:
            extract.add_helper("refuses_determinism")
        ending = _ENDING.format(run=run, refusal=_MAY_REFUSE if self.may_refuse_determinism else "")
        isolation = ""
        if self.hang_limit:
            isolation = _ISOLATION.format(seconds=round(self.hang_limit + _SECONDS_TO_START))
            extract.imports.add("import subprocess")
        imports = {"import sys", *extract.imports} - {"import torch"}
        in_order = sorted(imports, key=lambda line: (line.startswith("from"), line))
        top = f"{heading}\nfrom __future__ import annotations\n\nimport torch"
        rest = "\n".join(filter(None, [_REST, *in_order, isolation]))
        setup = f"{_BEFORE_THE_SETUP}\n{adapter.script_setup()}".strip()
        return "\n\n\n".join([top, *first, rest, setup, *extract.definitions, ending]) + "\n"
