"""Makes calls of the ops that the CPU lacks, with results that owe nothing to their references.

Each result comes from a plain formula or one of PyTorch's modules, in float64, and each gradient
from autograd. A function here is given a maker of tensors, and yields each op with its arguments
and its results.
"""

import importlib
import math

import torch
from torch import nn
from torch.nn import functional

aten = torch.ops.aten
ALL = [True] * 3
SAVED = torch.zeros(2, dtype=torch.uint8)  # Stands for whatever a backend keeps for itself.


class Float32:
    """Marks a tensor that is in float32 even if the call's others have 16 bits."""

    def __init__(self, tensor):
        self.tensor = tensor


def derived(function, tensors, r):
    """Gives the results, an upstream gradient for each, and the gradients of the tensors."""
    leaves = [each.clone().requires_grad_() for each in tensors]
    results = function(*leaves)
    results = [results] if torch.is_tensor(results) else list(results)
    upstream = [r(*each.shape) for each in results]
    return results, upstream, list(torch.autograd.grad(results, leaves, upstream))


def attend(query, key, value, bias=0, sees=lambda i, j, extra: True, scale=None):
    """`sees` is given a query's position, a key's, and how many more keys there are."""
    sharing, (queries, keys) = query.shape[-3] // key.shape[-3], (query.shape[-2], key.shape[-2])
    key, value = (each.repeat_interleave(sharing, -3) for each in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + bias
    seen = [[sees(i, j, keys - queries) for j in range(keys)] for i in range(queries)]
    return scores.masked_fill(~torch.tensor(seen), -math.inf).softmax(-1) @ value


def from_the_start(i, j, extra):
    return j <= i


def from_the_end(i, j, extra):
    return j <= i + extra


def last_three(i, j, extra):
    return i + extra - 2 <= j <= i + extra


def named(tensors, names="query key value"):
    return dict(zip(names.split(), tensors, strict=True))


def dense_attention(r):
    tensors = r(2, 4, 5, 8), r(2, 2, 7, 8), r(2, 2, 7, 8)
    given = named(tensors) | {"is_causal": True, "dropout_p": 0.0}
    result, (upstream,), grads = derived(lambda *t: attend(*t, sees=from_the_end), tensors, r)
    yield aten._scaled_dot_product_flash_attention, given, [*result, SAVED]
    yield aten._scaled_dot_product_flash_attention_backward, given | {"grad_out": upstream}, grads

    tensors = r(2, 3, 5, 8), r(2, 3, 7, 8), r(2, 3, 7, 4), r(2, 3, 5, 7)
    given = named(tensors, "query key value attn_bias") | {"is_causal": True, "scale": 0.3}
    result, (upstream,), grads = derived(lambda *t: attend(*t, from_the_start, 0.3), tensors, r)
    for kind in ("efficient_attention", "cudnn_attention", "fused_attention_overrideable"):
        yield getattr(aten, f"_scaled_dot_product_{kind}"), given, [*result, SAVED]
    yield aten._cudnn_attention_forward, given, result
    masked = given | {"grad_input_mask": [True] * 4}
    op = aten._scaled_dot_product_efficient_attention_backward
    yield op, masked | {"grad_out_": upstream}, grads
    op = aten._scaled_dot_product_fused_attention_overrideable_backward
    yield op, masked | {"grad_out": upstream}, grads
    for op in (aten._scaled_dot_product_cudnn_attention_backward, aten._cudnn_attention_backward):
        yield op, given | {"grad_out": upstream}, grads[:3]

    tensors, mask = (r(3, 5, 8), r(3, 7, 8), r(3, 7, 8)), r(5, 7) > -1
    result = functional.scaled_dot_product_attention(*tensors, mask)
    given = named(tensors) | {"attn_mask": mask}
    yield aten._scaled_dot_product_attention_math_for_mps, given, [result, SAVED]


def tokens_first(query, key, value, *more, **options):
    moved = (each.transpose(-3, -2) for each in (query, key, value))
    return attend(*moved, *more, **options).transpose(-3, -2)


def packed_attention(r):
    starts = [torch.tensor(each, dtype=torch.int32) for each in ([0, 3, 3, 8], [0, 4, 6, 12])]

    def packed(sees):
        spans = (slice(0, 3), slice(0, 4)), (slice(3, 8), slice(6, 12))
        return lambda q, k, v: torch.cat(
            [tokens_first(q[rows], k[keys], v[keys], sees=sees) for rows, keys in spans]
        )

    tensors = r(8, 4, 8), r(12, 2, 8), r(12, 2, 8)
    result, (upstream,), grads = derived(packed(last_three), tensors, r)
    given = named([*tensors, *starts], "query key value cum_seq_q cum_seq_k")
    flash = given | {"is_causal": True, "window_size_left": 2}
    yield aten._flash_attention_forward, flash, [*result, SAVED]
    yield aten._flash_attention_backward, flash | {"grad_out": upstream}, grads
    out = {"out": torch.zeros_like(result[0])}
    yield aten._flash_attention_forward_no_dropout_inplace, flash | out, [SAVED], {"out": result[0]}

    importlib.import_module("torch.nn.attention.varlen")  # It defines these ops.

    ops, given = torch.ops.torch_attn, {"window_size": [2, 0], "is_causal": False}
    given |= named([*tensors, *starts], "query key value cu_seq_q cu_seq_k")
    yield ops._varlen_attn, given, [*result, SAVED]
    yield ops._varlen_attn_out, given | out, [SAVED], {"out": result[0]}
    yield ops._varlen_attn_backward, given | {"grad_out": upstream}, grads

    given = named([each[None] for each in tensors]) | named(starts, "cu_seqlens_q cu_seqlens_k")
    given |= {"custom_mask_type": 2, "window_size": 3}
    yield aten._efficient_attention_forward, given, [result[0][None]]
    given |= {"grad_out_": upstream[None]}
    yield aten._efficient_attention_backward, given, [each[None] for each in grads]

    given = named([*tensors, *starts], "query key value cum_seq_q cum_seq_k")
    yield aten._cudnn_attention_forward, given, [packed(lambda *_: True)(*tensors)]

    query, keys, values = r(2, 4, 8), r(5, 4, 2, 8), r(5, 4, 2, 8)
    keys[1] = math.nan  # No sequence owns this block.
    table, counts = torch.tensor([[4, 0], [2, 1]]).int(), torch.tensor([6, 3]).int()
    used = [[torch.cat([t[4], t[0, :2]]), t[2, :3]] for t in (keys, values)]
    result = torch.cat([tokens_first(query[at, None], used[0][at], used[1][at]) for at in (0, 1)])
    given = named([query, keys, values, table, counts], "query key value block_table seqused_k")
    yield aten._flash_attention_forward, given | {"cum_seq_q": torch.arange(3).int()}, [result]


def batched_attention(r):
    tensors, slopes = (r(2, 5, 3, 8), r(2, 7, 3, 8), r(2, 7, 3, 8)), r(3).abs()
    bias = torch.tensor([[-abs(i + 2 - j) for j in range(7)] for i in range(5)])
    result = tokens_first(*tensors, bias * slopes.view(3, 1, 1))
    yield (
        aten._flash_attention_forward,
        named(tensors) | {"alibi_slopes": Float32(slopes)},
        [result],
    )
    tensors = *tensors, r(2, 3, 5, 7)
    result, (upstream,), grads = derived(lambda *t: tokens_first(*t, from_the_start), tensors, r)
    given = named(tensors, "query key value bias") | {"custom_mask_type": 1}
    yield aten._efficient_attention_forward, given, result
    given |= {"grad_out_": upstream, "bias_requires_grad": True}
    yield aten._efficient_attention_backward, given, grads


def cells(r):
    """With identities for weights, a cell's input and state are its gates."""
    names = "input_gates hidden_gates {} input_bias hidden_bias"

    def lstm(gates, hidden, cell, *biases):
        weights = torch.eye(12).double(), torch.zeros(12, 3).double()
        return torch.lstm_cell(gates + hidden, [cell * 0, cell], *weights, *biases)

    tensors = r(5, 12), r(5, 12), r(5, 3), r(12), r(12)
    (hy, cy), upstream, grads = derived(lstm, tensors, r)
    sums = tensors[0] + tensors[1] + tensors[3] + tensors[4]
    workspace = torch.where(torch.arange(12) // 3 == 2, sums.tanh(), sums.sigmoid())
    yield aten._thnn_fused_lstm_cell, named(tensors, names.format("cx")), [hy, cy, workspace]
    given = named([*upstream, tensors[2], cy, workspace], "grad_hy grad_cy cx cy workspace")
    op = aten._thnn_fused_lstm_cell_backward_impl
    yield op, given | {"has_bias": True}, [grads[0], grads[2], grads[3]]

    tensors = gates, _, hx, bias, hidden_bias = r(5, 9), r(5, 9), r(5, 3), r(9), r(9)
    hidden, weights = tensors[1] + hidden_bias, (torch.eye(9).double(), torch.zeros(9, 3).double())
    rows = [
        torch.gru_cell(gates[at, None], hx[at, None], *weights, bias, hidden[at]) for at in range(5)
    ]
    first_two = (gates + bias + hidden)[:, :6].sigmoid()
    new = ((gates + bias)[:, 6:] + first_two[:, :3] * hidden[:, 6:]).tanh()
    workspace, upstream = torch.cat([first_two, new, hx, hidden[:, 6:]], 1), r(5, 3).sign()
    yield (
        aten._thnn_fused_gru_cell,
        named(tensors, names.format("hx")),
        [torch.cat(rows), workspace],
    )
    grads = aten._thnn_differentiable_gru_cell_backward(upstream, *tensors)
    given = {"grad_hy": upstream, "workspace": workspace, "has_bias": True}
    yield aten._thnn_fused_gru_cell_backward, given, grads


def recurrent_layers(r):
    for mode, module, ops in (
        (2, nn.LSTM(3, 4, 2, False, batch_first=True, proj_size=2), "_cudnn_rnn"),
        (3, nn.GRU(3, 4, bias=False, bidirectional=True), "miopen_rnn"),
        (1, nn.RNN(3, 4), "_cudnn_rnn"),
        (2, nn.LSTM(3, 4), "_lstm_mps"),
    ):
        names, depth = list(module.state_dict()), module.num_layers * (1 + module.bidirectional)
        weights = [r(*each.shape) / 2 for each in module.parameters()]
        states = [r(depth, 2, module.proj_size or 4), r(depth, 2, 4)][: 1 + (mode == 2)]
        sizes = [2, 2, 1] if mode == 1 else []
        source = r(5, 3) if sizes else r(2, 2, 3)

        def run(x, *rest, module=module, names=names, sizes=sizes):
            state, weights = rest[: -len(names)], dict(zip(names, rest[-len(names) :], strict=True))
            x = nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)) if sizes else x
            arguments = x, state if len(state) == 2 else state[0]
            result, last = torch.func.functional_call(module.double(), weights, arguments)
            return result.data if sizes else result, *(last if len(state) == 2 else [last])

        results, upstream, grads = derived(run, [source, *states, *weights], r)
        given = {"input": source, "num_layers": module.num_layers, "dropout": 0.0, "train": True}
        given |= {"batch_first": module.batch_first, "bidirectional": module.bidirectional}
        if ops == "_lstm_mps":
            given |= {"hx": states, "params": weights, "has_biases": True}
            yield aten._lstm_mps, given, [*results, SAVED]
            yield aten.lstm_mps_backward, given | named(upstream, "grad_y grad_hy grad_cy"), grads
            continue
        given |= dict(zip(("hx", "cx"), states, strict=False)) | {"mode": mode, "weight": weights}
        given |= {"weight_stride0": len(weights) // depth, "batch_sizes": sizes}
        yield getattr(aten, ops), given, [*results, SAVED]
        given |= dict(zip(("grad_output", "grad_hy", "grad_cy"), upstream, strict=False))
        given |= {"output_mask": [True, True, mode == 2, True], "reserve": SAVED}
        grads = grads if mode == 2 else [*grads[:2], None, *grads[2:]]
        yield getattr(aten, f"{ops}_backward"), given, grads, {"reserve": SAVED + 1}


def products(r):
    left, right, added = r(2, 5, 6), r(2, 6, 4), r(4)
    wide = {"out_dtype": torch.float32}
    yield aten.bmm.dtype, {"self": left, "mat2": right} | wide, [Float32(left @ right)]
    given = {"self": left[0], "mat2": right[0], "out": Float32(torch.zeros(5, 4))} | wide
    yield aten.mm.dtype_out, given, [None], {"out": Float32(left[0] @ right[0])}
    given, result = {"self": added, "alpha": 2, "beta": 3} | wide, 3 * added + 2 * left @ right
    yield aten.baddbmm.dtype, given | {"batch1": left, "batch2": right}, [Float32(result)]
    yield aten.addmm.dtype, given | {"mat1": left[0], "mat2": right[0]}, [Float32(result[0])]

    tensors = r(2, 5, 6), r(4, 6), r(4)
    _, (upstream,), grads = derived(functional.linear, tensors, r)
    given = named([*tensors[:2], upstream], "self weight grad_output")
    yield aten.linear_backward, given | {"output_mask": ALL}, grads

    for form in ("none", "tanh"):
        given = {"self": added, "mat1": left[0], "mat2": right[0], "use_gelu": True}
        result = functional.gelu(added + left[0] @ right[0], approximate=form)
        yield aten._addmm_activation, given, [result]

        gelu, is_first = nn.GELU(form), form == "tanh"
        layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, gelu, 1e-5, True, is_first).double()
        names = ["qkv_{}", "proj_{}", "ffn_{}_1", "ffn_{}_2", "norm_{}_1", "norm_{}_2"]
        names = [name.format(kind) for name in names for kind in ("weight", "bias")]
        given = {"src": left, "embed_dim": 6, "num_heads": 2, "use_gelu": True, "eps": 1e-5}
        for name, parameter in zip(names, layer.parameters(), strict=True):
            given[name] = parameter.data = r(*parameter.shape) / 2
        yield aten._transformer_encoder_layer_fwd, given | {"norm_first": is_first}, [layer(left)]


