"""Makes sense of an error that a test raised when it used the device directly."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any

import pytest
import torch

from conformance.devices import Adapter, torch_private
from conformance.engine.trial import Refused
from conformance.errors import in_brief, says_an_op_is_missing
from conformance.formats.results import Case
from conformance.torchapi.dtypes import STANDARD_DTYPES, name_of
from conformance.triage.triage import refusal

# As in `unittest`, `numpy.testing`, `conftest`, `tests/utils.py` and a vendor's `op_tester`.
_TEST_CODE = re.compile(r"(?<![a-z])(py|unit|conf|expect)?test")


def is_the_tests_own(error: BaseException, test: Callable[..., Any]) -> bool:
    """Tells whether `error` is an assertion that the test made, itself or through helpers."""
    if not isinstance(error, AssertionError):
        return isinstance(error, pytest.fail.Exception)
    code = getattr(inspect.unwrap(test), "__code__", None)
    if code is None:
        return True
    # A backend may use an assertion helper too, so what counts is who called the helper.
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        if Path(frame.f_code.co_filename).parent == Path(code.co_filename).parent:
            return True
        if not _is_helper(frame):
            return False
    return True


def _is_helper(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return (
        "__tracebackhide__" in frame.f_code.co_varnames
        or module == "contextlib"  # Some helpers are decorated with it.
        or bool(_TEST_CODE.search(f"{Path(frame.f_code.co_filename).parent.name} {module}"))
    )


def as_refusal(
    error: BaseException, case: Case, adapter: Adapter, rerun: Callable[[], object] | None
) -> Refused | None:
    """Finds a dtype or an op that the test needs and the device lacks. `rerun` runs the test."""
    reason = in_brief(error)
    candidates = []
    if rerun and (dtypes := _dtypes_refused_with(error, adapter)):
        candidates.append(refusal(adapter, "to", dtypes, reason))
    if says_an_op_is_missing(error):
        candidates.append(refusal(adapter, case.op, set(case.params.values()), reason))
    # Some devices hold any dtype, and a kernel refuses it with an error like any other.
    if adapter.declarations.unsupported:
        raising = _op_that_raises(rerun) if rerun else (case.op, set(case.params.values()))
        if raising and (declared := refusal(adapter, *raising, reason)).excuse:
            candidates.append(declared)
    best = max(candidates, key=lambda each: bool(each.excuse), default=None)
    return best and replace(best, ends_the_test=True)


def _dtypes_refused_with(error: BaseException, adapter: Adapter) -> set[str]:
    """Lists those that the device will not hold at all, and refuses with this very error."""
    refused = set()
    for dtype in STANDARD_DTYPES:
        try:
            torch.ones(2, dtype=dtype).to(adapter.card(adapter.index))
        except Exception as other:
            if in_brief(other) == in_brief(error):
                refused.add(name_of(dtype))
    return refused


def _op_that_raises(rerun: Callable[[], object]) -> tuple[str, set[str]] | None:
    """Finds the ATen op whose error ends the test, and the dtypes of its call."""
    raised: dict[str, tuple[str, set[str]]] = {}

    def watched(op: torch_private.Op, *args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception as error:
            dtypes = [t.dtype for t in torch_private.tensors_in([*args, *kwargs.values()])]
            names = set(map(name_of, [*dtypes, *filter(None, [kwargs.get("dtype")])]))
            raised[in_brief(error)] = torch_private.name_of(op), names
            raise

    try:
        with torch_private.Intercept(watched):
            rerun()
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        return raised.get(in_brief(error))
    return None
