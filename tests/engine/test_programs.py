"""What `check` takes: any pytree, modules, devices, given layouts, and compilers."""

import collections
import dataclasses
import decimal
import enum
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter, open_device
from conformance.engine.executors import executor_for
from conformance.engine.trial import TrialRunner
from conformance.formats.results import Case, Failure
from conformance.ops.spec import OpSpec
from conformance.ops.table import NAMES
from conformance.oracles.call import Call, call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import Method, Node, Program, Ref, TensorSpec
from conformance.repro.of_tests import script_of_test
from conformance.repro.scripts import Frame, ScriptWriter
from conformance.variations.axes import choices_for
from conformance.variations.variation import PLAIN, SamplingPlanner

X = torch.arange(2.0, 50.0).reshape(6, 8)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    scale: float


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
        self.layers[2].weight = self.layers[0].weight
        self.register_buffer("shift", torch.ones(8))

    def forward(self, x):
        return {"hidden": torch.neg(self.layers(x) + self.shift)}


class WrongNeg(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.abs if func is torch.neg else func)(*args, **kwargs or {})


WRONG_NEG = "torch.neg = torch.abs"  # The same, for a script.


def run(test, adapter=None):
    adapter = adapter or Adapter(name="device", type="cpu", features=frozenset({"eager"}))
    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    running = CaseRun(case, adapter, Conditions(level="standard", seed=0, shields_inputs=True))
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running


def exit_status(script, before=""):
    """Of a script that is run in this process, with torch as `before` leaves it."""
    neg = torch.neg
    try:
        exec(before, {"torch": torch})
        exec(compile(script, "repro", "exec"), {"__name__": __name__})
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else 1
    finally:
        torch.neg = neg
    return 0


def of_a_dict(batch):
    return torch.neg(batch["a"]) + batch["b"][0]


def of_a_pair(pair):
    return Pair(pair.left, torch.neg(pair.right))


def of_a_batch(batch):
    return Batch(torch.neg(batch.tokens) * batch.scale, 1.0)


def of_a_module(module, x):
    return module(x)


@pytest.mark.parametrize(
    "call",
    [
        (of_a_dict, {"a": X, "b": [X[0]]}),
        (of_a_dict, collections.OrderedDict(a=X, b=(X,))),
        (of_a_pair, Pair(X, X + 1)),
        (of_a_batch, Batch(X, 2.5)),
        (of_a_module, Block(), X),
        (Block(), X),
    ],
)
def test_any_pytree_is_checked_and_has_a_sound_script(call):
    clean = run(lambda device: device.check(*call)).case
    assert (clean.status, clean.checks > 10) == ("pass", True)
    with WrongNeg():
        running = run(lambda device: device.check(*call))
    assert (running.case.kinds, running.case.warnings) == (["value"], [])
    assert (exit_status(running.script, WRONG_NEG), exit_status(running.script)) == (1, 0)


