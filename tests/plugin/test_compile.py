"""`--compile`, and a graph adapter that is one file."""

import re

import pytest

BACKEND = """
    import torch

    @torch._dynamo.register_backend
    def acme(graph, examples):
        targets = [node.target for node in graph.graph.nodes]
        if torch.tan in targets:
            raise NotImplementedError("no lowering for tan")
        if torch.cos in targets:
            return lambda *inputs: [result + 1 for result in graph(*inputs)]
        return graph
"""

TESTS = """
    import torch

    X = torch.arange(6.0).view(2, 3)

    def with_a_break(x):
        torch._dynamo.graph_break()
        return x.sin()

    def test_many_shapes(device):
        for length in range(1, 13):
            device.run(torch.neg, torch.ones(length, dtype=torch.int32))

    def test_wrong(device):
        device.check(torch.cos, X)

    def test_cannot_compile(device):
        device.check(torch.tan, X)

    def test_falls_back(device):
        device.check(with_a_break, X)

    def test_nothing_to_compile(device):
        device.check(lambda x: x.shape[0], X)

    def test_module(device):
        device.check_gradients(torch.nn.Linear(3, 2), X)

    def test_own_assertion():
        assert X.to("npu").sum().item() == 15

    def test_eager_only(device):
        device.require("eager")
"""


def test_each_check_shows_how_it_ran(project):
    project.write("acme_backend.py", BACKEND)
    options = "--device=npu --compile=acme --device-import=acme_backend --level=smoke -n0"
    ran = project.pytest(*options.split(), "--forbid-fallback", project.write("test_it.py", TESTS))
    cases = {name.partition("/")[2]: case for name, case in ran.cases.items()}
    assert {name: case["status"] for name, case in cases.items()} == {
        "many_shapes": "pass",
        "wrong": "fail",
        "cannot_compile": "unsupported",
        "falls_back": "pass",
        "nothing_to_compile": "skipped",
        "module": "pass",
        "eager_only": "skipped",
        "own_assertion": "skipped",
    }, ran.output
    assert ran.results["device"]["name"] == "npu+acme"
    assert cases["many_shapes"]["aten_ops"] == {"neg": "native"}
    assert set(cases["module"]["aten_ops"].values()) == {"native"}
    assert "CannotCompile: NotImplementedError: no lowering" in cases["cannot_compile"]["message"]
    findings = ran.results["gate"]["findings"]
    assert [each["case"] for each in findings if each["category"] == "fallback"] == [
        "test_it/falls_back"
    ]
    assert project.repro(ran, "test_it/wrong").status == 1


@pytest.mark.parametrize(
    ("options", "variable", "words"),
    [
        ("--device=cpu --compile=aot_eger", "UNUSED", "Did you mean 'aot_eager'?"),
        ("--device=cpu --compile=eager", "TORCH_COMPILE_DISABLE", "never calls the backend"),
        ("--device=ipu --compile=eager", "UNUSED", "compiles its own graphs"),
    ],
)
def test_a_run_that_would_compile_nothing_does_not_start(project, options, variable, words):
    project.env[variable] = "1"
    # Not `project.pytest`, since Dynamo reads the variable when it is imported.
    ran = project.python("-m", "pytest", *options.split(), "-n0")
    assert (ran.status, words in ran.output) == (4, True), ran.output


COUNTS_KERNELS = """
    def pytest_sessionfinish():
        from torch._inductor import metrics

        print("\\nKERNELS", metrics.generated_kernel_count)
"""


@pytest.mark.fresh_processes  # Inductor starts processes of its own, and notes folders at import.
def test_generated_programs_are_compiled_by_inductor_and_judged(project):
    """It needs a C++ compiler, which `.ci/install-compiler` installs."""
    project.write("kernels.py", COUNTS_KERNELS)
    name = "programs/generated[theme=chains,dtype=float32,batch=0]"
    options = "--device=cpu --compile=inductor --suite=programs --forbid-fallback -n0 -p kernels"
    ran = project.pytest(*options.split(), f"--case={name}", "--report-dir=conformance-report")
    assert (ran.status, ran.statuses) == (0, {name: "pass"}), ran.output
    assert ran.results["device"]["name"] == "cpu+inductor"
    case = ran.cases[name]
    assert (case["checks"], case["unchecked"], case["unjudged"]) == (4, {}, {})
    assert set(case["aten_ops"].values()) == {"native"}
    # One kernel comes from the harness, which tries the compiler before any case.
    assert int(re.search(r"^KERNELS (\d+)", ran.output, re.MULTILINE)[1]) > 1


ADAPTER = """
    from conformance.devices import Adapter, CannotCompile

    class Acme(Adapter):
        def run(self, function, *tensors):
            names = function.__code__.co_names
            if "_cast_Half" in names:
                raise CannotCompile("no lowering")
            return function(*tensors) + 1 if "bincount" in names else function(*tensors)

    def open_acme():
        return Acme(name="acme", type="cpu", features=frozenset())
"""


def test_an_adapter_in_one_file_and_its_missing_spelling(project):
    del project.env["PYTHONPATH"]
    project.write("acme.py", ADAPTER)
    options = "--device=acme --device-import=acme:open_acme --suite=cast,bincount --level=smoke -n0"
    ran = project.pytest(*options.split(), "-k", "float16 or counts_the_largest_value")
    findings = ran.results["gate"]["findings"]
    (missing,) = [each for each in findings if "torch._cast_Half" in each["reason"]]
    assert len(missing["others"]) > 5
    assert not [
        name for name, status in ran.statuses.items() if "cast/" in name and status == "fail"
    ]
    assert project.repro(ran, "bincount/counts_the_largest_value[dtype=uint8]").status == 1
