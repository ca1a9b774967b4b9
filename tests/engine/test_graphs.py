"""Graph devices, as adapters whose `run` has one kind of bug each."""

import inspect
import sys

import pytest
import torch

from conformance.cases.case_run import CaseRun, Conditions
from conformance.declarations import Declarations, Unsupported
from conformance.devices import Adapter, CannotCompile
from conformance.devices.adapter import GRAPH_FEATURES
from conformance.devices.torch_private import Intercept
from conformance.formats.results import Case
from conformance.suites.device import test_graphs as semantics

X = torch.arange(2.0, 50.0).reshape(6, 8) / 8
UNPACKED = GRAPH_FEATURES - {"graph_packing"}
COMPILING = UNPACKED | {"compiles"}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def device_with(compiler, features=UNPACKED, **fields):
    """`compiler` is the adapter's `run`, and needs nothing but torch."""

    class Graph(Adapter):
        def run(self, function, *arguments):
            return compiler(function, *arguments)

    source = f"{inspect.getsource(compiler)}\nrun = {compiler.__name__}"
    return Graph(name="graph", type="cpu", features=features, setup_source=source, **fields)


def run(test, adapter, **arguments):
    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    running = CaseRun(case, adapter, Conditions(level="standard", seed=0))
    arguments["device"] = running.device
    try:
        running.run(lambda: test(**arguments), test, arguments)
    except (AssertionError, RuntimeError) as error:
        assert error is running.raised
    return running


def exit_status(script):
    try:
        exec(script, {"__name__": "__main__"})
    except SystemExit:
        return 1
    finally:
        sys.excepthook = sys.__excepthook__
    return 0


def correct(function, *arguments):
    return function(*arguments)


def bakes_in_values(function, *arguments):
    shapes = [getattr(each, "shape", each) for each in arguments]
    return function(*vars(function).setdefault(repr(shapes), arguments))


def bakes_in_scalars(function, *arguments):
    first = vars(function).setdefault("first", arguments)
    return function(
        *(a if torch.is_tensor(a) else b for a, b in zip(arguments, first, strict=True))
    )


def bakes_in_shapes(function, *arguments):
    shape = vars(function).setdefault("shape", arguments[0].shape)
    result = function(*arguments)
    return result if arguments[0].shape == shape else result + 1


def refuses_new_signatures(function, *arguments):
    signature = [(each.shape, each.dtype) for each in arguments]
    if vars(function).setdefault("signature", signature) != signature:
        raise RuntimeError("Shape mismatch")
    return function(*(each.clone() for each in arguments))


def reuses_its_buffer(function, *arguments):
    result = function(*arguments)
    if not torch.is_tensor(result):
        return result
    return vars(function).setdefault(repr((result.shape, result.dtype)), result).copy_(result)


def ignores_offsets(function, *arguments):
    first, *others = arguments
    if first.storage_offset():
        first = first.as_strided(first.shape, first.stride(), 0)
    return function(first, *others)


def loses_writes(function, *arguments):
    return function(*(each.clone() if torch.is_tensor(each) else each for each in arguments))


def doubles_gradients(function, *arguments):
    result = function(*arguments)
    return 2 * result - result.detach()


def overwrites_inputs(function, *arguments):
    result = function(*arguments)
    arguments[0].zero_()
    return result


