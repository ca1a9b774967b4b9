"""Lists the ops by their ATen names. Each has one row, which holds all of its facts."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from conformance.devices import torch_private
from conformance.ops import independence, open_choices, terms
from conformance.ops.rules import draws, identities
from conformance.ops.spec import (
    ALGORITHM,
    ATOMIC,
    ATOMIC_ALGORITHM,
    COUNTS,
    DIVIDES,
    ELEMENTARY,
    FORMULA,
    MOVES,
    ORTHOGONAL,
    ROUNDED,
    SELECTS,
    SERIES,
    SUM,
    Accuracy,
    AtenCall,
    Cancellation,
    OpSpec,
)
from conformance.program.building import bucketize_forms, cast_forms, out_form


def _exact_if_same_dtype(call: AtenCall) -> Accuracy | None:
    return MOVES if all(operand.dtype == call.dtype for operand in call.operands) else None


def _exact_if_largest(call: AtenCall) -> Accuracy | None:
    """The norm of infinite order picks an element, unless that has to be rounded."""
    fits = all(torch.promote_types(each.dtype, call.dtype) == call.dtype for each in call.operands)
    return SELECTS if fits and abs(call.arguments.get("ord", 2)) == math.inf else None


def _any_zero_if_complex(call: AtenCall) -> Accuracy | None:
    """The CPU takes a contiguous complex tensor from 0, and flips the signs of any other."""
    return SELECTS if call.dtype.is_complex else None


def _atomic_if_reducing(call: AtenCall) -> Accuracy | None:
    return ATOMIC if call.arguments.get("reduce") else None


_ALL = (0, 1, 2, 3)  # No op that is said to leave all of its results free has more.
_STATISTICS = frozenset({"running_mean", "running_var"})

# Each key holds the names of one or more ops.
_ROWS = {
    "bucketize": OpSpec(forms=bucketize_forms),
    "to": OpSpec(forms=cast_forms, is_transfer=True),
    # Ops that only move values.
    """_chunk_cat _conj_physical _unsafe_masked_index _unsafe_view
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    block_diag cat ceil channel_shuffle clone complex conj_physical constant_pad_nd
    copysign diag_embed diagonal_backward embedding eye fill flip floor
    full full_like gather im2col index index_fill index_select masked_fill
    masked_scatter masked_scatter_backward masked_select new_full new_ones new_zeros
    ones ones_like pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
    reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d roll
    rot90 round scalar_tensor select_backward slice_backward
    stack take tril triu trunc unsafe_split upsample_nearest1d
    upsample_nearest2d upsample_nearest3d where zero zeros zeros_like""": OpSpec(MOVES),
    # A backend may give real zeros for these, with which a product has another sign.
    "_efficientzerotensor": OpSpec(SELECTS),
    "neg": OpSpec(MOVES, accuracy_for=_any_zero_if_complex),
    "abs": OpSpec(MOVES, multiplies_parts=True),
    "diagonal_scatter select_scatter slice_scatter": OpSpec(MOVES, copies_storage=True),
    "as_strided_scatter": OpSpec(MOVES, reads_storage=True),
    """empty empty_like empty_permuted empty_strided new_empty new_empty_strided""": OpSpec(
        MOVES, is_uninitialised=True
    ),
    "index_copy": OpSpec(MOVES, open_choice=open_choices.repeated_index),
    "_index_put_impl _unsafe_index_put index_put": OpSpec(
        MOVES, terms=terms.repeats_of_a_place, open_choice=open_choices.repeated_indices
    ),
    "max_unpool2d max_unpool3d": OpSpec(
        MOVES, open_choice=open_choices.repeated_index_in_a_plane, safe_dims=(0,)
    ),
    "put": OpSpec(
        MOVES, terms=terms.repeats_of_a_place, open_choice=open_choices.repeated_flat_index
    ),
    "scatter": OpSpec(
        MOVES, accuracy_for=_atomic_if_reducing, open_choice=open_choices.repeated_index_along_dim
    ),
    # Ops that pick among values.
    """amax amin aminmax clamp clamp_max clamp_min fmax fmin frac frexp hardshrink
    hardshrink_backward hardtanh hardtanh_backward heaviside max maximum min
    minimum nan_to_num nextafter relu sign softshrink_backward threshold
    threshold_backward unique_consecutive unique_dim""": OpSpec(SELECTS),
    "_unique _unique2": OpSpec(
        SELECTS, open_choice=open_choices.order, rule=identities.unique_in_any_order
    ),
    "cummax cummin kthvalue median nanmedian sort": OpSpec(SELECTS, open_choice=open_choices.ties),
    """adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
    max_pool2d_with_indices max_pool3d_with_indices""": OpSpec(
        SELECTS, open_choice=open_choices.ties_in_windows, safe_dims=(0,)
    ),
    "lu_unpack": OpSpec(SELECTS, safe_dims=()),
    "sgn": OpSpec(SELECTS, multiplies_parts=True),
    "topk": OpSpec(
        SELECTS, open_choice=open_choices.order_or_ties, rule=identities.top_in_any_order
    ),
    "mode": OpSpec(COUNTS, open_choice=open_choices.ties),
    # Basic arithmetic.
    "add rsub sub": OpSpec(ROUNDED),
    "mul": OpSpec(ROUNDED, multiplies_parts=True),
    "_to_copy": OpSpec(
        ROUNDED,
        accuracy_for=_exact_if_same_dtype,
        open_choice=open_choices.float_beyond_integer,
        splits=independence.elementwise,
    ),
    "copy": OpSpec(
        ROUNDED,
        accuracy_for=_exact_if_same_dtype,
        casts_operand=True,
        open_choice=open_choices.float_beyond_integer,
        splits=independence.elementwise,
    ),
    "div reciprocal sqrt": OpSpec(DIVIDES),
    # Elementary functions. For `fmod` and `remainder`, the CPU gives NaN if the quotient overflows.
    """acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 hypot log
    log10 log1p log2 pow rsqrt sigmoid sin sinh tan tanh""": OpSpec(ELEMENTARY),
    "fmod": OpSpec(ELEMENTARY, in_float64=np.fmod),
    "remainder": OpSpec(ELEMENTARY, in_float64=np.remainder),
    # Formulas.
    """_prelu_kernel _prelu_kernel_backward elu_backward floor_divide
    hardsigmoid_backward hardswish hardswish_backward leaky_relu_backward polar
    softplus_backward""": OpSpec(FORMULA, splits=independence.elementwise),
    "_amp_foreach_non_finite_check_and_unscale _amp_update_scale glu": OpSpec(FORMULA),
    "log_sigmoid_backward mish_backward": OpSpec(
        FORMULA, cancellation=Cancellation.GRADIENT, splits=independence.elementwise
    ),
    "log_sigmoid_forward": OpSpec(
        FORMULA,
        cancellation=Cancellation.FROM_ONE,
        splits=independence.elementwise,
        free_results=(1,),
    ),
    "lerp": OpSpec(FORMULA, cancels_infinity=True),
    "glu_backward": OpSpec(FORMULA, cancellation=Cancellation.PRODUCTS),
    """igamma igammac special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_chebyshev_polynomial_v special_chebyshev_polynomial_w
    special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
    special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w""": OpSpec(
        SERIES, cancellation=Cancellation.FROM_ONE
    ),
    "ldexp": OpSpec(SERIES, works_in_narrowest=True),
    "native_dropout_backward polygamma": OpSpec(SERIES),
    # On lists. Each is held to no more than a formula, unless it has a row.
    "_foreach_copy": OpSpec(ROUNDED, open_choice=open_choices.float_beyond_integer),
    """_foreach_abs _foreach_ceil _foreach_clamp_max _foreach_clamp_min _foreach_floor _foreach_max
    _foreach_maximum _foreach_minimum _foreach_neg _foreach_round _foreach_sign _foreach_trunc
    _foreach_clone _foreach_zero""": OpSpec(SELECTS),
    "_foreach_mm": OpSpec(ALGORITHM, precision_switch="matmul"),
    "_foreach_norm _foreach_powsum": OpSpec(SUM, terms=terms.per_result),
    # Sums.
    "nansum sum": OpSpec(
        SUM,
        terms=terms.per_result,
        summands=terms.elements,
        only_adds=True,
        splits=independence.unreduced,
    ),
    "mean": OpSpec(
        SUM, terms=terms.per_result, summands=terms.elements, splits=independence.unreduced
    ),
    "std var": OpSpec(
        SUM, terms=terms.per_result, summands=terms.moments, splits=independence.unreduced
    ),
    "std_mean var_mean": OpSpec(
        SUM,
        terms=terms.per_result,
        summands=terms.moments,
        cancels_infinity=True,
        splits=independence.unreduced,
    ),
    "linalg_vector_norm": OpSpec(
        SUM,
        accuracy_for=_exact_if_largest,
        terms=terms.per_result,
        summands=terms.squares,
        splits=independence.unreduced,
    ),
    "prod": OpSpec(SUM, terms=terms.per_result, open_choice=open_choices.partial_product_overflows),
    "trace": OpSpec(SUM, terms=terms.diagonal, only_adds=True),
    "addr": OpSpec(SUM, terms=terms.per_result),
    "avg_pool2d avg_pool3d": OpSpec(SUM, terms=terms.window, splits=independence.planes),
    "_adaptive_avg_pool2d _adaptive_avg_pool3d": OpSpec(
        SUM, terms=terms.adaptive_window, splits=independence.planes
    ),
    "_softmax": OpSpec(
        SUM, terms=terms.along_dim, summands=terms.exponentials, splits=independence.beside_dim
    ),
    # It is part of attention, which a cut may send to the fused kernel.
    "_safe_softmax": OpSpec(
        SUM,
        terms=terms.along_dim,
        summands=terms.exponentials,
        splits=independence.beside_dim,
        safe_dims=(0,),
    ),
    "_log_softmax": OpSpec(
        SUM,
        terms=terms.along_dim,
        summands=terms.exponentials,
        cancellation=Cancellation.FROM_ONE,
        subtracts_maximum=True,
        splits=independence.beside_dim,
    ),
    "logsumexp": OpSpec(
        SUM,
        terms=terms.per_result,
        summands=terms.exponentials,
        cancellation=Cancellation.FROM_ONE,
        splits=independence.unreduced,
    ),
    "addmm addmv baddbmm bmm dot mm mv": OpSpec(
        SUM,
        terms=terms.inner_size,
        summands=terms.products,
        only_adds=True,
        precision_switch="matmul",
        splits=independence.rows_and_columns,
    ),
    "_euclidean_dist": OpSpec(
        SUM,
        terms=terms.last_size,
        cancellation=Cancellation.SQUARES,
        cancels_infinity=True,
        precision_switch="matmul",
    ),
    "vdot": OpSpec(SUM, terms=terms.inner_size, summands=terms.products, only_adds=True),
    "cumsum": OpSpec(
        SUM,
        terms=terms.along_dim,
        summands=terms.elements,
        only_adds=True,
        is_scan=True,
        splits=independence.beside_dim,
    ),
    "cumprod": OpSpec(
        SUM, terms=terms.along_dim, is_scan=True, open_choice=open_choices.partial_product_overflows
    ),
    "logcumsumexp": OpSpec(
        SUM, terms=terms.along_dim, cancellation=Cancellation.FROM_ONE, is_scan=True
    ),
    "index_add scatter_add": OpSpec(ATOMIC, terms=terms.repeats_of_an_index, only_adds=True),
    "index_reduce scatter_reduce": OpSpec(ATOMIC, terms=terms.repeats_of_an_index),
    "_unsafe_masked_index_put_accumulate": OpSpec(ATOMIC),
    "addbmm": OpSpec(ATOMIC, terms=terms.inner_size_of_each_batch, precision_switch="matmul"),
    "embedding_dense_backward": OpSpec(
        ATOMIC_ALGORITHM, terms=terms.repeats_of_an_index, splits=independence.embedding_gradient
    ),
    """avg_pool3d_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward""": OpSpec(
        ATOMIC_ALGORITHM, terms=terms.window, splits=independence.planes
    ),
    """_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward _embedding_bag_backward
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    col2im reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    unfold_backward upsample_nearest1d_backward upsample_nearest2d_backward
    upsample_nearest3d_backward""": OpSpec(ATOMIC_ALGORITHM),
    "grid_sampler_2d_backward grid_sampler_3d_backward": OpSpec(
        ATOMIC_ALGORITHM, cancellation=Cancellation.PRODUCTS
    ),
    "upsample_bilinear2d_backward upsample_trilinear3d_backward": OpSpec(
        ATOMIC_ALGORITHM,
        cancellation=Cancellation.COORDINATES,
        works_in_float32=True,
        splits=independence.planes,
    ),
    """_upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward upsample_bicubic2d_backward
    upsample_linear1d_backward""": OpSpec(ATOMIC_ALGORITHM, cancellation=Cancellation.COORDINATES),
    # Factorisations by reflections and rotations.
    "linalg_pinv": OpSpec(ORTHOGONAL),
    "_linalg_eigh": OpSpec(
        ORTHOGONAL,
        open_choice=open_choices.repeated_values,
        free_results=(1,),
        rule=identities.hermitian_eigenvectors,
    ),
    "_linalg_svd": OpSpec(
        ORTHOGONAL,
        open_choice=open_choices.repeated_values,
        free_results=(0, 2),
        rule=identities.svd,
    ),
    "_linalg_eigvals linalg_eig": OpSpec(
        ORTHOGONAL, free_results=_ALL, rule=identities.eigenvalues
    ),
    "linalg_lstsq": OpSpec(ORTHOGONAL, free_results=_ALL, rule=identities.least_squares),
    "linalg_qr": OpSpec(ORTHOGONAL, free_results=_ALL, rule=identities.qr),
    # Random ops.
    "rand rand_like uniform": OpSpec(rule=draws.uniform),
    "normal normal_functional randn randn_like": OpSpec(rule=draws.normal),
    "randint randint_like random": OpSpec(rule=draws.integers),
    "_sample_dirichlet": OpSpec(rule=draws.dirichlet),
    "_standard_gamma": OpSpec(rule=draws.gamma),
    "bernoulli": OpSpec(rule=draws.bernoulli),
    "binomial": OpSpec(rule=draws.binomial),
    "cauchy": OpSpec(rule=draws.cauchy),
    "exponential": OpSpec(rule=draws.exponential),
    "geometric": OpSpec(rule=draws.geometric),
    "log_normal": OpSpec(rule=draws.log_normal),
    "multinomial": OpSpec(rule=draws.multinomial),
    "native_dropout": OpSpec(rule=draws.dropout),
    "poisson": OpSpec(rule=draws.poisson),
    "randperm": OpSpec(rule=draws.permutation),
    "rrelu_with_noise": OpSpec(rule=draws.leaky_slopes),
    "_fused_dropout": OpSpec(rule=draws.dropout_that_keeps),
    # Ops that the CPU lacks. `oracles/accelerators` has their references.
    """_scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_fused_attention_overrideable
    _scaled_dot_product_fused_attention_overrideable_backward""": OpSpec(
        splits=independence.attention, rule=draws.attention
    ),
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward": OpSpec(
        splits=independence.attention, rule=draws.flash_attention
    ),
    "_scaled_dot_product_attention_math_for_mps": OpSpec(splits=independence.attention),
    "_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward": OpSpec(
        precision_switch="convolution", also_writes=frozenset({"dropout_state", "reserve"})
    ),
    "linear_backward": OpSpec(splits=independence.linear_gradients),
    "_fused_rms_norm_backward": OpSpec(splits=independence.layer_norm_gradients),
    "batch_norm_backward_reduce batch_norm_stats": OpSpec(splits=independence.channel_sums),
    "batch_norm_backward_elemt batch_norm_elemt": OpSpec(splits=independence.channels),
    # Ops that write to arguments which their schemas do not mark.
    """_batch_norm_impl_index batch_norm batch_norm_gather_stats batch_norm_gather_stats_with_counts
    batch_norm_update_stats cudnn_batch_norm instance_norm
    miopen_batch_norm""": OpSpec(also_writes=_STATISTICS),
    "batch_norm_backward cudnn_batch_norm_backward": OpSpec(
        also_writes=frozenset({"reserve", "reserveSpace"})
    ),
    "_copy_from _copy_from_and_resize": OpSpec(also_writes=frozenset({"dst"})),
    "fsdp::all_gather_copy_in": OpSpec(also_writes=frozenset({"all_gather_output"})),
    # Ops with the default accuracy.
    """_cdist_forward _native_multi_head_attention _slow_conv2d_backward _slow_conv2d_forward
    _transformer_encoder_layer_fwd _trilinear affine_grid_generator conv_tbc linalg_matrix_exp
    slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d
    slow_conv_transpose3d""": OpSpec(precision_switch="matmul"),
    "_addmm_activation": OpSpec(precision_switch="matmul", splits=independence.rows_and_columns),
    "_convolution": OpSpec(precision_switch="convolution"),
    "_scaled_dot_product_flash_attention_for_cpu": OpSpec(
        terms=terms.attention,
        precision_switch="matmul",
        splits=independence.attention,
        safe_dims=(0,),
    ),
    "scaled_dot_product_attention": OpSpec(
        terms=terms.attention,
        precision_switch="matmul",
        splits=independence.attention,
        rule=draws.attention,
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": OpSpec(
        terms=terms.attention_gradients, precision_switch="matmul", splits=independence.attention
    ),
    "convolution": OpSpec(
        terms=terms.convolution, precision_switch="convolution", splits=independence.convolution
    ),
    "convolution_backward": OpSpec(
        terms=terms.convolution_gradients,
        precision_switch="convolution",
        splits=independence.convolution_gradients,
    ),
    "_native_batch_norm_legit native_batch_norm": OpSpec(
        terms=terms.per_result,
        cancellation=Cancellation.MEAN,
        open_choice=open_choices.square_overflows,
        splits=independence.batch_norm,
        also_writes=_STATISTICS,
        free_results=(2,),
    ),
    "native_batch_norm_backward": OpSpec(splits=independence.batch_norm),
    "native_group_norm": OpSpec(
        terms=terms.per_result,
        cancellation=Cancellation.MEAN,
        open_choice=open_choices.square_overflows,
        splits=independence.group_norm,
    ),
    "native_layer_norm": OpSpec(
        terms=terms.per_result,
        summands=terms.moments,
        cancellation=Cancellation.MEAN,
        open_choice=open_choices.square_overflows,
        splits=independence.layer_norm,
    ),
    "native_layer_norm_backward": OpSpec(
        terms=terms.layer_norm_gradients,
        cancellation=Cancellation.MEAN_GRADIENT,
        splits=independence.layer_norm_gradients,
    ),
    "native_group_norm_backward": OpSpec(
        terms=terms.group_norm_gradients, cancellation=Cancellation.MEAN_GRADIENT
    ),
    "_log_softmax_backward_data _softmax_backward_data": OpSpec(
        terms=terms.along_dim, splits=independence.beside_dim
    ),
    # `oracles/quantized` judges these. The rest of the row serves a function that calls one.
    "_grouped_mm": OpSpec(
        precision_switch="matmul", open_choice=open_choices.rows_of_no_group, needs_its_strides=True
    ),
    "_int_mm _scaled_mm _scaled_mm_v2": OpSpec(forms=out_form, needs_its_strides=True),
    """_scaled_grouped_mm _scaled_grouped_mm_v2 _weight_int4pack_mm _weight_int4pack_mm_for_cpu
    _weight_int8pack_mm fused_moving_avg_obs_fake_quant""": OpSpec(needs_its_strides=True),
    "renorm": OpSpec(terms=terms.across_dim),
    "avg_pool2d_backward": OpSpec(terms=terms.window, splits=independence.planes),
    """binary_cross_entropy_backward huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward
    soft_margin_loss_backward""": OpSpec(terms=terms.per_result),
    "nll_loss2d_backward nll_loss_backward": OpSpec(
        terms=terms.per_result, splits=independence.class_loss_gradient
    ),
    "binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss": OpSpec(
        terms=terms.per_result, cancellation=Cancellation.FROM_ONE, exact_operand="target"
    ),
    "nll_loss2d_forward nll_loss_forward": OpSpec(terms=terms.targets),
    "_upsample_bicubic2d_aa _upsample_bilinear2d_aa": OpSpec(
        open_choice=open_choices.rounding_to_integers,
        cancellation=Cancellation.COORDINATES,
        misreads_one_column=True,
    ),
    "upsample_bicubic2d": OpSpec(
        open_choice=open_choices.rounding_to_integers, cancellation=Cancellation.COORDINATES
    ),
    "upsample_linear1d": OpSpec(cancellation=Cancellation.COORDINATES),
    "grid_sampler_2d grid_sampler_3d": OpSpec(cancellation=Cancellation.PRODUCTS),
    "logspace": OpSpec(open_choice=open_choices.integer_powers),
    "as_strided as_strided_copy": OpSpec(reads_storage=True),
    "celu digamma elu lgamma logaddexp logaddexp2 logit mvlgamma sinc softplus": OpSpec(
        cancellation=Cancellation.FROM_ONE
    ),
    "gelu mish silu": OpSpec(cancellation=Cancellation.GATE),
    "gelu_backward silu_backward": OpSpec(cancellation=Cancellation.GRADIENT),
    "_linalg_slogdet": OpSpec(
        open_choice=open_choices.singular_matrix, free_results=(2, 3), rule=identities.saved_lu
    ),
    "_linalg_det _linalg_solve_ex": OpSpec(free_results=(1, 2), rule=identities.saved_lu),
    "geqrf": OpSpec(free_results=_ALL, rule=identities.reflections),
    "linalg_ldl_factor_ex": OpSpec(free_results=_ALL, rule=identities.ldl),
    "linalg_lu": OpSpec(free_results=_ALL, rule=identities.lu),
    "linalg_lu_factor_ex": OpSpec(free_results=_ALL, rule=identities.packed_lu),
    "_embedding_bag": OpSpec(
        free_results=(1, 2, 3), rule=identities.rows_of_maxima, safe_dims=(-1,)
    ),
    "_embedding_bag_forward_only": OpSpec(free_results=(1, 2, 3), safe_dims=(-1,)),
    "linalg_ldl_solve segment_reduce": OpSpec(safe_dims=()),
    "_fused_rms_norm": OpSpec(splits=independence.layer_norm),
    "_ctc_loss": OpSpec(free_results=(1,), safe_dims=()),
    "multilabel_margin_loss_forward": OpSpec(terms=terms.pairs_of_classes, free_results=(1,)),
    "multilabel_margin_loss_backward": OpSpec(terms=terms.pairs_of_classes),
    "linspace": OpSpec(open_choice=open_choices.uneven_integer_steps),
    "upsample_trilinear3d": OpSpec(works_in_float32=True, cancellation=Cancellation.COORDINATES),
    # In deterministic mode, PyTorch finds their pixels in float32 on any device but the CPU.
    "upsample_bilinear2d": OpSpec(
        open_choice=open_choices.rounding_to_integers,
        works_in_float32=True,
        cancellation=Cancellation.COORDINATES,
        splits=independence.planes,
    ),
}

NAMES = [name for names in _ROWS for name in names.split()]
_SPECS = {name: spec for names, spec in _ROWS.items() for name in names.split()}
_UNKNOWN = OpSpec()
_ON_LISTS = ("_foreach_", "_fused_adagrad", "_fused_adam", "_fused_sgd")
_LIST_REDUCTIONS = ("_foreach_max", "_foreach_mm", "_foreach_norm", "_foreach_powsum")


def spec_of(name: str) -> OpSpec:
    """Looks an op up by the name that its forms share: "add" for `add_` and `add.out` too."""
    return _SPECS.get(name, _UNKNOWN)


def spec_for(op: torch_private.Op) -> OpSpec:
    """A custom op never gets the row of an ATen op whose name it shares."""
    return spec_of(torch_private.full_name_of(op))


def is_random(op: torch_private.Op, arguments: Mapping[str, Any]) -> bool:
    name = torch_private.full_name_of(op)
    if op.namespace == "aten" and "attention" in name:
        return bool(arguments.get("dropout_p"))
    if op.namespace == "aten" and "dropout" in arguments and "train" in arguments:
        # A recurrent layer drops only what it hands on to another.
        return bool(
            arguments["dropout"] and arguments["train"] and arguments.get("num_layers") != 1
        )
    if name == "rrelu_with_noise":
        return bool(arguments.get("training"))
    return torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout") != 0


@cache
def writable_names(op: torch_private.Op) -> frozenset[str]:
    """Names the arguments that an op may write to, whether or not its schema marks them."""
    return torch_private.written_names(op) | spec_for(op).also_writes


@cache
def is_elementwise(op: torch_private.Op) -> bool:
    """Tells whether it is pointwise, on a tensor or on each of a list, as `_foreach_add` is."""
    name = torch_private.full_name_of(op)
    return torch.Tag.pointwise in op.tags or (works_on_lists(op) and name not in _LIST_REDUCTIONS)


def works_on_lists(op: torch_private.Op) -> bool:
    """Tells whether it treats the first tensors of its lists as it does the second, and so on."""
    return torch_private.full_name_of(op).startswith(_ON_LISTS)


def accuracy_of(op: torch_private.Op, call: AtenCall) -> Accuracy:
    """Finds the accuracy of one call that has a float among its results."""
    name = torch_private.full_name_of(op)
    spec, is_pointwise = spec_of(name), is_elementwise(op)
    if torch_private.is_view(op):
        return MOVES
    if spec.accuracy_for and (accuracy := spec.accuracy_for(call)):
        return accuracy
    if call.arguments.get("accumulate"):
        return ATOMIC
    default = SERIES if name.startswith("special_") else FORMULA if is_pointwise else ALGORITHM
    accuracy = spec.accuracy or default

    # An option such as `alpha` makes several steps of one, and so do complex numbers.
    given = call.arguments
    has_steps = given.get("alpha", 1) != 1 or given.get("rounding_mode") or given.get("decimals")
    if has_steps and (is_pointwise or accuracy is ROUNDED):
        return FORMULA
    is_complex = call.dtype.is_complex or any(each.is_complex() for each in call.operands)
    if is_complex and (spec.multiplies_parts or accuracy in (DIVIDES, ELEMENTARY)):
        return FORMULA
    return accuracy
