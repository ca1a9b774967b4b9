"""Imitates CUDA's flash and memory-efficient attention, and the rule that chooses between them.

Each works in float32, and saves the log of each row's sum of exponentials. The backward pass
rebuilds the probabilities from that, and reads the output that the forward pass rounded.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.devices import torch_private
from conformance.devices.emulation import cards, memory, rng

aten = torch.ops.aten

_HALVES = torch.float16, torch.bfloat16
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT = 16  # Bytes. Each head of a fused kernel fills a whole number of these.
_ROWS_OF_A_BLOCK = 32  # Efficient attention pads what it saves to a whole number of these.


def route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Stands for `scaled_dot_product_attention`. What no fused kernel takes is made of parts."""
    tensors = query, key, value
    if _can_be_fused(*tensors) and 0 <= dropout_p < 1:
        has_own_heads = query.shape[1] == key.shape[1]
        shares_heads = enable_gqa and query.shape[1] % key.shape[1] == 0
        if (
            attn_mask is None
            and (has_own_heads or shares_heads)
            and _suits_flash(*tensors, is_causal)
        ):
            flash_op = aten._scaled_dot_product_flash_attention
            return flash_op(*tensors, dropout_p, is_causal, scale=scale)[0]
        shape = (*query.shape[:3], key.shape[2])
        takes_the_mask = attn_mask is None or (not is_causal and _fits(attn_mask, query, shape))
        if has_own_heads and takes_the_mask and torch.backends.cuda.mem_efficient_sdp_enabled():
            bias = None if attn_mask is None else _as_a_bias(attn_mask, query.dtype).expand(shape)
            is_training = any(t.requires_grad for t in torch_private.tensors_in([*tensors, bias]))
            saves = is_training and torch.is_grad_enabled()
            efficient_op = aten._scaled_dot_product_efficient_attention
            return efficient_op(*tensors, bias, saves, dropout_p, is_causal, scale=scale)[0]
    return torch_private.run_composite_kernel(
        aten.scaled_dot_product_attention.default,
        *(*tensors, attn_mask, dropout_p, is_causal),
        scale=scale,
        enable_gqa=enable_gqa,
    )


def _can_be_fused(query: Tensor, key: Tensor, value: Tensor) -> bool:
    def is_usable(each: Tensor) -> bool:
        is_alike = (each.dim(), each.dtype, each.device) == (4, query.dtype, query.device)
        is_aligned = is_alike and each.shape[3] * each.itemsize % _ALIGNMENT == 0
        return is_aligned and each.numel() > 0 and each.stride(3) == 1

    return (
        query.dtype in (*_HALVES, torch.float32)
        and all(map(is_usable, (query, key, value)))
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
    )


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    return (
        torch.backends.cuda.flash_sdp_enabled()
        and query.dtype in _HALVES
        and query.shape[3] == value.shape[3] <= _WIDEST_FLASH_HEAD
        and not (is_causal and query.shape[2] != key.shape[2])
    )


def _fits(mask: Tensor, query: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    return (
        mask.device == query.device
        and mask.dtype in (torch.bool, query.dtype)
        and mask.dim() in (2, 4)
        and all(size in (1, whole) for size, whole in sizes)
    )


def _as_a_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)


def _read(tensor: Tensor) -> Tensor:
    return memory.on_host(tensor).float()


