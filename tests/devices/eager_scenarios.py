"""Tests of an eager emulator. They register a backend, so each device gets a process of its own."""

import copy
import io
import itertools
import os
import pickle
import re
import sys

import numpy as np
import pytest
import torch

from conformance.devices import open_device, torch_private
from conformance.devices.emulation import memory
from conformance.devices.emulation.dtypes import FLOATS, INTEGERS, NAMES
from conformance.devices.execution import from_kernel_table
from conformance.devices.faults import FAULTS
from conformance.errors import SetupError

ADAPTER = open_device(os.environ["EMULATOR"], emulate="always")
BARE, FIRST, SECOND = ADAPTER.type, ADAPTER.card(0), ADAPTER.card(1)
BACKEND = ADAPTER.module
NAN, INF = float("nan"), float("inf")

npu_only = pytest.mark.skipif(ADAPTER.name != "npu", reason="a rule of the npu")
cuda_only = pytest.mark.skipif(ADAPTER.name != "cuda", reason="a rule of cuda")


def supported(op, dtypes):
    gaps = ADAPTER.declarations.unsupported
    return [d for d in dtypes if not any(gap.covers(op, {NAMES[d]}) for gap in gaps)]


def t(data, dtype=None, device=SECOND):
    return torch.tensor(data, dtype=dtype).to(device)


def upload(value):
    return value.to(SECOND) if isinstance(value, torch.Tensor) else value


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wide = torch.complex128 if expected.is_complex() or expected.is_floating_point() else None
    np.testing.assert_array_equal(actual.cpu().to(wide).numpy(), expected.to(wide).numpy())


def assert_matches_cpu(function, *args, **kwargs):
    actual = function(*map(upload, args), **{k: upload(v) for k, v in kwargs.items()})
    assert str(actual.device) == SECOND
    assert_same(actual, function(*args, **kwargs))


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_starts_without_heavy_imports():
    t([1.0]).histc().add(1).cpu()
    assert not {"torch._dynamo", "sympy"} & sys.modules.keys()


def test_casts_match_the_cpu_wherever_they_are_defined():
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    noise = torch.randint(-(2**63), 2**63 - 1, (4096,), generator=torch.Generator().manual_seed(0))
    with_casts = [dtype for dtype in NAMES if dtype != torch.float4_e2m1fn_x2]
    for source, target in itertools.permutations(supported("to", with_casts), 2):
        values = (patterns if source.itemsize <= 2 else noise).view(torch.uint8)
        values = (values % 2 if source == torch.bool else values).view(source)
        is_integer = not (target.is_floating_point or target.is_complex or target == torch.bool)
        if is_integer and (source.is_floating_point or source.is_complex):
            real, limits = values.to(torch.complex128).real, torch.iinfo(target)
            fits = (real > limits.min - 1.0) & (real < limits.max + 1.0)
            values = values.view(torch.uint8).view(len(real), -1)[fits].view(source).flatten()
        result = torch.empty(values.shape, dtype=target, device=SECOND).copy_(upload(values))
        assert_same(result, values.to(target))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bincount_matches_the_cpu(dtype):
    values = torch.tensor([3, 0, 127, 3], dtype=dtype)
    assert_matches_cpu(torch.bincount, values, minlength=300)
    assert_matches_cpu(torch.bincount, values[:0], torch.ones(3), 2)
    for weights in (torch.bool, *INTEGERS, *FLOATS):
        assert_matches_cpu(torch.bincount, values, torch.tensor([1, 0, 5, 7]).to(weights))


def test_histc_matches_the_cpu_away_from_its_bugs():
    values = torch.tensor([[-3, 0.1, 0.3, 2], [2, 7.5, 8, 9]])
    for bounds in [(0, 0), (4, 4), (0, 8), (0.1, 0.3)]:
        assert_matches_cpu(torch.histc, values, 4, *bounds)
    assert_matches_cpu(torch.histc, torch.tensor([NAN, INF, 1]), 3, 0, 3)
    for constant in (torch.tensor(3.0), torch.tensor([1e10, 1e10]), torch.tensor([])):
        assert_matches_cpu(torch.histc, constant, 4)


def test_histc_has_none_of_the_cpus_bugs():
    assert t([-3e38, 0, 3e38]).histc(4).tolist() == [1, 0, 1, 1]
    assert torch.arange(8192.0, device=SECOND).histc(8192).tolist() == [1] * 8192


@npu_only
def test_half_counts_do_not_stall():
    assert t([1.0] * 5000, torch.half).histc(1).tolist() == [5000]
    assert t(range(1024), torch.half).histc(1024).tolist() == [1] * 1024


