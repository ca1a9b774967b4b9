"""`conformance audit` runs a script in this process: `worker FOLDER SCRIPT [ARGS...]`."""

import atexit
import ctypes
import faulthandler
import os
import signal
import sys
from pathlib import Path

import msgspec

from conformance.audit import supervision
from conformance.audit.black_box import BlackBox
from conformance.audit.job import Job, show_unsaved
from conformance.audit.script import run_script
from conformance.audit.session import Session
from conformance.errors import SetupError

_PR_SET_PDEATHSIG = 1


def main(folder: Path, script: str, args: list[str]) -> None:
    stack = (folder / supervision.STACK).open("w")
    faulthandler.enable(stack)
    if sys.platform == "linux":  # It must not outlive the process that watches it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    job = msgspec.json.decode((folder / supervision.JOB).read_bytes(), type=Job)
    box = BlackBox(folder / supervision.BLACK_BOX)
    try:
        session = Session(job, box)
    except SetupError as error:
        box.write_problem(str(error))
        return
    started = (folder / supervision.STAGE).rename(folder / supervision.STARTED)

    process, ending = os.getpid(), None

    # This runs after the script's own exit handlers, and after its threads have ended.
    @atexit.register
    def finish() -> None:
        if os.getpid() != process:
            return
        results = session.finish(ending)
        if box.read_problem():  # The results cannot reach the process that would print them.
            show_unsaved(results)
        started.rename(folder / supervision.FINISHED)

    del sys.path[0]  # The current folder, which `python -m` has put there.
    ending = run_script(script, args)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
