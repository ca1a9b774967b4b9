"""An audit judges the calls that a user's own code makes on a device.

Each Python process of an audited script imports this package as it starts, so it imports little.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance.formats.results import Results

__all__ = ["Audit"]


class Audit:
    """Audits the code in a `with` block, as `conformance audit` does a script.

    The arguments are that command's options. At the end of the block it writes the report and
    prints the summary. A wrong op raises nothing: look at `passed`. If the report cannot be
    written, it prints the summary and raises `SetupError`.
    """

    results: "Results"
    passed: bool

    def __init__(
        self,
        device: str,
        *,
        every_call: bool = False,
        save_inputs: bool = False,
        report_dir: str | os.PathLike[str] | None = None,
        baseline: str | os.PathLike[str] | None = None,
        declarations: str | os.PathLike[str] | None = None,
        device_import: Sequence[str] = (),
        emulate: str | None = None,
        fault: Sequence[str] = (),
        forbid_fallback: bool = False,
    ) -> None:
        from conformance.audit.job import plan

        paths = {"report_dir": report_dir, "baseline": baseline, "declarations": declarations}
        options = {
            **{name: path and os.fspath(path) for name, path in paths.items()},
            "device_import": [device_import] if isinstance(device_import, str) else device_import,
            "fault": [fault] if isinstance(fault, str) else fault,
            "emulate": emulate,
            "forbid_fallback": forbid_fallback,
        }
        given = {"device": str(device)} | {name: value for name, value in options.items() if value}
        self._job = plan(given, "a block", every_call=every_call, save_inputs=save_inputs)

    def __enter__(self) -> "Audit":
        from conformance.audit.block import Block

        with ExitStack() as stack:
            self._block = Block(self._job, stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from conformance.audit.job import conclude

        if not self._block.is_in_its_own_process:  # A fork has left the block too.
            self._block.leave(None)
            return
        with self._stack:
            self.results = self._block.finish(error)
            self.passed = False  # It stays so if the report cannot be written.
            self.passed = conclude(self._job, self.results)
