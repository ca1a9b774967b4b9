"""How the error of a test that asserts for itself is labelled."""

import unittest
from contextlib import suppress

import numpy as np
import pytest
import torch

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter
from conformance.formats.results import Case


class OperatorNotFound(Exception):
    pass


def outcome(action):
    def test():
        action()

    case = Case(id="suite/case", suite="suite", op="to", status="skipped")
    adapter = Adapter(name="cpu", type="cpu", features=frozenset({"eager"}))
    running = CaseRun(case, adapter, Conditions(level="smoke", seed=0))
    with suppress(Exception, pytest.fail.Exception):
        running.run(test, test, {})
    return running.case.status, running.case.kinds


def function_in(module, statement):
    """As if it were installed."""
    scope = {"__name__": module, "np": np, "OperatorNotFound": OperatorNotFound}
    source = f"def function(callback=None):\n    {statement}"
    exec(compile(source, f"/site/{module.replace('.', '/')}.py", "exec"), scope)
    return scope["function"]


@pytest.mark.parametrize(
    "message",
    [
        "Operator with name aten::set_.source_Tensor has no lowering",
        "The operator 'aten::t_' is not currently implemented for the ACME device. Ask for it.",
        "No kernel registered for aten.t_.default",
        "Unsupported operator: aten::t_",
    ],
)
@pytest.mark.parametrize("error", ["OperatorNotFound", "RuntimeError", "AssertionError"])
def test_a_missing_op_is_unsupported_whatever_the_class(error, message):
    lacking = function_in("acme.ops", f"raise {error}({message!r})")
    assert outcome(lacking) == ("unsupported", [])


@pytest.mark.parametrize(
    "message",
    [
        "aten::copy_ is not supported for strided tensors",
        "aten::copy_ has no kernel for more than 4 dimensions",
        "No kernel for aten::copy_.default with an offset",
        ".tolist() is not supported for tensor subclasses",
        "aten::copy_ failed: libacme.so not found",
    ],
)
def test_refusing_some_inputs_is_a_failure(message):
    picky = function_in("acme.ops", f"raise RuntimeError({message!r})")
    assert outcome(picky) == ("fail", ["unexpected error"])


def asserts():
    assert torch.zeros(()), "aten::t_ has no lowering"


KERNEL = function_in("acme.ops", "assert False")
HELPER = function_in("acme.testing.compare", "callback(); assert False")
ASSERTIONS = {
    "plain": asserts,
    "pytest": lambda: pytest.fail("no"),
    "unittest": lambda: unittest.TestCase().assertEqual(1, 2),
    "numpy": lambda: np.testing.assert_allclose([1], [2]),
    "torch": lambda: torch.testing.assert_close(torch.ones(1), torch.zeros(1)),
    "a vendor's helper": lambda: HELPER(int),
    "a hidden helper": function_in("acme.util", "__tracebackhide__ = True; assert False"),
    "a callback": lambda: function_in("acme.ops", "callback()")(asserts),
}
ERRORS = {
    "a kernel": KERNEL,
    "a kernel under a helper": lambda: HELPER(KERNEL),
    "a helper under a kernel": function_in("acme.ops", "np.testing.assert_allclose([1], [2])"),
    "a name that only holds the word": function_in("acme.latest", "assert False"),
}


@pytest.mark.parametrize("name", ASSERTIONS)
def test_the_tests_own_assertion(name):
    assert outcome(ASSERTIONS[name]) == ("fail", ["assertion"])


@pytest.mark.parametrize("name", ERRORS)
def test_an_assertion_inside_the_backend_is_its_error(name):
    assert outcome(ERRORS[name]) == ("fail", ["unexpected error"])