@cuda_only
def test_histc_takes_integers_and_any_out():
    assert_same(t([-(2**63), 0, 2**63 - 1]).histc(4), torch.tensor([1, 0, 1, 1]))
    assert t([-1e308, 0, 1e308], torch.double).histc(4).tolist() == [1, 0, 1, 1]
    assert_same(torch.histc(t([1.0, 2]), 2, out=t([], torch.int8)), torch.ones(2).char())


@pytest.mark.parametrize("right", [False, True])
def test_searches_match_the_cpu(right):
    values = torch.tensor([[-1, 0, 2.5, 3], [7, 100, 3, 1]])
    edges = torch.tensor([[0, 3, 3, 7, 9], [1, 1, 2, 3, 100]])
    for first, second in itertools.product(supported("bucketize", INTEGERS + FLOATS), repeat=2):
        assert_matches_cpu(torch.bucketize, values.to(first), edges[0].to(second), right=right)
        assert_matches_cpu(torch.searchsorted, edges.to(second), values.to(first), right=right)
    special = torch.tensor([NAN, INF, -INF, 2, 5])
    for odd in ([1, 2, 3, 6, 4, 5], [0, NAN, 2], [NAN], [], [-INF, INF]):
        assert_matches_cpu(torch.bucketize, special, torch.tensor(odd), right=right)
    assert_matches_cpu(torch.bucketize, 2.5, edges[0], right=right, out_int32=True)
    shuffled = edges.flip(1)
    assert_matches_cpu(torch.searchsorted, shuffled, values, sorter=shuffled.argsort(), right=right)
    assert_matches_cpu(torch.searchsorted, edges[0], 3, side="right", right=right)


INVALID_CALLS = [
    lambda t: t([1.0]).bincount(),
    lambda t: t([-1]).bincount(),
    lambda t: t([[1]]).bincount(),
    lambda t: t([2**63 - 1]).bincount(),
    lambda t: t([1]).bincount(minlength=-1),
    lambda t: t([1]).bincount(t([1.0, 2])),
    lambda t: t([1.0]).histc(0),
    lambda t: t([1.0]).histc(2, 3, 1),
    lambda t: t([1.0]).histc(2, 0, INF),
    lambda t: t([1.0]).histc(2, 0, 1e60),
    lambda t: t([1.0, NAN]).histc(),
    lambda t: t([True]).histc(),
    lambda t: torch.bucketize(t([1]), t([[1]])),
    lambda t: torch.bucketize(t([True]), t([True])),
    lambda t: torch.bucketize(t([1j]), t([1.0])),
    lambda t: torch.bucketize(t([1]), t([1]), out=t([1.0])),
    lambda t: torch.bucketize(t([1, 2]), t([1]), out=t([1]).expand(2)),
    lambda t: torch.searchsorted(t(1), t([1])),
    lambda t: torch.searchsorted(t([[1]]), 1),
    lambda t: torch.searchsorted(t([[1], [2]]), t([[1]])),
    lambda t: torch.searchsorted(t([1]), 1, side="middle"),
    lambda t: torch.searchsorted(t([1]), 1, side="left", right=True),
    lambda t: torch.searchsorted(t([1]), 1, sorter=t([-1])),
    lambda t: torch.searchsorted(t([1]), 1, sorter=t([0, 0])),
    lambda t: torch.searchsorted(t([1]), 1, sorter=t([0]).int()),
    lambda t: t([1, 2, 3]).copy_(t([1, 2])),
    lambda t: t([1]).expand(2).copy_(t([1, 2])),
    lambda t: (x := t([1, 2, 3]))[1:].copy_(x[:-1]),
    lambda t: (x := t([1, 2, 3]))[1:].add_(x[:-1]),
    lambda t: t([1]).as_strided((2,), (1,)),
]


@pytest.mark.parametrize("call", INVALID_CALLS)
@pytest.mark.parametrize("make", [torch.tensor, t])
def test_refuses_what_the_cpu_refuses(call, make):
    with pytest.raises(RuntimeError):
        call(make)


def test_refuses_what_it_declares_unsupported():
    calls = {"histc": torch.histc, "bucketize": lambda x: torch.bucketize(x, x), "to": torch.clone}
    calls["searchsorted"] = lambda x: torch.searchsorted(x, x)
    calls["_amp_foreach_non_finite_check_and_unscale"] = lambda x: (
        torch._amp_foreach_non_finite_check_and_unscale_([x], x.float(), x.float())
    )
    for gap in ADAPTER.declarations.unsupported:
        for op, dtype in itertools.product(gap.ops or ["to"], gap.dtypes):
            with pytest.raises(RuntimeError, match=re.escape(gap.reason)):
                calls[op](
                    torch.ones(1, dtype=torch.complex128).view(getattr(torch, dtype))[:1].to(FIRST)
                )