def convolutions(r):
    options = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2}
    tensors = source, weight, bias = r(2, 4, 6, 6), r(4, 2, 3, 2), r(4)
    given = named([source, source, weight, bias], "self input weight bias") | options
    (result,), (upstream,), grads = derived(lambda *t: functional.conv2d(*t, **options), tensors, r)
    for op in (aten._mps_convolution, aten.miopen_convolution, aten.miopen_depthwise_convolution):
        yield op, given, [result]
    yield aten.cudnn_convolution, given, [result - bias.view(4, 1, 1)]
    yield aten.convolution_overrideable, given | {"transposed": False}, [result]
    backward = given | {"grad_output": upstream, "output_mask": ALL, "transposed": False}
    yield aten.mps_convolution_backward, backward, grads
    yield aten.convolution_backward_overrideable, backward, grads
    for library in ("cudnn", "miopen"):
        yield getattr(aten, f"{library}_convolution_relu"), given, [result.relu()]
        op, added = getattr(aten, f"{library}_convolution_add_relu"), {"z": upstream, "alpha": 2}
        yield op, given | added, [(result + 2 * upstream).relu()]

    options |= {"output_padding": [1, 0]}
    given = {"self": source, "weight": weight} | options
    function = lambda *t: functional.conv_transpose2d(*t, **options)  # noqa: E731
    result, (upstream,), grads = derived(function, tensors[:2], r)
    for name in ("_mps_convolution", "cudnn_convolution", "miopen_convolution"):
        yield getattr(aten, f"{name}_transpose"), given, result
    given |= {"grad_output": upstream, "output_mask": ALL[:2]}
    yield aten.mps_convolution_transpose_backward, given, grads

    for op, rank in (aten._conv_depthwise2d, 2), (aten.conv_depthwise3d, 3):
        source, weight = r(2, 3, *[4] * rank), r(6, 1, *[2] * rank)
        given = dict.fromkeys(("stride", "padding", "dilation"), [1] * rank)
        result = getattr(functional, f"conv{rank}d")(source, weight, groups=3, **given)
        yield op, given | {"self": source, "weight": weight}, [result]


