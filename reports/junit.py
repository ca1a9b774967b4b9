"""`junit.xml`, in the dialect of Jenkins' xunit plugin. It has a failure only if the gate does."""

from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, tostring

from conformance.formats.results import Case, Finding, Gate, Known, Results, location
from conformance.reports import facts, unjudged
from conformance.reports.text import one_line, visible

GATE_SUITE = "gate"  # Holds the findings that are about no case of this run.


def render(results: Results) -> str:
    gate = facts.gate_of(results)
    known = facts.known_by_case(gate)
    findings: dict[str, list[Finding]] = defaultdict(list)
    for finding in gate.findings:
        for case_id in finding.cases:
            findings[case_id].append(finding)

    # CI servers show little but names, so the names say what ran.
    prefix = results.device.name + ("-EMULATED" if results.device.emulated else "")
    suites: dict[str, list[Element]] = defaultdict(list)
    for case in results.cases:
        test = _test(prefix, case.suite, case.id, case.seconds)
        if against := findings.pop(case.id, None):
            _fail(test, against, _details(case, results), gate)
        elif group := known.get(case.id):
            SubElement(test, "skipped", message=_excuse(case, group))
        elif case.status in ("skipped", "unsupported", "unjudged"):
            SubElement(test, "skipped", message=one_line(f"{case.status}: {case.message}"))
        suites[case.suite].append(test)
    for finding in (finding for group in findings.values() for finding in group):
        test = _test(prefix, GATE_SUITE, f"{finding.category}: {finding.case or finding.reason}", 0)
        _fail(test, [finding], "", gate)
        suites[GATE_SUITE].append(test)

    verdict = {"verdict": facts.verdict(results, gate), "unjudged": unjudged.share(results)}
    everything = [test for tests in suites.values() for test in tests]
    root = Element("testsuites", _totals(prefix, everything))
    for name, tests in suites.items():
        skipped = str(_count("skipped", tests))
        suite = SubElement(root, "testsuite", _totals(f"{prefix}.{name}", tests), skipped=skipped)
        suite.extend([_properties(results, verdict), *tests])
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _test(prefix: str, suite: str, name: str, seconds: float) -> Element:
    classname = visible(f"{prefix}.{suite}")
    test = Element("testcase", classname=classname, name=visible(name), time=f"{seconds:.3f}")
    test.tail = "\n"
    return test


def _fail(test: Element, findings: list[Finding], details: str, gate: Gate) -> None:
    message = "; ".join(one_line(f"{each.category}: {each.reason}", 500) for each in findings)
    if findings[0].category == "unjudged":
        message = f"INCONCLUSIVE, {message}"
        advice = [*unjudged.remedies(findings[:1], gate), *unjudged.lines_to_add(findings)]
        details = "\n".join(filter(None, [details, *advice]))
    SubElement(test, "failure", type=findings[0].category, message=message).text = visible(details)


def _excuse(case: Case, group: Known) -> str:
    label = "not run" if case.status == "skipped" else f"known {case.status}"
    return one_line(f"{label}: {group.reason or 'no reason given'} {group.link}", 500)


def _details(case: Case, results: Results) -> str:
    lines = [case.message]
    if failure := case.failure:
        lines += [failure.call, *(f"  {name}: {text}" for name, text in failure.arguments.items())]
        lines.append(location(failure.where) if failure.where else "")
        lines += [failure.detail, failure.diagnosis, failure.signal, failure.stack, failure.stderr]
    lines.append(f"Rerun: {facts.rerun(results, case)}")
    if case.repro:
        lines.append(f"Repro: {case.repro}")
    return "\n".join(filter(None, lines))


def _properties(results: Results, verdict: dict[str, str]) -> Element:
    properties = Element("properties")
    warning = {"warning": facts.EMULATED} if results.device.emulated else {}
    for name, value in (facts.identity(results.device, results.run) | warning | verdict).items():
        SubElement(properties, "property", name=name, value=visible(value))
    return properties


def _totals(name: str, tests: list[Element]) -> dict[str, str]:
    return {
        "name": visible(name),
        "tests": str(len(tests)),
        "failures": str(_count("failure", tests)),
        "errors": "0",
        "time": f"{sum(float(test.attrib['time']) for test in tests):.3f}",
    }


def _count(tag: str, tests: list[Element]) -> int:
    return sum(test.find(tag) is not None for test in tests)
