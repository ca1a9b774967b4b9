"""Generated programs: what may be drawn, and what a failure shrinks to."""

import math
import random

import pytest
import torch

from conformance.cases.case_run import CaseRun, Conditions
from conformance.declarations import Declarations, Unsupported
from conformance.devices import Adapter
from conformance.devices.adapter import GRAPH_FEATURES
from conformance.devices.torch_private import Intercept, name_of
from conformance.engine.executors import Executor
from conformance.formats.results import Case
from conformance.oracles.call import call_of
from conformance.oracles.reference import ReferenceOracle
from conformance.program import helpers
from conformance.program.building import ProgramBuilder
from conformance.program.data import Node, Operator, Program, Ref, TensorSpec
from conformance.program.printing import Renderer
from conformance.sources.generated import CallBuilder
from conformance.sources.generated.data import Behaviour, Generated, Step
from conformance.sources.generated.drawing import call
from conformance.sources.generated.generator import THEMES, Generator
from conformance.sources.generated.soundness import Unsound, traces_of
from conformance.suites import test_programs as suite
from conformance.torchapi.dtypes import numbers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X, V = Ref("x"), Ref("v")


def checking(theme, count, handler=None, features=GRAPH_FEATURES, seconds=math.inf, **fields):
    """On a graph device, each of whose ATen calls goes to `handler`, with the ops before it."""

    class Graph(Adapter):
        def run(self, function, *arguments):
            earlier = []

            def intercepted(op, *args, **kwargs):
                result = op(*args, **kwargs)
                result = handler(name_of(op), earlier, result) if handler else result
                earlier.append(name_of(op))
                return result

            with Intercept(intercepted):
                return function(*arguments)

    def test(device):
        device.check_programs(theme, torch.float32, count)

    adapter = Graph(name="graph", type="cpu", features=features, **fields)
    case = Case(id="programs/case", suite="programs", op="programs", status="skipped")
    running = CaseRun(
        case, adapter, Conditions(level="standard", seed=0, seconds_to_shrink=seconds)
    )
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running.case


def test_the_suite_has_every_theme():
    assert suite.THEMES.keys() == THEMES.keys()


@pytest.mark.parametrize("theme", THEMES)
def test_a_correct_device_passes_each_program(theme):
    case = checking(theme, 4, features=GRAPH_FEATURES | {"compiles"})
    assert (case.status, case.checks) == ("pass", 4)


def test_a_seed_gives_the_same_programs():
    def texts(seed):
        generator = Generator(
            random=random.Random(seed),
            theme=THEMES["views"],
            dtype=torch.float32,
            takes_views=True,
            writes_inputs=True,
        )
        program = CallBuilder("", {}, True).call_of(generator.program()).program
        return Renderer({}).statements(program.nodes), repr(program.values)

    assert texts(1) == texts(1) != texts(2)


def test_a_device_with_no_features_is_given_only_what_it_can_take():
    assert checking("updates", 8, features=frozenset()).status == "pass"
    case = checking("gradients", 1, features=frozenset())
    assert case.status == "skipped"
    assert "graph_gradients" in case.message


def test_a_failure_of_two_ops_shrinks_to_them_and_says_that_each_passes_alone():
    def wrong_after_a_product(op, earlier, result):
        return result + 1 if op == "add" and "mul" in earlier else result

    failure = checking("chains", 24, wrong_after_a_product).failure
    body = [line for line in failure.call.splitlines() if line.startswith("    v")]
    assert len(body) == 2
    assert failure.diagnosis == "passes with `mul` or `add` alone; fails as one program"
    assert failure.is_between_ops


def test_a_failure_of_one_op_says_so():
    def wrong_product(op, earlier, result):
        return result + 1 if op == "mul" and result.is_floating_point() else result

    assert checking("chains", 12, wrong_product).failure.diagnosis == "fails with `mul` alone"
    hurried = checking("chains", 12, wrong_product, seconds=0).failure
    assert hurried.diagnosis == "there was no time to try each of its ops alone"
    assert not hurried.is_between_ops