def sampling(r):
    tensors = r(2, 3, 5, 5), r(2, 4, 4, 2) / 2
    function = lambda *t: functional.grid_sample(*t, align_corners=True)  # noqa: E731
    result, upstream, grads = derived(function, tensors, r)
    given = named([*tensors, *upstream], "self grid grad_output")
    yield aten.cudnn_grid_sampler, given, result
    yield aten.cudnn_grid_sampler_backward, given, grads

    given = {"N": 2, "C": 1, "H": 3, "W": 5, "theta": r(2, 2, 3)}
    function = lambda theta: functional.affine_grid(theta, [2, 1, 3, 5], True)  # noqa: E731
    result, (upstream,), grads = derived(function, [given["theta"]], r)
    yield aten.cudnn_affine_grid_generator, given, result
    yield aten.cudnn_affine_grid_generator_backward, given | {"grad": upstream}, grads

    _, (upstream,), grads = derived(lambda x: functional.max_pool2d(x, 3, 2), tensors[:1], r)
    given = {"grad_output": upstream, "self": tensors[0], "kernel_size": [3, 3], "stride": [2, 2]}
    yield aten.max_pool2d_backward, given, grads


def norms(r):
    tensors = source, weight = r(3, 5, 2, 8), r(2, 8)
    _, (upstream,), grads = derived(lambda x, w: torch.rms_norm(x, [2, 8], w, 0.01), tensors, r)
    inverse = Float32((source.square().mean((2, 3), True) + 0.01).rsqrt())
    given = named([upstream, source, inverse, weight], "grad_out input rstd weight")
    given |= {"normalized_shape": [2, 8], "output_mask": ALL[:2]}
    yield aten._fused_rms_norm_backward, given, grads

    source, weight, bias = tensors = r(6, 4, 5).abs(), r(4), r(4)
    running = r(4), r(4).abs()
    updated = [each.clone() for each in running]

    def norm(x, weight, bias):
        return functional.batch_norm(x, *updated, weight, bias, True, 0.3, 0.01)

    def statistics(x):
        return x.mean((0, 2)), (x.var((0, 2), correction=0) + 0.01).rsqrt()

    result, (upstream,), grads = derived(norm, tensors, r)
    mean, inverse = saved = list(map(Float32, statistics(source)))
    given = {"input": source, "weight": Float32(weight), "bias": Float32(bias), "eps": 0.01}
    given |= named(map(Float32, running), "running_mean running_var") | {"momentum": 0.3}
    after = named(map(Float32, updated), "running_mean running_var")
    yield aten.batch_norm_stats, given, saved
    for op, rows, count in (
        (aten.batch_norm_gather_stats, 3, {"count": 15}),
        (
            aten.batch_norm_gather_stats_with_counts,
            2,
            {"counts": Float32(torch.tensor([10.0, 20]))},
        ),
    ):
        of_ranks = zip(statistics(source[:rows]), statistics(source[rows:]), strict=True)
        gathered = named([Float32(torch.stack(each)) for each in of_ranks], "mean invstd")
        yield op, given | gathered | count, saved, after
    given |= {"mean": mean, "invstd": inverse, "grad_out": upstream}
    yield aten.batch_norm_elemt, given, result
    sums = [Float32(grads[2]), Float32(grads[1] / inverse.tensor)]
    grads = [grads[0], *map(Float32, grads[1:])]
    wanted = dict.fromkeys(("input_g", "weight_g", "bias_g"), True)
    yield aten.batch_norm_backward_reduce, given | wanted, [*sums, *grads[1:]]
    counted = named([*sums, torch.tensor([10, 20]).int()], "sum_dy sum_dy_xmu count")
    yield aten.batch_norm_backward_elemt, given | counted, grads[:1]

    given |= {"training": True, "exponential_average_factor": 0.3, "epsilon": 0.01}
    for op in (aten.cudnn_batch_norm, aten.miopen_batch_norm, aten._batch_norm_with_update):
        yield op, given, [*result, mean, SAVED], after
    given |= {"grad_output": upstream, "save_mean": mean, "save_var": inverse, "update": True}
    given |= {"reserve": SAVED, "reserveSpace": SAVED, "output_mask": ALL}
    for library in ("cudnn_", "miopen_", ""):
        yield getattr(aten, f"{library}batch_norm_backward"), given, grads
    result = functional.batch_norm(source, *running, weight, bias, eps=0.01)
    for op in (aten._batch_norm_no_update, aten._native_batch_norm_legit_no_training):
        yield op, given, [result, SAVED, SAVED]


