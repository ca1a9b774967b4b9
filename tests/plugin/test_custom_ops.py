import runpy
import shutil
from pathlib import Path

import pytest
import torch

from conformance.api import custom_op_tests

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom-op"


def test_the_example_is_ten_lines_and_passes(project):
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True)
    assert len((EXAMPLE / "test_rms_norm.py").read_text().splitlines()) <= 10
    ran = project.pytest("--device=npu", "-n0", "--level=smoke", "test_rms_norm.py")
    assert ran.status == 0, ran.output
    assert list(ran.statuses.values()) == ["pass"] * 7


def test_the_examples_declaration_catches_each_planted_bug(project):
    example = (EXAMPLE / "test_rms_norm.py").read_text()
    imports, declaration = example.split("test_rms_norm = ")
    declaration = declaration.replace("acme_ops.rms_norm", "op").replace("\n", "\n    ")
    loop = (
        f"for bug, op in bent_rms_norm.OPS.items():\n    globals()['test_' + bug] = {declaration}"
    )
    project.write("test_bent.py", imports.replace("acme_ops", "bent_rms_norm") + loop)
    bugs = runpy.run_path(str(Path(__file__).parent / "mocks/bent_rms_norm.py"))["BUGS"]
    cases = [f"test_bent/{bug}[aspect={a},dtype={d}]" for bug, (a, d) in bugs.items()]
    ran = project.pytest(
        "--device=npu",
        "-n0",
        "--report-dir=conformance-report",
        "test_bent.py",
        *(f"--case={c}" for c in cases),
    )
    assert ran.statuses == dict.fromkeys(cases, "fail"), ran.output
    assert "`weight`" in ran.cases[cases[1]]["failure"]["diagnosis"]
    assert ran.cases[cases[0]]["failure"]["call"].startswith("ignores_eps(x=x, weight=weight, eps=")
    for case, words in (cases[0], "FAILED (value)"), (cases[-1], "test_faketensor failed"):
        repro = project.repro(ran, case)
        assert (repro.status, words in repro.output) == (1, True), repro.output


@torch.library.custom_op("declared::shift", mutates_args=())
def shift(x: torch.Tensor, by: int) -> torch.Tensor:
    return x + by


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (torch.add, {}, "is no custom op"),
        (shift, {"x": "n"}, "`by` has no default"),
        (shift, {"x": "n", "bye": 1}, "unknown parameter 'bye'. Did you mean 'by'?"),
        (shift, {"x": "n+1", "by": 1}, r"bad dimension 'n\+1'"),
        (shift, {"x": "n", "by": []}, "`by` has an empty list"),
    ],
)
def test_a_bad_declaration_says_what_is_wrong(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        custom_op_tests(op, torch.add, arguments)


def test_indices_options_and_optional_tensors_can_be_declared(project):
    source = """
        import torch
        from conformance.api import custom_op_tests

        def pick(x, index, bias, negate):
            picked = x.index_select(-1, index) + (0 if bias is None else bias)
            return -picked if negate else picked

        @torch.library.custom_op("mine::pick", mutates_args=())
        def op(
            x: torch.Tensor, index: torch.Tensor, bias: torch.Tensor | None, negate: bool = False
        ) -> torch.Tensor:
            return pick(x, index, bias, negate and bias is None)

        op.register_fake(lambda x, index, *_: x.new_empty(*x.shape[:-1], len(index)))
        indices = lambda sizes, dtype: torch.randint(2 * sizes["n"], (3,))
        shapes = {"x": "... 2n", "index": indices, "bias": "3"}
        test_pick = custom_op_tests(op, pick, shapes, dtypes=[torch.float32], gradients=False)
    """
    ran = project.pytest("--device=npu", "-n0", project.write("test_mine.py", source))
    by_aspect = {case["params"]["aspect"]: case["status"] for case in ran.cases.values()}
    passing = dict.fromkeys(("sizes", "values", "special-values", "extremes"), "pass")
    assert by_aspect == {"options": "fail", "opcheck": "fail", **passing}, ran.output
