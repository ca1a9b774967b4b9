"""Gives the products, convolutions, norms and losses that only an accelerator has kernels for."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from conformance.errors import Unjudgeable

aten = torch.ops.aten

Results = Sequence[Tensor | None]
Sizes = list[int]


def widened(tensor: Tensor) -> Tensor:
    """Gives it the dtype that kernels compute in, since 16-bit floats are only stored."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


# Products.


def product(self: Tensor, mat2: Tensor, out_dtype: torch.dtype) -> Tensor:
    return self.to(out_dtype) @ mat2.to(out_dtype)


def addmm(
    self: Tensor, mat1: Tensor, mat2: Tensor, out_dtype: torch.dtype, beta: Any, alpha: Any
) -> Tensor:
    added, left, right = (each.to(out_dtype) for each in (self, mat1, mat2))
    return torch.addmm(added, left, right, beta=beta, alpha=alpha)


def baddbmm(
    self: Tensor, batch1: Tensor, batch2: Tensor, out_dtype: torch.dtype, beta: Any, alpha: Any
) -> Tensor:
    added, left, right = (each.to(out_dtype) for each in (self, batch1, batch2))
    return torch.baddbmm(added, left, right, beta=beta, alpha=alpha)


def linear_gradients(
    self: Tensor, grad_output: Tensor, weight: Tensor, output_mask: list[bool]
) -> Results:
    matrix = torch.atleast_2d(weight)
    rows = grad_output.reshape(-1, len(matrix))
    return (
        (rows @ matrix).view(self.shape) if output_mask[0] else None,
        (rows.T @ self.reshape(len(rows), -1)).view(weight.shape) if output_mask[1] else None,
        rows.sum(0) if output_mask[2] else None,
    )


def _activated(tensor: Tensor, use_gelu: bool, form: str) -> Tensor:
    return functional.gelu(tensor, approximate=form) if use_gelu else tensor.relu()


def addmm_activation(
    form: str, self: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any, use_gelu: bool
) -> Tensor:
    return _activated(torch.addmm(self, mat1, mat2, beta=beta, alpha=alpha), use_gelu, form)


def encoder_layer(
    form: str,
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        result: Tensor = aten._native_multi_head_attention(
            x, x, x, embed_dim, num_heads, *weights, mask, False, True, mask_type
        )[0]
        return result

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _activated(functional.linear(x, ffn_weight_1, ffn_bias_1), use_gelu, form)
        return functional.linear(hidden, ffn_weight_2, ffn_bias_2)

    blocks = (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)
    for block, weight, bias in blocks:
        if norm_first:
            src = src + block(functional.layer_norm(src, [embed_dim], weight, bias, eps))
        else:
            src = functional.layer_norm(src + block(src), [embed_dim], weight, bias, eps)
    return src


# Convolutions, pooling and sampling.


def convolution(
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    self: Tensor | None = None,
    input: Tensor | None = None,
    bias: Tensor | None = None,
    groups: int | None = None,
    output_padding: Sizes | None = None,
    transposed: bool | None = None,
) -> Tensor:
    """Serves each backend's own. A depthwise one names no groups."""
    source = input if self is None else self
    assert source is not None
    is_transposed = output_padding is not None if transposed is None else transposed
    options = stride, padding, dilation, is_transposed, output_padding or [0]
    return torch.convolution(source, weight, bias, *options, groups or source.shape[1])


def convolution_gradients(
    grad_output: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    output_mask: list[bool],
    self: Tensor | None = None,
    input: Tensor | None = None,
    output_padding: Sizes | None = None,
    transposed: bool | None = None,
) -> Results:
    wanted = [*output_mask, False][:3]
    is_transposed = output_padding is not None if transposed is None else transposed
    operands = grad_output, input if self is None else self, weight, [grad_output.shape[1]]
    options = stride, padding, dilation, is_transposed, output_padding or [0], groups
    gradients = aten.convolution_backward(*operands, *options, wanted)
    return [each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)]


def convolution_relu(
    self: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    z: Tensor | None = None,
    alpha: Any = None,
) -> Tensor:
    result = convolution(weight, stride, padding, dilation, self, bias=bias, groups=groups)
    return (result if z is None else result.add(z, alpha=1 if alpha is None else alpha)).relu()


