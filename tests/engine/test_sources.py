"""Each rule of the engine holds for every source. The CPU, with one bent op, is the device."""

import contextlib
import itertools
import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch

from conformance.audit import Audit
from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import open_device, torch_private
from conformance.devices.torch_private import name_of
from conformance.formats.results import Case, DeviceInfo, Results
from conformance.formats.workload import RecordedCall, Tensor
from conformance.gate import evaluate_run
from conformance.gate.update import baseline_of
from conformance.oracles import call as calls
from conformance.program import data as program_data
from conformance.program.data import View
from conformance.variations import axes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHAPES = (4, 6), (3, 9), (8, 2)


def bent(name, bend):
    """`bend` is given the op's right result and its arguments, and returns the device's."""

    def kernel(op, *args, **kwargs):
        result = op(*args, **kwargs)
        return bend(result, *args) if name_of(op) == name else result

    return torch_private.Intercept(kernel)


def case_of(test, op="tanh"):
    case = Case(id=f"suite/{op}", suite="suite", op=op, status="skipped")
    running = CaseRun(case, open_device("cpu"), Conditions(level="smoke", seed=0))
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running.case


def in_a_suite(folder):
    return case_of(lambda device: [device.check(torch.tanh, torch.rand(s) + 1) for s in SHAPES])


def in_a_workload(folder):
    calls = [
        RecordedCall("tanh.default", {"self": Tensor("float32", s, range=(1, 2))}) for s in SHAPES
    ]
    return case_of(lambda device: device.check_recorded(calls))


def audited(folder, script):
    usual_dispatch = torch_private.usual_dispatch

    @contextlib.contextmanager
    def keeping_the_bend():
        """An audit's own calls skip the script's modes, until these are entered afresh."""
        with usual_dispatch():
            with torch_private.only_intercepting(None):
                pass
            yield

    with (
        mock.patch.object(torch_private, "usual_dispatch", keeping_the_bend),
        Audit("cpu", report_dir=folder) as audit,
    ):
        script()
    return {case.op: case for case in audit.results.cases}


def in_an_audit(folder):
    def script():
        for shape in SHAPES:
            with contextlib.suppress(NotImplementedError):
                (torch.rand(shape) + 1).tanh()

    return audited(folder, script)["tanh"]


each_source = pytest.mark.parametrize("source", [in_a_suite, in_a_workload, in_an_audit])


def one_nan(result, *_):
    return (result * 1.0001).put(torch.tensor(0), torch.tensor(math.nan))


def one_huge(result, *_):
    return (result * 1.0001).put(torch.tensor(0), torch.tensor(1e6))


@each_source
@pytest.mark.parametrize(
    "worse", [lambda y, x: y * math.nan, lambda y, x: y * 42, one_nan, one_huge]
)
def test_a_baseline_that_accepts_a_small_error_accepts_no_large_one(source, worse, tmp_path):
    def results(bend):
        with bent("tanh", bend):
            return Results(device=DeviceInfo(name="cpu", emulated=False), cases=[source(tmp_path)])

    slightly_off = results(lambda y, x: y * 1.0001)
    baseline = baseline_of(slightly_off, slightly_off.device)
    assert evaluate_run(results(lambda y, x: y * 1.0001), baseline).passed
    assert [each.category for each in evaluate_run(results(worse), baseline).findings] == [
        "worse failure"
    ]


@each_source
def test_a_call_that_fails_and_then_passes_is_flaky(source, tmp_path):
    calls = itertools.count()
    with bent("tanh", lambda y, x: y.add_(next(calls) == 0)):
        case = source(tmp_path)
    assert (case.status, case.kinds) == ("flaky", ["not repeatable"])


@each_source
@pytest.mark.parametrize(
    ("refuses", "status"),
    [
        (lambda x: True, "unsupported"),
        (lambda x: x.numel() == 24, "fail"),  # The first call.
        (lambda x: x.numel() == 16, "fail"),  # The last.
        (lambda x: x.numel() != 16, "fail"),  # The simplest too.
    ],
)
def test_only_an_op_that_is_always_refused_is_unsupported(source, refuses, status, tmp_path):
    def bend(result, x):
        if refuses(x):
            raise NotImplementedError("not for this input")
        return result

    with bent("tanh", bend):
        assert source(tmp_path).status == status


@each_source
def test_a_call_that_changes_its_input_fails(source, tmp_path):
    with bent("tanh", lambda y, x: (x.zero_(), y)[1]):
        assert "input changed" in source(tmp_path).kinds


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("tanh_.default", {"self": Tensor("float32", (4, 6))}),
        ("tanh_.default", {"self": Tensor("float32", (4, 6), strides=(8, 1))}),
        ("tanh.out", {"self": Tensor("float32", (4, 6)), "out": Tensor("float32", (4, 6))}),
    ],
)
def test_a_workload_sees_a_write_past_the_end(op, arguments):
    def write_past_the_end(result, *_):
        result.as_strided([1], [1], View.of(result).span).fill_(5)
        return result

    def check(device):
        device.check_recorded([RecordedCall(op, arguments)])

    assert case_of(check).status == "pass"
    with bent("tanh", write_past_the_end):
        assert case_of(check).kinds == ["write out of bounds"]