def test_a_modules_tensors_are_varied_and_its_own_are_left_alone():
    class IgnoresStrides(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is nn.functional.linear:
                x, weight, bias = args
                args = x, weight.as_strided(weight.shape, (weight.shape[1], 1)), bias
            return func(*args, **kwargs or {})

    linear, norm = nn.Linear(8, 2), nn.BatchNorm1d(8)
    with IgnoresStrides():
        case = run(lambda device: device.check(linear, X)).case
    assert "weight=transposed" in case.variations
    assert case.failure.call.startswith("Linear(in_features=8, out_features=2, bias=True)(input")
    for module in (norm, nn.GRU(8, 3)):
        assert run(lambda device, module=module: device.check(module, X)).case.status == "pass"
    assert run(lambda device: device.check_gradients(linear, X)).case.status == "pass"
    assert norm.num_batches_tracked == 0


def test_tensors_keep_the_strides_and_the_aliasing_that_they_were_given():
    def odd_stride(x):
        return x * (3 if x.stride(0) == 5 else 2)

    def confuses_aliases(a, b):
        is_shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        return a + (a if is_shared else b)

    row = X.flatten()
    strided = run(lambda device: device.check(odd_stride, row[1::5], reference=lambda x: x * 2))
    shared = run(
        lambda device: device.check(confuses_aliases, row[:4], row[2:6], reference=torch.add)
    )
    for running in (strided, shared):
        assert running.case.variations == ["layout=as_given"]
        assert exit_status(running.script) == 1


def test_a_write_shows_in_an_alias_and_overlap_can_be_what_is_invalid():
    def write_then_read(a, b):
        a.add_(1)
        return b * 2

    def test(device):
        row = X[0].clone()
        device.check(write_then_read, row[:4], row[2:6])
        device.check(torch.Tensor.add_, row[:4].clone(), row[:4].clone())
        device.check_raises(torch.Tensor.add_, row[1:5], row[:4])

    case = run(test).case
    assert (case.status, case.unchecked) == ("pass", {})


def test_scalars_and_options_shrink_for_any_op():
    def wrong_past_two(x, shifts, scale=1.0, flag=False):
        return x.roll(shifts[0] + (shifts[0] > 2)) * scale

    def right(x, shifts, scale=1.0, flag=False):
        return x.roll(shifts[0]) * scale

    case = run(
        lambda device: device.check(wrong_past_two, X[0], [1000], 7.25, flag=True, reference=right)
    ).case
    assert case.failure.call == "wrong_past_two(x, [3])"


class Compiling(Adapter):
    graphs = 0

    def run(self, function, *tensors):
        def backend(graph, example_inputs):
            Compiling.graphs += 1
            return graph.forward

        return torch.compile(function, backend=backend, fullgraph=True)(*tensors)


def test_a_correct_torch_compile_backend_passes_and_compiles_every_call():
    def test(device):
        for size in range(1, 5):
            device.check(torch.add, X[:size].clone(), 1.5)
            device.check(torch.Tensor.to, X[:size].clone(), torch.int32)

    Compiling.graphs = 0
    case = run(test, Compiling(name="compiled", type="cpu", features=frozenset())).case
    assert (case.status, case.unchecked) == ("pass", {})
    assert Compiling.graphs == case.checks > 8  # Dynamo's limit for one function.


@pytest.mark.parametrize("features", [{"eager"}, set()])
def test_a_program_of_several_nodes_is_run_and_rendered_alike(features):
    class Direct(Adapter):
        def run(self, function, *tensors):
            return function(*tensors)

    setup = "def run(function, *tensors): return function(*tensors)"
    adapter = Direct(name="device", type="cpu", features=frozenset(features), setup_source=setup)
    nodes = (
        Node(Method("t"), (Ref("x"),), name="turned"),
        Node(torch.neg, (Ref("turned"),), name="negated"),
        Node(torch.mm, (Ref("x"), Ref("negated")), name="result"),
    )
    program = Program({"x": TensorSpec.contiguous(X)}, nodes)
    call, executor = (
        Call("op", torch.mm, OpSpec(), program, ReferenceOracle()),
        executor_for(adapter),
    )
    assert not TrialRunner(executor).run(call, PLAIN).has_failed
    with WrongNeg():
        trial = TrialRunner(executor).run(call, PLAIN)
    script = ScriptWriter("suite/case", executor).of_trial(Failure(), trial).script
    assert (exit_status(script, WRONG_NEG), exit_status(script)) == (1, 0)


def test_a_gradient_with_no_memory_is_read_as_zeros():
    (gradient,) = helpers.gradients(torch.sgn, [X], [X])
    assert gradient.data_ptr() == 0
    assert helpers.results_in(gradient)[0].flatten().tolist() == [0.0] * X.numel()


def test_a_script_opens_with_the_bug_and_its_versions():
    adapter = Adapter(
        name="acme", type="cpu", features=frozenset({"eager"}), versions={"sdk": "7.1"}
    )
    with WrongNeg():
        script = run(lambda device: device.check(torch.neg, X), adapter).script
    heading, _, rest = script.partition("def reproduce():\n")
    steps = rest.partition("\n\n")[0].splitlines()
    assert "sdk 7.1" in heading
    assert len(heading.splitlines()) <= 12
    assert len(steps) <= 5
    assert "    result = torch.neg(input)" in steps


@pytest.mark.parametrize("is_isolated", [False, True])
def test_a_script_that_cannot_ready_the_device_does_not_claim_the_bug(is_isolated, tmp_path):
    adapter = Adapter(
        name="acme", type="cpu", features=frozenset({"eager"}), setup_source="import no_such_sdk"
    )
    failure, frame = Failure(call="torch.neg(input)"), Frame(hang_limit=60 * is_isolated)
    writer = ScriptWriter("suite/case", executor_for(adapter))
    explanation = script_of_test(writer, failure, of_a_dict, {"batch": 1}, 0, frame)
    (script := tmp_path / "repro.py").write_text(explanation.script)
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (ran.returncode, "no_such_sdk" in ran.stdout) == (2, True)


REGISTERS = """
    import torch

    @torch.library.custom_op("{namespace}::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 3
"""


@pytest.mark.parametrize("spelling", ["op", "custom_op", "in a lambda"])
def test_a_script_loads_what_registers_a_custom_op(spelling, tmp_path, monkeypatch):
    namespace = {"op": "acme_a", "custom_op": "acme_b", "in a lambda": "acme_c"}[spelling]
    source = tmp_path / f"kernels_of_{namespace}.py"
    source.write_text(textwrap.dedent(REGISTERS.format(namespace=namespace)))
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__(source.stem)
    functions = {"op": getattr(torch.ops, namespace).double, "custom_op": module.double}
    function = functions.get(spelling, lambda x: torch.ops.acme_c.double(x))
    running = run(lambda device: device.check(function, X, reference=lambda x: x * 2))
    assert running.case.warnings == []
    (script := tmp_path / "elsewhere" / "repro.py").parent.mkdir()
    script.write_text(running.script)

    def status():
        return subprocess.run([sys.executable, "-B", script], capture_output=True).returncode

    source.write_text(source.read_text().replace("x * 3", "x * 2.0"))
    assert status() == 0
    if spelling == "op":
        source.unlink()
        assert status() == 2


def test_the_run_warns_of_a_custom_op_that_no_script_can_load():
    scope = {}
    exec(textwrap.dedent(REGISTERS.format(namespace="acme_d")), scope)
    running = run(lambda device: device.check(scope["double"], X, reference=lambda x: x * 2))
    assert "cannot load the op acme_d.double" in running.case.warnings[0]


def test_a_drawn_example_gets_the_same_variations_whatever_came_before():
    """A baseline's counterexample must meet the variations that it failed in."""

    def planned(*inputs):
        planner = SamplingPlanner("suite/case", "standard", by_input=True)
        calls = [
            call_of(torch.neg, (x,), {}, "op", ReferenceOracle(), ProgramBuilder()) for x in inputs
        ]
        return [planner.plan(call, choices_for(call, open_device("cpu"))) for call in calls]

    assert planned(X)[0] == planned(X + 1, X)[1] != planned(X + 1)[0]


def test_each_op_has_one_row_and_is_one_of_atens():
    assert len(NAMES) == len(set(NAMES))
    others = [name for name in NAMES if not hasattr(torch.ops.aten, name)]
    assert others == ["fsdp::all_gather_copy_in"]  # It is PyTorch's too, in a namespace of its own.


class Sign(enum.Enum):
    MINUS = -1


def with_an_option(x, option):
    return torch.neg(x)


@pytest.mark.parametrize("option", [Sign.MINUS, slice(1, None), ..., torch.channels_last, {1}])
def test_a_script_holds_any_plain_argument(option):
    with WrongNeg():
        script = run(lambda device: device.check(with_an_option, X, option)).script
    assert (exit_status(script, WRONG_NEG), exit_status(script)) == (1, 0)


@pytest.mark.parametrize("option", [object(), decimal.Decimal(1)])
def test_a_script_that_cannot_hold_an_argument_says_so(option):
    with WrongNeg():
        running = run(lambda device: device.check(with_an_option, X, option))
    assert exit_status(running.script) == 2
    assert "has no Python literal" in running.case.warnings[0]


ON_ONE_LINE = lambda x: x + 1, lambda x: torch.neg(x), (lambda k: lambda x: torch.neg(x) * k)(2)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 keeps no columns")
@pytest.mark.parametrize("function", ON_ONE_LINE[1:])
def test_a_script_holds_the_right_one_of_the_lambdas_on_a_line(function):
    with WrongNeg():
        script = run(lambda device: device.check(function, X)).script
    assert (exit_status(script, WRONG_NEG), exit_status(script)) == (1, 0)


class ExpOneUlpOff(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.nextafter(result * 2) if func is torch.exp else result


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist])
def test_a_rounded_python_float_is_not_held_to_float64(read):
    def with_a_tensor(x):
        return read(torch.exp(x)), torch.neg(x)

    with ExpOneUlpOff():
        alone = run(lambda device: device.check(lambda x: read(torch.exp(x)), X[0, :1])).case
        beside = run(lambda device: device.check(with_a_tensor, X[0, :1])).case
    assert (alone.status, beside.status) == ("skipped", "pass")
    assert "return it as a tensor" in alone.message
    assert alone.message in beside.unchecked
    with WrongNeg():
        assert run(lambda device: device.check(with_a_tensor, X[0, :1])).case.kinds == ["value"]
        exact = run(lambda device: device.check(lambda x: read(torch.neg(x)), X[0, :1])).case
    assert exact.kinds == ["value"]


class KeepsItsInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(6, 8))

    def forward(self, x):
        self.last = torch.neg(x)
        return x + 1


def stores_in(batch):
    batch["y"] = torch.neg(batch["x"])
    return batch["x"] + 1


@pytest.mark.parametrize("call", [(KeepsItsInput(), X), (stores_in, {"x": X})])
def test_a_tensor_that_is_stored_in_an_argument_is_counted_as_not_checked(call):
    reason = "a tensor that the call stores in an argument is not compared"
    assert run(lambda device: device.check(*call)).case.unchecked == {reason: 1}
    assert not run(lambda device: device.check(nn.BatchNorm1d(8), X)).case.unchecked


@torch.library.custom_op("test_programs::double_into", mutates_args=("y",))
def double_into(x: torch.Tensor, y: torch.Tensor) -> None:
    y.copy_(x * 2)


def test_a_custom_op_may_write_to_an_argument():
    def reference(x, y):
        y.copy_(x * 2)

    assert (
        run(lambda device: device.check(double_into, X, -X, reference=reference)).case.status
        == "pass"
    )


def test_a_test_that_never_reaches_the_device_does_not_pass():
    def with_an_empty_loop(device):
        for x in ():
            device.check(torch.neg, x)

    def asserting(device):
        assert torch.ones(1, device=device.card) == 1

    assert (run(with_an_empty_loop).case.status, run(asserting).case.status) == ("skipped", "pass")


def test_check_raises_says_when_the_cpu_accepts_the_call_too():
    def test(device):
        device.check(torch.flip, X, [0])
        device.check_raises(torch.flip, X, [1])

    assert "The CPU accepts it too" in run(test).case.message


def test_a_function_that_captures_a_tensor_is_the_tests_mistake():
    class RefusesOtherTensors(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.add:
                raise RuntimeError("Expected all tensors to be on the same device")
            return func(*args, **kwargs or {})

    with RefusesOtherTensors():
        assert run(lambda device: device.check(torch.add, X, X)).case.status == "unsupported"
        with pytest.raises(ValueError, match="not among its arguments"):
            run(lambda device: device.check(lambda x: torch.add(x, X), X))


def test_an_axis_of_one_element_gets_the_stride_that_a_script_gives_it():
    """`matmul` picks its kernel by such strides, so the script would not show the same bug."""
    cut = torch.ones(3, 4, 5)[:1, :1]
    assert TensorSpec.contiguous(cut).storage.stride() == torch.ones(1, 1, 5).stride()
