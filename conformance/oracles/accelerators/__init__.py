"""Lists the ops that CUDA, XPU or MPS runs and the CPU does not, or runs otherwise.

`oracles/quantized` judges the low-precision products among them. Each of the others has a
reference, or a reason why it has none. A reference is a function of the CPU's ops. It names those
of the op's parameters that it needs, and gets them by name. It returns the op's results in their
order, as far as they have one meaning: for a result that was not asked for, or that a backend keeps
for itself, it gives None or nothing.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from conformance.devices import torch_private
from conformance.devices.torch_private import Op
from conformance.errors import Gap, Unjudgeable
from conformance.oracles.accelerators import attention, layers, recurrent

aten = torch.ops.aten

Reference = Callable[..., Any]


def _with_either_gelu(function: Reference) -> list[Reference]:
    """CUDA fuses the tanh form of GELU into a product, where the CPU has the exact one."""
    return [partial(function, "none"), partial(function, "tanh")]


# Each key holds the names of one or more ops. A list holds forms that are each right.
_ROWS: dict[str, Reference | list[Reference]] = {
    """_scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_fused_attention_overrideable""": attention.dense,
    """_scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_fused_attention_overrideable_backward""": attention.dense_gradients,
    "_scaled_dot_product_flash_attention": attention.flash,
    "_scaled_dot_product_flash_attention_backward": attention.flash_gradients,
    "_scaled_dot_product_attention_math_for_mps": attention.on_mps,
    "_flash_attention_forward _flash_attention_forward_no_dropout_inplace": attention.packed_flash,
    "_flash_attention_backward": attention.packed_flash_gradients,
    "_efficient_attention_forward _efficient_attention_backward": attention.packed_efficient,
    "_cudnn_attention_forward _cudnn_attention_backward": attention.cudnn,
    """torch_attn::_varlen_attn torch_attn::_varlen_attn_out
    torch_attn::_varlen_attn_backward""": attention.varlen,
    "_thnn_fused_lstm_cell": recurrent.lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": recurrent.lstm_cell_gradients,
    "_thnn_fused_gru_cell": recurrent.gru_cell,
    "_thnn_fused_gru_cell_backward": recurrent.gru_cell_gradients,
    "_cudnn_rnn _cudnn_rnn_backward miopen_rnn miopen_rnn_backward": recurrent.layers,
    "_lstm_mps lstm_mps_backward": recurrent.lstm_on_mps,
    "_cudnn_rnn_flatten_weight": layers.flatten_weights,
    "mm.dtype bmm.dtype": layers.product,
    "addmm.dtype": layers.addmm,
    "baddbmm.dtype": layers.baddbmm,
    "linear_backward": layers.linear_gradients,
    "_addmm_activation": _with_either_gelu(layers.addmm_activation),
    "_transformer_encoder_layer_fwd": _with_either_gelu(layers.encoder_layer),
    """_conv_depthwise2d _mps_convolution _mps_convolution_transpose conv_depthwise3d
    convolution_overrideable cudnn_convolution cudnn_convolution_transpose miopen_convolution
    miopen_convolution_transpose miopen_depthwise_convolution""": layers.convolution,
    """convolution_backward_overrideable mps_convolution_backward
    mps_convolution_transpose_backward""": layers.convolution_gradients,
    """cudnn_convolution_add_relu cudnn_convolution_relu miopen_convolution_add_relu
    miopen_convolution_relu""": layers.convolution_relu,
    "max_pool2d_backward": layers.max_pool_gradient,
    "cudnn_grid_sampler": layers.grid_sampler,
    "cudnn_grid_sampler_backward": layers.grid_sampler_gradients,
    "cudnn_affine_grid_generator": layers.affine_grid,
    "cudnn_affine_grid_generator_backward": layers.affine_grid_gradient,
    "_fused_rms_norm_backward": layers.rms_norm_gradients,
    "batch_norm_stats": layers.batch_statistics,
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts": layers.gathered_statistics,
    "batch_norm_elemt": layers.batch_normalised,
    "batch_norm_backward_reduce": layers.batch_norm_sums,
    "batch_norm_backward_elemt": layers.batch_norm_gradient,
    "_cudnn_ctc_loss miopen_ctc_loss": layers.ctc_loss,
    "_softmax_backward_data": partial(layers.softmax_gradient, aten._softmax_backward_data),
    "_log_softmax_backward_data": partial(layers.softmax_gradient, aten._log_softmax_backward_data),
    "_masked_scale": layers.masked_scale,
    "_copy_from": layers.copy_from,
}
_NO_VALUES = "it has no result that the CPU could be asked for"
_REASONS = {
    """_cudnn_init_dropout_state _use_cudnn_ctc_loss _use_miopen_ctc_loss""": _NO_VALUES,
    "_copy_from_and_resize": "it acts on a tensor's memory, and not on its values",
    """_cslt_compress _cslt_sparse_mm _cslt_sparse_mm_search _sparse_semi_structured_addmm
    _sparse_semi_structured_apply _sparse_semi_structured_apply_dense _sparse_semi_structured_linear
    _sparse_semi_structured_mm _sparse_semi_structured_tile
    _to_sparse_semi_structured""": "it works on a sparse format of the backend's own",
    """_flash_attention_forward.quantized _mixed_dtypes_linear
    _scaled_dot_product_flash_attention.quantized _weight_int4pack_mm_with_scales_and_zeros""": (
        "it works on quantized values, and the harness has no reference for those"
    ),
    """_fill_mem_eff_dropout_mask _philox_key_fold_in _philox_key_split _philox_normal
    _philox_uniform""": "its result comes from a generator that the CPU does not have",
    "_triton_multi_head_attention _triton_scaled_dot_attention": (
        "PyTorch only reserves its name, for a kernel that a user writes"
    ),
}
REFERENCES = {name: row for names, row in _ROWS.items() for name in names.split()}
LEFT_OUT = {name: reason for names, reason in _REASONS.items() for name in names.split()}


def _row_of(op: Op, table: Mapping[str, Any]) -> Any:
    """An overload's own row comes first, and serves its form with `out=` too."""
    name, overload = torch_private.full_name_of(op), str(op).rpartition(".")[2]
    return table.get(f"{name}.{overload.removesuffix('_out')}") or table.get(name)


def why_left_out(op: Op) -> Unjudgeable | None:
    if reason := _row_of(op, LEFT_OUT):
        return Unjudgeable(reason, Gap.HARMLESS if reason == _NO_VALUES else Gap.COUNTED)
    return None


def has_a_reference(op: Op) -> bool:
    return bool(_row_of(op, REFERENCES))


def references_of(op: Op, arguments: Mapping[str, Any]) -> list[Reference]:
    """Lists the right forms of this call. There are none if the CPU's own kernel is the one."""
    row = _row_of(op, REFERENCES)
    if row is None:
        return []
    if "input_dtype" in arguments and arguments["input_dtype"] == arguments["output"].dtype:
        return []
    return row if isinstance(row, list) else [row]


def needed_by(reference: Reference, arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = inspect.signature(reference).parameters
    return {name: value for name, value in arguments.items() if name in names}
