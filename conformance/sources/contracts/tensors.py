"""Makes the tensors that several contracts have, each as a view of a larger buffer."""

import math

import torch

from conformance.program.data import Shape, TensorSpec, View
from conformance.sources.contracts.contract import choice, count
from conformance.variations.layouts import decoys

_ALIGNMENT = 256  # Elements. An offset of so many keeps any alignment that a kernel may ask for.
_GAP = 64  # Elements between rows, which keep the alignment of a vector.

TOKENS = count(
    "the batch has {} tokens", 1, 2, 3, 7, 16, 17, 33, 64, 65, 128, 257, large=(4100, 66000)
)
ROWS = choice("dense", {"sliced": "the rows of a tensor are slices of a wider one"})
PADDED = choice(False, {True: "a padded token holds NaN"})


def uniform(*shape: int, low: float = -1, high: float = 1) -> torch.Tensor:
    return torch.empty(shape).uniform_(low, high)


def whole_number(low: int, high: int) -> int:
    """Draws one from `low` to `high`, both included."""
    return int(torch.randint(low, high + 1, ()))


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def margin_for(strides: Shape) -> int:
    """Leaves room for a whole row, so that an index of -1 stays inside the buffer."""
    return -(-max(strides) // _ALIGNMENT) * _ALIGNMENT


def in_buffer(values: torch.Tensor, buffer: torch.Tensor, view: View) -> TensorSpec:
    buffer.as_strided(*view).copy_(values)
    return TensorSpec(values, buffer, view)


def placed(values: torch.Tensor, rows: str = "dense", *, is_writable: bool = False) -> TensorSpec:
    """Puts a tensor between margins, where a stray read or write shows.

    Around an input that is only read they hold NaN. A kernel that runs past the end of one that it
    may write would put NaN back, so there they hold numbers. Around indices they hold valid ones.
    """
    shape = tuple(values.shape)
    strides = dense_strides(shape)
    if rows == "sliced":  # Each width gets another stride, so that no tensor can use its twin's.
        strides = (2 * strides[0] + _GAP, *strides[1:])
    view = View(shape, strides, margin_for(strides))
    length = view.span + view.offset
    if is_writable:
        return in_buffer(values, decoys(length, values.dtype), view)
    fill = math.nan if values.is_floating_point() else 0
    return in_buffer(values, torch.full((length,), fill, dtype=values.dtype), view)


def with_padding(x: torch.Tensor, padded: bool) -> torch.Tensor:
    """Makes the last token a padded one, if there is another."""
    if padded and len(x) > 1:
        x[-1] = math.nan
    return x


def with_spikes(x: torch.Tensor, height: float) -> torch.Tensor:
    """Gives each run along the last dimension one element that outweighs the rest, often its last.

    A kernel that leaves that element out of a sum or a maximum is then far off.
    """
    shape, length = (*x.shape[:-1], 1), x.shape[-1]
    at = torch.randint(length, shape).where(torch.rand(shape) < 0.6, length - 1)
    return x.scatter(-1, at, height * uniform(*shape, low=0.5) * uniform(*shape).sign())
