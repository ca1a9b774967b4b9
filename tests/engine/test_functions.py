"""`check` on PyTorch's own functions, on a CPU whose kernels are made to go wrong."""

import ast
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from torch.overrides import TorchFunctionMode

from conformance.api import InvalidCall
from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter, open_device
from conformance.formats.results import Case
from conformance.program.printing import path_of
from conformance.suites.common.canonical import CANONICAL
from conformance.variations.axes import NO_VALID_CALL

X = torch.arange(2.0, 50.0).reshape(6, 8)


class Breaking(TorchFunctionMode):
    """A backend's mode reaches the device's calls, and not the oracle's."""

    def __init__(self, function=None, kernel=None):
        super().__init__()
        self.function, self.kernel = function, kernel

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (self.kernel if func is self.function else func)(*args, **kwargs or {})


def run(test, *broken, name="device"):
    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    adapter = Adapter(name=name, type="cpu", features=frozenset({"eager"}))
    running = CaseRun(case, adapter, Conditions(level="standard", seed=0, shields_inputs=True))
    with Breaking(*broken):
        running.run(lambda: test(running.device), test, {"device": running.device})
    return running


def exit_status(running, tmp_path):
    (script := tmp_path / "repro.py").write_text(running.script)
    return subprocess.run([sys.executable, script], capture_output=True).returncode


@pytest.mark.parametrize(
    "path", ["torch.mm", "torch.nn.functional.gelu", "torch.special.i0e", "torch.Tensor.view"]
)
def test_a_function_is_spelled_by_its_own_name(path):
    assert path_of(eval(path)) == path


def test_a_variation_that_is_no_valid_call_is_not_blamed():
    for call in ((torch.Tensor.view, X, -1), (torch.where, X > 9, X, -X), (torch.t, X[:, :6])):
        case = run(lambda device, call=call: device.check(*call)).case
        assert case.status == "pass"
        assert set(case.unchecked) <= {NO_VALID_CALL}
        assert case.checks > 5


def test_the_in_place_form_meets_each_layout():
    def ignores_strides(x, y):
        x.as_strided(x.shape, x.contiguous().stride()).copy_(x + y)
        return x

    case = run(
        lambda device: device.check(torch.add, X, X), torch.Tensor.add_, ignores_strides
    ).case
    assert "form=in_place+input=transposed" in case.variations
    assert all("in_place" in variation for variation in case.variations)


def test_every_op_meets_nan():
    def drops_nan(x, **out):
        return torch.abs(x.nan_to_num(posinf=torch.inf, neginf=-torch.inf), **out)

    case = run(lambda device: device.check(torch.abs, X), torch.abs, drops_nan).case
    assert case.variations == ["special=nan"]


def test_an_error_in_every_element_has_a_script_that_counts_them(tmp_path):
    x = torch.linspace(0, 999, 1024).view(64, 16).square().sin().bfloat16()

    def too_large(x, shape):
        return (torch.layer_norm(x.float(), shape) * 1.012).bfloat16()

    running = run(
        lambda device: device.check(torch.layer_norm, x, [16]), torch.layer_norm, too_large
    )
    assert "sampled elements are too large in magnitude, typically by 1." in running.case.message
    assert exit_status(running, tmp_path) == 0
    call = "torch.layer_norm(input, [16])"
    assert call in running.script
    faulty = running.script.replace(
        call, f"({call.replace('input', 'input.float()')} * 1.012).bfloat16()"
    )
    (tmp_path / "faulty.py").write_text(faulty)
    ran = subprocess.run([sys.executable, tmp_path / "faulty.py"], capture_output=True, text=True)
    assert (ran.returncode, "too large in magnitude" in ran.stdout + ran.stderr) == (1, True)


def test_a_result_that_only_a_very_wide_bound_accepts_is_not_checked():
    angle = torch.tensor([238_001.0])  # Rounding a product of this size moves its sine by 0.01.

    def wave(x):
        return torch.sin(x * 1.1)

    def case_with(error):
        def kernel(x, sin=torch.sin):
            return sin(x) + error * (x > 200_000)

        return run(lambda device: device.check(wave, angle), torch.sin, kernel).case

    assert not any("far off" in reason for reason in case_with(0).unchecked)
    vague = case_with(0.015)
    assert any("far off" in reason for reason in vague.unjudged)
    assert vague.status != "fail" and vague.checks < case_with(0).checks
    assert case_with(1000.0).status == "fail"


