"""How accurate each ATen op must be. An op that is not named here gets the weakest promise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from conformance.devices.torch_private import Op, is_view


@dataclass(frozen=True, eq=False)
class Accuracy:
    rounds: bool = True
    ulps: int = 16  # In float32 or float64. OpenCL allows no math function more.
    is_nearest: bool = False  # A 16-bit result is rounded once, from float32. Else it is off too.
    is_conditioned: bool = True  # It may give the result of slightly different operands.
    adds_up: bool = False  # Its error grows with the number of terms.
    is_atomic: bool = False  # Each partial sum may be rounded to the result's dtype.
    is_normwise: bool = False  # Small elements may be as far off as large ones.
    keeps_sign_of_zero: bool = False
    takes_any_values: bool = True  # What NaN, infinity and zero give is settled.


MOVES = Accuracy(rounds=False, keeps_sign_of_zero=True)
SELECTS = Accuracy(rounds=False)
ROUNDED = Accuracy(ulps=0, is_nearest=True, is_conditioned=False, keeps_sign_of_zero=True)
DIVIDES = Accuracy(ulps=3, is_nearest=True, is_conditioned=False, keeps_sign_of_zero=True)
ELEMENTARY = Accuracy(is_conditioned=False)
FORMULA = Accuracy()
COUNTS = Accuracy(rounds=False, takes_any_values=False)
SERIES = Accuracy(takes_any_values=False)
SUM = Accuracy(adds_up=True)
ATOMIC = Accuracy(adds_up=True, is_atomic=True)
ALGORITHM = Accuracy(adds_up=True, is_normwise=True, takes_any_values=False)
ATOMIC_ALGORITHM = Accuracy(adds_up=True, is_atomic=True, is_normwise=True, takes_any_values=False)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NAMED = {
    MOVES: """
        _chunk_cat _conj_physical _efficientzerotensor _unsafe_masked_index _unsafe_view
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d abs
        as_strided_scatter block_diag cat ceil channel_shuffle clone complex conj_physical
        constant_pad_nd copysign diag_embed diagonal_backward diagonal_scatter embedding empty
        empty_like empty_permuted empty_strided eye fill flip floor full full_like gather im2col
        index index_copy index_fill index_put index_select masked_fill masked_scatter
        masked_scatter_backward masked_select max_unpool2d max_unpool3d neg new_empty
        new_empty_strided new_full new_ones new_zeros ones ones_like pixel_shuffle pixel_unshuffle
        put reflection_pad1d reflection_pad2d reflection_pad3d repeat replication_pad1d
        replication_pad2d replication_pad3d roll rot90 round scalar_tensor scatter select_backward
        select_scatter slice_backward slice_scatter stack take tril triu trunc unsafe_split
        upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero zeros zeros_like""",
    SELECTS: """
        _unique _unique2 adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax clamp clamp_max
        clamp_min cummax cummin fmax fmin frac fractional_max_pool2d fractional_max_pool3d
        frexp hardshrink hardshrink_backward hardtanh hardtanh_backward heaviside kthvalue
        lu_unpack max max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum
        nan_to_num nanmedian nextafter relu sgn sign softshrink_backward sort threshold
        threshold_backward topk unique_consecutive unique_dim""",
    COUNTS: "mode",
    SERIES: "igamma igammac ldexp native_dropout_backward polygamma",
    ROUNDED: "_to_copy add copy mul rsub sub",
    DIVIDES: "div reciprocal sqrt",
    ELEMENTARY: """
        acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 fmod hypot log log10
        log1p log2 pow remainder rsqrt sigmoid sin sinh tan tanh""",
    FORMULA: """
        _prelu_kernel _prelu_kernel_backward elu_backward floor_divide glu glu_backward
        hardsigmoid_backward hardswish hardswish_backward leaky_relu_backward log_sigmoid_backward
        log_sigmoid_forward mish_backward polar softplus_backward""",
    SUM: """
        _adaptive_avg_pool2d _adaptive_avg_pool3d _log_softmax _safe_softmax _softmax addmm
        addmv addr avg_pool2d avg_pool3d baddbmm bmm cumprod cumsum dot linalg_vector_norm
        logcumsumexp logsumexp mean mm mv nansum prod std std_mean sum trace var var_mean vdot""",
    ATOMIC: """
        _unsafe_masked_index_put_accumulate addbmm index_add index_reduce scatter_add
        scatter_reduce""",
    ATOMIC_ALGORITHM: """
        _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward _embedding_bag_backward
        _upsample_bilinear2d_aa_backward _upsample_nearest_exact1d_backward
        _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
        adaptive_max_pool2d_backward adaptive_max_pool3d_backward avg_pool3d_backward col2im
        embedding_dense_backward grid_sampler_2d_backward grid_sampler_3d_backward
        max_pool2d_with_indices_backward max_pool3d_with_indices_backward reflection_pad1d_backward
        reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
        replication_pad2d_backward replication_pad3d_backward unfold_backward
        upsample_bicubic2d_backward upsample_bilinear2d_backward upsample_linear1d_backward
        upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        upsample_trilinear3d_backward""",
}
_ACCURACY = {name: accuracy for accuracy, text in _NAMED.items() for name in _names(text)}

# The usual formula takes something from 1, as exp(x) - 1 does, so small results err as 1 would.
CANCELS = _names("""
    _log_softmax binary_cross_entropy binary_cross_entropy_with_logits celu digamma elu gelu
    gelu_backward lgamma log_sigmoid_backward log_sigmoid_forward logaddexp logaddexp2
    logcumsumexp logit logsumexp mish mish_backward mvlgamma silu silu_backward sinc
    soft_margin_loss softplus""")
# In deterministic mode, PyTorch finds their pixels in float32 on any device but the CPU.
NEVER_IN_FLOAT64 = _names("upsample_bilinear2d upsample_trilinear3d")
# These return their result, the mean, and the reciprocal of the standard deviation.
NORMALISES = _names(
    "_native_batch_norm_legit native_batch_norm native_group_norm native_layer_norm"
)
# The ops that a TF32 switch speaks of.
SWITCHES = {
    **dict.fromkeys(_names("_trilinear addbmm addmm addmv baddbmm bmm dot mm mv"), "matmul"),
    **dict.fromkeys(_names("_cdist_forward _euclidean_dist linalg_matrix_exp"), "matmul"),
    "_scaled_dot_product_flash_attention_for_cpu": "matmul",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "matmul",
    **dict.fromkeys(_names("convolution convolution_backward"), "convolution"),
}


def accuracy_of(
    op: Op, name: str, given: Mapping[str, Any], operands: set[torch.dtype], result: torch.dtype
) -> Accuracy:
    """Of one call. `given` holds its arguments by name, and `result` is its narrowest float."""
    is_pointwise = torch.Tag.pointwise in op.tags
    default = SERIES if name.startswith("special_") else FORMULA if is_pointwise else ALGORITHM
    accuracy = _ACCURACY.get(name, default)
    if is_view(op) or (name in ("_to_copy", "copy") and operands == {result}):
        return MOVES
    is_largest = name == "linalg_vector_norm" and abs(given.get("ord", 2)) == math.inf
    if is_largest and all(torch.promote_types(dtype, result) == result for dtype in operands):
        return SELECTS
    if given.get("accumulate") or (name == "scatter" and given.get("reduce")):
        return ATOMIC
    has_steps = given.get("alpha", 1) != 1 or given.get("rounding_mode") or given.get("decimals")
    is_complex = any(dtype.is_complex for dtype in (*operands, result))
    multiplies = name in ("abs", "sgn", "mul") or accuracy in (DIVIDES, ELEMENTARY)
    return (
        FORMULA
        if (has_steps and (is_pointwise or accuracy is ROUNDED)) or (is_complex and multiplies)
        else accuracy
    )
