"""What one shard of `--suite=all` costs past start-up, against the emulated npu's own time.

A test that uses the device itself, and a call that is repeated to see where it runs, count as the
harness's time. Other arguments go to pytest, such as `--shard=2/10`.
"""

import importlib
import os
import sys
import tempfile
import time
from collections.abc import Generator

import pytest
from measuring import PYTEST, exit_if_missed, show
from own_time import own_time


class Timing:
    """A pytest plugin that times all the cases."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        importlib.import_module("torch._dynamo")  # An optimizer imports it, once in a process.
        with own_time(with_guards=False) as watch:
            start = time.perf_counter()
            result = yield
            self.whole, self.own = time.perf_counter() - start, watch.seconds
        return result


def main() -> None:
    timing = Timing()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        options = "-qq", "-n0", "--suite=all", "--shard=1/20"
        if pytest.main([*PYTEST[2:], *options, *sys.argv[1:]], plugins=[timing]):
            sys.exit("the run did not pass")
    detail = f"{timing.whole:.0f} s against {timing.own:.0f} s"
    show("Every op, against the device's own time", timing.whole / timing.own, detail, most=2.5)
    exit_if_missed()


if __name__ == "__main__":
    main()
