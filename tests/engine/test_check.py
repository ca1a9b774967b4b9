"""`check` on the CPU, against functions that each have one kind of bug."""

import itertools
import math
import subprocess
import sys

import pytest
import torch

from conformance.api import ALL_DTYPES, edge_values, random_tensor
from conformance.cases.case_run import CaseRun, Conditions
from conformance.cases.examples import decode_example, encode_example
from conformance.declarations import Declarations, Tolerance, Unsupported
from conformance.devices import Adapter
from conformance.formats.results import Case
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import TensorSpec
from conformance.program.printing import literal
from conformance.torchapi.dtypes import raw_bytes
from conformance.variations.axes import choices_for
from conformance.variations.layouts import TRAITS, broadcastable, lay_out
from conformance.variations.variation import SamplingPlanner, combined, is_coherent

X = torch.arange(2.0, 50.0).reshape(6, 8)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def cpu(**fields):
    return Adapter(name="cpu", type="cpu", features=frozenset({"eager"}), **fields)


def run(test, adapter=None, **conditions):
    case = Case(id="suite/case", suite="suite", op="double", status="skipped")
    running = CaseRun(case, adapter or cpu(), Conditions(level="standard", seed=0, **conditions))
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running


def checking(function, x=X, **options):
    return run(lambda device: device.check(function, x, reference=double), **options)


def double(x):
    return x * 2


def ignores_offset(x):
    return x.as_strided(x.shape, x.stride(), 0) * 2


def needs_both(x):
    return x * (3 if x.storage_offset() and x.ndim == 2 and x.stride(0) == 1 else 2)


def wrong_dtype(x):
    return x.double() * 2


def wrong_shape(x):
    return x.flatten()[1:] * 2


def raises_past_32(x):
    if x.numel() > 32:
        raise RuntimeError("too big")
    return x * 2


def changes_input(x):
    result = x * 2
    x.data[(0,) * x.ndim] += 1
    return result


def overruns(x):
    if x.storage_offset():
        x.as_strided((1,), (1,), x.storage_offset() - 1).fill_(9)
    return x * 2


def refuses(x):
    if x.is_floating_point():
        raise NotImplementedError("no floats")


@pytest.mark.parametrize(
    ("function", "kind", "variation"),
    [
        (ignores_offset, "value", "x=offset"),
        (wrong_dtype, "dtype", "plain"),
        (wrong_shape, "shape", "plain"),
        (raises_past_32, "unexpected error", "plain"),
        (changes_input, "input changed", "plain"),
        (overruns, "write out of bounds", "x=offset"),
    ],
)
def test_each_kind_is_told_apart_and_reproduced(function, kind, variation, tmp_path):
    running = checking(function)
    case = running.case
    assert (case.status, case.failure.kind) == ("fail", kind)
    assert variation in case.variations
    assert case.checks > 10  # The other variations still ran.
    script = tmp_path / "repro.py"
    script.write_text(running.script)
    assert "conformance" not in running.script
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1


def test_a_correct_function_passes():
    case = checking(double).case
    assert (case.status, case.unchecked, case.failure) == ("pass", {}, None)


def test_a_bug_that_needs_two_things_is_blamed_on_both():
    case = run(
        lambda device: [device.check(needs_both, X, reference=double) for _ in range(60)]
    ).case
    assert case.variations == ["x=offset+x=transposed", "x=transposed+x=unaligned"]
    assert case.failure.diagnosis.startswith("passes without any one of these")


def test_shrinking_finds_the_threshold_unless_the_failure_is_known():
    x = torch.rand(1000)
    assert checking(raises_past_32, x).case.failure.arguments["x"].startswith("float32[33]")
    known = checking(raises_past_32, x, shrinks=False).case
    assert known.failure.arguments["x"].startswith("float32[1000]")


def test_a_refusal_is_unsupported_and_excused_only_if_declared():
    def test(device):
        device.check(refuses, X, reference=double)

    declared = Declarations(unsupported=(Unsupported(ops=("double",), reason="no FPU"),))
    assert run(test, cpu(declarations=declared)).case.excuse == "declared: no FPU"
    untrue = checking(double, adapter=cpu(declarations=declared)).case
    assert (untrue.status, list(untrue.declared.values())) == ("pass", [False])


def test_a_tolerance_passes_only_what_it_covers():
    declared = Declarations(tolerances=(Tolerance(ulp=1, reason="sloppy"),))

    def one_ulp_off(x):
        return (x * 2).nextafter(x * 3)

    assert checking(one_ulp_off).case.status == "fail"
    assert checking(one_ulp_off, adapter=cpu(declarations=declared)).case.status == "deviation"
    assert checking(ignores_offset, adapter=cpu(declarations=declared)).case.status == "fail"


