"""Sums up the tests that `kernel_tests` made: one for each function that a vendor gave it."""

from collections import defaultdict
from typing import NamedTuple

from conformance.formats.results import ONLY_TAKES, OPTIONS_LEFT_OUT, Case, Results
from conformance.gate.patterns import stem


class KernelTest(NamedTuple):
    """Holds the cases of one function."""

    name: str
    contract: str
    cases: list[Case]

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases if case.is_failure]

    @property
    def failing_aspects(self) -> list[str]:
        return list(dict.fromkeys(case.params["aspect"] for case in self.failures))

    @property
    def never_asked(self) -> list[str]:
        """Lists the parts of the contract that the run says nothing of."""
        remarks = (
            f"{topic} {case.observed[topic]}"
            for case in self.cases
            for topic in (OPTIONS_LEFT_OUT, ONLY_TAKES)
            if topic in case.observed
        )
        return list(dict.fromkeys(remarks))


def kernel_tests(results: Results) -> list[KernelTest]:
    """Puts those with the most failures first."""
    cases: dict[str, list[Case]] = defaultdict(list)
    for case in results.cases:
        if case.is_of_a_contract:
            cases[stem(case.id)].append(case)
    tests = (KernelTest(name, own[0].op, own) for name, own in cases.items())
    return sorted(tests, key=lambda test: (-len(test.failures), test.name))
