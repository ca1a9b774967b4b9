"""Correct devices that add up the products of matmuls and convolutions in other ways."""

from typing import Any

import torch
from torch import Tensor

from conformance.devices import precision
from conformance.devices.emulation import chips
from conformance.devices.emulation.dtypes import FLOATS
from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import HALVES, INEXACT, widened

_SPLITS = 3
_MOST_SPLITS = 16
_SHORTEST_SPLIT = 16

_OTHER_ORDER = Fault(
    "legal-matmuls-in-another-order",
    "all",
    "Matmuls split and reverse K, and convolutions reorder every axis, in float32 for 16 bits",
    legal=True,
    ops=(
        *("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "matmul", "nn.functional.linear"),
        *("nn.functional.conv2d", "nn.functional.conv_transpose2d"),
    ),
)


@overrides_kernel(_OTHER_ORDER, "mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "dot", "vdot")
def _splits_k(call: Call, *operands: Any, beta: complex = 1, alpha: complex = 1) -> None:
    result = call.run()
    if result.dtype not in INEXACT or alpha == 0 or not isinstance(operands[-1], Tensor):
        return
    *added, left, right = map(widened, operands)
    if not (left.numel() and right.numel()):
        return
    left = left.conj() if call.name == "vdot" else left
    inner = max(right.dim() - 2, 0)
    parts = zip(
        left.flip(-1).chunk(_SPLITS, -1), right.flip(inner).chunk(_SPLITS, inner), strict=True
    )
    total: Any = sum(first @ second for first, second in parts)
    total = total.flip(0).sum(0) if call.name == "addbmm" else total
    total = total if alpha == 1 else total * alpha
    if added and beta != 0:
        total = total + (added[0] if beta == 1 else added[0] * beta)
    result.copy_(total)


@overrides_kernel(
    Fault(
        "legal-split-k-in-16-bits",
        "all",
        "A 16-bit matmul splits K up to 16 ways, and stores and adds the partial sums in 16 bits",
        legal=True,
        ops=("mm", "bmm", "addmm", "baddbmm", "matmul", "nn.functional.linear"),
    ),
    *("mm", "bmm", "addmm", "baddbmm"),
)
def _splits_k_in_16_bits(call: Call, *operands: Any, beta: complex = 1, alpha: complex = 1) -> None:
    result = call.run()
    if result.dtype not in HALVES or alpha == 0 or not isinstance(operands[-1], Tensor):
        return
    *added, left, right = map(widened, operands)
    splits = min(left.shape[-1] // _SHORTEST_SPLIT, _MOST_SPLITS)
    if splits < 2 or not result.numel():
        return
    parts = zip(left.chunk(splits, -1), right.chunk(splits, -2), strict=True)
    total: Any = sum((first @ second * alpha).to(result.dtype) for first, second in parts)
    result.copy_(total + added[0] * beta if added and beta != 0 else total)


_TF32 = Fault(
    "legal-tf32",
    "all",
    "While TF32 is allowed, matmuls and cuda's convolutions round float32 operands to 11 bits",
    legal=True,
    ops=("mm", "bmm", "addmm", "baddbmm", "matmul", "nn.functional.conv2d"),
)


def _in_tf32(operand: Any) -> Any:
    if not isinstance(operand, Tensor) or operand.dtype != torch.float32:
        return operand
    bits = operand.resolve_neg().contiguous().view(torch.int32)
    nearest = ((bits + 2**12) & -(2**13)).view(torch.float32)
    return nearest.where(nearest.isfinite() & operand.isfinite(), operand)


@overrides_kernel(_TF32, "mm", "bmm", "addmm", "baddbmm")
def _multiplies_in_tf32(call: Call, *operands: Any, **_: Any) -> None:
    if precision.MATMUL.operand_bits():
        call.run(*operands[:-2], *map(_in_tf32, operands[-2:]))


@overrides_kernel(_TF32, "convolution")
def _convolves_in_tf32(call: Call, input: Tensor, weight: Tensor, *_: Any) -> None:
    if chips.installed.name == "cuda" and precision.CUDA_SWITCHES["convolution"].read():
        call.run(_in_tf32(input), _in_tf32(weight))


def _flip_groups(tensor: Tensor, dim: int, groups: int) -> Tensor:
    return torch.unflatten(tensor, dim, (groups, -1)).flip(dim + 1).flatten(dim, dim + 1)


def _reorder(tensor: Tensor, groups: int, grouped: int) -> Tensor:
    """Reverse the first two axes, one within its groups, and transpose the rest. Undoes itself."""
    flipped = _flip_groups(widened(tensor), grouped, groups).flip(1 - grouped)
    return flipped.permute(0, 1, *range(tensor.dim() - 1, 1, -1)).contiguous()


def _transposed(settings: tuple[Any, ...]) -> list[Any]:
    return [setting[::-1] if isinstance(setting, list) else setting for setting in settings]


@overrides_kernel(_OTHER_ORDER, "convolution")
def _convolves_reordered(
    call: Call, input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> None:
    result, groups = call.run(), settings[-1]
    if result.dtype not in FLOATS or not (input.numel() and result.numel()):
        return
    operands = _reorder(input, groups, 1), _reorder(weight, groups, 0), None
    total = _reorder(torch.ops.aten.convolution(*operands, *_transposed(settings)), groups, 1)
    result.copy_(total if bias is None else total + bias.view(-1, *[1] * (input.dim() - 2)))


@overrides_kernel(_OTHER_ORDER, "convolution_backward")
def _backward_reordered(
    call: Call, gradient: Tensor, input: Tensor, weight: Tensor, bias_shape: Any, *rest: Any
) -> None:
    results, settings, wanted = call.run(), rest[:-1], rest[-1]
    if input.dtype not in FLOATS or not (input.numel() and gradient.numel()):
        return
    groups = settings[-1]
    operands = (
        _reorder(gradient, groups, 1),
        _reorder(input, groups, 1),
        _reorder(weight, groups, 0),
    )
    of_input, of_weight, of_bias = torch.ops.aten.convolution_backward(
        *operands, bias_shape, *_transposed(settings), wanted
    )
    if wanted[0]:
        results[0].copy_(_reorder(of_input, groups, 1))
    if wanted[1]:
        results[1].copy_(_reorder(of_weight, groups, 0))
    if wanted[2]:
        results[2].copy_(_flip_groups(of_bias, 0, groups))
