"""A correct kernel passes its contract, and a wrong one is told what its failure needs."""

import csv
import functools
import inspect
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from correct_kernels import USUAL, VARIANTS

from conformance.api import kernel_tests
from conformance.cases.case_run import CaseRun, Conditions
from conformance.devices import open_device
from conformance.errors import SetupError
from conformance.formats.results import ONLY_TAKES, OPTIONS_LEFT_OUT, Case
from conformance.sources.contracts import CONTRACTS, planning
from conformance.sources.contracts.kernel import Kernel

DOCS = Path(__file__).parents[2] / "docs"
ATTENTION = USUAL["paged_attention"]
CORRECT = {name: (name, function) for name, function in USUAL.items()} | VARIANTS


def run(contract, function, aspect=None, dtype=torch.bfloat16, calls=12, takes=None):
    """Runs a case with fewer calls than usual. By default, it is one with all options."""
    kernel = Kernel(replace(CONTRACTS[contract], calls=calls), function, takes or {})
    case = Case(id=f"suite/{contract}", suite="suite", op=contract, status="skipped")
    running = CaseRun(case, open_device("cpu"), Conditions(level="standard", seed=0))
    if aspect is None:
        kernel, aspect = Kernel(replace(kernel.contract, calls=calls / 15), function, {}), "more"

    def test(device):
        device.check_kernel(kernel, aspect, dtype)

    running.run(lambda: test(running.device), test, {"device": running.device})
    return running


def bent(contract, before=None, after=None):
    """`before` may change the arguments, which it gets by name, and `after` the first result."""
    right = USUAL[contract]

    @functools.wraps(right)
    def wrong(*args, **kwargs):
        bound = inspect.signature(right).bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        result = right(**given | ((before and before(**given)) or {}))
        if after is None:
            return result
        if isinstance(result, tuple):
            return after(result[0], **given), *result[1:]
        return after(result, **given)

    return wrong


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_passes(name, dtype):
    case = run(*CORRECT[name], dtype=dtype).case
    assert (case.status, case.message) == ("pass", "")
    assert case.checks >= 12 and not case.unchecked


@pytest.mark.parametrize("factor", [0, 1.08])
@pytest.mark.parametrize("contract", sorted(set(CONTRACTS) - {"write_kv_cache"}))
def test_a_result_that_is_zero_or_too_large_fails_even_in_bfloat16(contract, factor):
    wrong = bent(contract, after=lambda result, **_: (result.float() * factor).to(result.dtype))
    assert run(contract, wrong).case.kinds == ["value"]


