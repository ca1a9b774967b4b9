"""Runs test files from outside the suites: seeded, and on an emulator with its stand-ins."""

import random
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest

from conformance.formats.results import LENIENCY
from conformance.plugin.assignment import SUITES
from conformance.plugin.runner import Runner


class VendorTests:
    """It imports torch late, as the runner does."""

    def __init__(self, runner: Runner, seed: int) -> None:
        self._runner, self._seed = runner, seed

    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.addinivalue_line("markers", "gpu: a vendor's test that needs a GPU")

    @pytest.fixture
    def op_tester(self) -> Any:
        """Builds a PopART graph, runs it on the IPU, and compares it with a reference."""
        adapter = self._runner.adapter
        if (adapter.name, adapter.emulated) != ("ipu", True):
            pytest.skip("op_tester needs --device=ipu")
        from conformance.devices.standins.op_tester import OpTester

        return OpTester()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        if isinstance(collector, pytest.Session) or not _is_vendors(collector):
            return (yield)
        self._seed_from(collector.name)  # Workers must agree on what is drawn at import.
        with self._stand_ins():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not _is_vendors(item):
            return (yield)
        from conformance.plugin.selection import CASE

        self._seed_from(item.stash[CASE].id)
        with self._stand_ins():
            return (yield)

    @pytest.hookimpl(tryfirst=True)  # Before a fixture can fail.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not _is_vendors(item):
            return
        from conformance.plugin.rerun_script import rerun_script
        from conformance.plugin.selection import CASE

        runner = self._runner
        runner.current.script_by_rerun = partial(
            rerun_script, item, item.stash[CASE].id, runner.assignment, runner.adapter
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # The runner may call `runtest` twice.
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if not _is_vendors(item):
            return (yield)
        import numpy as np

        from conformance.devices.standins import leniency

        runtest, states = item.runtest, (np.random.get_state(), random.getstate())

        def with_the_same_draws() -> None:
            __tracebackhide__ = True
            np.random.set_state(states[0])
            random.setstate(states[1])
            leniency.notes.clear()
            runtest()

        item.runtest = with_the_same_draws  # type: ignore[method-assign]
        try:
            return (yield)
        finally:
            vars(item).pop("runtest", None)
            if notes := leniency.notes:
                more = f" (and {len(notes) - 1} more)" if len(notes) > 1 else ""
                self._runner.current.observe(LENIENCY, notes[0] + more)

    def _seed_from(self, name: str) -> None:
        import numpy as np
        import torch

        from conformance.devices import probe

        seed = zlib.crc32(f"{self._seed} {name}".encode())
        np.random.seed(seed)
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        probe.attempt(lambda: self._runner.adapter.module.manual_seed_all(seed))

    @contextmanager
    def _stand_ins(self) -> Iterator[None]:
        from conformance.devices import standins

        adapter = self._runner.adapter
        layer = standins.layer_for(adapter.name) if adapter.emulated else None
        if layer is None:
            yield
            return
        plain = adapter.setup_source
        adapter.setup_source += (
            f"\nfrom conformance.devices import standins\nstandins.install({adapter.name!r})"
        )
        try:
            with layer.active():
                yield
        finally:
            adapter.setup_source = plain


def _is_vendors(node: pytest.Item | pytest.Collector) -> bool:
    return not (node.path.is_relative_to(SUITES) or SUITES.is_relative_to(node.path))
