"""Every check ends as one result, and only the right party is blamed."""

from contextlib import suppress

import pytest
import torch
from torch.overrides import TorchFunctionMode

from conformance.cases.case_run import CaseRun, Conditions
from conformance.cases.summary import summarize
from conformance.declarations import Declarations, Deviation, Unsupported
from conformance.devices import Adapter
from conformance.engine import executors, judge
from conformance.engine.trial import PASSED, Deviated, Errored, Extent, Failed, NotChecked, Refused
from conformance.errors import Gap
from conformance.formats.results import Case
from conformance.suites.common.canonical import CANONICAL

X = torch.arange(2.0, 50.0).reshape(6, 8)
CASE = Case(id="suite/case", suite="suite", op="op", status="skipped")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FAILED = Failed(kinds=frozenset(["value"]))
EXCUSED, UNEXCUSED = Refused(reason="no", excuse="declared"), Refused(reason="no", excuse="")


@pytest.mark.parametrize(
    ("results", "status"),
    [
        ([PASSED, FAILED, Errored("ours")], "error"),
        ([PASSED, UNEXCUSED, FAILED], "fail"),
        ([PASSED, Failed(kinds=frozenset(["not repeatable"]), is_flaky=True)], "flaky"),
        ([PASSED, EXCUSED, UNEXCUSED, PASSED], "unsupported"),
        ([PASSED, Refused(reason="no", excuse="declared", ends_the_test=True)], "unsupported"),
        ([PASSED, NotChecked("full", gap=Gap.INCONCLUSIVE)], "unjudged"),
        ([PASSED, Deviated(names=("x",))], "deviation"),
        ([PASSED, EXCUSED, NotChecked("random", Extent.CALL)], "pass"),
        ([EXCUSED, NotChecked("random")], "unsupported"),
        ([NotChecked("random")], "skipped"),
    ],
)
def test_the_status_follows_from_the_results_in_any_order(results, status):
    for ordered in (results, results[::-1]):
        case = summarize(CASE, ordered)
        assert case.status == status
        counted = case.checks + sum(case.refused.values()) + sum(case.unchecked.values())
        assert counted == sum(not isinstance(result, Errored) for result in results)


class Kernels(TorchFunctionMode):
    """The CPU as a device, with `kernel(function, *args, **kwargs)` in place of these ops."""

    def __init__(self, names, kernel):
        super().__init__()
        self.names, self.kernel = names.split(), kernel

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "").rstrip("_") in self.names:
            return self.kernel(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})


def run(test, names="", kernel=None, kind=Adapter, conditions=None, **fields):
    adapter = kind(name="device", type="cpu", features=frozenset({"eager"}), **fields)
    running = CaseRun(
        CASE, adapter, Conditions(level="standard", seed=0, shields_inputs=True, **conditions or {})
    )
    with suppress(Exception), Kernels(names, kernel):
        running.run(lambda: test(running.device), test, {"device": running.device})
    return running.case


def declaring(name):
    return Declarations(deviations=(Deviation(name=name, reason="by design"),))


def rejects_a_bad_dim(device):
    device.check(torch.flip, X, [0])
    device.check_raises(torch.flip, X, [5])


@pytest.mark.parametrize(
    ("owner", "name"), [(judge, "compare_outputs"), (executors, "bind"), (executors, "_guards")]
)
def test_an_error_in_the_harness_is_reported_as_one(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, None)
    case = run(lambda device: device.check(torch.add, X, X))
    assert (case.status, case.refused, case.kinds) == ("error", {}, [])


def test_an_error_in_the_harness_is_no_rejection(monkeypatch):
    real = executors.bind

    def test(device):
        device.check(torch.flip, X, [0])
        # With no scope, the harness's own code cannot find the invalid call's input.
        monkeypatch.setattr(
            executors, "bind", lambda n, scope: real(n, {} if [5] in n.args else scope)
        )
        with suppress(Exception):
            device.check_raises(torch.flip, X, [5])

    assert run(test).status == "error"


def test_an_error_in_the_adapter_is_not_the_devices():
    class Careless(Adapter):
        def watch(self, aten_op):
            raise NotImplementedError("to do")

    assert run(lambda device: device.check(torch.histc, X), kind=Careless).status == "error"


def test_a_suites_own_mistake_is_not_the_devices():
    assert run(lambda device: X.no_such_method()).status == "error"
    assert run(lambda device: device.check(torch.mm, X, X)).status == "error"


@pytest.mark.parametrize(
    ("error", "status"),
    [(NameError("typo"), "fail"), (torch.OutOfMemoryError("full"), "pass"), (IndexError(), "pass")],
)
def test_only_a_real_rejection_satisfies_check_raises(error, status):
    def kernel(function, x, dims):
        if dims == [5]:
            raise error
        return function(x, dims)

    case = run(rejects_a_bad_dim, "flip", kernel)
    assert case.status == status
    assert ("out of memory" in str(case.unjudged)) == ("full" in str(error))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("NPU out of memory.")]
)
def test_running_out_of_memory_is_no_verdict(error):
    def kernel(function, x, **out):
        if x.numel() > 8:
            raise error
        return function(x, **out)

    def checks(device):
        device.check(torch.neg, X[0].clone())
        device.check(torch.neg, X)

    def asserts(device):
        device.require("eager")
        assert torch.neg(X).sum() < 0

    for test in (checks, asserts):
        case = run(test, "neg", kernel)
        assert (case.status, case.message) == ("unjudged", "the device ran out of memory")


