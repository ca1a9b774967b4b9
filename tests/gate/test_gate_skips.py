import json
from pathlib import Path

import pytest
import tomli

from conformance.cli import import_skips, main
from conformance.formats.results import (
    MISSING_SPELLING,
    FailingVariation,
    Failure,
    Policy,
    Severity,
)
from conformance.gate import finalize, load_baseline
from conformance.gate.skip_lists import ListedTest, NameMapper, Unmapped, read_skip_list

OPS = ["add", "index_add", "empty", "log", "t", "T", "nn.functional.gelu", "_foreach_add", "histc"]
OPS = {name: name for name in OPS} | {"div.floor_rounding": "div"}
ADD = "test_compare_cpu_add_npu_float16"
BASELINE = Path("baseline.toml")
EVERY_SUITE = {"suites": ["elementwise", "opinfo"]}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports a list for a real npu, with a few ops in place of PyTorch's databases."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(import_skips, "_ops_by_name", lambda: OPS)
    monkeypatch.setattr(import_skips, "_is_emulated", lambda *_: False)

    def run(text, device="npu"):
        Path("skips").write_bytes(text if isinstance(text, bytes) else text.encode())
        return main(["import-skips", "skips", f"--device={device}", f"--baseline={BASELINE}"])

    return run


def add(status, dtype="float16", **fields):
    return {"status": status, "op": "add", "params": {"dtype": dtype} if dtype else {}, **fields}


@pytest.mark.parametrize(
    ("name", "op", "dtype"),
    [
        ("test_compare_cpu_add_acme_float16", "add", "float16"),
        ("TEST_COMPARE_CPU_ADD_ACME_FLOAT16", "add", "float16"),
        ("test_out_index_add_privateuse1_int8", "index_add", "int8"),
        ("test_fn_grad_nn_functional_gelu_acme_float64", "nn.functional.gelu", "float64"),
        ("test_out_div_floor_rounding_acme_bfloat16", "div", "bfloat16"),
        ("test_parity__foreach_add_fastpath_inplace_acme_bool", "_foreach_add", "bool"),
        ("test_out_T_acme_float32", "T", "float32"),
        ("test_out_t_acme_float32", "t", "float32"),
        ("test_compare_cpu_empty_acme_*", "empty", ""),
        ("test_histc_acme", "histc", ""),
    ],
)
def test_a_name_gives_its_op_and_dtype(name, op, dtype):
    skip = NameMapper(OPS, "acme").skip_for(ListedTest(name))
    assert (skip.op, skip.dtype) == (op, dtype)


@pytest.mark.parametrize(
    "name",
    [
        "test_compare_cpu_add_cuda_float16",
        "test_compare_cpu_frobnicate_acme_float16",
        "test_python_ref__refs_add_acme_float16",
        "test_out_special_new_log_acme_float16",
        "test_GroupNorm_empty_acme",
        "test_writes_a_log",
        "test_*_add_acme_float16",
    ],
)
def test_a_name_that_only_resembles_an_op_covers_nothing(name):
    with pytest.raises(Unmapped):
        NameMapper(OPS, "acme").skip_for(ListedTest(name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"# Ours\r\n\r\n{ADD}  # See NPU-7\r\n",
        f"{ADD} (__main__.TestCommonNPU): See NPU-7",
        f"test/test_ops.py::TestCommonNPU::{ADD}\tSee NPU-7",
        f"test_ops.TestCommonNPU.{ADD} // See NPU-7",
        f'[\n  "{ADD}",  # See NPU-7\n]',
        f'{ADD},"See NPU-7"',
        f"See NPU-7;TestCommonNPU.{ADD}",
        f'```json\n{{"{ADD}": "See NPU-7"}}\n```',
        f'// Ours\r\n{{"{ADD} (__main__.TestCommonPRIVATEUSE1)": ["See NPU-7", [""]]}}',
    ],
)
def test_a_list_is_read_as_people_save_it(tmp_path, text, encoding):
    (path := tmp_path / "skips").write_bytes(text.encode(encoding))
    assert [(test.name, test.reason) for test in read_skip_list(path)] == [(ADD, "See NPU-7")]


def test_a_skip_covers_its_op_and_dtype_in_every_suite(imported, results_of):
    assert imported(f"{ADD}  # Rounds twice") == 0
    in_float16 = Failure(arguments={"input": "float16[1] = [1.0]"})
    covered = {
        "elementwise/a": add("crash"),
        "opinfo/b": add("unsupported"),
        "pairwise/c": add("fail", dtype="", failure=in_float16),
    }
    others = {
        "opinfo/error": add("error"),
        "opinfo/other_dtype": add("fail", "float32"),
        "opinfo/other_op": add("fail", op="index_add"),
    }
    gate = finalize(results_of(covered | others), BASELINE)
    assert [(known.cases, known.reason) for known in gate.known] == [([*covered], "Rounds twice")]
    assert {finding.case for finding in gate.findings} == others.keys()