def test_an_op_that_the_device_lacks_is_a_refusal():
    def lacks_mul(op, earlier, result):
        if op == "mul":
            raise NotImplementedError("no mul")
        return result

    case = checking("chains", 12, lacks_mul)
    assert (case.status, case.excuse) == ("unsupported", "")
    declared = Declarations(unsupported=(Unsupported(ops=("mul",), reason="not yet"),))
    assert checking("chains", 12, lacks_mul, declarations=declared).status == "pass"


def program_of(x, first, second, **facts):
    named = Node(first.function, first.args, first.kwargs, "v")
    behaviour = facts.pop("of_the_first", Behaviour.MOVES)
    steps = Step("first", named, behaviour), Step("second", second, **facts)
    return Generated(({"x": x},), steps)


@pytest.mark.parametrize(
    ("first", "second", "facts"),
    [
        (call("t", X), call("add_", X, V), {"target": "x"}),
        (call("expand", X, 2, 2, 2), call("fill_", V, 1), {"target": "v"}),
        (call("t", X), call("reshape", V, (-1,)), {"needs_dense": True}),
        (call("neg", X), call("log", V), {"positive": "v"}),
        (call("mul", X, 100), call("mul", V, V), {}),
        (
            call("sin", X),
            call("floor", V),
            {"of_the_first": Behaviour.ROUNDS, "behaviour": Behaviour.JUMPS},
        ),
    ],
)
def test_what_could_blame_a_correct_device_is_never_drawn(first, second, facts):
    program = program_of(torch.ones(2, 2), first, second, **{"behaviour": Behaviour.MOVES, **facts})
    with pytest.raises(Unsound):
        traces_of(program)


def test_a_jump_may_follow_exact_arithmetic():
    facts = {"of_the_first": Behaviour.ARITHMETIC, "behaviour": Behaviour.JUMPS}
    assert traces_of(program_of(torch.ones(2), call("mul", X, 0.5), call("floor", V), **facts))


def test_the_reference_has_the_gradient_of_a_write_to_a_list():
    def gradient(weight):
        view = torch.nn.functional.linear(torch.ones(2, 2, 2), weight.requires_grad_(), weight[0])
        torch._foreach_add_([view], [view])
        return torch.autograd.grad(view.sum(), weight)[0]

    checked = call_of(gradient, [torch.ones(2, 2)], {}, "op", ReferenceOracle(), ProgramBuilder())
    assert (
        not checked.expected.parts[0]
        .values.misses(gradient(torch.ones(2, 2)).flatten().numpy())
        .any()
    )


def test_a_result_that_autograd_guards_can_be_judged_after_a_write_to_it():
    def pieces(x):
        return torch.split(x.requires_grad_() * 2, 1)

    write = Node(helpers.changed_by_a_write, ("piece", {"piece": Ref("piece")}))
    nodes = (
        Node(pieces, (X,), name="result"),
        Node(Operator("[]"), (Ref("result"), 0), name="piece"),
    )
    program = Program({"x": TensorSpec.contiguous(torch.ones(2))}, nodes, assertions=(write,))
    seen = Executor(Adapter(name="cpu", type="cpu")).run(program)
    assert [numbers(output.on_host).tolist() for output in seen.outputs] == [[2], [2]]
    assert not any(output.on_host.requires_grad for output in seen.outputs)


def test_the_suspect_of_a_compiled_program_is_the_op_that_fails_alone():
    def wrong_product(op, earlier, result):
        return result + 1 if op == "mul" else result

    failure = checking("chains", 12, wrong_product).failure
    assert (failure.kernels, failure.suspects) == ([], ["mul"])


def test_an_error_in_the_aliasing_check_says_so():
    class ReadOnly(torch.Tensor):
        def copy_(self, source):
            raise RuntimeError("cannot write")

    def read_only_product(op, earlier, result):
        return result.as_subclass(ReadOnly) if op == "mul" else result

    failure = checking("chains", 12, read_only_product).failure
    assert "The error came in the aliasing check" in failure.diagnosis
    assert (failure.kernels, failure.suspects) == ([], ["mul"])
