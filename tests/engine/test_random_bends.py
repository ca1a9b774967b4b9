"""Bends a device at random. Whenever that touches a judged call, the gate must be red."""

import zlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter
from conformance.engine.trial import TrialRunner
from conformance.formats.results import Case, DeviceInfo, Results
from conformance.gate import evaluate_run
from conformance.gate.update import baseline_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = torch.arange(2.0, 26.0).reshape(4, 6)
CALLS = {
    "add": [(torch.add, X, X.half()), (torch.add, X, X[0]), (torch.add, X.int(), 2)],
    "bincount": [(torch.bincount, torch.tensor([1, 2, 2])), (torch.bincount, X[0].int(), X[1])],
    "bucketize": [(torch.bucketize, X, X[1]), (torch.bucketize, X.long(), X[2].long())],
    "flip": [(torch.flip, X, [0]), (torch.flip, X > 9, [1])],
    "sort": [(torch.sort, X.flip(1).long())],
}
ERRORS = {"refuse": NotImplementedError, "raise": RuntimeError}
WAYS = [*ERRORS, "refuse a copy", "corrupt an upload", "corrupt a download", "corrupt a result"]


class Bent(TorchFunctionMode):
    """Goes wrong for one call in `rarity`: always the same ones, or by the order of calls."""

    def __init__(self, op, way="", rarity=1, salt=0, is_steady=True):
        super().__init__()
        self.op, self.way, self.rarity, self.salt, self.is_steady = op, way, rarity, salt, is_steady
        self.calls = self.strikes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_upload = name == "to" and kwargs.get("copy")
        is_mine = {
            "refuse a copy": is_upload,
            "corrupt an upload": is_upload,
            "corrupt a download": name == "cpu",
        }.get(self.way, self.way and name.rstrip("_") == self.op)
        if not (is_mine and self._is_chosen(args)):
            return func(*args, **kwargs)
        if self.way.startswith(("refuse", "raise")):
            self.strikes += 1
            raise ERRORS[self.way.partition(" ")[0]]("bent")
        result = func(*args, **kwargs)
        result = result.clone() if name == "cpu" else result
        self._corrupt(result[0] if isinstance(result, tuple) else result)
        return result

    def _is_chosen(self, args):
        self.calls += 1
        tensors = [(a.dtype, a.shape, a.stride()) for a in args if torch.is_tensor(a)]
        key = repr((self.salt, tensors if self.is_steady else self.calls))
        return zlib.crc32(key.encode()) % self.rarity == 0

    def _corrupt(self, tensor):
        if len(finite := tensor.isfinite().nonzero()):
            at = tuple(finite[-1])
            tensor[at] = ~tensor[at] if tensor.dtype == torch.bool else tensor[at] * 2 + 1000
            self.strikes += 1


def is_judged(way, variation):
    """A corruption is lost in a tensor that is overwritten, or a call that only goes before."""
    subjects = {choice.subject for choice in variation}
    if not way.startswith("corrupt"):
        return True
    if way == "corrupt an upload" and ("dirty", "freed") in variation:
        return False  # Its blocks of poison are freed unread.
    return "state" not in subjects and (way != "corrupt an upload" or subjects.isdisjoint({"form"}))


def results_on(device):
    """Of one case on this device, and whether the device went wrong in a call that was judged."""
    affected, real_run = [], TrialRunner.run

    def run(runner, call, variation, *cache):
        before = device.strikes
        trial = real_run(runner, call, variation, *cache)
        # Only the checker passes a cache. Triage's own trials pass none.
        affected.append(
            bool(cache) and device.strikes > before and is_judged(device.way, variation)
        )
        return trial

    def test(device):
        for call in CALLS[case.op]:
            device.check(*call)

    case = Case(id=f"suite/{device.op}", suite="suite", op=device.op, status="skipped")
    adapter = Adapter(name="bent", type="cpu", features=frozenset({"eager"}))
    conditions = Conditions(level="smoke", seed=0, shields_inputs=True, shrinks=False)
    running = CaseRun(case, adapter, conditions)
    with mock.patch.object(TrialRunner, "run", run), device:
        running.run(lambda: test(running.device), test, {"device": running.device})
    return Results(device=DeviceInfo(name="bent", emulated=True), cases=[running.case]), any(
        affected
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(
    op=st.sampled_from(sorted(CALLS)),
    way=st.sampled_from(WAYS),
    rarity=st.sampled_from([1, 2, 5, 20]),
    salt=st.integers(0, 1000),
    is_steady=st.booleans(),
)
def test_the_gate_is_red_whenever_a_judged_call_was_affected(op, way, rarity, salt, is_steady):
    clean, _ = results_on(Bent(op))
    assert evaluate_run(clean).passed
    device = Bent(op, way, rarity, salt, is_steady)
    bent, was_affected = results_on(device)
    assert was_affected or rarity > 1
    assert bent.cases[0].status != "error", bent.cases[0].message
    for baseline in (None, baseline_of(clean, clean.device)):
        passed = evaluate_run(bent, baseline).passed
        assert not (was_affected and passed)
        assert passed or device.strikes