def test_a_needless_skip_is_a_warning_until_a_whole_run_retires_it(imported, results_of):
    imported(ADD)
    passing = {"opinfo/a": add("pass"), "opinfo/b": add("skipped")}
    assert not finalize(results_of(passing | {"elementwise/c": add("fail")}), BASELINE).warnings
    gate = finalize(results_of(passing), BASELINE)
    assert gate.passed
    assert gate.warnings == [
        "the skip of add for float16 is no longer needed: its case passes in this run. "
        f"It came from {ADD}"
    ]
    for cases, run in [
        (passing, {**EVERY_SUITE, "shard": (1, 2)}),
        ({"opinfo/a": add("pass", "float32")}, EVERY_SUITE),
    ]:
        gate = finalize(results_of(cases, **run), BASELINE, update=True)
        assert not any("no longer" in warning for warning in gate.warnings)
        assert (len(load_baseline(BASELINE).skips), load_baseline(BASELINE).known) == (1, ())
    finalize(results_of(passing, **EVERY_SUITE, filters=["-k a"]), BASELINE, update=True)
    assert load_baseline(BASELINE).skips
    finalize(results_of(passing, **EVERY_SUITE), BASELINE, update=True)
    assert not load_baseline(BASELINE).skips


def fails(*ways, **fields):
    failing = [FailingVariation(name=name, kinds=[kind]) for name, kind in ways]
    kinds, variations = sorted({kind for _, kind in ways}), [name for name, _ in ways]
    return add("fail", failing=failing, kinds=kinds, variations=variations, **fields)


PLAIN = ("plain", "value")
FAILURES = {
    "opinfo/wrong": fails(PLAIN),
    "opinfo/wrong_for_nan": fails(("special=nan", "value")),
    "opinfo/crash": add("crash"),
    "opinfo/refused": add("unsupported"),
    "opinfo/no_method": add("unsupported", message=f"{MISSING_SPELLING}Tensor.add (no)"),
    "opinfo/out": fails(("form=empty_out", "shape"), ("out=strided", "write out of bounds")),
    "opinfo/in_place": fails(("form=in_place", "value")),
    "opinfo/strided": fails(("input=strided", "value")),
    "opinfo/negated": fails(("input=neg", "value")),
    "opinfo/invalid_calls": fails(("plain", "missing error")),
    "opinfo/gradients": fails(PLAIN, failure=Failure(kernels=["add_backward"])),
    "pairwise/gradients": fails(PLAIN, failure=Failure(kernels=["add"])),
    "opinfo/out_and_strided": fails(("form=out", "value"), ("input=strided", "value")),
    "opinfo/wrong_and_writes": fails(PLAIN, ("plain", "input changed")),
    "opinfo/second_card": fails(("state=other_card", "value")),
    "opinfo/copy": fails(("copy=transfer", "broken copy")),
    "opinfo/unjudged": add("unjudged"),
}
VALUES = "wrong wrong_for_nan crash refused pairwise/gradients"


@pytest.mark.parametrize(
    ("templates", "covered"),
    [
        ("variant_consistency_jit", ""),
        ("fake_autocast dispatch_meta_outplace vmap_exhaustive forward_ad frobnicate", ""),
        ("compare_cpu", VALUES),
        ("reference_numerics_extremal", VALUES),
        ("out", "out"),
        ("noncontiguous_samples", "strided"),
        ("out_warning contig_vs_transposed", "out strided out_and_strided"),
        ("variant_consistency_eager", "in_place no_method"),
        ("neg_view", "negated"),
        ("errors", "invalid_calls"),
        ("dtypes", "refused no_method"),
        ("fn_fwgrad_bwgrad", "gradients pairwise/gradients"),
        ("forward_mode_AD", "gradients pairwise/gradients"),
    ],
)
def test_a_skip_covers_only_the_kind_of_check_that_it_named(
    imported, results_of, capsys, templates, covered
):
    assert imported("\n".join(f"test_{each}_add_npu_float16" for each in templates.split())) == 0
    assert ("These cover no failure" in capsys.readouterr().out) == (not covered)
    gate = finalize(results_of(FAILURES), BASELINE)
    known = {case.removeprefix("opinfo/") for group in gate.known for case in group.cases}
    assert known == set(covered.split())