@npu_only
def test_only_a_conversion_on_the_card_replaces_float64():
    assert t([1]).double().dtype == torch.float32
    assert t([1]).to("cpu", torch.float64).dtype == torch.float64
    assert t([1]).to(FIRST, torch.float64).dtype == torch.float64
    assert t([0], torch.float64).copy_(t([2**40 + 1])).tolist() == [2**40 + 1]


@cuda_only
def test_casts_saturate():
    assert t([NAN, INF, -INF, 3e9]).int().tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1]
    assert t(2.0**63).long().item() == 2**63 - 1


@cuda_only
def test_float_sums_have_no_fixed_order():
    indices, weights = t([0, 0, 0]), t([2.0**24, 1, 1])
    assert {indices.bincount(weights).item() for _ in range(50)} == {2**24, 2**24 + 2}
    torch.use_deterministic_algorithms(True)
    try:
        assert indices.bincount().tolist() == indices.histc(1).tolist() == [3]
        for call in (lambda: indices.bincount(weights), weights.histc):
            with pytest.raises(RuntimeError, match="deterministic"):
                call()
    finally:
        torch.use_deterministic_algorithms(False)


def test_out_is_resized_or_written_through():
    out = t([], torch.int64)
    assert torch.bucketize(t([[1, 5]]), t([2]), out=out) is out
    assert out.tolist() == [[0, 1]]
    base = t([9.0] * 4)
    torch.histc(t([1.0, 2, 2]), 2, out=base[::2])
    assert base.tolist() == [1, 9, 2, 9]
    for op in (torch.histc, torch.add):
        with pytest.warns(UserWarning, match="resized"):
            assert op(t([1.0, 2]), 2, out=t([0.0])).shape == (2,)


def test_views_follow_a_storage_that_grows():
    base = t([1, 2])
    view = base[1:]
    base.resize_(100)[1] += 5
    assert view.tolist() == [7]


def test_fresh_memory_is_junk():
    assert set(torch.empty(9, dtype=torch.uint8, device=BARE).tolist()) == {memory.JUNK}


def test_views_and_lazy_bits_read_as_on_the_cpu():
    for view in (
        lambda x: x.as_strided((2, 2), (1, 2), 1),
        lambda x: x.view(2, 3).T[1:].expand(2, 2, 2).contiguous(),
        lambda x: x.conj(),
        lambda x: x.conj().imag.int(),
        lambda x: torch._neg_view(x.conj()) * 2,
        lambda x: torch.empty_like(x).conj().copy_(x).conj(),
        lambda x: x.real % 2,
    ):
        assert_matches_cpu(view, torch.arange(6) * (1 + 2j))
    image = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert image.to(FIRST).half().to(SECOND).cpu().stride() == image.stride()
    assert repr(t([1.5])) == f"tensor([1.5000], device='{SECOND}')"


@pytest.mark.parametrize("card", [0, 1])
def test_a_bare_device_is_the_current_card(card):
    host = torch.ones(2)
    with BACKEND.device(card):
        with torch.device(BARE):
            made = [torch.tensor([1]), torch.ones(1)]
        made += [host.to(BARE), host.to(device=torch.device(BARE)), getattr(host, BARE)()]
        made += [torch.tensor(1, device=BARE), torch.arange(2, device=BARE), t([1]).to(BARE)]
        made += [torch.rand_like(host, device=BARE), host.new_full((1,), 2, device=BARE)]
        made += [getattr(torch.nn.Linear(1, 1), BARE)().weight, reloaded(host, map_location=BARE)]
    assert {str(tensor.device) for tensor in made} == {ADAPTER.card(card)}
    assert BACKEND.current_device() == 0
    with pytest.raises(RuntimeError, match="2 cards"):
        host.to(ADAPTER.card(2))


