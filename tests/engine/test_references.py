"""Judges custom ops by their references and their CPU kernels. The CPU stands in for a device."""

import numpy as np
import pytest
import torch
from snapshots import snapshot_of, verdict

from conformance.api import custom_op_tests, register_reference
from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import Adapter, torch_private
from conformance.errors import Gap, Unjudgeable
from conformance.formats.results import Case, Finding
from conformance.oracles import references
from conformance.oracles.kernel import pieces_of
from conformance.oracles.kernel.conventions import why_not_judged
from conformance.oracles.kernel.snapshot import Snapshot
from conformance.oracles.reference import ReferenceOracle
from conformance.oracles.references import reference_for
from conformance.program.building import ProgramBuilder
from conformance.reports.unjudged import lines_to_add

ops = torch.ops.refs
NORM = "(Tensor x, Tensor weight, float eps=0.001) -> Tensor"


@pytest.fixture
def define(monkeypatch):
    """Defines an op for one test, which also gets a registry of its own."""
    monkeypatch.setattr(references, "_REFERENCES", {})
    library = torch.library.Library("refs", "FRAGMENT")

    def define(name, schema, kernel=None, key="CPU"):
        library.define(name + schema)
        if kernel:
            library.impl(name, kernel, key)
        return torch_private.overload_of(getattr(ops, name))

    yield define
    library._destroy()


def r(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def norm(x, weight, eps=0.001):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype) * weight


def norm_in_numpy(x, weight, eps=0.001):
    assert x.dtype != torch.float64, "a black box gets only the dtypes that the script gave it"
    values = x.float().numpy()
    scaled = values / np.sqrt((values**2).mean(-1, keepdims=True) + np.float32(eps))
    return torch.from_numpy(scaled * weight.float().numpy()).to(x.dtype)


def norm_through_a_pointer(x, weight, eps=0.001):
    result = torch.zeros(x.shape)
    result.numpy()[:] = norm_in_numpy(x, weight, eps).float().numpy()
    return result.to(x.dtype)


def norm_call(op, dtype=torch.float32, rows=6):
    """Its result is right, and is rounded otherwise than any of the CPU's."""
    given = {"x": r(rows, 64, dtype=dtype), "weight": r(64, dtype=dtype)}
    result = torch.rms_norm(given["x"].double(), [64], given["weight"].double(), 0.001)
    return Snapshot(op, given, given, [result.to(dtype)])


def one_element_off(tensor):
    tensor = tensor.clone()
    tensor.view(-1)[-7] += 1
    return tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", [norm, norm_in_numpy, norm_through_a_pointer])
@pytest.mark.parametrize("is_registered", [False, True])
def test_a_custom_op_is_judged_by_its_reference_or_its_cpu_kernel(
    define, kernel, dtype, is_registered
):
    op = define("norm", NORM, None if is_registered else kernel)
    if is_registered:
        register_reference("refs::norm", kernel)
    call = norm_call(op, dtype)
    assert verdict(call) == "right"
    assert verdict(call, 0, one_element_off) == "wrong"
    assert verdict(call, 0, lambda t: t * (1.001 if dtype == torch.float32 else 1.1)) == "wrong"


def test_a_reference_comes_before_the_cpu_kernel_and_no_aten_namesake_counts(define):
    op = define("empty", NORM, lambda x, weight, eps=0.001: x * 2)
    assert verdict(norm_call(op)) == "wrong"
    register_reference(ops.empty, norm)
    assert verdict(norm_call(op)) == "right"


@pytest.mark.parametrize("rows", [64, 5000])
def test_a_large_call_is_cut_into_rows_only_if_they_are_independent(define, rows):
    op = define("norm", NORM, norm)
    call = norm_call(op, rows=rows * 2)
    (piece,) = pieces_of(call, {})
    assert (piece.outputs[0].numel() < 4096) == (rows == 5000)
    assert verdict(call, 0, one_element_off) == "wrong"
    register_reference(op, lambda x, weight, eps: x - x.mean(0))
    x = call.before["x"].double()
    call = Snapshot(op, call.before, call.after, [(x - x.mean(0)).float()])
    assert (verdict(call), verdict(call, 0, one_element_off)) == ("right", "wrong")