def reads_whole_blocks(result, value_cache, block_table, seq_lens, query_start, **_):
    last = block_table.gather(1, (seq_lens[:, None].long() - 1).clamp(0) // value_cache.shape[1])
    zeros = (0 * value_cache[last[:, 0]]).sum((1, 2, 3))
    return result + zeros.repeat_interleave(query_start.diff())[:, None, None]


def with_dense_strides(cache):
    return cache.as_strided(cache.shape, torch.empty(cache.shape).stride())


def wraps_at_2_to_the_31(key_cache, slots, **_):
    offsets = slots // key_cache.shape[1] * key_cache.stride(0)
    return {"slots": slots.where(offsets < 2**31, -1)}


def with_the_tanh_form(activation, **_):
    return {"activation": "silu" if activation == "silu" else "gelu_tanh"}


WRONG = [
    (
        ("paged_attention", "decode", None, reads_whole_blocks),
        "slots that no sequence owns hold NaN, and a sequence ends inside a block",
    ),
    (
        ("paged_attention", "window", lambda window, **_: {"window": window and window + 1}),
        "`window` is given, and a sequence has at least 1 keys before its queries",
    ),
    (
        ("paged_attention", "decode", lambda seq_lens, **_: {"seq_lens": seq_lens.clamp(max=512)}),
        "a sequence has at least 512 keys before its queries",
    ),
    (
        ("paged_attention", "sinks", lambda window, **_: {"sinks": None}),
        "`sinks` is given",
    ),
    (
        ("write_kv_cache", "padding", lambda slots, **_: {"slots": slots.clamp(min=0)}),
        "the last slots are -1 or a slot among the others is -1",
    ),
    (
        ("write_kv_cache", "far", wraps_at_2_to_the_31),
        "a block lies 2**31 elements into its cache",
    ),
    (
        (
            "merge_attention",
            "empty",
            None,
            lambda result, outputs, **_: result + 0 * outputs.sum(0),
        ),
        "an empty split's output is NaN",
    ),
    (
        ("rotary_embedding", "plain", lambda positions, **_: {"positions": positions % 256}),
        "at least 257",
    ),
    (
        ("rms_norm", "plain", lambda x, **_: {"x": with_dense_strides(x)}),
        "the rows of a tensor are slices of a wider one, and the batch has at least 2 tokens",
    ),
    (
        ("rms_norm", "plain", lambda **_: {"eps": 1e-6}),
        "`eps` is",
    ),
    (
        ("gated_activation", "activation", with_the_tanh_form),
        'the activation is "gelu"',
    ),
    (
        ("moe_routing", "bias", lambda bias, **_: {"bias": bias.bfloat16().float()}),
        "bias",
    ),
    (
        ("moe_experts", "remote", lambda experts, **_: {"experts": experts.clamp(min=0)}),
        "experts are -1",
    ),
    (
        ("top_k_top_p", "top_k", lambda top_k, **_: {"top_k": top_k.clamp(max=64)}),
        "`top_k` is",
    ),
    (
        ("quantize", "power_of_two", lambda **_: {"power_of_two": False}),
        "`power_of_two` is given",
    ),
]


@pytest.mark.parametrize(("bug", "condition"), WRONG, ids=[f"{b[0]}-{b[1]}" for b, _ in WRONG])
def test_a_failure_says_what_it_needs(bug, condition):
    contract, aspect, *bends = bug
    case = run(contract, bent(contract, *bends), aspect, calls=24).case
    assert case.status == "fail"
    needed = case.failure.diagnosis.partition(";")[0]
    assert needed.startswith("only when ") and condition in needed


@pytest.mark.parametrize(
    ("contract", "spoil", "kind"),
    [
        ("paged_attention", lambda query, **_: query.mul_(2), "input changed"),
        ("paged_attention", lambda block_table, **_: block_table.add_(1), "input changed"),
        ("rotary_embedding", lambda cos, **_: cos.neg_(), "input changed"),
        ("rms_norm", lambda x, **_: x.as_strided((1,), (1,), 0).zero_(), "write out of bounds"),
        ("write_kv_cache", lambda key_cache, **_: key_cache[0, -1].fill_(3), "value"),
    ],
)
def test_what_a_kernel_must_leave_alone_is_checked(contract, spoil, kind):
    wrong = bent(contract, after=lambda result, **given: (spoil(**given), result)[1])
    assert kind in run(contract, wrong).case.kinds


def test_a_failure_by_chance_claims_no_threshold():
    def rarely(result, x, **_):
        return result + (x.view(torch.int16)[:, :1] % 16 == 0)

    case = run("gated_activation", bent("gated_activation", after=rarely), "plain").case
    assert case.failure.diagnosis.startswith("only when the values happen to show it;")


def with_a_naive_tanh(result, x, gate_up, experts, **_):
    gates = (gate_up[experts.long()].float() @ x[:, None, :, None].float()).flatten(1)
    return result.masked_fill((gates > 10).any(1, keepdim=True), torch.nan)


def with_a_floor(x, target):
    return USUAL["quantize"](x, target)[0], x.float().abs().amax(1, True).clamp(min=0.01) / 127


def one_power_too_high(x, target, power_of_two=False):
    quantized, scales = USUAL["quantize"](x, target, None, power_of_two)
    is_exact = (scales == USUAL["quantize"](x, target)[1]) & power_of_two
    return quantized, scales * (1 + is_exact)


def into_one_buffer(x, buffers={}):  # noqa: B006
    result = USUAL["gated_activation"](x)
    return buffers.setdefault((result.shape, result.dtype), result).copy_(result)


@pytest.mark.parametrize(
    ("contract", "function", "aspect", "words"),
    [
        ("moe_experts", bent("moe_experts", after=with_a_naive_tanh), "plain", "gates reach 20"),
        ("quantize", with_a_floor, "int8", "below 0.03"),
        ("quantize", one_power_too_high, "power_of_two", "exactly a power of two"),
        ("gated_activation", into_one_buffer, "plain", "other values come before and after"),
    ],
)
def test_rare_values_and_later_calls_are_tried(contract, function, aspect, words):
    assert words in run(contract, function, aspect, calls=32).case.failure.diagnosis


@pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail])
def test_a_function_cannot_end_its_case_early(leave):
    def some_sizes(x):
        return USUAL["gated_activation"](x) if x.shape[1] % 16 == 0 else leave("an odd size")

    with pytest.raises(ValueError, match="with `takes`"):
        run("gated_activation", some_sizes, "plain", calls=32)


def test_a_module_gets_the_options_that_its_forward_names():
    class Gate(torch.nn.Module):
        def forward(self, x, limit=None):
            return USUAL["gated_activation"](x, limit=limit)

    assert run("gated_activation", Gate(), "limit", takes={"limit": [3]}).case.status == "pass"


def test_a_kernel_that_picks_one_expert_twice_fails():
    def twice(logits, top_k):
        weights, experts = USUAL["moe_routing"](logits, top_k)
        return weights[:, :1].expand_as(weights), experts[:, :1].expand_as(experts)

    case = run("moe_routing", twice, "plain").case
    assert "in the number of times that each token picks each expert" in case.failure.detail


def up_to_128(
    query, key_cache, value_cache, block_table, seq_lens, query_start, scale, window=None
):
    assert query.shape[2] <= 128
    tensors = query, key_cache, value_cache, block_table, seq_lens, query_start
    return ATTENTION(*tensors, scale, window)


