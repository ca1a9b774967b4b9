"""The real suites catch faults from each family of the catalogue. `make selfcheck` tries all."""

import pytest

# `selfcheck` forks its runs from a server of its own, so a warm Python would save nothing.
pytestmark = pytest.mark.fresh_processes

# Each of these strikes one op at most, and is met early in its suite, so it costs a few seconds.
IN_THE_DEFAULT_SUITES = (
    "openvino-bincount-int-weights-dtype",
    "inductor-bucketize-nan-first-bucket",
    "cuda-histc-returns-int64",
    "mps-uint8-to-float-signed",
    "ttnn-bf16-cast-truncates",
    "mps-manual-seed-ignored",
)
IN_OTHER_OPS = (
    "mps-clamp-drops-nan",
    "mps-std-ignores-correction",
    "mps-topk-stops-at-16",
    "flaggems-scatter-add-expanded-index",
    "flaggems-addmm-bias-read-as-row",
    "flaggems-group-norm-padding-unmasked",
    "flaggems-mse-backward-scalar-not-broadcast",
    "cuda-avg-pool-backward-channels-last-padding",
    "cuda-log-softmax-large-offset",
)
IN_TRAINING = (
    "cuda-foreach-copy-writes-first-dtype",
    "kunlun-unscale-clears-earlier-overflow",
    "mps-jacfwd-of-cat-raises",
)
BETWEEN_OPS = ("xla-split-pieces-are-copies",)


def assert_each_is_caught_and_has_a_script(project, level, faults):
    project.env["OMP_NUM_THREADS"] = "1"  # Further threads would only spin beside the other tests.
    ran = project.conformance("selfcheck", f"--level={level}", "--jobs=1", *faults)
    assert ran.status == 0, ran.output
    every = f"{len(faults)} of {len(faults)}"
    assert f" {every} faults caught" in ran.output
    assert f" {every} repros exit 1 with their fault and 0 without" in ran.output


def test_faults_in_the_default_suites_and_between_ops_are_caught_at_the_smoke_level(project):
    assert_each_is_caught_and_has_a_script(project, "smoke", IN_THE_DEFAULT_SUITES + BETWEEN_OPS)


def test_faults_in_other_ops_are_caught(project):
    assert_each_is_caught_and_has_a_script(project, "standard", IN_OTHER_OPS)


def test_faults_in_training_are_caught(project):
    assert_each_is_caught_and_has_a_script(project, "standard", IN_TRAINING)


def test_a_fault_in_a_compiler_is_caught(project):
    # These programs meet the fault, and compiling those that come before them takes much longer.
    project.env["PYTEST_ADDOPTS"] = "-k 'planned and pairs and 24'"
    assert_each_is_caught_and_has_a_script(project, "standard", ["addmm-drops-scales"])