@dataclass
class _Attention:
    """Holds one call's arguments on the card, and does its arithmetic on the host."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    seed: int
    diagonal: int | None  # The last one that a causal mask lets through.
    scale: float | None

    def __post_init__(self) -> None:
        tensors = torch_private.tensors_in([self.query, self.key, self.value, self.bias])
        self.card = cards.common("attention", *tensors)
        self.factor = self.query.shape[3] ** -0.5 if self.scale is None else self.scale
        self.group = self.query.shape[1] // self.key.shape[1]

    def forward(self) -> tuple[Tensor, Tensor]:
        """Gives the output on the card, and the logs of the sums on the host."""
        scores = self._scores()
        largest = scores.amax(-1, keepdim=True)
        sees_nothing = largest == -math.inf  # Such a row gives zeros.
        largest = largest.masked_fill(sees_nothing, 0)
        weights = (scores - largest).exp()
        sums = weights.sum(-1, keepdim=True).masked_fill(sees_nothing, 1)
        output = self._dropped(weights / sums) @ self._for_each_head(self.value)
        return self._by_position(output), (largest + sums.log()).squeeze(-1)

    def backward(self, gradient: Tensor, output: Tensor, logsumexp: Tensor) -> list[Tensor]:
        """Gives the gradients of the query, the key, the value and the bias."""
        upstream, saved = _read(gradient), _read(logsumexp)[..., : self.query.shape[2], None]
        probabilities = (self._scores() - saved).exp()
        of_value = self._dropped(probabilities).mT @ upstream
        of_probabilities = self._dropped(upstream @ self._for_each_head(self.value).mT)
        of_scores = probabilities * (of_probabilities - (upstream * _read(output)).sum(-1, True))
        of_query = of_scores @ self._for_each_head(self.key) * self.factor
        of_key = of_scores.mT @ _read(self.query) * self.factor
        shared = (torch.unflatten(each, 1, (-1, self.group)).sum(2) for each in (of_key, of_value))
        of_bias = self.stored(of_scores.to(self.query.dtype))
        return [*map(self._by_position, (of_query, *shared)), of_bias]

    def stored(self, values: Tensor) -> Tensor:
        return memory.store(memory.read(values), self.card)

    def _by_position(self, values: Tensor) -> Tensor:
        """Stores a result with all heads of one position side by side, as the kernels do."""
        layout = torch.empty_permuted(
            values.shape, (0, 2, 1, 3), dtype=self.query.dtype, device="cpu"
        )
        result = memory.adopt(layout, self.card)
        memory.on_host(result).copy_(values)
        return result

    def _for_each_head(self, shared: Tensor) -> Tensor:
        return _read(shared).repeat_interleave(self.group, 1)

    def _scores(self) -> Tensor:
        scores = _read(self.query) @ self._for_each_head(self.key).mT * self.factor
        if self.bias is not None:
            scores += _read(self.bias)
        if self.diagonal is None:
            return scores
        is_hidden = torch.ones_like(scores, dtype=torch.bool).triu(self.diagonal + 1)
        return scores.masked_fill(is_hidden, -math.inf)

    def _dropped(self, values: Tensor) -> Tensor:
        """Both passes draw the same mask, from the seed."""
        if not self.dropout:
            return values
        generator = torch.Generator().manual_seed(self.seed)
        draws = torch.rand(values.shape, generator=generator, dtype=torch.float32, device="cpu")
        return values * (draws >= self.dropout) / (1 - self.dropout)


def _new_seed(query: Tensor, dropout: float) -> int:
    generator = rng.generators[query.device.index]
    return int(torch.randint(2**62, (), generator=generator, device="cpu")) if dropout else 0


def _flash_diagonal(query: Tensor, key: Tensor, is_causal: bool) -> int | None:
    """Its causal mask ends in the bottom right corner, unlike that of the other kernels."""
    return key.shape[2] - query.shape[2] if is_causal else None


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if query.dtype not in _HALVES or return_debug_mask:
        raise RuntimeError("flash attention takes only 16-bit floats, and has no debug mask")
    seed, diagonal = _new_seed(query, dropout_p), _flash_diagonal(query, key, is_causal)
    call = _Attention(query, key, value, None, dropout_p, seed, diagonal, scale)
    output, logsumexp = call.forward()
    state = call.stored(torch.tensor([seed, 0], dtype=torch.uint64, device="cpu"))
    unused = memory.allocate([], torch.uint64, call.card)
    no_mask = memory.allocate([0], query.dtype, call.card)
    lengths = None, None, query.shape[2], key.shape[2]
    return output, call.stored(logsumexp), *lengths, state, unused, no_mask


def flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    *_, dropout_p, is_causal, state, _ = rest
    seed = int(memory.read(state)[0]) if dropout_p else 0
    diagonal = _flash_diagonal(query, key, is_causal)
    call = _Attention(query, key, value, None, dropout_p, seed, diagonal, scale)
    return tuple(call.backward(gradient, output, logsumexp)[:3])


def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    saves: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    seed, diagonal = _new_seed(query, dropout_p), 0 if is_causal else None
    call = _Attention(query, key, value, bias, dropout_p, seed, diagonal, scale)
    output, logsumexp = call.forward()
    padding = 0, -query.shape[2] % _ROWS_OF_A_BLOCK
    padded = torch.nn.functional.pad(logsumexp, padding, value=math.inf)
    seed_and_offset = (torch.tensor(each, device="cpu") for each in (seed, 0))  # On the host.
    return output, call.stored(padded if saves else padded[..., :0]), *seed_and_offset


def efficient_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    call = _Attention(
        query, key, value, bias, dropout_p, int(seed), 0 if is_causal else None, scale
    )
    *gradients, of_bias = call.backward(gradient, output, logsumexp)
    return *gradients, of_bias if wanted[3] else None
