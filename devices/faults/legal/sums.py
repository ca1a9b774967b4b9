"""A correct device that adds up sums, means and scans in another order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.devices.emulation.dtypes import Array
from conformance.devices.faults.fault import Fault
from conformance.devices.faults.tools import writes
from conformance.devices.faults.tools.kernels import Call, overrides_kernel
from conformance.devices.faults.tools.tensors import INEXACT, widened

_SHARE = 4096  # No device adds more terms than about this one by one.

_OTHER_ORDER = Fault(
    "legal-sums-in-another-order",
    "all",
    "Sums run one by one from the end, and scans by doubling, in float32 for 16-bit floats",
    legal=True,
    ops=("sum", "mean", "nansum", "prod", "cumsum", "cumprod", "scatter_add", "index_add"),
)


def _terms(input: Tensor, result: Tensor) -> Tensor | None:
    """The input as the op combines it, if the order can matter."""
    drops_imaginary = input.is_complex() and not result.is_complex()
    if result.dtype not in INEXACT or input.numel() < 2 or drops_imaginary:
        return None
    return widened(input.to(result.dtype))


@overrides_kernel(_OTHER_ORDER, "sum", "nansum", "mean", "prod")
def _reduces_backwards(call: Call, input: Tensor, dims: Any = None, *_: Any, **__: Any) -> None:
    result = call.run()
    if (terms := _terms(input, result)) is None:
        return
    if call.name == "nansum":
        terms = terms.masked_fill(terms.isnan(), 0)
    dims = [dims] if isinstance(dims, int) else list(dims or range(input.dim()))
    rows = terms.movedim(dims, list(range(len(dims)))).reshape(-1, result.numel())
    with np.errstate(all="ignore"):
        total = _fold(np.multiply if call.name == "prod" else np.add, rows.numpy()[::-1])
    totals = torch.from_numpy(total).view(result.shape)
    result.copy_(totals / len(rows) if call.name == "mean" else totals)


def _fold(combine: np.ufunc, rows: Array) -> Array:
    if len(rows) > _SHARE:
        shares = [_fold(combine, rows[at : at + _SHARE]) for at in range(0, len(rows), _SHARE)]
        return _fold(combine, np.stack(shares))
    total = combine.accumulate(rows)[-1]  # `reduce` would add pairwise.
    return np.array(total + 0 if combine is np.add else total)  # A sum starts from +0.


@overrides_kernel(_OTHER_ORDER, "cumsum", "cumprod", "_logcumsumexp")
def _scans_by_doubling(call: Call, input: Tensor, dim: int, **_: Any) -> None:
    result = call.run()
    terms = _terms(input, result)
    if terms is None or (call.name == "_logcumsumexp" and terms.is_complex()):
        return
    combine: Any = {"cumsum": torch.add, "cumprod": torch.mul}.get(call.name, torch.logaddexp)
    totals = terms.movedim(dim, 0).clone()
    for level in range((len(totals) - 1).bit_length()):
        reach = 2**level
        totals[reach:] = combine(totals[:-reach], totals[reach:])
    result.copy_((totals + 0 if call.name == "cumsum" else totals).movedim(0, dim))


@overrides_kernel(_OTHER_ORDER, "scatter_add", "index_add", "_index_put_impl", "put")
def _scatters_backwards(call: Call, input: Tensor, *args: Any, alpha: complex = 1) -> None:
    result = call.run()
    is_float = result.dtype in INEXACT
    if is_float and writes.accumulates(call.name, input, *args) and writes.can_reorder(result):
        places, values = writes.flatten(call.name, input, *args)
        values = widened(values) if alpha == 1 else widened(values) * alpha
        totals = widened(input).flatten().numpy().copy()
        with np.errstate(all="ignore"):
            np.add.at(totals, places.numpy()[::-1], values.numpy()[::-1])
        result.copy_(torch.from_numpy(totals).view(result.shape))