def test_a_workload_may_resize_its_out():
    arguments = {"self": Tensor("float32", (4, 6)), "out": Tensor("float32", (2,))}
    case = case_of(lambda device: device.check_recorded([RecordedCall("tanh.out", arguments)]))
    assert case.status == "pass"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[:, :3].view(-1),
        lambda x: x[:1].expand(4, 6).add_(1),
        lambda x: torch.view_as_complex(x[:, ::3]),
        lambda x: torch.view_as_complex(x.view(-1)[1:5].view(2, 2)),
        lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]),
        lambda x: torch.view_as_real(torch.complex(x, x).conj()),
    ],
)
def test_an_audit_blames_nobody_for_an_error_that_the_cpu_raises_too(mistake, tmp_path):
    def script():
        with pytest.raises(RuntimeError):
            mistake(torch.rand(4, 6))

    cases = audited(tmp_path, script).values()
    assert {case.status for case in cases} <= {"pass", "skipped"}
    assert "the call raised, and PyTorch's CPU rejects it too" in json.dumps(
        [c.unchecked for c in cases]
    )


@pytest.mark.parametrize("function", [torch.as_strided, lambda x, *view: x.as_strided(*view) + 1])
def test_a_call_may_use_the_storage_around_its_view(function):
    def check(device):
        device.check(function, torch.arange(9)[:3], [2, 2], [3, 1])

    assert case_of(check).status == "pass"
    with bent("as_strided", lambda y, x, *view: y.T if y.shape == (2, 2) else y):
        assert case_of(check).status == "fail"


def example_under(heading):
    """Runs the code of that section of the page on architecture, and returns what it defines."""
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    code = page.partition(f"## {heading}\n")[2].partition("```python\n")[2].partition("```")[0]
    scope = {**vars(axes), **vars(program_data), **vars(calls), "__name__": __name__}
    exec(code, scope)
    return scope


def test_the_documented_source_works():
    long_sum = example_under("Adding a source")["long_sum"]

    def check(device):
        device.check_call(long_sum(4096))

    assert case_of(check).status == "pass"
    with bent("sum", lambda y, x: y + (len(x) > 100)):
        assert case_of(check).failure.diagnosis.startswith("fails for 128 elements")


def test_the_documented_axis_works(monkeypatch):
    axis = example_under("Adding an axis")["NoGradAxis"]()
    monkeypatch.setattr(axes, "AXES", (*axes.AXES, axis))
    monkeypatch.setitem(axes._BY_SUBJECT, axis.subject, axis)

    def function(x):
        return x + (not torch.is_grad_enabled())

    case = case_of(lambda device: device.check(function, torch.rand(3), reference=torch.clone))
    assert case.variations == ["autograd=off"]


def findings_after(before, now):
    old, new = (
        Results(device=DeviceInfo(name="cpu", emulated=False), cases=[c]) for c in (before, now)
    )
    return [each.category for each in evaluate_run(new, baseline_of(old, old.device)).findings]


@each_source
def test_a_baseline_notices_a_bug_that_spreads_to_more_calls(source, tmp_path):
    with bent("tanh", lambda y, x: y * (x.numel() != 16)):
        before = source(tmp_path)
    with bent("tanh", lambda y, x: y * 0):
        assert findings_after(before, source(tmp_path)) == ["worse failure"]


@pytest.mark.parametrize(
    ("op", "mild", "grave"),
    [
        ("sort", lambda y, *_: (y[0] * 1.0001, y[1]), lambda y, *_: (y[0] * 1.0001, y[1] * 0)),
        ("frexp", lambda y, *_: (y[0] * 1.0001, y[1]), lambda y, *_: (y[0] * 1.0001, y[1] + 9)),
        ("linalg_qr", lambda y, *_: (y[0] * 1.001, y[1]), lambda y, *_: (y[0] * 0, y[1])),
    ],
)
def test_a_listed_error_hides_no_other_result_and_no_junk(op, mild, grave):
    overload = "frexp.Tensor" if op == "frexp" else f"{op}.default"
    call = RecordedCall(overload, {"A" if op == "linalg_qr" else "self": Tensor("float32", (9, 9))})

    def case(bend):
        with bent(op, bend):
            return case_of(lambda device: device.check_recorded([call]))

    assert findings_after(case(mild), case(mild)) == []
    assert findings_after(case(mild), case(grave)) == ["worse failure"]


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("zero_.default", {"self": Tensor("float32", (4, 6), strides=(0, 1))}),
        (
            "sort.values",
            {
                "self": Tensor("float32", (6,)),
                "values": Tensor("float32", (6,)),
                "indices": Tensor("int64", (6,)),
            },
        ),
    ],
)
def test_a_workload_may_write_to_an_expanded_tensor_or_to_indices(op, arguments):
    assert (
        case_of(lambda device: device.check_recorded([RecordedCall(op, arguments)])).status
        == "pass"
    )


def test_an_audit_sees_a_random_ops_stray_write_and_keeps_the_scripts_numbers(tmp_path):
    def script():
        torch.manual_seed(0)
        torch.zeros(4, 8)[:, :5].uniform_()
        drawn.append(torch.rand(3).tolist())

    def write_past_a_row(result, *_):
        result.as_strided([1], [1], result.storage_offset() + 5).fill_(77)
        return result

    drawn = []
    script()
    assert audited(tmp_path, script)["uniform"].status == "pass"
    assert drawn[0] == drawn[1]
    with bent("uniform", write_past_a_row):
        assert audited(tmp_path, script)["uniform"].kinds == ["write out of bounds"]