@pytest.mark.parametrize(
    ("keys", "covered"),
    [
        ("", "refused no_method"),
        ('covers = "Layouts"', "strided"),
        ('tests = ["test_add_npu"]', VALUES),
        ('tests = ["test_errors_add_npu"]\ncovers = ["forms"]', "invalid_calls in_place no_method"),
    ],
)
def test_a_stored_skip_covers_what_its_keys_say(write_baseline, results_of, keys, covered):
    gate = finalize(results_of(FAILURES), write_baseline(f'[[skips]]\nop = "add"\n{keys}'))
    known = {case.removeprefix("opinfo/") for group in gate.known for case in group.cases}
    assert known == set(covered.split())
    assert any("covers only refusals" in each for each in gate.warnings) == (not keys)


@pytest.mark.parametrize(("run", "skips_left"), [(EVERY_SUITE, 0), ({"filters": ["-k a"]}, 1)])
def test_an_update_turns_a_skip_into_entries(write_baseline, results_of, run, skips_left):
    path = write_baseline(
        f'[[skips]]\nop = "add"\ntests = ["{ADD}"]\nreason = "Rounds"\nlink = "https://t.example"\n'
        'chips = ["M*"]'
    )

    def gate(a, b="pass", **how):
        cases = {"opinfo/a": fails(PLAIN, severity=Severity(checks=a)), "opinfo/b": add(b)}
        return finalize(results_of(cases, {"chip": "M1"}, **run), path, **how)

    assert gate(0.1, update=True).passed
    (entry,) = load_baseline(path).known
    assert (entry.reason, entry.link, entry.when) == ("Rounds", "https://t.example", {"chip": "M1"})
    assert len(load_baseline(path).skips) == skips_left
    assert [each.category for each in gate(1.0, "fail").findings] == [
        "new failure",
        "worse failure",
    ]


@pytest.mark.parametrize(("tag", "chips"), [("", "AB"), ("Dev", "AB"), ("910A", "A"), ("A2", "B")])
def test_torch_npus_tags_limit_a_skip_to_their_chips(imported, results_of, tag, chips):
    imported(json.dumps({f"{ADD} (__main__.TestCommonNPU)": ["", [tag]]}))
    for chip in "AB":
        results = results_of({"opinfo/a": add("fail")}, {"chip": f"Ascend910{chip}"})
        assert finalize(results, BASELINE).passed == (chip in chips)


def test_a_skip_with_no_reason_counts_as_an_entry_with_none(imported, results_of):
    imported(ADD)
    gate = finalize(results_of({"opinfo/a": add("fail")}), BASELINE, Policy(require_reasons=True))
    assert [finding.category for finding in gate.findings] == ["no reason"]


def test_an_import_adds_to_a_released_baseline_and_loses_nothing(imported, samples, capsys):
    BASELINE.write_text(before := (samples / "baseline-1.toml").read_text())
    old, reason = load_baseline(BASELINE), 'a "quote" \\ \x1b[2J\n[[known]]'
    assert imported(json.dumps({ADD: [reason, []], "test_\x1b": ["", []], "test_t": []})) == 0
    listed = capsys.readouterr().out
    assert "  test_t\n" in listed and "Mapped 1 of 3 names" in listed and "\x1b" not in listed
    BASELINE.write_text(BASELINE.read_text().replace("[[skips]]", "# Mine\n[[skips]]"))
    for _ in range(2):
        imported("test_out_add_npu_float16  # Another")
    new = load_baseline(BASELINE)
    assert (new.known, new.inventory, new.emulated) == (old.known, old.inventory, old.emulated)
    assert [(skip.reason, len(skip.tests)) for skip in new.skips] == [(f"{reason}; Another", 2)]
    comments = {line for line in before.splitlines() if line.startswith("#")} | {"# Mine"}
    assert comments <= set(BASELINE.read_text().splitlines())


@pytest.mark.parametrize(
    ("text", "device", "cause"),
    [
        ("# Nothing\n", "npu", "lists no tests"),
        ('{\n"test_add_npu": ["", []],\n', "npu", "skips:3: not valid JSON"),
        (b"test_add_npu # caf\xe9", "npu", "skips:1: not UTF-8"),
        ("test_out_add_cuda_float16", "npu", "no name in skips could be mapped"),
        ("test_out_add_cuda_float16", "cuda", "is the baseline of npu"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(imported, capsys, text, device, cause):
    imported(ADD)
    before = BASELINE.read_text()
    assert imported(text, device) == 4
    assert cause in capsys.readouterr().err
    assert BASELINE.read_text() == before and tomli.loads(before)["skips"]