def test_a_sum_that_cancels_is_judged_by_the_size_of_its_terms():
    terms = torch.tensor([1e6, 1.5, -1e6])

    def case_with(total):
        def kernel(x):
            return torch.tensor(total) if x.tolist() == terms.tolist() else x.sum()

        return run(lambda device: device.check(torch.sum, terms), torch.sum, kernel).case

    assert (case_with(2.0).status, case_with(2.0).unjudged) == ("pass", {})
    assert case_with(1000.0).status == "fail"


def test_each_tensor_of_a_list_is_varied():
    def ignores_the_last_offset(tensors, **out):
        *rest, last = tensors
        return torch.cat([*rest, last.as_strided(last.shape, last.stride(), 0)], **out)

    case = run(
        lambda device: device.check(torch.cat, [X, X]), torch.cat, ignores_the_last_offset
    ).case
    assert "input_1=offset" in case.variations
    assert not any("input_0" in variation for variation in case.variations)


def test_a_wrong_index_is_found_through_its_canonical_form(tmp_path):
    def repeats_an_index(x, **out):
        values, indices = torch.sort(x, **out)
        return values, indices.zero_()

    def test(device):
        device.check(torch.sort, torch.ones(3), canonical=CANONICAL["sort"])

    assert run(test).case.status == "pass"
    running = run(test, torch.sort, repeats_an_index)
    assert "of sorted_with_any_ties" in running.case.message
    assert exit_status(running, tmp_path) == 0  # The script runs on the sound CPU.


def test_a_wrong_gradient_is_named(tmp_path):
    def test(device):
        device.check_gradients(torch.mul, X, X.clone().requires_grad_())

    assert run(test).case.status == "pass"
    running = run(test, torch.mul, lambda x, y: x * y.detach() + (y - y.detach()))
    assert "the gradient of `arg1`" in running.case.message
    assert exit_status(running, tmp_path) == 0


def test_refusing_only_the_first_of_a_cases_calls_is_a_failure():
    def picky(x, shape):
        if len(shape) > 1:
            raise NotImplementedError("only flat")
        return x.flatten()

    def first(device):
        device.check(torch.reshape, X, (8, 6))

    def both(device):
        first(device)
        device.check(torch.reshape, X, (48,))

    assert run(first, torch.reshape, picky).case.status == "unsupported"
    case = run(both, torch.reshape, picky).case
    assert (case.status, case.kinds, case.unchecked) == ("fail", ["unexpected error"], {})


def test_an_input_that_changes_only_once_is_flaky():
    calls = []

    def scribbles_once(x, **out):
        calls.append(result := torch.neg(x, **out))
        if len(calls) == 1:
            x.mul_(2)
        return result

    assert (
        run(lambda device: device.check(torch.neg, X), torch.neg, scribbles_once).case.status
        == "flaky"
    )


def test_a_bug_that_the_cpu_shares_fails_and_is_named_as_pytorchs():
    def narrows(device):  # The CPU's narrow_copy ignores the strides of `out`.
        device.check(torch.narrow_copy, X, 0, 1, 2)

    if run(narrows, name="cpu").case.status == "pass":
        pytest.skip("this torch has fixed the bug")
    case = run(narrows).case
    assert case.status == "fail"
    assert "This is PyTorch's own bug" in case.failure.diagnosis


def test_garbage_in_memory_excuses_nothing():
    """The CPU's gradient reads a strided `running_var` as dense, and so reads what lies between."""

    def normalises(device):
        x, weight = X.clone().requires_grad_(), torch.ones(8, requires_grad=True)
        device.check_gradients(
            torch.nn.functional.batch_norm, x, X[0].clone(), X[1].clone(), weight
        )

    if run(normalises, name="cpu").case.status == "pass":
        pytest.skip("this torch has fixed the bug")
    case = run(normalises).case
    assert case.status == "fail"
    assert "running_var=strided" in case.variations


def test_a_bug_above_the_kernels_blames_no_device():
    def multiplies(device):
        device.check(torch.matmul, X[0].clone(), X.T.clone())

    if run(multiplies, name="cpu").case.status == "pass":
        pytest.skip("this torch has fixed the bug")
    case = run(multiplies).case
    assert (case.status, case.unjudged) == ("pass", {})
    assert "PyTorch's own bug, which no device can fix" in str(case.unchecked)


