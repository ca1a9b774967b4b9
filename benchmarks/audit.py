"""What an audit costs: the time of training and of decoding, and the memory of 1,000 steps.

Decoding needs `transformers`, and downloads its model.
"""

import io
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import torch
from measuring import exit_if_missed, show

from conformance.audit import Audit
from conformance.devices import open_device

WIDTH, TOKENS = 768, (8, 128)
DECODED = 32
STACKS = Path(__file__).resolve().parents[1] / "examples" / "models" / "stacks.py"
MEGABYTE = 2**20


def trainer(width: int, tokens: tuple[int, int]) -> Callable[[], None]:
    """One transformer block with its optimizer. The function makes one step."""
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0, "gelu", batch_first=True)
    optimizer = torch.optim.AdamW(block.to("npu").parameters(), 1e-4)
    batch, target = torch.randn(2, *tokens, width).to("npu")

    def step() -> None:
        torch.nn.functional.mse_loss(block(batch), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@contextmanager
def audit(mode: str) -> Iterator[None]:
    """`mode` is "none", "default" or "every". It prints nothing, and must pass."""
    if mode == "none":
        yield
        return
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        audited = Audit("npu", emulate="always", every_call=mode == "every", report_dir=folder)
        with redirect_stdout(io.StringIO()), audited:
            yield
    assert audited.passed


def seconds(mode: str, work: Callable[[], object], times: int = 1) -> float:
    start = time.perf_counter()
    with audit(mode):
        for _ in range(times):
            work()
    return time.perf_counter() - start


def compare(what: str, work: Callable[[], object], times: int, bars: dict[str, float]) -> None:
    plain = min(seconds("none", work, times) for _ in range(2))
    for mode, bar in bars.items():
        taken = seconds(mode, work, times)
        calls = "by default" if mode == "default" else "with every call"
        detail = f"{taken:.1f} s, and {plain:.1f} s with no audit"
        show(f"{what} {calls}", taken / plain, detail, most=bar)


def peaks(mode: str, width: int, tokens: tuple[int, int], steps: list[int]) -> None:
    """Prints this process's peak megabytes after each of these numbers of steps."""
    step, found = trainer(width, tokens), []
    with audit(mode):
        for done in range(1, steps[-1] + 1):
            step()
            if done in steps:
                found.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    print(*found)


def peaks_in_a_new_process(*arguments: str) -> list[int]:
    return list(map(int, subprocess.check_output([sys.executable, __file__, *arguments]).split()))


def main() -> None:
    # Memory goes first: a new process starts with its parent's peak as its own.
    (without,), (audited,) = (peaks_in_a_new_process(m, "large") for m in ("none", "every"))
    rows = TOKENS[0] * TOKENS[1]
    largest = 3 * 4 * max(rows, WIDTH) * 4 * WIDTH / MEGABYTE  # The gradient of gelu.
    detail = f"{audited - without} MB and {largest:.0f} MB"
    show("Extra memory, against the largest call", (audited - without) / largest, detail)
    early, late = peaks_in_a_new_process("default", "long")
    growth = round(late / early, 1)
    show("Memory after 1,000 steps, against 100", growth, f"{late} MB and {early} MB", most=1)

    seconds("default", trainer(WIDTH, TOKENS))  # Imports and caches.
    compare("Ten training steps", trainer(WIDTH, TOKENS), 10, {"default": 3, "every": 12})
    decoder = runpy.run_path(str(STACKS))["decoder"]
    compare(f"Decoding {DECODED} tokens", decoder("npu", DECODED), 1, {"default": 5})
    exit_if_missed()


if __name__ == "__main__":
    torch.set_num_threads(1)
    open_device("npu", emulate="always")
    if not sys.argv[1:]:
        main()
    elif sys.argv[2] == "large":
        peaks(sys.argv[1], WIDTH, TOKENS, [3])
    else:
        peaks(sys.argv[1], 64, (2, 16), [100, 1000])
