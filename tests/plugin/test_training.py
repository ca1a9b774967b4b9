"""The training suite, and what `--op` says of ops that have no case."""

import subprocess
from pathlib import Path

import pytest

TRAINING = "--device=npu", "--suite=training", "-n0", "--report-dir=conformance-report"
LINEAR = "training/autocast[op=linear,dtype=float16]"
SOFTMAX = "training/autocast[op=softmax,dtype=float16]"
AUTOCAST_FAULTS = """
from conformance.devices import torch_private
from conformance.devices.emulation import autocast
from conformance.devices.faults import Fault


@Fault("linear-raises", "training", "").replaces(autocast.run)
def _(clean, op, *args, **kwargs):
    if torch_private.name_of(op) == "linear":
        raise RuntimeError("no such cast")
    return clean(op, *args, **kwargs)


@Fault("softmax-is-not-cast", "training", "").replaces(autocast.run)
def _(clean, op, *args, **kwargs):
    if torch_private.name_of(op) == "softmax":
        return autocast.run_uncast(op, torch_private.by_name(op, args, kwargs))
    return clean(op, *args, **kwargs)
"""


@pytest.mark.parametrize("backend", ["cuda", "mps"])
def test_the_cast_lists_give_the_dtypes_of_torchs_own_autocast(python_with, backend):
    script = Path(__file__).with_name("cast_lists_against_torch.py")
    command = [python_with("torch"), script, backend]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line for line in lines if line.startswith("DIFFERENT")] == []
    assert sum(line.startswith("same") for line in lines) > 300


def test_every_op_of_the_stack_has_a_case_or_a_reason(project):
    source = """
        import torch
        from conformance.devices import torch_private
        from conformance.torchapi.opinfo import ops_that_autocast
        from conformance.suites.training import cast_lists, optimizers, test_foreach

        assert ops_that_autocast() - cast_lists.policies().keys() == cast_lists.LEFT_OUT.keys()
        names = set(map(torch_private.name_of, torch_private.aten_overloads()))
        assert {n for n in names if n.startswith("_foreach")} == test_foreach.families().keys()
        stepped = {name for name, _ in optimizers.optimizers()}
        every = {each.__name__ for each in vars(torch.optim).values() if isinstance(each, type)}
        assert every - stepped == {"Optimizer", "LBFGS", "SparseAdam"}
    """
    ran = project.python(project.write("complete.py", source), imports="harness")
    assert ran.status == 0, ran.output


def test_a_backend_whose_linear_raises_under_autocast_fails_with_a_script(project):
    project.write("bent.py", AUTOCAST_FAULTS)
    ran = project.pytest(
        *TRAINING, "--device-import=bent", "--fault=linear-raises", f"--case={LINEAR}"
    )
    assert (ran.status, ran.statuses) == (1, {LINEAR: "fail"}), ran.output
    repro = project.repro(ran, LINEAR)
    assert repro.status == 1
    assert "no such cast" in repro.output


def test_a_vendors_own_cast_policy_is_a_declaration_that_it_is_held_to(project):
    project.write("bent.py", AUTOCAST_FAULTS)
    declared = '[[autocast]]\nops = ["aten::softmax"]\npolicy = "None"\nreason = "It sums wide."'
    project.write("own.toml", declared)
    run = *TRAINING, "--device-import=bent", f"--case={SOFTMAX}"
    undeclared = project.pytest(*run, "--fault=softmax-is-not-cast")
    assert undeclared.cases[SOFTMAX]["kinds"] == ["dtype"]
    true = project.pytest(*run, "--fault=softmax-is-not-cast", "--declarations=own.toml")
    assert (true.status, true.statuses) == (0, {SOFTMAX: "deviation"}), true.output
    assert "autocast policy none for softmax: It sums wide." in true.output
    assert project.pytest(*run, "--declarations=own.toml").statuses == {SOFTMAX: "fail"}


def test_a_failure_names_the_state_that_is_wrong(project):
    fault = "--fault=mps-fused-adam-ignores-scaler"
    ran = project.pytest(*TRAINING, fault, "--op=_fused_adam_", "-k", "scaler")
    (case,) = ran.cases.values()
    assert "in the result 'exp_avg of parameter 0'" in case["failure"]["detail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--op=_fused_adam_"], "is an ATen op, but no chosen suite has a case for it. Other ops"),
        (["--op=_nnz", "--suite=all"], "'_nnz' is an ATen op, but no suite has a case for it."),
        (["--op=bincuont"], "unknown op 'bincuont'. Did you mean 'bincount'?"),
    ],
)
def test_an_op_with_no_case_is_told_from_a_misspelt_one(project, options, message):
    ran = project.pytest("--device=npu", "-n0", *options)
    assert ran.status == 4
    assert message in ran.output


def test_a_case_can_be_added_to_a_command_with_several_ops(project):
    ran = project.pytest(*TRAINING, "--suite=all", "--op=softmax,histc", f"--case={SOFTMAX}")
    assert (ran.status, ran.statuses) == (0, {SOFTMAX: "pass"}), ran.output