def test_an_invalid_call_needs_an_error_and_a_control():
    def accepted(device):
        device.check(double, X)
        device.check_raises(double, X[:0])

    assert run(accepted).case.kinds == ["missing error"]
    no_kernel = run(lambda device: device.check_raises(torch.histc, X.int(), bins=0)).case
    assert (no_kernel.status, no_kernel.excuse) == ("unsupported", "the CPU refuses it too")
    with pytest.raises(ValueError, match="needs a control"):
        run(lambda device: device.check_raises(double, X))
    with pytest.raises(ValueError, match="goes to check_raises"):
        run(lambda device: device.check(torch.histc, X, bins=0))


def _with_views(monkeypatch, as_strided):
    """Breaks only the views of the device, since here the device is also the host."""
    real = TensorSpec.view_of

    def view_of(spec, storage, **options):
        is_on_the_device = spec.view and sys._getframe(1).f_code.co_name == "_upload"
        is_a_second_opinion = (
            is_on_the_device and sys._getframe(1).f_locals["self"].adapter.name == "host"
        )
        if is_on_the_device and not is_a_second_opinion:
            return as_strided(storage, *spec.view)
        return real(spec, storage, **options)

    monkeypatch.setattr(TensorSpec, "view_of", view_of)


def test_a_device_with_no_views_is_unsupported_unless_it_declares_that(monkeypatch):
    def no_views(*view):
        raise NotImplementedError("no as_strided")

    _with_views(monkeypatch, no_views)
    case = checking(double).case
    assert (case.status, case.excuse, case.unchecked) == ("unsupported", "", {})
    assert list(case.refused) == ["a view is refused (NotImplementedError: no as_strided)"]
    declared = Declarations(unsupported=(Unsupported(ops=("as_strided",), reason="no views"),))
    excused = checking(double, adapter=cpu(declarations=declared)).case
    assert (excused.status, excused.refused) == ("pass", case.refused)


@pytest.mark.parametrize("call", [(torch.bucketize, X, X[0]), (torch.Tensor.to, X, torch.int32)])
@pytest.mark.parametrize(
    "as_strided",
    [
        lambda x, size, stride, offset: x[: math.prod(size)].view(size),
        lambda x, *view: x[:0],
    ],
    ids=["drops its gaps", "has the wrong shape"],
)
def test_a_broken_view_fails_and_is_not_the_ops_fault(monkeypatch, call, as_strided):
    _with_views(monkeypatch, as_strided)
    case = run(lambda device: device.check(*call)).case
    assert case.status == "fail"
    assert "copy=view" in case.variations
    assert not any(name.startswith("out=") for name in case.variations)
    if call[0] is torch.bucketize:
        assert (case.kinds, case.variations) == (["broken copy"], ["copy=view"])


def test_a_broken_download_fails_and_is_blamed_on_the_copy(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: x + 1 if x.dtype == torch.int64 else x)
    running = run(lambda device: device.check(torch.bincount, torch.tensor([1, 2]).int()))
    counts = running.case
    assert (counts.status, counts.kinds, counts.unchecked) == ("fail", ["broken copy"], {})
    assert counts.failure.call == "input.to('cpu').cpu()"
    assert "bincount(" not in running.script
    copy = run(lambda device: device.check(torch.Tensor.to, X.long(), torch.int64)).case
    assert "value" in copy.kinds


def test_a_devices_message_cannot_escape_the_repros_comment(tmp_path):
    def hostile(x):
        if x.numel() > 1:
            raise RuntimeError('coding: x \r"""\x0c\0 \ud800')
        return x * 2

    compile(checking(hostile).script.encode(), "repro", "exec")
    assert "\r" not in checking(hostile).script


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_layouts_and_literals_keep_every_bit(dtype):
    x = random_tensor((2, 3, 4, 5), dtype)
    for name, trait in TRAITS.items():
        if trait.fits(x.shape, dtype):
            values = broadcastable(x, trait.dim) if trait.kind == "expanded" else x
            layout = lay_out(values, [name, "unaligned"] if trait.aspect != "offset" else [name])
            made = layout.view_of(layout.storage)
            assert raw_bytes(made).tobytes() == raw_bytes(values).tobytes()
    for values in (edge_values(dtype), random_tensor(600, dtype), x[:0], x[0, 0, 0, 0]):
        rebuilt = eval(literal(values), vars(helpers))
        assert (rebuilt.shape, raw_bytes(rebuilt).tobytes()) == (
            values.shape,
            raw_bytes(values).tobytes(),
        )
        example = decode_example(encode_example("f", {"x": values}))[1]
        assert raw_bytes(example["x"]).tobytes() == raw_bytes(values).tobytes()