def test_a_size_that_a_kernel_refuses_fails_unless_it_is_declared():
    failure = run("paged_attention", up_to_128, "decode").case.failure
    assert failure.diagnosis.startswith("only when the head size is at least 160;")
    case = run("paged_attention", up_to_128, "decode", takes={"dim": [72, 128]}).case
    assert case.status == "pass"
    assert case.observed == {OPTIONS_LEFT_OUT: "softcap, sinks", ONLY_TAKES: "dim: [72, 128]"}


@pytest.mark.parametrize(
    ("aspect", "takes", "reason"),
    [
        ("sinks", {}, "the function has no parameter `sinks`"),
        ("prefill", {"queries": [1]}, "declared to take only queries: [1]"),
        ("far", {"cache": ["dense"]}, "declared to take only cache: ['dense']"),
    ],
)
def test_a_case_that_a_kernel_does_not_take_says_why(aspect, takes, reason):
    with pytest.raises(pytest.skip.Exception, match=re.escape(reason)):
        run("paged_attention", up_to_128, aspect, takes=takes)


@pytest.mark.parametrize("contract", CONTRACTS)
def test_the_standard_level_draws_every_value_of_every_trait(contract):
    kernel = Kernel(CONTRACTS[contract], USUAL[contract], {})
    aspects = planning.aspects_of(kernel.contract)[:-1]
    setups = [setup for aspect in aspects for setup in planning.Plan(kernel, aspect).setups(0)]
    for name, trait in kernel.contract.traits.items():
        assert {setup[name] for setup in setups} == set(trait.every_value), name


def test_no_call_gets_a_value_that_is_not_declared():
    takes = {"experts": [48], "top_k": [8], "tokens": range(4, 21), "scoring": ["sigmoid"]}
    kernel = Kernel(CONTRACTS["moe_routing"], USUAL["moe_routing"], takes)
    setups = [s for a in ("plain", "groups") for s in planning.Plan(kernel, a).setups(0)]
    drawn = {name: sorted({setup[name] for setup in setups}) for name in takes}
    assert drawn == takes | {"tokens": [4, 7, 16, 17, 20]}


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: USUAL["rms_norm"](a, b, c),
        lambda *, eps, weight, x: USUAL["rms_norm"](x, weight, eps),
        lambda weight, x, eps, residual, own=3: USUAL["rms_norm"](x, weight, eps, residual),
        lambda *args, **kwargs: USUAL["rms_norm"](*args, **kwargs),
    ],
)
def test_a_function_may_take_its_arguments_by_position_or_by_name(function):
    assert run("rms_norm", function).case.status == "pass"


@pytest.mark.parametrize(
    ("contract", "function", "options", "words"),
    [
        ("rmsnorm", None, {}, "Did you mean 'rms_norm'?"),
        ("rms_norm", None, {}, "None is no function"),
        (
            "rms_norm",
            lambda x, weight: x,
            {},
            "def rms_norm(x, weight, eps, residual=None, weight_",
        ),
        ("rms_norm", lambda x, weight, eps, more: x, {}, "cannot be called so"),
        ("rms_norm", lambda weight, y, eps: y, {}, "has `weight` in the place of `x`"),
        ("rms_norm", lambda x, weight, eps, residuals=None: x, {}, "Call it `residual`"),
        ("moe_routing", lambda logits, top_k, groups=None: 0, {}, "needs `top_groups` too"),
        ("top_k_top_p", lambda logits: logits, {}, "leave no values of top_k, top_p"),
        ("paged_attention", ATTENTION, {"takes": {"dims": [64]}}, "Did you mean 'dim'?"),
        ("paged_attention", ATTENTION, {"takes": {"dim": 64}}, "must list one value or more"),
        ("paged_attention", ATTENTION, {"takes": {"dim": [10**6]}}, "from 1 to 2304"),
        ("paged_attention", ATTENTION, {"takes": {"cache": ["nhd"]}}, "Choose from: 'dense'"),
        ("paged_attention", ATTENTION, {"dtypes": [torch.int8]}, "`dtypes` must list"),
    ],
)
def test_a_declaration_that_cannot_work_is_an_error(contract, function, options, words):
    with pytest.raises(SetupError, match=re.escape(words)):
        kernel_tests(contract, function, **options)


def test_the_docs_give_each_signature_and_each_trait():
    def words(text):
        return " ".join(re.findall(r"[\w.]+", text))

    page = words((DOCS / "contracts.md").read_text())
    assert [name for name, each in CONTRACTS.items() if words(each.signature) not in page] == []
    rows = [
        [contract.name, name, ", ".join(map(repr, trait.every_value))]
        for contract in CONTRACTS.values()
        for name, trait in contract.traits.items()
    ]
    with (DOCS / "data" / "contract-traits.csv").open() as file:
        assert [row[:3] for row in csv.reader(file)][1:] == rows
