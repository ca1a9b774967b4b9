"""Tells a test's own failed assertion from one inside the backend, which is just its error."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any

import pytest

# As in `unittest`, `numpy.testing`, `conftest`, `tests/utils.py` and a vendor's `op_tester`.
_TEST_CODE = re.compile(r"(?<![a-z])(py|unit|conf|expect)?test")


def is_the_tests_own(error: BaseException, test: Callable[..., Any]) -> bool:
    """Whether `error` is an assertion that the test made, itself or through helpers."""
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
