"""`conformance import-skips` adds a vendor's list of switched-off PyTorch tests to a baseline."""

import argparse
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from conformance.errors import SetupError
from conformance.files import check_writable
from conformance.formats.settings import Emulate, resolve
from conformance.gate import Baseline, editing, load_baseline
from conformance.gate.skip_lists import ListedTest, NameMapper, Unmapped, joined, read_skip_list
from conformance.reports.text import counted, one_line


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", type=Path, metavar="FILE", help="names of tests, one to a line, or torch_npu's JSON"
    )
    add("--device", metavar="NAME", help="as in the names of the tests")
    add("--baseline", metavar="FILE", help="it is created if need be")
    add("--emulate", metavar="WHEN", help="as the runs will have it: auto, always or never")


def run(options: argparse.Namespace) -> int:
    given = {key: vars(options)[key] for key in ("device", "baseline", "emulate")}
    settings = resolve({key: text for key, text in given.items() if text is not None}, Path.cwd())
    device, path = settings.device.partition(":")[0].strip().lower(), settings.baseline_path
    if not (device and path):
        raise SetupError("import-skips needs --device=NAME and --baseline=FILE")
    if not (tests := read_skip_list(options.file)):
        raise SetupError(f"{options.file} lists no tests")
    old = load_baseline(path, missing_ok=True)
    if old and old.device.strip().lower() != device:
        raise SetupError(f"{path} is the baseline of {old.device}, and not of {device}")
    check_writable(path)

    mapper = NameMapper(_ops_by_name(), device)
    skips, unmapped = [], defaultdict[str, list[ListedTest]](list)
    for test in tests:
        try:
            skips.append(mapper.skip_for(test))
        except Unmapped as reason:
            unmapped[str(reason)].append(test)
    for why, group in unmapped.items():
        print(f"Not mapped, since {why}:")
        print(*(f"  {one_line(test.name)}" for test in group), sep="\n")
    if idle := [test for skip in skips if not skip.subjects for test in skip.tests]:
        print("These cover no failure, since they name no kind of check that the harness makes:")
        print(*(f"  {one_line(test)}" for test in idle), sep="\n")
    if not skips:
        raise SetupError(
            f"no name in {options.file} could be mapped, so {path} is not written. "
            f"A name should look like test_compare_cpu_add_{device}_float16."
        )

    start = old or Baseline(device=device, emulated=_is_emulated(device, settings.emulate))
    new = replace(start, skips=tuple(joined([*start.skips, *skips])))
    editing.save(path, old, new, list(range(len(new.known))))
    print(
        f"Mapped {len(skips):,} of {counted(len(tests), 'name')} to "
        f"{counted(len(joined(skips)), 'skip')}, of {counted(len({s.op for s in skips}), 'op')}."
    )
    outcome = "is up to date" if new == old else "updated" if old else "created"
    print(f"{path} {outcome}, for {'an EMULATED' if new.emulated else 'a real'} {device}.")
    return 0


def _ops_by_name() -> dict[str, str]:
    """Finds the op that cases name, for each name that PyTorch's tests may have for it."""
    from conformance.torchapi import opinfo

    entries = opinfo.database()
    ops = {alias.name: entry.name for entry in entries for alias in entry.aliases}
    ops |= {name: entry.name for entry in entries for name in (entry.full_name, entry.name)}
    others = [each.name for family in opinfo.foreach_database().values() for each in family]
    others += [each.name for each in (*opinfo.module_database(), *opinfo.optimizer_database())]
    return {name: name for name in others} | ops


def _is_emulated(device: str, emulate: Emulate) -> bool:
    """Tells whether a run here would emulate it. A device that is not here is taken to be real."""
    from conformance.devices import open_device

    try:
        return open_device(device, emulate=emulate).emulated
    except SetupError:
        if emulate == "always":
            raise
        return False