def test_an_out_that_an_earlier_call_resizes_is_not_held_to_its_old_layout():
    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    adapter = Adapter(name="cpu", type="cpu", features=frozenset({"eager"}))
    running = CaseRun(case, adapter, Conditions(level="exhaustive", seed=0))
    running.run(lambda: running.device.check(torch.nonzero, X), run, {"device": running.device})
    assert running.case.status == "pass"
    assert any("would resize `out`" in reason for reason in running.case.unchecked)


def test_a_case_that_judges_nothing_does_not_pass():
    def only_invalid(device):
        with suppress(InvalidCall):
            device.check(torch.mm, X, X)

    assert run(only_invalid).case.status == "skipped"
    random = run(lambda device: device.check(torch.rand_like, X)).case
    assert (random.status, random.message, random.aten_ops) == (
        "skipped",
        "the result is random",
        {},
    )


def test_the_ops_that_a_call_reaches_are_recorded():
    case = run(lambda device: device.check(torch.nn.functional.linear, X, X, X[:, 0])).case
    assert case.aten_ops.keys() == {"linear", "t", "addmm"}


def spoiled_when_strided(first, second):
    return torch.add(first, second) + (not second.is_contiguous())


def check_with_parameters(first, second):

    def kernel(a, b):
        return spoiled_when_strided(a, b)

    kernel.__code__ = kernel.__code__.replace(co_varnames=(first, second))
    return run(lambda device: device.check(kernel, X[0], X[1], reference=torch.add))


def test_a_parameter_may_have_any_name_that_a_trial_uses(capsys):
    usual = check_with_parameters("x", "y")
    tree = ast.parse(usual.script)
    steps = next(node for node in tree.body if getattr(node, "name", "") == "reproduce")
    names = {node.id for node in ast.walk(steps) if isinstance(node, ast.Name)} - {"x"}
    for name in sorted(names | {"earlier", "out", "reference", "state"}):
        running = check_with_parameters("x", name)
        assert (running.case.kinds, running.case.checks) == (["value"], usual.case.checks), name
        with pytest.raises(SystemExit, match=r"FAILED \(value\)"):
            exec(running.script, {})
        exec(running.script.replace("+ (not second.is_contiguous())", ""), {})
        assert capsys.readouterr().out.endswith("passed\n"), name


def test_a_function_and_its_canonical_form_may_both_be_lambdas():
    def test(device):
        device.check(lambda x: x.flip(0), X, canonical=lambda results, x: [results[0].sum()])

    assert run(test).case.status == "pass"


def test_a_device_that_narrows_is_held_to_32_bits_in_any_function():
    def status(function, *args, **kwargs):
        case = Case(id="suite/case", suite="suite", op="op", status="skipped")
        running = CaseRun(
            case, open_device("ipu", emulate="always"), Conditions(level="standard", seed=0)
        )
        running.run(lambda: running.device.check(function, *args, **kwargs), status, {})
        return running.case.status

    assert status(torch.sort, X, canonical=CANONICAL["sort"]) == "deviation"
    assert status(torch.softmax, X.sin(), 0, dtype=torch.float64) == "deviation"
    assert status(torch.add, torch.tensor([2**31 - 1]), 1) == "deviation"


def test_a_canonical_form_that_fails_on_a_shrunk_call_loses_no_failure():
    def corner(results, x):
        return [results[0][5, 7]]

    def test(device):
        device.check(torch.neg, X, canonical=corner)

    case = run(test, torch.neg, lambda x, **out: torch.abs(x, **out)).case
    assert (case.status, case.kinds) == ("fail", ["value"])


def test_a_call_that_never_reaches_the_device_is_not_judged():
    case = run(lambda device: device.check(torch.div, 7.0, 2.0)).case
    assert (case.status, case.message) == ("skipped", "no argument puts the call on the device")
    assert run(lambda device: device.check(torch.ones, 2, device=device.card)).case.status == "pass"


def test_shrinking_keeps_a_vector_as_long_as_its_axis():
    def fails_with_two_channels(x, weights):
        if x.ndim == 2:
            lengths.append((x.shape[1], len(weights)))
        return x * weights + (x.ndim == 2 and x.shape[1] >= 2)

    lengths = []
    run(lambda device: device.check(fails_with_two_channels, X, X[0], reference=torch.mul))
    assert (2, 2) in lengths
    assert all(channels == length for channels, length in lengths)


def test_a_call_that_is_random_in_part_may_use_the_generator():
    def drops(device):
        device.check(lambda x: (torch.nn.functional.dropout(x), x.sin()), X.clone())

    assert run(drops).case.status == "pass"