def the_rest(r):
    scores, targets = r(6, 2, 4), torch.tensor([1, 2, 2, 3, 1]).int()
    leaf = scores.clone().requires_grad_()
    loss = functional.ctc_loss(leaf.log_softmax(2), targets, [6, 6], [3, 2], reduction="none")
    given = {"log_probs": Float32(scores.log_softmax(2)), "targets": targets, "blank": 0}
    results = list(map(Float32, [loss, *torch.autograd.grad(loss.sum(), leaf)]))
    lengths = {"input_lengths": [6, 6], "target_lengths": [3, 2]}
    yield aten._cudnn_ctc_loss, given | lengths, results
    lengths = {name: torch.tensor(each) for name, each in lengths.items()}
    yield aten.miopen_ctc_loss.Tensor, given | lengths, results

    for name in ("softmax", "log_softmax"):
        (result,), (upstream,), grads = derived(lambda x, n=name: getattr(x, n)(2), [scores], r)
        given = {"grad_output": Float32(upstream), "output": Float32(result), "dim": 2}
        op = getattr(aten, f"_{name}_backward_data")
        yield op, given | {"input_dtype": torch.float16}, [grads[0].half()]

    mask = (r(6, 2, 4) > 0).byte()
    yield aten._masked_scale, {"self": scores, "mask": mask, "scale": 1.3}, [scores * mask * 1.3]
    yield aten._copy_from, {"self": scores, "dst": scores * 0}, [None], {"dst": scores}


FAMILIES = (
    *(dense_attention, packed_attention, batched_attention, cells, recurrent_layers),
    *(products, convolutions, sampling, norms, the_rest),
)