@pytest.mark.parametrize("blocks", [8, 8200])
def test_an_op_that_writes_and_returns_nothing_is_judged_in_all_of_its_cache(define, blocks):
    def store(key, cache, slots, scale):
        cache[slots] = key * scale

    op = define("store", "(Tensor key, Tensor(a!) cache, Tensor slots, float scale) -> ()", store)
    given = {"key": r(2, 512), "cache": r(blocks, 512), "slots": torch.tensor([5, 1]), "scale": 0.3}
    cache = given["cache"].index_put([given["slots"]], (given["key"].double() * 0.3).float())
    call = Snapshot(op, given, given | {"cache": cache}, [None])
    assert verdict(call) == "right"
    assert verdict(call, "cache", one_element_off) == "wrong"
    assert verdict(call, "cache", lambda _: given["cache"]) == "wrong"


def test_a_black_box_may_write_and_return_integers(define):
    def quantize(x, scale):
        scale.numpy()[:] = np.abs(x.numpy()).max(-1) / 127
        return torch.from_numpy(np.rint(x.numpy() / scale.numpy()[:, None]).astype(np.int8))

    op = define("quantize", "(Tensor x, Tensor(a!) scale) -> Tensor", quantize)
    given = {"x": r(4, 64), "scale": torch.zeros(4)}
    scale = given["x"].abs().amax(-1) * (1 / 127) * (1 + 2**-23)
    result = (given["x"] / scale[:, None]).round().to(torch.int8)
    call = Snapshot(op, given, given | {"scale": scale}, [result])
    assert verdict(call) == "right"
    assert verdict(call, "scale", lambda t: t * 1.01) == "wrong"
    assert verdict(call, 0, lambda t: t // 2) == "wrong"


STATE = torch.zeros(64)


@pytest.mark.parametrize(
    ("kernel", "key", "words"),
    [
        (lambda x, weight: x + torch.rand_like(x), "CPU", "draws random numbers"),
        (lambda x, weight: x + STATE.add_(1), "CPU", "writes to a tensor that is no argument"),
        (lambda x, weight: torch.empty_like(x), "CPU", "leaves part of one unwritten"),
        (lambda x, weight: x.no_such_method(), "CPU", "raised AttributeError"),
        (norm_in_numpy, "CompositeExplicitAutograd", "is not made of PyTorch's ops"),
    ],
)
def test_a_kernel_that_cannot_serve_changes_nothing_and_asks_for_a_reference(
    define, kernel, key, words
):
    op = define("norm", NORM, lambda x, weight, eps=0: kernel(x, weight), key)
    state = torch.get_rng_state()
    with pytest.raises(Unjudgeable, match=rf"refs::norm\(x, weight, eps\).*{words}"):
        verdict(norm_call(op))
    assert torch.equal(state, torch.get_rng_state())
    assert not STATE.any()


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x, weight, eps: ops.norm(x, weight), "calls the op itself"),
        (lambda x, weight, eps: None, "as many tensors"),
        (lambda x, weight, eps: (norm(x, weight), x), "as many tensors"),
    ],
)
def test_a_bad_reference_passes_nothing(define, reference, words):
    register_reference(op := define("norm", NORM, norm), reference)
    with pytest.raises(Unjudgeable, match=words):
        verdict(norm_call(op))


def test_an_op_is_never_judged_against_itself(define):
    op = define("norm", NORM, norm)
    assert why_not_judged(op, "npu") is None
    assert why_not_judged(op, "cpu").gap is Gap.INCONCLUSIVE
    register_reference(op, norm)
    assert why_not_judged(op, "cpu") is None


def test_the_lines_to_add_register_a_reference(define):
    op = define("scale_", "(Tensor(a!) x, float lambda, *, bool exact=False) -> ()")
    lines = lines_to_add([Finding(category="unjudged", reason=str(why_not_judged(op, "npu")))])
    assert "def scale_(x, lambda_, *, exact): ..." in lines
    exec("\n".join(lines), {})
    assert why_not_judged(op, "npu") is None