@pytest.mark.parametrize("elsewhere", ["cpu", FIRST])
def test_devices_do_not_mix(elsewhere):
    here, there = t([0]), t([0], device=elsewhere)
    for call in (
        lambda: here + there,
        lambda: torch.cat([here, there]),
        lambda: here.bincount(there),
        lambda: torch.bucketize(there[0], here),
        lambda: torch.bucketize(here, here, out=there),
        lambda: torch.searchsorted(here, here, sorter=there),
        lambda: torch.histc(here.float(), 1, out=there.float()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            call()
    assert (here + torch.tensor(2)).tolist() == [2]


def test_copies_and_serialization_keep_the_card():
    view = t([1.0, 2, 3])[1:]
    for copied in (copy.copy(view), copy.deepcopy(view), pickle.loads(pickle.dumps(view))):
        assert (str(copied.device), copied.tolist()) == (SECOND, [2, 3])
    for location, device in ((None, SECOND), ("cpu", "cpu"), (FIRST, FIRST)):
        loaded = reloaded(view, map_location=location)
        assert (str(loaded.device), loaded.tolist()) == (device, [2, 3])


@pytest.mark.parametrize("card", [FIRST, SECOND])
def test_a_module_learns_as_on_the_cpu(card):
    model = torch.nn.Sequential(torch.nn.Conv1d(1, 2, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1))
    moved = copy.deepcopy(model).to(card)
    inputs = [torch.ones(1, 1, 3, requires_grad=True) for _ in range(2)]
    model(inputs[0]).sum().backward()
    moved(inputs[1].to(FIRST).to(card)).sum().backward()
    torch.testing.assert_close(inputs[1].grad, inputs[0].grad)
    torch.testing.assert_close(moved[0].weight.grad.cpu(), model[0].weight.grad)


def test_a_moved_module_keeps_its_parameters():
    model = torch.nn.Linear(1, 1)
    weight = model.weight
    assert model.to(SECOND).weight is weight
    model(t([2.0])).backward()
    assert (str(weight.device), weight.grad.tolist()) == (SECOND, [[2]])
    assert model.cpu()(torch.ones(1)).is_cpu


def test_each_card_has_its_own_random_stream():
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), BACKEND.get_rng_state(1)
    first = torch.rand(4, device=FIRST).tolist()
    assert torch.rand(4, device=SECOND).tolist() == first != torch.rand(4, device=FIRST).tolist()
    BACKEND.set_rng_state(state, 1)
    BACKEND.manual_seed(2)
    assert torch.rand(4, device=SECOND).tolist() == first != torch.rand(4, device=FIRST).tolist()
    assert torch.equal(torch.get_rng_state(), host_state)


def test_a_stream_is_current_inside_its_block():
    stream, event = BACKEND.Stream(1), BACKEND.Event(enable_timing=True)
    with BACKEND.stream(stream):
        assert (BACKEND.current_stream(), BACKEND.current_device()) == (stream, 1)
        event.record()
    assert BACKEND.current_stream(1) is BACKEND.default_stream(1)
    assert (BACKEND.current_device(), event.elapsed_time(event)) == (0, 0)


@pytest.mark.parametrize(
    ("op", "execution"),
    [
        *((op, "native") for op in ("bincount", "histc", "bucketize.Scalar", "_to_copy")),
        ("nonzero", "fallback"),
        ("add.Tensor", "fallback"),  # It is structured, and has no kernel for `out=`.
        ("zeros_like", "unknown"),
        ("no_such_op", "unknown"),
    ],
)
def test_the_kernel_table_tells_where_an_op_would_run(op, execution):
    assert from_kernel_table(op, ADAPTER.type) == execution


@pytest.mark.parametrize(("op", "execution"), [("bincount", "native"), ("nonzero", "fallback")])
def test_watch_sees_where_an_op_ran(op, execution):
    with ADAPTER.watch(op) as watch:
        getattr(torch, op)(torch.tensor([1]).to(ADAPTER.card(0)))
    assert watch.execution == execution


def test_memory_is_relabelled_and_aliased_not_copied():
    buffer = torch.arange(4.0)
    on_card = torch_private.relabel(buffer[1::2], 1)
    assert (str(on_card.device), on_card.stride()) == (SECOND, (2,))
    assert torch_private.host_storage(on_card.untyped_storage()).data_ptr() == buffer[1].data_ptr()
    assert torch_private.custom_backend_name() == BARE


def test_reopening_sets_exactly_the_faults_given(monkeypatch):
    monkeypatch.setenv("CONFORMANCE_FAULTS", "mps-cast-reinterprets-bits")
    legal = [
        name for name, fault in FAULTS.items() if fault.legal and ADAPTER.name in fault.devices
    ]
    value = t([1 + 2**-11 + 2**-30], torch.float64)
    assert open_device(f"{ADAPTER.name}:1", emulate="always", faults=legal).faults == tuple(legal)
    assert (value.half().item(), BACKEND.current_device()) == (1 + 2**-10, 1)
    open_device(ADAPTER.name, emulate="always")
    assert (value.half().item(), BACKEND.current_device()) == (1, 0)


def test_a_convolution_keeps_out_a_nan_beside_its_window():
    image, weight = torch.zeros(2, 3, 16, 16).bfloat16(), torch.ones(64, 3, 7, 7).bfloat16()
    image[0, 2, 0, 7] = NAN
    assert torch.conv2d(image.to(FIRST), weight.to(FIRST), stride=2)[0, 0, 0, 0].item() == 0


def test_a_process_holds_one_emulator():
    with pytest.raises(SetupError, match="one custom backend"):
        open_device("cuda" if ADAPTER.name == "npu" else "npu", emulate="always")