def test_a_write_out_of_bounds_counts_where_values_are_not_judged():
    def overruns(function, x, *args, **kwargs):
        if x.storage_offset():
            x.as_strided((1,), (1,), x.storage_offset() - 1).fill_(9)
        return function(x, *args, **kwargs)

    def test(device):
        device.check(torch.Tensor.uniform_, X)

    assert (run(test).status, run(test).message) == ("skipped", "the result is random")
    assert run(test, "uniform", overruns).kinds == ["write out of bounds"]


def test_no_call_is_sent_as_valid_that_the_cpu_refuses():
    refused = []

    def watches(function, *args, **kwargs):
        try:
            return function(*args, **kwargs)
        except Exception as error:
            refused.append(error)
            raise

    def test(device):
        device.check(torch.repeat_interleave, X[0], torch.full((8,), 2), output_size=16)
        device.check(torch.lu_unpack, *torch.linalg.lu_factor(X[:, :6].sin()))
        device.check(torch.add, X, X.clone())
        device.check(torch.where, X > 9, X, -X)

    case = run(test, "repeat_interleave lu_unpack add where", watches)
    assert (case.status, refused) == ("pass", [])


def test_a_result_in_a_dtype_that_the_device_lacks_is_excused():
    def no_doubles(function, x, weights=None, **options):
        if weights is not None and weights.dtype != torch.float32:
            raise RuntimeError("no float64 here")
        return function(x, weights, **options)

    declared = Declarations(unsupported=(Unsupported(dtypes=("float64",), reason="no FPU"),))
    indices = torch.tensor([1, 2])
    case = run(
        lambda device: device.check(torch.bincount, indices, indices),
        "bincount",
        no_doubles,
        declarations=declared,
    )
    assert (case.status, case.excuse) == ("unsupported", "declared: no FPU")


def flushing(function, *args, **kwargs):
    torch.set_flush_denormal(True)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "op", ["nonzero", "unique", "sort", "topk", "median", "kthvalue", "mode", "mul"]
)
def test_a_device_that_flushes_subnormals(op):
    if not torch.set_flush_denormal(False):
        pytest.skip("this processor cannot flush")
    x = torch.tensor([[3e-40, 1.0, -2e-40, 1e-40, 0.0, 1.0, 2e-40]] * 2)
    args = {"topk": (4,), "median": (1,), "kthvalue": (2,), "mul": (2,)}.get(op, ())

    def test(device):
        device.check(getattr(torch, op), x, *args, canonical=CANONICAL.get(op))

    def also_wrong(function, x, *args, **kwargs):
        return flushing(function, x + 5, *args, **kwargs)

    declared = declaring("flushes-subnormals")
    assert run(test, op, flushing, declarations=declared).status == "deviation"
    assert run(test, op, also_wrong, declarations=declared).status == "fail"
    undeclared = run(test, op, flushing)
    assert undeclared.status == "fail"
    assert "fits the deviation `flushes-subnormals`" in undeclared.message


def test_a_bug_that_only_looks_like_a_deviation_gets_no_hint():
    def narrowing(function, *args, **kwargs):
        return function(*args, **kwargs).float()

    def flushing_if_strided(function, x, *args, **kwargs):
        is_kept = x.is_contiguous() or kwargs
        return function(x if is_kept else x * (x.abs() > 1e-38), *args, **kwargs)

    tiny = torch.tensor([[3e-40, 1.0, -2e-40]] * 2)
    for x, kernel in ((X.double(), narrowing), (tiny, flushing_if_strided)):
        case = run(lambda device, x=x: device.check(torch.neg, x), "neg", kernel)
        assert case.status == "fail"
        assert "deviation" not in case.message


def test_a_16_bit_scan_may_be_declared():
    def in_16_bits(function, x, dim, **out):
        """In blocks, with a running total in the tensor's dtype, as CUDA does."""
        total, blocks = x.new_zeros(()), []
        for block in x.split(32):
            blocks.append(torch.cumsum(block, 0) + total)
            total = blocks[-1][-1]
        return function(torch.zeros_like(x) + x, dim, **out).copy_(torch.cat(blocks))

    def status(x, kernel=in_16_bits, **fields):
        return run(
            lambda device: device.check(torch.cumsum, x, 0), "cumsum", kernel, **fields
        ).status

    def scan(function, x, dim, out=None):
        result = in_16_bits(torch.cumsum, x.clone(), dim)
        if function.__name__.endswith("_") or out is not None:
            return (x if out is None else out.resize_(x.shape)).copy_(result)
        return result

    long = torch.full((4097,), 1.1, dtype=torch.bfloat16)
    declared = declaring("scans-in-16-bits")
    assert (status(long, scan), status(long, scan, declarations=declared)) == ("fail", "deviation")

    def lazy_scan(function, x, dim, **out):
        return function(x, dim, **out).mul_(1.001)

    assert status(long.float(), lazy_scan, declarations=declared) == "fail"


def test_a_result_that_may_hold_anything_does_not_turn_the_blame_on_the_copy():
    def kernel(func, x, *args, **kwargs):
        if func.__name__ == "sort":
            result = func(x, *args, **kwargs)
            result[1].zero_()
            return result
        if x.dtype == torch.bool and kwargs.get("copy"):  # A real transfer keeps each byte.
            return func(x.view(torch.uint8), *args, **kwargs).view(torch.bool)
        return func(x, *args, **kwargs)

    def test(device):
        device.check(torch.sort, X > 9, canonical=CANONICAL["sort"])

    assert run(test, "sort to", kernel).kinds == ["value"]
