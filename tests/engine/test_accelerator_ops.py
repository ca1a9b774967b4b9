"""Judges the ops that CUDA, XPU or MPS runs and the CPU does not. No card is involved."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchgen
from accelerator_calls import FAMILIES, SAVED, Float32, attend, derived, named
from snapshots import judged, snapshot_of, verdict

from conformance.declarations import Declarations
from conformance.devices import open_device, torch_private
from conformance.devices.torch_private import map_leaves
from conformance.engine.executors import Observation, Phase
from conformance.engine.judge import judge, judge_pieces
from conformance.engine.live import live_call
from conformance.errors import Gap, Unjudgeable
from conformance.ops.table import is_random, spec_for, writable_names
from conformance.oracles import accelerators, quantized
from conformance.oracles.kernel import conventions, pieces_of
from conformance.oracles.kernel.conventions import why_not_judged
from conformance.oracles.kernel.snapshot import Snapshot
from conformance.variations.variation import PLAIN

aten = torch.ops.aten
YAML = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


def maker():
    """Its values fit any dtype, so the results in float64 are those of the very same inputs."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).bfloat16().double()


def as_a_snapshot(dtype, op, given, results, written=None):
    def narrowed(value):
        if isinstance(value, Float32):
            return value.tensor.detach().float()
        return value.detach().to(dtype) if value.dtype == torch.float64 else value

    op, kinds = torch_private.overload_of(op), (torch.Tensor, Float32)
    before, after = (
        {n: map_leaves(narrowed, each.get(n), kinds) for n in torch_private.required_names(op)}
        for each in (given, given | (written or {}))
    )
    for name in torch_private.default_arguments(op).keys() - given.keys():
        del before[name], after[name]
    return Snapshot(op, before, after, map_leaves(narrowed, list(results), kinds))


def calls_of(family, dtype):
    return [as_a_snapshot(dtype, *call) for call in family(maker())]


def is_meaningful(snapshot, key):
    is_written = isinstance(key, str)
    tensors = snapshot.outputs[key]
    is_unchanged = is_written and tensors and torch.equal(tensors[0], snapshot.before[key])
    return tensors and tensors[0].is_floating_point() and not is_unchanged


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_right_result_passes(family, dtype):
    verdicts = [(str(call.op), verdict(call)) for call in calls_of(family, dtype)]
    assert [each for each in verdicts if each[1] != "right"] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_each_result_is_caught_if_it_is_one_percent_off(family):
    missed = [
        (str(call.op), key)
        for call in calls_of(family, torch.float32)
        for key in {*list(call.outputs)[:5], *list(call.outputs)[-2:]}  # Others are more weights.
        if is_meaningful(call, key) and verdict(call, key, lambda t: t * 1.01) != "wrong"
    ]
    assert missed == []


def test_each_reference_has_such_a_call():
    calls = [call for family in FAMILIES for call in calls_of(family, torch.float32)]
    tried = {torch_private.full_name_of(call.op) for call in calls}
    listed = {name.partition(".")[0] for name in accelerators.REFERENCES}
    assert listed - tried == {"_cudnn_rnn_flatten_weight"}  # It gives nothing to compare.


def ops_that_the_cpu_lacks():
    """Those with a kernel for an accelerator alone, and those that a backend must override."""
    for entry in YAML.read_text().split("\n- func: ")[1:]:
        name = entry.partition("(")[0]
        lines = re.findall(r"^    ([\w, ]+): \w", entry.partition("  dispatch:")[2], re.MULTILINE)
        keys = {key.strip() for line in lines for key in line.split(",")}
        on_the_cpu = any(key == "CPU" or key.startswith("Composite") for key in keys)
        is_generated = "ufunc_inner_loop" in entry or "structured_delegate" in entry
        if "overrideable" in name or (
            keys & {"CUDA", "XPU", "MPS"} and not (on_the_cpu or is_generated)
        ):
            yield torch_private.overload_named(name)


