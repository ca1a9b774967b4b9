"""How often an audit of a real model blames a correct device, and how often it names a wrong op.

Which faults change a model's calls is found with no audit. The model runs with each fault, and the
first call whose result is not the clean run's, by more than rounding, is the one to be named.
Give the names of models as arguments to run only those.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import planted  # noqa: F401  (Importing registers its faults.)
import torch

from conformance.devices import open_device, torch_private
from conformance.devices.emulation import fallback, memory
from conformance.devices.faults import FAULTS, Fault, switch_on
from conformance.formats.results import FAILING
from conformance.reports import read_results

HERE = Path(__file__).resolve().parent
SCRIPT = HERE.parent / "examples" / "models" / "pretrained.py"
MODELS, DTYPES = ("distilgpt2", "resnet-50", "whisper-tiny"), ("float32", "bfloat16")
LEGAL = [name for name, fault in FAULTS.items() if fault.legal]
SECONDS = 60  # For one run of a model. A fault may hang it.
SAMPLE = 4096  # Elements of each result that are kept, beside its sum.
# A change of up to so many ulp, in up to so many of the elements, may be a matter of rounding.
ROUNDING = {torch.float32: (16, 1.0), torch.bfloat16: (1, 0.25)}

Digest = tuple[str, list[torch.Tensor]]  # An op's name, and a sample of each of its results.


class Row(NamedTuple):
    run: str
    device: str  # "clean", "legal", or a fault's name.
    changed: str  # The op of the first call that differs.
    blamed: list[str]
    judged: int


def trace(model: Callable[[], object], on_call: Callable[[Digest], None]) -> None:
    def sample(tensor: torch.Tensor) -> torch.Tensor:
        values = (tensor if tensor.is_cpu else memory.on_host(tensor)).detach().flatten()
        values = values.nan_to_num(7) if values.is_floating_point() else values.double()
        total = values.abs().sum(dtype=torch.float32).to(values.dtype).nan_to_num().view(1)
        return torch.cat([values[:: len(values) // SAMPLE + 1], values[-16:], total])

    def handler(op, *args, **kwargs):
        if kernel := any(t.is_npu for t in torch_private.tensors_in(args)) and (
            torch_private.composite_kernel(op, "npu")
        ):
            with torch_private.Intercept(handler):
                return kernel(*args, **kwargs)
        result = op(*args, **kwargs)
        results = torch_private.results_of(op, torch_private.by_name(op, args, kwargs), result)
        results = [torch.tensor(result)] if isinstance(result, int | float) else results
        name = torch_private.name_of(op)
        is_on_device = any(t.is_npu for t in (*results, *torch_private.tensors_in(args)))
        if is_on_device and not (op.is_view or "empty" in name or any(t.is_meta for t in results)):
            on_call((name, list(map(sample, results))))
        return result

    torch.manual_seed(0)
    with torch_private.Intercept(handler):
        model()


def clean_trace(model: Callable[[], object], *faults: Fault) -> list[Digest]:
    """It runs in a fork too, since a process that has run a backward pass cannot fork."""
    with suppress(SystemExit):  # Up to its first call, which leaves the model's code imported.
        trace(model, sys.exit)
    with tempfile.NamedTemporaryFile() as file:
        if not (child := os.fork()):
            digests: list[Digest] = []
            switch_on(faults)
            trace(model, digests.append)
            torch.save(digests, file.name)
            os._exit(0)
        os.waitpid(child, 0)
        return torch.load(file.name)


def differs(found: torch.Tensor, clean: torch.Tensor) -> bool:
    if (found.dtype, found.shape) != (clean.dtype, clean.shape):
        return True
    if clean.dtype not in ROUNDING:
        return not torch.equal(found, clean)
    (ulps, share), error = ROUNDING[clean.dtype], (found - clean).abs()
    ulp = torch.finfo(clean.dtype).eps * (clean.abs() + clean[:-1].abs().mean().nan_to_num())
    return bool((error > ulps * ulp).any() or (error > 0).float().mean() > share)


def first_change(model: Callable[[], object], clean: list[Digest], *faults: Fault) -> str:
    """The op of the first call that the fault changes beyond rounding, or "". It runs in a fork."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        remaining = deque(clean)

        def compare(call: Digest) -> None:
            if call[0] == "clone" and remaining[0][0] != "clone":
                return  # An extra copy changes no value. If it does harm, a later call shows that.
            name, expected = remaining.popleft()
            is_same = call[0] == name and all(map(torch.equal, call[1], expected))
            rewritten = [op for each in faults for op, key in each.kernels if "Autograd" in key]
            if not is_same and rewritten:
                os.write(writer, rewritten[0].encode())  # The calls that differ are its parts.
            elif call[0] != name or any(map(differs, call[1], expected)):
                os.write(writer, name.encode())
            elif is_same:
                return
            os._exit(0)  # After any change at all, later calls have other inputs.

        try:
            signal.alarm(SECONDS)
            switch_on(faults)
            trace(model, compare)
        except Exception:
            os.write(writer, remaining[0][0].encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        changed = pipe.read()
    return "a crash" if os.waitpid(child, 0)[1] else changed


def audit(model: str, dtype: str, faults: list[str]) -> tuple[list[str], int]:
    """The ops that it blames, and how many calls it has judged."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--device=npu", "--emulate=always", "--device-import=planted"]
        options += [f"--report-dir={folder}", *(f"--fault={name}" for name in faults)]
        command = [sys.executable, "-m", "conformance", "audit", *options, SCRIPT, model, "npu"]
        subprocess.run([*command, dtype], cwd=HERE, capture_output=True, check=False)
        results = read_results(Path(folder))
    wrong = (case for case in results.cases if case.status in (*FAILING, "error", "unsupported"))
    blamed = sorted({"_to_copy" if case.blames_a_copy else case.op for case in wrong})
    if not blamed:  # An inconclusive audit of a correct device is a false alarm too.
        blamed = [each.case for each in results.gate.findings if each.category == "unjudged"]
    assert blamed or not results.run.incomplete, results.run.incomplete
    return blamed, sum(case.checks for case in results.cases)


def may_strike(fault: Fault, ops: set[str]) -> bool:
    if fault.legal or "npu" not in fault.devices:
        return False
    if set(fault.replacements) == {fallback.run} and fault.aten_ops and not fault.kernels:
        return not ops.isdisjoint(fault.aten_ops)
    # No model here has autocast or second derivatives, and a training fault may reword a call.
    return fault.suite not in ("bincount", "histc", "bucketize", "training")


def measure(name: str, dtype: str) -> list[Row]:
    open_device("npu", emulate="always")
    function = runpy.run_path(str(SCRIPT))[name.replace("-", "_")]

    def model() -> object:
        return function("npu", getattr(torch, dtype))

    clean = clean_trace(model)
    sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = True  # It is downloaded now.
    assert not first_change(model, clean), "two clean runs differ"
    trials = {"clean": ([], ""), "legal": (LEGAL, ""), "legal, reversed": (LEGAL[::-1], "")}
    for fault in FAULTS.values():
        if not may_strike(fault, {op for op, _ in clean}):
            continue
        # To get an op whole, a fault gives it the CPU's kernel, which rounds in its own way.
        is_rerouted = fault.kernels and fault.replacements
        without = clean_trace(model, replace(fault, replacements={})) if is_rerouted else clean
        if op := first_change(model, without, fault):
            trials[fault.name] = [fault.name], op
    rows = []
    for device, (faults, changed) in trials.items():
        rows.append(Row(f"{name} {dtype}", device, changed, *audit(name, dtype, faults)))
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def main() -> None:
    os.environ |= {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    runs = [(model, dtype) for model in sys.argv[1:] or MODELS for dtype in DTYPES]
    print(*Row._fields, sep=" | ", flush=True)
    # Each run leaves its process offline, so the next gets a new one.
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        rows = [row for found in pool.starmap(measure, runs, chunksize=1) for row in found]
    correct, faulty = [r for r in rows if not r.changed], [r for r in rows if r.changed]
    alarms, judged = sum(bool(r.blamed) for r in correct), sum(r.judged for r in correct)
    print(f"False alarms: {alarms} of {len(correct)} audits, which judged {judged:,} calls.")
    print(f"Named: {sum(r.changed in r.blamed for r in faulty)} of {len(faulty)} changed ops.")
    others = (r for r in faulty if set(r.blamed) - {r.changed, *FAULTS[r.device].aten_ops})
    print(f"Audits that blamed an op that the fault leaves alone: {len(list(others))}.")


if __name__ == "__main__":
    main()
