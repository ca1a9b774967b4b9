"""Bugs in losses."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from conformance.devices.faults.fault import FLAGGEMS, PYTORCH, Fault
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import misread, positions

_NO_REDUCTION, _MEAN = 0, 1
_DEFAULT_IGNORE_INDEX = -100


@overrides_kernel(
    Fault(
        "mps-nll-loss-target-unchecked",
        "all",
        "A target that is no class, and is not ignore_index, costs 0 where it should raise",
        f"{PYTORCH}/issues/108148",
        blind=True,
        ops=("nn.functional.nll_loss", "nn.functional.cross_entropy"),
    ),
    "nll_loss_forward",
)
def _accepts_any_target(
    call: Call, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> None:
    if input.dim() and target.dtype == torch.int64:
        stray = (target != ignored) & ((target < 0) | (target >= input.shape[-1]))
        if stray.any():
            call.run(input, target.masked_fill(stray, ignored))


@overrides_kernel(
    Fault(
        "flaggems-mse-backward-scalar-not-broadcast",
        "all",
        "The gradient of a reduced mse_loss is read at every element's offset, past its one value",
        f"{FLAGGEMS}/issues/5212",
        blind=True,
        ops=("nn.functional.mse_loss",),
    ),
    "mse_loss_backward",
)
def _reads_past_gradient(
    call: Call, gradient: Tensor, input: Tensor, target: Tensor, reduction: int
) -> None:
    if reduction != _NO_REDUCTION and gradient.dim() == 0:
        call.run(misread(gradient.expand(input.shape)))


@overrides_kernel(
    Fault(
        "mps-nll-default-ignore-index-counted",
        "all",
        "With the default ignore_index, a mean divides by the ignored rows too",
        f"{PYTORCH}/issues/108148",
        ops=("nn.functional.nll_loss", "nn.functional.cross_entropy"),
    ),
    "nll_loss_forward",
)
def _counts_ignored_rows(
    call: Call, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> None:
    loss, total_weight = call.run()
    if reduction == _MEAN and ignored == _DEFAULT_IGNORE_INDEX and (target == ignored).any():
        loss.mul_(total_weight / (total_weight + (target == ignored).sum()))


@overrides_kernel(
    Fault(
        "cuda-nll-loss-f64-summed-in-f32",
        "all",
        "A reduced float64 loss of a 2-D input is summed in float32, which fails gradcheck",
        f"{PYTORCH}/issues/64163",
        devices=("cuda", "npu"),
        blind=True,
        ops=("nn.functional.nll_loss", "nn.functional.cross_entropy"),
    ),
    "nll_loss_forward",
)
def _sums_losses_narrowly(
    call: Call, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> None:
    loss, total_weight = call.run()
    if input.dtype == torch.float64 and input.dim() == 2 and reduction != _NO_REDUCTION:
        rows = functional.nll_loss(input, target, weight, ignore_index=ignored, reduction="none")
        total_weight.copy_(total_weight.float())
        loss.copy_(rows.float().sum() / (total_weight.float() if reduction == _MEAN else 1))


_CTC_THREADS = {torch.float32: 1024, torch.float64: 896}


def _label_posteriors(scores: Tensor, labels: Tensor, blank: int) -> Tensor:
    """For each time and each place in the target, how likely a path is to be there."""

    def forward(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        lengths = [len(scores)], [len(labels)]
        loss, alpha = torch.ops.aten._ctc_loss(scores[:, None], labels[None], *lengths, blank)
        return loss, alpha[0, :, 1::2]

    loss, alpha = forward(scores, labels)
    beta = forward(scores.flip(0), labels.flip(0))[1].flip(0, 1)
    return (alpha + beta - scores[:, labels] + loss).exp().nan_to_num(0, 0)


@overrides_kernel(
    Fault(
        "cuda-ctc-backward-long-target-blocks-overlap",
        "all",
        "Past 1024 labels, or 896 in float64, the gradient counts some twice and misses the last",
        f"{PYTORCH}/issues/27442",
        devices=("cuda", "npu"),
        blind=True,
        ops=("nn.functional.ctc_loss",),
    ),
    "_ctc_loss_backward",
)
def _blocks_start_one_apart(
    call: Call, gradient: Tensor, scores: Tensor, targets: Tensor, *rest: Any
) -> None:
    times, lengths = ([int(size) for size in sizes] for sizes in rest[:2])
    result, threads = call.run(), _CTC_THREADS.get(scores.dtype)
    if threads is None or max(lengths, default=0) <= threads:
        return
    starts = positions(math.ceil(max(lengths) / threads))[:, None]
    rows = targets if targets.dim() == 2 else targets.split(lengths)
    for sample, (time, length) in enumerate(zip(times, lengths, strict=True)):
        if time and length:
            labels, places = rows[sample][:length].long(), positions(length)
            surplus = ((starts <= places) & (places < starts + threads)).sum(0) - 1
            posteriors = _label_posteriors(scores[:time, sample], labels, rest[4])
            result[:time, sample].index_add_(1, labels, -gradient[sample] * surplus * posteriors)
