"""`conformance record` writes the distinct calls of a script to a workload file."""

import argparse
import multiprocessing.process
import re
import sys
from pathlib import Path
from unittest import mock

from conformance.audit import script
from conformance.errors import SetupError, in_brief
from conformance.files import check_writable
from conformance.formats.workload import write_workload
from conformance.reports.text import counted, first, one_line


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", required=True, type=Path, metavar="FILE", help="the workload, in JSON")
    script.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    output = options.output.absolute()  # The script may change its folder.
    target = script.target_of(options)
    if output.resolve() == Path(target.name).resolve() or output.is_dir():
        raise SetupError(f"--output={options.output} is the script or a folder. Name a new file.")
    check_writable(output)

    from conformance.audit.recorder import Recorder  # Late, since it needs torch.

    recorder = Recorder()
    start = multiprocessing.process.BaseProcess.start
    watched = mock.patch.object(
        multiprocessing.process.BaseProcess, "start", autospec=True, side_effect=start
    )
    with recorder.recording(), watched as started:
        ending = script.run_script(target)
    if isinstance(ending, KeyboardInterrupt):
        raise ending
    if ending and not (isinstance(ending, SystemExit) and not ending.code):
        why = one_line(in_brief(ending))
        print(f"The script ended with {why}, so no workload was written.", file=sys.stderr)
        return 1
    workload = recorder.workload(re.sub(r"[^A-Za-z0-9_.-]", "_", output.stem)[:100])
    if not workload.calls:
        raise SetupError(f"{target.name} made no ATen call, so there is nothing to record")
    write_workload(workload, output)
    ops = counted(len({call.name for call in workload.calls}), "op")
    print(f"Wrote {counted(len(workload.calls), 'distinct call')} of {ops} to {options.output}.")
    left_out = [f"{counted(n, 'call')} of {what}" for what, n in recorder.left_out.most_common()]
    for line in first(left_out, 10):
        print(f"Left out: {one_line(line)}")
    if started.call_count:
        print(f"Left out: any calls of the script's {counted(started.call_count, 'worker')}")
    return 0