def max_pool_gradient(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Any:
    options = kernel_size, stride, padding, dilation, ceil_mode
    _, indices = aten.max_pool2d_with_indices(self, *options)
    return aten.max_pool2d_with_indices_backward(grad_output, self, *options, indices)


_AS_CUDNN_SAMPLES = 0, 0, True  # Bilinear, with zeros outside, and with the corners aligned.


def grid_sampler(self: Tensor, grid: Tensor) -> Tensor:
    return torch.grid_sampler_2d(self, grid, *_AS_CUDNN_SAMPLES)


def grid_sampler_gradients(self: Tensor, grid: Tensor, grad_output: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad_output, self, grid, *_AS_CUDNN_SAMPLES, [True, True])


def affine_grid(theta: Tensor, N: int, C: int, H: int, W: int) -> Any:
    return aten.affine_grid_generator(theta, [N, C, H, W], True)


def affine_grid_gradient(grad: Tensor, N: int, C: int, H: int, W: int) -> Any:
    return aten.affine_grid_generator_backward(grad, [N, C, H, W], True)


# Norms.


def rms_norm_gradients(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sizes,
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
) -> Results:
    """It takes `rstd` as it is given, since the forward op's own check has judged that."""
    leading = input.ndim - len(normalized_shape)
    inverse = rstd.reshape(*input.shape[:leading], *[1] * len(normalized_shape))
    normalised, upstream = widened(input) * inverse, widened(grad_out)
    of_input = of_weight = None
    if output_mask[0]:
        scaled = upstream if weight is None else upstream * weight
        along = (scaled * normalised).mean(list(range(leading, input.ndim)), keepdim=True)
        of_input = ((scaled - normalised * along) * inverse).to(input.dtype)
    if output_mask[1] and weight is not None:
        of_weight = (upstream * normalised).reshape(-1, *weight.shape).sum(0).to(weight.dtype)
    return of_input, of_weight


def _beside_channels(tensor: Tensor) -> Sizes:
    return [dim for dim in range(tensor.ndim) if dim != 1]


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return widened(values).reshape(-1, *[1] * (like.ndim - 2))


def batch_statistics(input: Tensor, eps: float) -> Results:
    variance, mean = torch.var_mean(widened(input), _beside_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def gathered_statistics(
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    count: int = 0,
    counts: Tensor | None = None,
) -> Results:
    """Joins the statistics of the ranks, which each have a row and a count."""
    sizes = mean.new_full((len(mean), 1), count) if counts is None else widened(counts)[:, None]
    total = sizes.sum()
    joint_mean = (mean * sizes).sum(0) / total
    squares = ((invstd.pow(-2) - eps + (mean - joint_mean).square()) * sizes).sum(0)
    for running, latest in ((running_mean, joint_mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(widened(running) * (1 - momentum) + latest * momentum)
    return joint_mean, (squares / total + eps).rsqrt()


def batch_normalised(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    """A kernel may fold the statistics into one factor and one shift, which errs the most."""
    factor = invstd if weight is None else invstd * weight
    shift = -mean * factor if bias is None else bias - mean * factor
    result = torch.addcmul(_by_channel(shift, input), widened(input), _by_channel(factor, input))
    return result.to(input.dtype)


def batch_norm_sums(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> Results:
    upstream, dims = widened(grad_out), _beside_channels(input)
    plain = upstream.sum(dims)
    centred = (upstream * (widened(input) - _by_channel(mean, input))).sum(dims)
    return (
        plain.to(mean.dtype) if input_g else None,
        centred.to(mean.dtype) if input_g else None,
        (centred * invstd).to(weight.dtype) if weight_g and weight is not None else None,
        plain.to(weight.dtype) if bias_g and weight is not None else None,
    )


def batch_norm_gradient(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total, inverse = sum(count.flatten().tolist()), _by_channel(invstd, input)
    slope = _by_channel(sum_dy_xmu, input) / total * inverse * inverse
    centred = widened(input) - _by_channel(mean, input)
    result = (widened(grad_out) - _by_channel(sum_dy, input) / total - centred * slope) * inverse
    return (result if weight is None else result * _by_channel(weight, input)).to(input.dtype)


# Losses, and the rest.


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int
) -> Results:
    """The libraries take a softmax of their own, and return the gradient with the loss."""
    lengths = (v.tolist() if torch.is_tensor(v) else v for v in (input_lengths, target_lengths))
    given = log_probs.log_softmax(2), targets.long(), *lengths
    loss, forward = aten._ctc_loss(*given, blank)
    if not all(map(math.isfinite, loss.tolist())):
        raise Unjudgeable("backends differ on a target that cannot be aligned with its input")
    return loss, aten._ctc_loss_backward(torch.ones_like(loss), *given, loss, forward, blank)


def softmax_gradient(
    op: Any, grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    """After `half_to_float`, an accelerator takes float32 and gives the input's dtype."""
    return op(grad_output, output, dim, output.dtype).to(input_dtype)


def masked_scale(self: Tensor, mask: Tensor, scale: float) -> Any:
    return aten.native_dropout_backward(self, mask.bool(), scale)


def copy_from(self: Tensor, dst: Tensor) -> Tensor:
    return dst.copy_(self)


def flatten_weights() -> Results:
    """It moves the weights into a buffer of cuDNN's own layout, and must leave their values."""
    return ()