def test_each_op_that_the_cpu_lacks_has_a_reference_or_a_reason():
    ops = list(ops_that_the_cpu_lacks())
    assert len(ops) > 90
    forgotten = [
        str(op)
        for op in ops
        if not (why_not_judged(op) or accelerators.has_a_reference(op) or quantized.covers(op))
        and torch_private.name_of(op) not in conventions._RESTATED
        and not (spec_for(op).rule and is_random(op, {}))
    ]
    assert forgotten == []
    names = {name for op in ops for name in (torch_private.name_of(op), str(op)[len("aten.") :])}
    assert accelerators.LEFT_OUT.keys() <= names


def test_an_op_that_is_left_out_is_unjudged_though_its_namesake_has_a_reference():
    assert why_not_judged(aten._flash_attention_forward.default) is None
    assert why_not_judged(aten._flash_attention_forward.quantized).gap is not Gap.HARMLESS


def test_each_op_that_updates_statistics_or_a_reserve_may_write_to_them():
    for op in torch_private.aten_overloads():
        names, name = torch_private.required_names(op).keys(), torch_private.name_of(op)
        updates = not names.isdisjoint({"momentum", "exponential_average_factor"})
        is_pure = re.search("functional|no_update|no_training", name)
        if "running_mean" in names and updates and not is_pure:
            assert {"running_mean", "running_var"} <= writable_names(op), op
        assert names & {"reserve", "reserveSpace", "dropout_state"} <= writable_names(op), op


@pytest.mark.parametrize("name", ["unique_dim", "unique_dim_consecutive"])
def test_results_that_were_not_asked_for_may_be_empty(name):
    call = snapshot_of(getattr(aten, name).default, torch.tensor([[1, 2], [1, 2], [0, 5]]), 0)
    empty = torch.zeros(0, dtype=torch.int64)
    call = replace(call, results=[call.results[0], empty, empty])
    assert (verdict(call), verdict(call, 0, lambda t: t + 1)) == ("right", "wrong")
    asked = call.before | {"return_counts": True}
    assert verdict(replace(call, before=asked, after=asked)) == "wrong"


@pytest.mark.parametrize(
    ("family", "name", "switch"),
    [
        ("products", "_addmm_activation", "matmul"),
        ("products", "_transformer_encoder_layer_fwd", "matmul"),
        ("recurrent_layers", "_cudnn_rnn", "convolution"),
    ],
)
def test_a_fused_op_may_use_tf32_only_if_that_is_switched_on(family, name, switch):
    family = next(each for each in FAMILIES if each.__name__ == family)
    call = next(c for c in calls_of(family, torch.float32) if torch_private.name_of(c.op) == name)
    # These operands lose their last bits to TF32, and then give the results that the call has.
    operands = {
        n: map_leaves(lambda t: t * (1 + 2**-11) if t.ndim == 2 else t, value)
        for n, value in call.before.items()
    }
    call = replace(call, before=operands, after=operands)
    assert verdict(call) == "wrong"
    assert judge_pieces(pieces_of(call, {switch: 11}), Declarations()).difference is None


def test_a_large_attention_is_cut_and_its_one_wrong_element_found():
    r = maker()
    tensors = r(6, 8, 48, 16), r(6, 8, 40, 16), r(6, 8, 40, 16), r(6, 8, 48, 40)
    _, (upstream,), grads = derived(attend, tensors, r)
    given = named([*tensors, upstream], "query key value attn_bias grad_out_")
    op = aten._scaled_dot_product_efficient_attention_backward
    call = as_a_snapshot(torch.float32, op, given | {"grad_input_mask": [True] * 4}, grads)
    assert all(piece.outputs[0].numel() < grads[0].numel() for piece in pieces_of(call, {}))
    assert verdict(call) == "right"
    call.results[3][4, 5, 6, 7] += 0.01
    assert verdict(call) == "wrong"


def test_large_gradients_of_layers_are_cut():
    r = maker()
    tensors = source, weight, _ = r(4, 70, 90), r(80, 90), r(80)
    _, (upstream,), grads = derived(torch.nn.functional.linear, tensors, r)
    given = {"self": source, "weight": weight, "grad_output": upstream, "output_mask": [True] * 3}
    linear = as_a_snapshot(torch.float32, aten.linear_backward, given, grads)
    norm = lambda x, weight: torch.rms_norm(x, [90], weight, 0.0)  # noqa: E731
    _, (upstream,), grads = derived(norm, [source, weight[0]], r)
    given = {"input": source, "weight": weight[0], "grad_out": upstream, "normalized_shape": [90]}
    given |= {"rstd": source.square().mean(2, True).rsqrt(), "output_mask": [True] * 2}
    for call in (linear, as_a_snapshot(torch.float32, aten._fused_rms_norm_backward, given, grads)):
        assert next(pieces_of(call, {})).outputs[0].numel() < source.numel()
        assert verdict(call) == "right"
        for at in call.outputs:
            call.results[at].view(-1)[-3] += 0.5
            assert verdict(call) == "wrong"
            call.results[at].view(-1)[-3] -= 0.5


