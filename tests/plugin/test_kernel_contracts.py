"""A vendor's kernel goes all the way: to the gate, a baseline and a repro script."""

import importlib.util
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "acme-kernels"
SUITE = """
    import functools, torch
    from beside_the_test import is_fixed
    from conformance.api import kernel_tests

    SCRATCH = torch.zeros(())

    def write(key, value, key_cache, value_cache, slots):
        kept = slots >= 0 if is_fixed() else slots >= -1
        where = slots[kept] // key_cache.shape[1], slots[kept] % key_cache.shape[1]
        key_cache[where], value_cache[where] = key[kept], value[kept]

    def route(logits, top_k, step):
        weights, experts = logits.float().softmax(1).topk(top_k)
        factor = 1 if is_fixed() else 1 + float(SCRATCH)
        SCRATCH.fill_(step)
        return weights * factor, experts.int()

    def keep(logits, top_k):
        least = logits.sort(descending=True).values.gather(1, top_k.long()[:, None] - 1)
        return logits.masked_fill(logits < least if is_fixed() else logits <= least, -torch.inf)

    FEW = {"tokens": range(1, 8)}
    test_write = kernel_tests("write_kv_cache", write, takes=FEW)
    test_route = kernel_tests("moe_routing", functools.partial(route, step=0.05), takes=FEW)
    test_keep = kernel_tests("top_k_top_p", keep, takes=FEW | {"vocabulary": [100]})
"""


def test_a_failure_has_a_script_that_tells_when_it_is_fixed(project):
    project.write("beside_the_test.py", "import os\nis_fixed = lambda: os.path.exists('fixed')")
    arguments = "--device=npu", "--level=smoke", project.write("test_own.py", SUITE)
    ran = project.pytest(*arguments)
    failed = [name for name, status in ran.statuses.items() if status == "fail"]
    assert sorted(failed) == [
        "test_own/keep[aspect=top_k,dtype=bfloat16]",
        "test_own/route[aspect=plain,dtype=bfloat16]",
        "test_own/write[aspect=padding,dtype=bfloat16]",
    ], ran.output
    page = (ran.folder / "report.html").read_text()
    assert "its function does not name top_p" in page
    assert "test_own/keep: it is declared to take only tokens: range(1, 8)" in ran.output
    kernels = {kernel for name in failed for kernel in ran.cases[name]["failure"]["kernels"]}
    assert kernels == {"write_kv_cache", "moe_routing", "top_k_top_p"}
    del project.env["PYTHONPATH"]
    assert [project.repro(ran, name).status for name in failed] == [1, 1, 1]
    project.write("fixed", "")
    assert [project.repro(ran, name).status for name in failed] == [0, 0, 0]


def test_a_wrong_signature_ends_the_run_with_the_right_one(project):
    text = "from conformance.api import *\ntest_it = kernel_tests('rms_norm', lambda x: x)\n"
    ran = project.pytest("--device=npu", project.write("test_own.py", text))
    assert ran.status != 0
    assert "def rms_norm(x, weight, eps, residual=None, weight_offset=0.0)" in ran.output


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.fresh_processes  # Triton reads its variable as it is imported.
def test_the_example_passes_in_the_interpreter(project):
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True)
    project.env["TRITON_INTERPRET"] = "1"
    ran = project.pytest("--device=cpu", "--level=smoke", "-kmixed or padding", "test_kernels.py")
    assert ran.status == 0, ran.output
    assert list(ran.statuses.values()) == ["pass", "pass"]
