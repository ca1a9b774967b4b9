"""Makes a worker start faster, since it starts again after each crash."""

import gc
import importlib
import sys
from collections.abc import Generator

import pytest


class Startup:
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