def test_a_scaled_gradient_of_a_softmax_in_float32_may_exceed_float16_on_its_way():
    upstream, output = torch.tensor([1e5, 1e5 + 8]), torch.tensor([0.25, 0.75])
    given = {"grad_output": upstream, "output": output, "dim": 0, "input_dtype": torch.float16}
    result = torch.tensor([-1.5, 1.5]).half()
    assert not judged(
        Snapshot(aten._softmax_backward_data.default, given, given, [result])
    ).difference


def test_fused_dropout_takes_the_chance_to_keep():
    source = maker()(4000).float()
    result, mask = aten.native_dropout(source, 0.2, True)
    for p, expected in (0.8, "right"), (0.2, "wrong"):
        given = {"self": source, "p": p}
        call = Snapshot(aten._fused_dropout.default, given, given, [result, mask.byte()])
        assert verdict(call) == expected


def test_recurrent_layers_are_random_only_if_they_drop_something():
    given = {"dropout": 0.5, "train": True, "num_layers": 2}
    assert is_random(aten._cudnn_rnn_backward.default, given)
    for change in ({"train": False}, {"num_layers": 1}, {"dropout": 0.0}):
        assert not is_random(aten._cudnn_rnn.default, given | change)


def test_tokens_that_no_sequence_owns_are_not_blamed():
    r, starts = maker(), torch.tensor([0, 3]).int()
    given = named([r(4, 2, 8)] * 3) | {"cum_seq_q": starts, "cum_seq_k": starts}
    call = as_a_snapshot(torch.float32, aten._flash_attention_forward, given, [r(4, 2, 8), SAVED])
    with pytest.raises(Unjudgeable, match="belong to no sequence"):
        judged(call)


@pytest.mark.parametrize("gates", [12, 11])
def test_a_missing_fused_cell_is_the_devices_error_unless_the_call_is_invalid(gates):
    r, cpu = maker(), open_device("cpu")
    given = {"input_gates": r(2, gates), "hidden_gates": r(2, 12), "cx": r(2, 3)}
    call = live_call(aten._thnn_fused_lstm_cell.default, given, given, cpu)
    seen = Observation(error=NotImplementedError("no such kernel"), phase=Phase.CALL)
    if gates == 12:
        assert judge(call, PLAIN, seen, Declarations()).difference.kind == "unexpected error"
    else:
        with pytest.raises(Unjudgeable, match="rejects it too"):
            judge(call, PLAIN, seen, Declarations())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_that_rounds_its_weights_to_16_bits_is_not_blamed(dtype):
    r = maker()
    query, key, value, upstream, bias = (r(1, 2, 96, size).float() for size in [32] * 4 + [96])

    def stored(tensor):
        return tensor.to(dtype).float()

    weights = (query @ key.mT * 0.3 + bias).softmax(-1)
    result = stored(stored(weights) @ value)
    of_scores = stored(weights * (upstream @ value.mT - (upstream * result).sum(-1, True)))
    grads = of_scores @ key * 0.3, of_scores.mT @ query * 0.3, stored(weights).mT @ upstream
    tensors = [each.double() for each in (query, key, value, bias, upstream)]
    given = named(tensors, "query key value attn_bias grad_out_")
    given |= {"scale": 0.3, "grad_input_mask": [True] * 4}
    for op, results in (
        (aten._scaled_dot_product_efficient_attention, [result]),
        (aten._scaled_dot_product_efficient_attention_backward, [*grads, of_scores]),
    ):
        call = as_a_snapshot(dtype, op, given, [each.double() for each in results])
        assert verdict(call) == "right"
        assert {verdict(call, at, lambda t: t * 1.1) for at in call.outputs} == {"wrong"}
