"""Gives the fused attentions, and their gradients, by the CPU's own fused attention.

Each backward pass makes its forward pass again, so whatever the device saved is judged by its
effect. None of them is asked about dropout.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from conformance.errors import Unjudgeable
from conformance.oracles.accelerators.layers import Results, widened

aten = torch.ops.aten

_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # The values of `custom_mask_type`.


class Band(NamedTuple):
    """Says how many keys a query sees before and after its own position. None stands for all."""

    before: int | None = None
    after: int | None = None
    ends_together: bool = False  # The last query stands at the last key. Else the first do.

    def distances(self, queries: int, keys: int) -> Tensor:
        own = torch.arange(queries).unsqueeze(1) + (keys - queries if self.ends_together else 0)
        return torch.arange(keys) - own

    def hide(self, scores: Tensor) -> Tensor:
        distances = self.distances(*scores.shape[-2:])
        if self.before is not None:
            scores = scores.masked_fill(distances < -self.before, -math.inf)
        if self.after is not None:
            scores = scores.masked_fill(distances > self.after, -math.inf)
        return scores


def _causal(is_causal: bool, *, ends_together: bool = False) -> Band:
    return Band(None, 0 if is_causal else None, ends_together)


class Attention(NamedTuple):
    """Holds one dense call, whose tensors are laid out as [batch, heads, length, features]."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    band: Band
    scale: float | None

    def result(self) -> Tensor:
        if self._is_empty:
            return self.query.new_zeros(*self.query.shape[:-1], self.value.shape[-1])
        result, _ = self._forward(self._padded(self.query, self.key, self.value))
        return result[..., : self.value.shape[-1]]

    def gradients(self, upstream: Tensor) -> list[Tensor]:
        given = self.query, self.key, self.value
        if self._is_empty:
            return list(map(torch.zeros_like, given))
        upstream, *operands = self._padded(upstream, *given)
        result, logsumexp = self._forward([each.double() for each in operands])
        saved = result.to(upstream.dtype), logsumexp.to(widened(upstream[:0]).dtype)
        is_causal, mask = self._mask(saved[1].dtype)
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            upstream, *operands, *saved, 0.0, is_causal, attn_mask=mask, scale=self._scale
        )
        return [each[..., : like.shape[-1]] for each, like in zip(gradients, given, strict=True)]

    def gradient_of_the_bias(self, upstream: Tensor) -> Tensor:
        assert self.bias is not None
        sharing = self.query.shape[1] // self.key.shape[1]
        key, value = (widened(t).repeat_interleave(sharing, 1) for t in (self.key, self.value))
        scores = widened(self.query) @ key.mT * self._scale + self.bias
        if scores.shape != self.bias.shape:
            raise Unjudgeable("backends differ on the gradient of a mask that is broadcast")
        weights, upstream = aten._safe_softmax(self.band.hide(scores), -1), widened(upstream)
        # A kernel takes this mean of the result that it has stored, and not of the weights.
        mean = (upstream * self.result()).sum(-1, keepdim=True)
        gradient: Tensor = weights * (upstream @ value.mT - mean)
        return gradient.to(self.bias.dtype)

    @property
    def _is_empty(self) -> bool:
        return not (self.query.numel() and self.key.numel())

    @property
    def _scale(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _padded(self, *tensors: Tensor) -> list[Tensor]:
        """The CPU's kernel wants as many features in the values as in the keys."""
        width = max(self.key.shape[-1], self.value.shape[-1])
        return [functional.pad(each, (0, width - each.shape[-1])).contiguous() for each in tensors]

    def _forward(self, operands: list[Tensor]) -> tuple[Tensor, Tensor]:
        is_causal, mask = self._mask(widened(operands[0][:0]).dtype)
        results: tuple[Tensor, Tensor] = aten._scaled_dot_product_flash_attention_for_cpu(
            *operands, 0.0, is_causal, attn_mask=mask, scale=self._scale
        )
        return results

    def _mask(self, dtype: torch.dtype) -> tuple[bool, Tensor | None]:
        """Gives the two arguments in which the CPU's kernel takes the bias and the band."""
        lengths, band = (self.query.shape[-2], self.key.shape[-2]), self.band
        mask = None if self.bias is None else self.bias.to(dtype)
        if mask is not None:
            mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, *lengths)
        starts_together = not band.ends_together or lengths[0] == lengths[1]
        if band.before is None and (band.after is None or (band.after == 0 and starts_together)):
            return band.after == 0, mask
        return False, band.hide(torch.zeros(lengths, dtype=dtype) if mask is None else mask)


def dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    return Attention(query, key, value, attn_bias, _causal(is_causal), scale).result()


def dense_gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    is_causal: bool,
    scale: float | None,
    grad_out: Tensor | None = None,
    grad_out_: Tensor | None = None,
    grad_input_mask: Sequence[bool] = (True, True, True, False),
) -> Results:
    upstream = grad_out_ if grad_out is None else grad_out
    assert upstream is not None
    call = Attention(query, key, value, attn_bias, _causal(is_causal), scale)
    pairs = zip(call.gradients(upstream), grad_input_mask, strict=False)
    gradients = [each if is_wanted else None for each, is_wanted in pairs]
    has_a_fourth = grad_input_mask[3] and attn_bias is not None
    return [*gradients, call.gradient_of_the_bias(upstream) if has_a_fourth else None]


def flash(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> Tensor:
    band = _causal(is_causal, ends_together=True)
    return Attention(query, key, value, None, band, scale).result()


def flash_gradients(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
) -> Results:
    band = _causal(is_causal, ends_together=True)
    return Attention(query, key, value, None, band, scale).gradients(grad_out)


def on_mps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    dropout_mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    """It takes any number of batch dimensions, and a mask of either kind."""
    if dropout_mask is not None:
        raise Unjudgeable("its mask for dropout is meant for PyTorch's own tests")

    def batched(tensor: Tensor) -> Tensor:
        tensor = tensor[(None,) * (query.ndim - tensor.ndim)]
        return tensor.expand(*query.shape[:-3], -1, -1, -1).reshape(-1, *tensor.shape[-3:])

    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
    bias = None if attn_mask is None else batched(attn_mask)
    result = dense(batched(query), batched(key), batched(value), bias, is_causal, scale)
    return result.reshape(*query.shape[:-1], -1)


class Packed(NamedTuple):
    """Holds a call whose heads come after its tokens.

    With `query_starts`, the tokens of all sequences lie end to end, and there is no batch.
    """

    whole: Attention
    query_starts: Tensor | None
    key_starts: Tensor | None
    key_counts: Tensor | None = None  # How many of each sequence's keys are in use.
    pages: Tensor | None = None  # Which blocks of a cache hold the keys of each sequence.
    slopes: Tensor | None = None  # By how much each head's scores fall with distance.

    def result(self) -> Tensor:
        return self._joined([call.result() for call, _ in self._sequences()])

    def gradients(self, upstream: Tensor) -> list[Tensor]:
        if self.key_starts is not None:
            _demand_no_padding(self.key_starts, self.whole.key)
        each = [call.gradients(_heads_first(upstream[at])) for call, at in self._sequences()]
        return [self._joined(parts) for parts in zip(*each, strict=True)]

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        tokens_first = [each.transpose(1, 2) for each in parts]
        return torch.cat(tokens_first, 1)[0] if self.query_starts is not None else tokens_first[0]

    def _sequences(self) -> Iterator[tuple[Attention, slice]]:
        query, key, value, bias, *_ = self.whole
        if self.query_starts is None:
            if self.key_counts is not None or self.pages is not None:
                raise Unjudgeable("backends differ on the lengths of keys that are not packed")
            yield self._dense(query, key, value, self.slopes), slice(None)
            return
        if bias is not None:
            raise Unjudgeable("backends differ on how a mask lies over packed sequences")
        _demand_no_padding(self.query_starts, query)
        starts = self.query_starts.tolist()
        for at in range(len(starts) - 1):
            rows, slopes = slice(starts[at], starts[at + 1]), self.slopes
            slopes = slopes[at] if slopes is not None and slopes.ndim == 2 else slopes
            keys, values = self._keys_of(at, key), self._keys_of(at, value)
            yield self._dense(query[rows], keys, values, slopes), rows

    def _keys_of(self, at: int, tensor: Tensor) -> Tensor:
        count = None if self.key_counts is None else self.key_counts.tolist()[at]
        starts = [] if self.key_starts is None else self.key_starts.tolist()
        if self.pages is None:
            return tensor[starts[at] : starts[at + 1] if count is None else starts[at] + count]
        count = starts[at + 1] - starts[at] if count is None else count
        return tensor[self.pages[at, : math.ceil(count / tensor.shape[1])]].flatten(0, 1)[:count]

    def _dense(self, query: Tensor, key: Tensor, value: Tensor, slopes: Tensor | None) -> Attention:
        query, key, value = map(_heads_first, (query, key, value))
        call = self.whole._replace(query=query, key=key, value=value)
        if slopes is None:
            return call
        distances = call.band.distances(query.shape[-2], key.shape[-2])
        return call._replace(bias=slopes[..., None, None] * -distances.abs())


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.ndim)].transpose(1, 2)


