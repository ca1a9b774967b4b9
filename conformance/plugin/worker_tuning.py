"""Keeps a worker quick to start, since it starts again after each crash, and small."""

import ctypes
import gc
import importlib
import sys
from collections.abc import Generator

import pytest

_LONG_CASE = 0.02  # Seconds. A shorter one has had no time to use much memory.


class WorkerTuning:
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """glibc keeps the pages of freed tensors for as long as any small object lies past them."""
        is_due = report.duration > _LONG_CASE and sys.platform == "linux"
        if is_due and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        gc.disable()  # Imports make a great many objects, and almost no garbage.
        try:
            _import_unrewritten(session.config, "hypothesis.stateful")
            return (yield)
        finally:
            gc.freeze()
            gc.enable()


def _import_unrewritten(config: pytest.Config, module: str) -> None:
    """pytest recompiles every module of a package that has a plugin, where it cannot cache."""
    finders = list(sys.meta_path)
    rewriter = getattr(config.pluginmanager, "rewrite_hook", None)
    sys.meta_path[:] = [finder for finder in finders if finder is not rewriter]
    try:
        importlib.import_module(module)
    finally:
        sys.meta_path[:] = finders