def test_the_exhaustive_level_meets_every_pair():
    call = call_of(torch.bucketize, (X, X[0].clone()), {}, "", ReferenceOracle(), ProgramBuilder())
    choices = choices_for(call, cpu())
    pairs = {combined(*pair) for pair in itertools.combinations(choices, 2)}
    planned = SamplingPlanner("id", "exhaustive", by_input=False).plan(call, choices)
    assert set(planned) >= set(filter(is_coherent, pairs))
    subjects = {"form", "input", "boundaries", "out", "dirty", "state"}
    assert {choice.subject for choice in choices} == subjects


def remembered(device, x):
    device.check(wrong_dtype, x, reference=double)


def test_a_counterexample_is_replayed_and_is_never_code():
    example = encode_example("remembered", {"x": X})
    assert run(lambda device: None, counterexample=example).case.status == "fail"
    for text in ('{"run":{}}', '{"subprocess":{"x":1}}', "__import__('os')", '{"a":{"$dtype":1}}'):
        case = run(lambda device: None, counterexample=text).case
        assert "no longer fits" in str(case.unchecked)


def test_a_backends_function_mode_reaches_the_call_and_not_its_inputs():
    class BreaksFlip(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0] if func is torch.flip else func(*args, **kwargs or {})

    def test(device):
        assert torch.flip(X[0], [0])[0] == X[0, -1]
        device.check(torch.flip, X, [0])
        device.require("eager")
        assert torch.flip(X, [0]) is X

    with BreaksFlip():
        assert run(test, shields_inputs=True).case.kinds == ["value"]
        # Nor does it reach the reference, even where the test's own code is not shielded.
        assert run(lambda device: device.check(torch.flip, X, [0])).case.kinds == ["value"]


def test_a_plain_test_is_not_blamed_for_a_dtype_that_the_device_lacks(monkeypatch):
    real = torch.Tensor.to

    def no_doubles(x, *args, **kwargs):
        if x.dtype == torch.float64:
            raise TypeError("no float64 here")
        return real(x, *args, **kwargs)

    def outcome(test):
        declared = Declarations(unsupported=(Unsupported(dtypes=("float64",), reason="no FPU"),))
        case = Case(id="device/case", suite="device", op="device", status="skipped")
        running = CaseRun(case, cpu(declarations=declared), Conditions(level="smoke", seed=0))
        with pytest.raises(TypeError):
            running.run(test, test, {})
        return running.case.status, running.case.excuse

    monkeypatch.setattr(torch.Tensor, "to", no_doubles)
    assert outcome(lambda: X.double().to("cpu")) == ("unsupported", "declared: no FPU")
    assert outcome(lambda: X.to(None, None, None, None, None)) == ("fail", "")


def test_wrong_values_do_not_hide_a_wrong_place(monkeypatch):
    def junk_that_is_right_when_strided(x):
        results.append(x * (3 if x.is_contiguous() else 2))
        return results[-1]

    results = []
    monkeypatch.setattr(
        helpers, "home_of", lambda x: "elsewhere:0" if results and x is results[-1] else "cpu"
    )
    case = checking(junk_that_is_right_when_strided).case
    assert (case.kinds, case.variations) == (["placement", "value"], ["plain"])


@pytest.mark.filterwarnings("ignore")
def test_a_graph_adapter_may_trace_the_call():
    class Tracing(Adapter):
        def run(self, function, *tensors):
            return torch.jit.trace(function, tensors, check_trace=False)(*tensors)

    case = checking(double, adapter=Tracing(name="graph", type="cpu", features=frozenset())).case
    assert (case.status, case.checks) == ("pass", 1)


def test_a_reference_that_returns_an_array_blames_no_device():
    with pytest.raises(ValueError, match="returned a numpy array"):
        run(lambda device: device.check(double, X, reference=lambda x: x.numpy() * 2))


def test_gradients_may_have_a_reference():
    def with_half_the_slope(x):
        return x + x.detach()

    def status(kernel):
        x = X.clone().requires_grad_()
        return run(lambda device: device.check_gradients(kernel, x, reference=double)).case.status

    assert (status(lambda x: x + x), status(with_half_the_slope)) == ("pass", "fail")


def test_a_graph_adapter_goes_on_past_a_gradient():
    class Graph(Adapter):
        def run(self, function, *tensors):
            return function(*tensors)

    def test(device):
        device.check_gradients(double, X.clone().requires_grad_())
        device.check(wrong_dtype, X, reference=double)

    case = run(test, Graph(name="graph", type="cpu", features=frozenset())).case
    reason = "needs the feature `eager` or `graph_gradients`"
    assert (case.status, case.unchecked) == ("fail", {reason: 1})
