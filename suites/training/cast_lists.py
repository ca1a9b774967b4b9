"""PyTorch's cast lists for accelerators, from `ATen/autocast_mode.h`, and calls of their ops."""

from collections.abc import Iterator
from functools import cache

import pytest
import torch
from torch.nn import functional

from conformance.api import CastPolicy, Device, function_named
from conformance.suites.opinfo.database import Sample, entries
from conformance.suites.opinfo.exceptions import for_any_device
from conformance.suites.training.common import Function, away_from_zero
from conformance.torchapi.opinfo import ops_that_autocast

_LISTS: dict[CastPolicy, str] = {
    "lower-precision": """
        _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
        conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru_cell
        linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell
        rnn_tanh_cell scaled_dot_product_attention""",
    "float32": """
        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin
        binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity dist
        erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div l1_loss
        layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
        multilabel_margin_loss native_layer_norm nll_loss nll_loss2d nuclear_norm pdist
        poisson_nll_loss pow reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss
        softplus tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d""",
    "widest": """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
        vdot""",
}
# These go to float32 too, but by being given that `dtype`. So their backward passes are narrower.
GIVEN_A_DTYPE = (
    *("cumprod", "cumsum", "linalg_matrix_norm", "linalg_vector_norm", "log_softmax", "norm"),
    *("prod", "softmax", "sum"),
)
# These are on no list, so they keep their dtype. They stand for all such ops.
_ON_NO_LIST = ("add", "cat", "gelu", "mean", "mul", "relu", "sigmoid", "silu", "tanh")

# Ops of the lists that have no case of their own.
LEFT_OUT = {
    "binary_cross_entropy": "autocast forbids it, which has a test of its own",
    "cudnn_convolution": "it is cuDNN's own",
    "cudnn_convolution_transpose": "it is cuDNN's own",
    "_scaled_dot_product_flash_attention": "the CPU has no kernel for it",
    "_thnn_fused_gru_cell": "the CPU has no kernel for it, and `gru_cell` calls it",
    "_thnn_fused_lstm_cell": "the CPU has no kernel for it, and `lstm_cell` calls it",
}

_GATES = {"rnn_relu_cell": 1, "rnn_tanh_cell": 1, "gru_cell": 3, "lstm_cell": 4}


@cache
def policies() -> dict[str, CastPolicy]:
    """By ATen name. An op counts only if the installed torch has it on a list."""
    listed = {op: policy for policy, ops in _LISTS.items() for op in ops.split()}
    listed |= dict.fromkeys(GIVEN_A_DTYPE, "float32")
    known = {op: policy for op, policy in listed.items() if op in ops_that_autocast()}
    return known | {op: "none" for op in _ON_NO_LIST if op not in ops_that_autocast()}


def require_usual_policies(device: Device, *ops: str) -> None:
    """For a test whose reference has PyTorch's casts for these ops written into it."""
    for op in ops:
        if device.cast_policy(op, policies()[op]) != policies()[op]:
            pytest.skip(f"the device declares an autocast policy of its own for {op}")


def calls_of(op: str) -> list[tuple[Function, Sample]]:
    """In float32. They are OpInfo's, if it has an entry that calls this op and no other."""
    if own := list(_own_calls(op)):
        return own
    names = op, f"nn.functional.{op}", op.replace("linalg_", "linalg.")
    entry = next(entries()[name] for name in names if name in entries())
    samples = (for_any_device(entry.name, sample) for sample in entry.samples(torch.float32))
    return [(entry.function, sample) for sample in samples if sample and _is_plain(sample)]


def _is_plain(sample: Sample) -> bool:
    """Dropout has no one result, and autocast leaves alone a call that names its dtype."""
    values = *sample.args, *sample.kwargs.values()
    has_a_dtype = "dtype" in sample.kwargs or any(isinstance(v, torch.dtype) for v in values)
    return not (has_a_dtype or sample.kwargs.get("dropout_p"))


def _own_calls(op: str) -> Iterator[tuple[Function, Sample]]:
    def tensors(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(away_from_zero(shape) / 2 for shape in shapes)

    if "upsample" in op:  # In deterministic mode, `interpolate` may call other ops.
        rank = int(op.removesuffix("_aa")[-2])
        corners = () if "nearest" in op else (False,)
        args = *tensors((2, 3, *[4] * rank)), [8] * rank, *corners
        yield getattr(torch.ops.aten, op).default, Sample(args, {})
    elif op in _GATES:
        rows = 4 * _GATES[op]
        input, hidden, cell = tensors((2, 3), (2, 4), (2, 4))
        state = (hidden, cell) if op == "lstm_cell" else hidden
        weights = tensors((rows, 3), (rows, 4), (rows,), (rows,))
        yield function_named(op), Sample((input, state, *weights), {})
    elif op in ("convolution", "_convolution"):
        geometry = [1, 1], [1, 0], [1, 1], False, [0, 0], 1
        switches = (False, False, True, False) if op == "_convolution" else ()
        operands = tensors((2, 3, 5, 5), (4, 3, 3, 3), (4,))
        yield function_named(op), Sample((*operands, *geometry, *switches), {})
    elif op == "conv_tbc":
        yield torch.conv_tbc, Sample((*tensors((6, 2, 3), (3, 3, 4), (4,)), 1), {})
    elif op == "chain_matmul":
        yield torch.chain_matmul, Sample(tensors((3, 4), (4, 4), (4, 2)), {})
    elif op == "frobenius_norm":
        yield torch.frobenius_norm, Sample((*tensors((3, 4)), [0, 1]), {})
    elif op == "nuclear_norm":
        yield torch.nuclear_norm, Sample(tensors((3, 4)), {})
    elif op == "norm":  # `torch.norm` calls other ops.
        yield torch.ops.aten.norm, Sample((*tensors((3, 4)), 3), {})
        yield torch.ops.aten.norm, Sample((*tensors((3, 4)), 2, [1], False), {})
    elif op == "nll_loss2d":
        yield functional.nll_loss, Sample((*tensors((2, 3, 4, 4)), torch.randint(3, (2, 4, 4))), {})
    elif op == "grid_sampler":
        yield torch.grid_sampler, Sample((*tensors((2, 3, 4, 4), (2, 3, 3, 2)), 0, 0, False), {})