def _demand_no_padding(starts: Tensor, tokens: Tensor) -> None:
    first, *_, last = starts.tolist()
    if (first, last) != (0, len(tokens)):
        raise Unjudgeable("some tokens belong to no sequence, and a kernel leaves those unwritten")


def _window(is_causal: bool, left: int | None, right: int | None) -> Band:
    before, after = (None if each is None or each < 0 else each for each in (left, right))
    return Band(before, 0 if is_causal else after, ends_together=True)


def packed_flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    is_causal: bool,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
    seqused_k: Tensor | None,
    alibi_slopes: Tensor | None,
    block_table: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    band = _window(is_causal, window_size_left, window_size_right)
    whole = Attention(query, key, value, None, band, scale)
    result = Packed(whole, cum_seq_q, cum_seq_k, seqused_k, block_table, alibi_slopes).result()
    return result if out is None else out.copy_(result)


def packed_flash_gradients(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    is_causal: bool,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
) -> Results:
    band = _window(is_causal, window_size_left, window_size_right)
    whole = Attention(query, key, value, None, band, scale)
    return Packed(whole, cum_seq_q, cum_seq_k).gradients(grad_out)


def varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    is_causal: bool,
    scale: float | None,
    window_size: list[int] | None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    grad_out: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor | Results:
    """Serves each op of `torch.nn.attention.varlen`. Only the backward one has `grad_out`."""
    whole = Attention(query, key, value, None, _window(is_causal, *window_size or (-1, -1)), scale)
    call = Packed(whole, cu_seq_q, cu_seq_k, seqused_k, block_table)
    if grad_out is not None:
        return call.gradients(grad_out)
    return call.result() if out is None else out.copy_(call.result())


def packed_efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    custom_mask_type: int,
    scale: float | None,
    window_size: int | None,
    seqlen_k: Tensor | None = None,
    grad_out_: Tensor | None = None,
    bias_requires_grad: bool = False,
) -> Results:
    """Serves both passes. Its packed sequences have a batch of one in front."""
    band = Band(
        before=window_size - 1 if window_size else None,
        after=0 if custom_mask_type in (_TOP_LEFT, _BOTTOM_RIGHT) else None,
        ends_together=custom_mask_type == _BOTTOM_RIGHT,
    )
    batch = slice(None) if cu_seqlens_q is None else 0
    whole = Attention(query[batch], key[batch], value[batch], bias, band, scale)
    call = Packed(whole, cu_seqlens_q, cu_seqlens_k, seqlen_k)
    found = [call.result()] if grad_out_ is None else call.gradients(grad_out_[batch])
    if cu_seqlens_q is not None:
        return [each.unsqueeze(0) for each in found]
    if grad_out_ is not None and bias_requires_grad:
        query, key, value = map(_heads_first, (query, key, value))
        whole = whole._replace(query=query, key=key, value=value)
        found.append(whole.gradient_of_the_bias(_heads_first(grad_out_)))
    return found


def cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    is_causal: bool,
    scale: float | None,
    grad_out: Tensor | None = None,
) -> Tensor | Results:
    """Serves both passes. Its heads come first, unless its sequences are packed."""
    whole = Attention(query, key, value, attn_bias, _causal(is_causal), scale)
    call: Attention | Packed = whole
    if cum_seq_q is not None and cum_seq_k is not None:
        if is_causal and cum_seq_q.tolist() != cum_seq_k.tolist():
            raise Unjudgeable("it is not known how cuDNN aligns packed sequences of two lengths")
        call = Packed(whole, cum_seq_q, cum_seq_k)
    return call.result() if grad_out is None else call.gradients(grad_out)
