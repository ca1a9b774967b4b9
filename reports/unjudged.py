"""Says how much of a run went unjudged, and what a user can do about that."""

import keyword
import math
import re

from conformance.errors import NO_REFERENCE
from conformance.formats.results import SAMPLED_OUT, Finding, Gate, Results
from conformance.gate.unjudged import JUDGED_LESS
from conformance.reports.facts import Section
from conformance.reports.text import counted

# The first of these words that a finding's reason holds picks its remedy.
_REMEDIES = {
    NO_REFERENCE: "Put the lines to add in a module, fill in each function, and give the module's "
    "name to --device-import. Each gets CPU tensors, and returns and writes as its op does.",
    "its reference": "Correct the reference. It must be made of PyTorch's ops, on the CPU.",
    "is busy": "Free the second card, and run again.",
    "host ran out of memory": "Free the host's memory, or use fewer workers, and run again.",
    "out of memory": "Free the device's memory and run again. If a small call still runs out of "
    "it, the fault lies in the kernel or the allocator.",
    "leave it no case": "Raise --level, loosen the filters, or take that op out of --op.",
    "compiled graph draws": "Audit the model with its dropout set to 0.",
    "compiled": "Audit the script uncompiled too, and test the compiler with pytest --compile.",
    "collective": "Audit every rank. Check a send or a receive with a test of your own.",
    "child process": "Do what the finding says, or audit the child's program itself.",
    "captured into a graph": "Run the same code once before the capture, as a warm-up does.",
    "no aten op": "Give each custom op a reference, and test it with custom_op_tests.",
    "custom op": "Give each custom op a reference, and test it with custom_op_tests.",
    "needs the feature": "Give the device's adapter the feature that the cases need.",
    JUDGED_LESS: "Compare the cases' unchecked counts with an earlier report, to see what changed.",
}
LINES_TO_ADD = "Lines to add"
_UNREGISTERED = re.compile(rf"{NO_REFERENCE} (\w+::(\w+)(?:\.\w+)?)\(([\w*, ]*)\)")
_OTHERWISE = "Remove the cause that the finding names, or judge the op in a test of your own."
_ACCEPT = "To accept what went unjudged, run with --baseline=FILE --update-baseline."
_CANNOT_ACCEPT = "--update-baseline can accept what went unjudged once the run judges something."


def share(results: Results) -> str:
    """Give the share of unjudged checks, and apart from it what PyTorch does not settle."""
    cases = results.cases
    gaps = [case for case in cases if case.unchecked or case.unjudged]
    unjudged, left_open = sum(c.unjudged_checks for c in gaps), sum(c.open_checks for c in gaps)
    if left_open and not (unjudged or results.run.counts_unjudged):
        not_made = counted(left_open, "check")
        return f"Unjudged: at most {not_made}. This release did not count them apart."
    total = unjudged + sum(case.checks for case in cases)
    # It is rounded up, so that only a run that judged everything shows 0%.
    percent = math.ceil(10_000 * unjudged / (total or 1)) / 100
    free = counted(sum(case.free_elements for case in cases), "element")
    sampled_out = sum(case.unchecked.get(SAMPLED_OUT, 0) for case in gaps)
    return (
        f"Unjudged: {unjudged:,} of {counted(total, 'check')} ({percent:g}%). Apart from those, "
        f"{left_open:,} left open by PyTorch or no valid call, and {free} free to hold any value."
        + (f" The audit sampled out {counted(sampled_out, 'call')}." if sampled_out else "")
    )


def advice(gate: Gate) -> list[Section]:
    """Return the sections on what to do, or none if the gate found nothing unjudged."""
    found = gate.unjudged
    sections = [Section("To get it judged", remedies(found, gate))] if found else []
    lines = lines_to_add(found)
    return [*sections, Section(LINES_TO_ADD, lines)] if lines else sections


def lines_to_add(findings: list[Finding]) -> list[str]:
    """Write a module that registers a reference for each op that lacks one."""
    matches = filter(None, (_UNREGISTERED.search(finding.reason) for finding in findings))
    lines = []
    for op, name, listed in dict.fromkeys(match.groups() for match in matches):
        parameters = ", ".join(map(_as_a_name, listed.split(", ")))
        lines.append(f"def {_as_a_name(name)}({parameters}): ...")
        lines.append(f'register_reference("{op}", {_as_a_name(name)})')
    return ["from conformance.api import register_reference", *lines] if lines else []


def _as_a_name(word: str) -> str:
    return f"{word}_" if keyword.iskeyword(word) else word


def remedies(findings: list[Finding], gate: Gate) -> list[str]:
    """Say how to get the findings' ops judged, and then how to accept that they are not."""
    found = list(dict.fromkeys(map(remedy, findings)))
    if any(finding.category == "nothing judged" for finding in gate.findings):
        return [*found, _CANNOT_ACCEPT]
    return [*found, _ACCEPT] if any(finding.case for finding in findings) else found


def remedy(finding: Finding) -> str:
    reason = finding.reason.lower()
    return next((text for words, text in _REMEDIES.items() if words in reason), _OTHERWISE)
