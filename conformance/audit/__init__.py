"""An audit judges the calls that a user's own code makes on a device."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

from conformance.audit.black_box import BlackBox
from conformance.audit.job import conclude, plan
from conformance.formats.results import Results
from conformance.reports.claim import FolderClaim

__all__ = ["Audit"]


class Audit:
    """Audits the code in a `with` block, as `conformance audit` does a script.

    The arguments are that command's options. At the end of the block it writes the report and
    prints the summary. A wrong op raises nothing: look at `passed`. If the report cannot be
    written, it prints the summary and raises `SetupError`.
    """

    results: Results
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
        from conformance.audit.session import Session  # Late, since it needs torch.

        self._claim = FolderClaim(Path(self._job.folder))
        try:
            self._session = Session(self._job, BlackBox(), is_a_block=True)
        except BaseException:
            self._claim.release()
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._claim:
            self.results = self._session.finish(error)
            self.passed = False  # It stays so if the report cannot be written.
            self.passed = conclude(self._job, self.results)