def fixes_the_seed(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def wrong_with_two_inputs(function, *arguments):
    result = function(*arguments)
    return tuple(each + 42 for each in result) if len(arguments) > 1 else result


def lacks_a_spelling(function, *arguments):
    if "_cast_Half" in function.__code__.co_names:
        raise CannotCompile("no lowering")
    return function(*arguments)


def compiles_only_small_inputs(function, *arguments):
    if arguments[0].numel() > 4:
        raise CannotCompile("too many elements")
    return function(*arguments)


def scaling(device):
    device.check(torch.mul, X, 1.5)


def gradient(device):
    device.check_gradients(torch.sin, X.clone().requires_grad_())


@pytest.mark.parametrize("features", [frozenset(), UNPACKED, GRAPH_FEATURES, COMPILING])
def test_a_correct_compiler_passes_whatever_it_offers(features):
    def test(device):
        scaling(device)
        gradient(device)
        device.check(torch.nn.Linear(8, 2), X)
        device.check_gradients(torch.nn.Linear(8, 2), X)
        device.check(torch.Tensor.add_, X, X[0])

    case = run(test, device_with(correct, features)).case
    assert case.status == "pass"
    assert case.checks > (100 if features else 5)


@pytest.mark.parametrize(
    ("compiler", "test", "variation"),
    [
        (bakes_in_values, scaling, "reuse=other_values"),
        (reuses_its_buffer, scaling, "reuse=other_values"),
        (bakes_in_scalars, scaling, "reuse=other_scalars"),
        (bakes_in_shapes, scaling, "reuse=other_shapes"),
        (ignores_offsets, scaling, "input=offset"),
        (loses_writes, scaling, "form=in_place"),
        (doubles_gradients, gradient, "plain"),
    ],
)
def test_each_bug_fails_in_its_variation_and_has_a_script(compiler, test, variation):
    ran = run(test, device_with(compiler))
    assert ran.case.status == "fail"
    assert variation in ran.case.variations
    assert exit_status(ran.script) == 1
    fixed = ran.script.replace(f"run = {compiler.__name__}", "run = lambda f, *a: f(*a)")
    assert exit_status(fixed) == 0


def sines(device):
    x = X.clone()
    for _ in range(8):
        device.check(torch.sin, x.add_(1))
        device.check_gradients(torch.sin, x.clone().requires_grad_())


def test_packing_makes_the_same_checks_with_far_fewer_graphs():
    def graphs_and_checks(features):
        functions = set()
        adapter = device_with(correct, features - {"graph_reuse"})
        adapter.run = lambda function, *args: (functions.add(function), function(*args))[1]
        case = run(sines, adapter).case
        assert case.status == "pass"
        return len(functions), case.checks

    (alone, checks), (packed, packed_checks) = map(graphs_and_checks, (UNPACKED, GRAPH_FEATURES))
    assert packed_checks == checks
    assert packed * 8 < alone


def test_a_pack_is_split_to_find_the_call_that_fails():
    def wrong_for_the_third(function, *arguments):
        return function(*(each + (each.min() == 2.25) for each in arguments))

    def test(device):
        for step in range(5):
            device.check(torch.neg, X[0, :1] + step)

    case = run(test, device_with(correct, frozenset({"graph_packing"}))).case
    assert case.status == "pass"
    adapter = device_with(correct, frozenset({"graph_packing"}))
    adapter.run = wrong_for_the_third
    case = run(test, adapter).case
    assert case.failure.arguments == {"input": "float32[1] = [2.25]"}
    assert "graph=shared" not in case.variations


def test_a_failure_that_needs_a_shared_graph_is_not_lost():
    def test(device):
        device.check(torch.neg, X)
        device.check(torch.abs, X)

    ran = run(test, device_with(wrong_with_two_inputs, frozenset({"graph_packing"})))
    assert (ran.case.status, ran.case.variations) == ("fail", ["graph=shared"])
    assert exit_status(ran.script) == 1
    assert exit_status(ran.script.replace("each + 42", "each")) == 0


def test_cannot_compile_is_a_kind_of_its_own():
    case = run(scaling, device_with(compiles_only_small_inputs)).case
    assert (case.status, case.kinds) == ("fail", ["cannot compile"])


def test_a_missing_spelling_is_a_refusal_that_can_be_declared():
    def test(device):
        device.check(torch.Tensor.to, X, torch.float16)

    case = run(test, device_with(lacks_a_spelling)).case
    assert (case.status, case.excuse) == ("unsupported", "")
    assert case.message.startswith("the device lacks the spelling torch._cast_Half")
    declared = Declarations(unsupported=(Unsupported(ops=("_cast_Half",), reason="deprecated"),))
    assert run(test, device_with(lacks_a_spelling, declarations=declared)).case.status == "pass"


SEMANTICS = {
    "later call": (semantics.test_a_later_call_leaves_earlier_results_alone, {}),
    "inputs": (semantics.test_a_function_that_reads_its_inputs_leaves_them_alone, {}),
    "write": (semantics.test_a_write_changes_no_other_input, {}),
    "values": (semantics.test_no_value_is_baked_in, {"shape": (), "dtype": torch.int32}),
    "shape": (semantics.test_a_new_signature_is_compiled_or_refused, {"change": "longer"}),
    "seed": (semantics.test_a_seed_repeats_the_draws_of_a_function, {"op": "rand_like"}),
}


@pytest.mark.parametrize(
    ("promise", "compiler", "features"),
    [
        ("later call", reuses_its_buffer, frozenset()),
        ("inputs", overwrites_inputs, frozenset()),
        ("write", loses_writes, UNPACKED),
        ("values", bakes_in_values, frozenset()),
        ("shape", bakes_in_shapes, frozenset()),
        ("shape", refuses_new_signatures, UNPACKED),
        ("seed", fixes_the_seed, frozenset()),
    ],
)
def test_the_device_suite_holds_a_graph_device_to_each_promise(promise, compiler, features):
    test, arguments = SEMANTICS[promise]
    assert run(test, device_with(compiler, features), **arguments).case.status == "fail"
    for right in device_with(correct), device_with(refuses_new_signatures, frozenset()):
        assert run(test, right, **arguments).case.status == "pass"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_can_trace_what_an_adapter_is_given():
    def traces(function, *tensors):
        return torch.jit.trace(function, tensors)(*tensors)

    assert run(scaling, device_with(traces, frozenset())).case.status == "pass"


def wrong_beside(function, *arguments):
    import os  # A script holds this function's source alone.

    result = function(*arguments)
    return result + 1 if os.environ["NEIGHBOUR"] in function.__code__.co_names else result


@pytest.mark.parametrize(
    ("neighbour", "variations"),
    [
        ("neg", {"operands=computed", "operands=viewed"}),
        ("neg_", {"operands=updated", "afterwards=updated"}),
        ("transpose", {"operands=viewed"}),
        ("tensor", {"operands=constant"}),
        ("full", {"operands=filled_first"}),
    ],
)
def test_a_bug_beside_another_op_fails_in_that_variation_alone(neighbour, variations, monkeypatch):
    monkeypatch.setenv("NEIGHBOUR", neighbour)
    ran = run(scaling, device_with(wrong_beside, COMPILING))
    assert set(ran.case.variations) == variations
    assert exit_status(ran.script) == 1
    monkeypatch.setenv("NEIGHBOUR", "no such op")
    assert exit_status(ran.script) == 0


def adds_without_wrapping(function, *arguments):
    if "to" in function.__code__.co_names:
        arguments = [each.int() for each in arguments]
    return function(*arguments)


def reads_its_input_late(function, *arguments):
    called = map(function.__globals__.get, function.__code__.co_names)
    if any(getattr(each, "__name__", "") == "then_zeroed" for each in called):
        arguments[0].zero_()
    return function(*arguments)


def drops_a_copy(function, *arguments):
    return arguments[0].neg_() if "neg_" in function.__code__.co_names else function(*arguments)


def returns_the_first_result(function, *arguments):
    result = function(*arguments)
    return result if isinstance(result, tuple) else torch.aminmax(*arguments)[0]


def hoists_a_negation(function, *arguments):
    import dis

    negations = sum(each.argval == "neg" for each in dis.get_instructions(function))
    return -arguments[0].amax(0) if negations == 1 else function(*arguments)


def swaps_a_constant(function, *arguments):
    has_one_first = len(arguments) == 1 and "input" not in function.__code__.co_varnames
    return 1 / function(*arguments) if has_one_first else function(*arguments)


BYTES = torch.arange(100, 250, 10, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("compiler", "call", "variation"),
    [
        (adds_without_wrapping, (torch.add, BYTES, BYTES.flip(0)), "afterwards=widened"),
        (reads_its_input_late, (torch.sin, X), "afterwards=overwritten"),
        (drops_a_copy, (torch.clone, X), "afterwards=updated"),
        (returns_the_first_result, (torch.aminmax, X), "afterwards=picked_last"),
        (hoists_a_negation, (torch.amax, X, 0), "operands=computed"),
        (swaps_a_constant, (torch.div, X, X.flip(0)), "operands=filled_first"),
    ],
)
def test_a_bug_between_a_call_and_its_neighbour_is_caught(compiler, call, variation):
    def test(device):
        device.check(*call)

    ran = run(test, device_with(compiler, COMPILING))
    assert variation in ran.case.variations
    assert exit_status(ran.script) == 1


def lacks_negation(function, *arguments):
    if {"neg", "neg_"}.intersection(function.__code__.co_names):
        raise CannotCompile("no lowering")
    return function(*arguments)


def lacks_full(function, *arguments):
    if "full" in function.__code__.co_names:
        raise CannotCompile("no lowering")
    return function(*arguments)


def with_a_bias(device):
    device.check(torch.add, X, X[0])


def cannot_fuse_a_product(function, *arguments):
    if {"neg", "mul"}.issubset(function.__code__.co_names):
        raise CannotCompile("no lowering")
    return function(*arguments)


def test_a_call_is_not_blamed_for_a_neighbour_that_the_compiler_lacks():
    case = run(scaling, device_with(lacks_negation, COMPILING)).case
    assert case.status == "pass"
    assert case.unchecked["the compiler lacks an op that a variation puts around the call"] == 4
    for test in (with_a_bias, lambda device: device.check(torch.add, X[0], X)):
        assert run(test, device_with(lacks_negation, COMPILING)).case.status == "pass"
    assert run(with_a_bias, device_with(lacks_full, COMPILING)).case.status == "pass"
    case = run(scaling, device_with(cannot_fuse_a_product, COMPILING)).case
    assert "operands=computed" in case.variations


def cannot_trace_negated_views(function, *arguments):
    if any(each.is_neg() for each in arguments[3:5]):
        raise CannotCompile("float division by zero")
    return function(*arguments)


def test_pytorchs_own_bug_is_not_a_compilers_when_it_shows_in_tracing():
    def test(device):
        statistics = torch.zeros(8), torch.ones(8)
        device.check(torch.batch_norm, X, X[0], X[1], *statistics, True, 0.5, 0.125, False)

    case = run(test, device_with(cannot_trace_negated_views)).case
    assert case.status == "pass"
    assert any("PyTorch's own bug" in reason for reason in case.unchecked)


def negates_by_subtracting(function, *arguments):
    def handler(op, *args, **kwargs):
        result = op(*args, **kwargs)
        return result.add_(0.0) if "neg" in str(op) else result

    with Intercept(handler):
        return function(*arguments)


def test_a_neighbour_that_loses_the_sign_of_a_zero_blames_no_other_op():
    def test(device):
        for zero in (0.0, -0.0):
            device.check(torch.flip, torch.tensor([[zero, 1.0], [2.0, zero]]), (0,))
            device.check(torch.flip, torch.tensor([zero, 1.0]).half(), (0,))

    case = run(test, device_with(negates_by_subtracting, COMPILING)).case
    assert not [each for each in case.variations if "operands=" in each or "afterwards=" in each]
    assert case.checks > 50