def test_pytorchs_own_ops_outside_aten_need_no_reference():
    import torch._dynamo.variables.streams
    import torch.distributed.fsdp

    for op in (torch.ops.inductor._reinterpret_tensor, torch.ops.streams.wait_stream):
        assert why_not_judged(op.default, "cpu").gap is Gap.HARMLESS
    assert "collective" in str(why_not_judged(torch.ops._dtensor.shard_dim_alltoall.default))

    op = torch.ops.fsdp.all_gather_copy_in.default
    assert why_not_judged(op, "cpu") is None
    call = snapshot_of(op, [r(3), r(5)], torch.zeros(16), [3, 5], 8, 1)
    assert verdict(call) == "right"
    assert verdict(call, "all_gather_output", one_element_off) == "wrong"


def test_each_way_to_name_an_op_finds_its_reference(define):
    @torch.library.custom_op("refs_decorated::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    packet = torch.ops.refs_decorated.twice
    names = twice, packet, packet.default, "refs_decorated::twice"
    for name in names:
        references._REFERENCES.clear()
        register_reference(name, torch.neg)
        assert all(reference_for(each) is torch.neg for each in names[:3])


def test_a_triton_kernel_is_known_by_its_function(define, monkeypatch):
    triton = pytest.importorskip("triton")

    def double(pointer):
        pass

    for interprets in "01":
        monkeypatch.setenv("TRITON_INTERPRET", interprets)
        kernel = triton.jit(double)
        tuned = triton.autotune([triton.Config({})], [], do_bench=int)(kernel)
        for each in (kernel, tuned, triton.heuristics({})(tuned)):
            references._REFERENCES.clear()
            register_reference(each, norm)
            assert reference_for(kernel) is norm
    assert reference_for("triton::double") is None  # Another kernel may have that name.


def test_bad_arguments_are_refused_at_once(define):
    op = define("norm", NORM)
    for arguments, words in (
        ((torch.sin, norm), "no custom op"),
        (("refs.norm", norm), "namespace::name"),
        ((torch.ops.aten.sin, norm), "PyTorch's own"),
        ((op, 3), "must be a function"),
        ((op, ops.norm), "its own reference"),
        ((op, lambda x: x), r"must take \(x, weight, eps\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            register_reference(*arguments)
    with pytest.raises(ValueError, match="has no reference"):
        custom_op_tests(op, None, {"x": "n", "weight": "n"})


def status_of(test):
    case = Case(id="suite/case", suite="suite", op="op", status="skipped")
    adapter = Adapter(name="device", type="cpu", features=frozenset({"eager"}))
    running = CaseRun(case, adapter, Conditions(level="smoke", seed=0, shields_inputs=True))
    running.run(lambda: test(running.device), test, {"device": running.device})
    return running.case.status


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.01, "fail")])
def test_a_suite_uses_the_registered_reference(define, factor, status):
    define("norm", NORM, lambda x, weight, eps=0.001: norm(x, weight, eps) * factor)
    register_reference("refs::norm", norm)
    assert status_of(lambda device: device.check(ops.norm, r(3, 8), r(8))) == status

    def inside(x):
        return ops.norm(x + 1, weight=x[0]).relu()

    assert status_of(lambda device: device.check(inside, r(3, 8))) == status


@pytest.mark.parametrize(("factor", "status"), [(2, "pass"), (3, "fail")])
def test_a_gradient_is_that_of_the_reference(define, factor, status):
    define("twice", "(Tensor x) -> Tensor", lambda x: x * 2)
    with torch.library._scoped_library("refs", "FRAGMENT") as library:
        torch.library.register_autograd("refs::twice", lambda _, grad: grad * factor, lib=library)
        register_reference("refs::twice", lambda x: x + x)
        x = r(3, 8).requires_grad_()
        assert status_of(lambda d: d.check_gradients(lambda x: ops.twice(x).sin(), x)) == status


def test_a_suite_that_lacks_a_reference_is_unjudged(define):
    define("norm", NORM)
    assert status_of(lambda device: device.check(ops.norm, r(3, 8), r(8))) == "unjudged"


def test_a_custom_op_is_not_asked_about_nan_only_because_its_kernel_can_be_followed(define):
    op = define("twice", "(Tensor x) -> Tensor", lambda x: x * 2)
    for function, expected in (op, False), (lambda x: x * 2, True):
        program = ProgramBuilder().program(function, [r(3)], {})
        assert ReferenceOracle().expect(program).takes_any_values is expected
