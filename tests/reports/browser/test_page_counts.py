"""Results are made at random, and each count and link on their page is held to them.

What a count should hold is worked out here from the results and from the words beside it, and
never from the link's address.
"""

import random
import re
from pathlib import Path

import pytest

from conformance.formats.results import STATUSES, AtenOps, Case, DeviceInfo, Failure, Results, Run
from conformance.gate import evaluate_run
from conformance.gate.update import baseline_of
from conformance.reports import read_results
from conformance.reports.page import WORDING

FOLLOW_LINKS = Path(__file__).with_name("follow_links.js").read_text("utf-8")
OPS = ["add", "mul", "sin", "view"]
DEVICE = DeviceInfo(name="acme", emulated=False)


def random_case(draw, number):
    place = random.Random(number)  # It is the same in the baseline's run.
    op, dtype = place.choice(OPS), place.choice(["int8", "float32"])
    status = draw.choice([*STATUSES, "pass", "pass", "fail", "fail", "unsupported"])
    case = Case(id=f"a/{number}[dtype={dtype}]", suite="a", op=op, status=status, checks=2)
    case.params, case.excuse = {"dtype": dtype}, draw.choice(["", "declared"])
    executions = ["native", "native", "fallback", "unknown"]
    case.aten_ops = {name: draw.choice(executions) for name in draw.sample(OPS, 2)}
    case.unchecked = draw.choice([{}, {}, {"no reference": 1}])
    case.unjudged = draw.choice([{}, case.unchecked])
    if status == "fail":
        kind = draw.choice(["value", "value", "shape", "broken copy"])
        blame = {"kernels": [draw.choice(OPS[:2])]}, {"suspects": draw.sample(OPS, 2)}
        case.failure = Failure(kind=kind, **draw.choice([*blame, {"is_between_ops": True}]))
        case.kinds = [kind]
    return case


def random_results(seed):
    draw = random.Random(seed)
    run = Run(all_aten_ops=AtenOps(core=OPS))
    before = Results(device=DEVICE, run=run, cases=[random_case(draw, n) for n in range(36)])
    cases = [
        before.cases[n] if n < 36 and draw.random() < 0.4 else random_case(draw, n)
        for n in range(2, 40)
    ]
    results = Results(device=DEVICE, run=run, cases=cases)
    results.gate = evaluate_run(results, baseline_of(before, for_device=DEVICE))
    return results


def ids(results, test):
    return {case.id for case in results.cases if test(case)}


def new_failures(results):
    known = {case_id for entry in results.gate.known for case_id in entry.cases}
    return ids(results, lambda case: case.is_failure or case.status == "error") - known


def meanings_in_the_score(results):
    meanings = {status: ids(results, lambda c, s=status: c.status == s) for status in STATUSES}
    refused = meanings["unsupported"] & ids(results, lambda case: not case.excuse)
    return meanings | {
        "unsupported": meanings["unsupported"] - refused,
        "refused with no excuse": refused,
        "cases": ids(results, bool),
        "cases? had checks that could not be made": ids(results, lambda case: case.unchecked),
        "cases? had unjudged checks": ids(results, lambda case: case.unjudged),
        "cases? fell back to the CPU": ids(results, lambda case: case.fallbacks),
    }


def meanings_in_the_verdict(results):
    gate, present = results.gate, ids(results, bool)
    meanings = {
        "new failures? in all": new_failures(results),
        "cases? known to the baseline": {name for entry in gate.known for name in entry.cases},
    }
    for category, (one, many, _) in WORDING.items():
        named = {name for each in gate.findings if each.category == category for name in each.cases}
        meanings[f"{one}|{many or one + 's'}"] = named & present
    return meanings


def meanings_in_a_culprit(results, culprit):
    cases = set(culprit.cases)
    return {
        "cases?": cases,
        "of them new": cases & new_failures(results),
        "of them": set(culprit.guessed),
    }


def hold(links, meanings):
    """Each link must open what its words mean, and as many cases as its count says."""
    for link in links:
        if link["text"].startswith("a/"):
            assert link["ids"] == [link["text"]]
        elif match := re.fullmatch(r"(\d+) ?(.*)", link["text"]):
            [meant] = [found for words, found in meanings.items() if re.fullmatch(words, match[2])]
            assert (int(match[1]), set(link["ids"])) == (len(meant), meant), link["text"]


@pytest.fixture(params=range(5))
def opened(request, visit, publish):
    report = publish(random_results(request.param))
    page = visit(report)

    def follow(selector, view="overview"):
        links = page.evaluate(FOLLOW_LINKS, [view, selector])
        assert links, selector
        return links

    return read_results(report.parent / "0"), page, follow


def test_each_count_and_link_opens_exactly_its_cases(opened):
    results, page, follow = opened
    check_the_summary(results, follow)
    check_the_culprits(results, page, follow)
    check_the_matrix(results, follow)
    check_the_coverage(results, follow)


def check_the_summary(results, follow):
    hold(follow(".score a"), meanings_in_the_score(results))
    tally = follow(".tally a")
    assert sorted(name for link in tally for name in link["ids"]) == sorted(ids(results, bool))

    verdict = follow(".verdict a")
    hold(verdict, meanings_in_the_verdict(results))
    reached = {name for link in verdict for name in link["ids"]}
    assert reached >= new_failures(results) - ids(results, lambda case: not case.is_failure)


def check_the_culprits(results, page, follow):
    explained = {name for culprit in results.culprits for name in culprit.cases}
    failures = ids(results, lambda case: case.is_failure)
    hold(follow(".culprits h2 a"), {"": explained, "failures?": failures})
    headings = page.locator(".culprit h3").all_text_contents()
    for at, (culprit, heading) in enumerate(zip(results.culprits, headings, strict=True)):
        is_seen = ids(results, lambda c, op=culprit.op: c.failure and c.failure.kernels == [op])
        is_copy = culprit.op == "_to_copy"
        assert ("probably" not in heading) == bool(is_seen & set(culprit.cases) or is_copy)
        page.locator(".culprit").nth(at).evaluate("(each, at) => (each.id = `culprit-${at}`)", at)
        hold(follow(f"#culprit-{at} a"), meanings_in_a_culprit(results, culprit))
    for link in page.evaluate(FOLLOW_LINKS, ["overview", ".leads .quiet a"]):
        assert len(link["ids"]) == int(link["text"].split()[0])
        assert set(link["ids"]) <= new_failures(results) - explained


def check_the_matrix(results, follow):
    for link in follow(".matrix a"):
        op, dtype, counts = re.fullmatch(r"(\w+), (\w+): (.*)", link["label"]).groups()
        meant = {c.id for c in results.cases if (c.op, c.params["dtype"]) == (op, dtype)}
        assert set(link["ids"]) == meant
        assert sum(map(int, re.findall(r"\d+", counts))) == len(meant)
        assert link["text"].rpartition("/")[2] == str(len(meant))


def check_the_coverage(results, follow):
    culprits = {culprit.op: culprit for culprit in results.culprits}
    marked = set()
    for link in follow(".coverage:first-of-type .names.part a", view="coverage"):
        op, group = link["text"], link["group"]
        if group.endswith("with a failure"):
            marked.add(op)
            assert set(link["ids"]) == set(culprits[op].cases)
            assert ("probably" in group) != culprits[op].is_confirmed
        elif group.endswith("fell back"):
            assert set(link["ids"]) == {c.id for c in results.cases if op in c.fallbacks}
    failing = ids(results, lambda case: case.status in ("fail", "flaky"))
    assert marked >= {op for op in OPS if op in culprits and failing & set(culprits[op].cases)}
