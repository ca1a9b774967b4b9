"""Correct kernels for each contract, in plain torch, which round and add in different ways.

`USUAL` holds one for each contract that computes in float32. `VARIANTS` holds others, which round
wherever a correct kernel may. None shares code with an oracle.
"""

import math

import torch
from torch.nn import functional

INF = math.inf


def each_sequence(attend):
    """Makes paged attention of a function of one sequence, whose tensors have their heads first."""

    def paged_attention(
        query, key_cache, value_cache, block_table, seq_lens, query_start, scale,
        window=None, softcap=None, sinks=None,
    ):  # fmt: skip
        result, starts = query.new_empty(query.shape), query_start.tolist()
        group = query.shape[1] // key_cache.shape[2]
        for at, length in enumerate(seq_lens.tolist()):
            rows = slice(starts[at], starts[at + 1])
            if rows.start == rows.stop:
                continue
            blocks = block_table[at, : -(-length // key_cache.shape[1])].long()
            k, v = (
                cache[blocks].flatten(0, 1)[:length].repeat_interleave(group, 1).transpose(0, 1)
                for cache in (key_cache, value_cache)
            )
            keys = torch.arange(length, device=query.device)
            own = keys[length - (rows.stop - rows.start) :, None]
            hidden = (keys > own) | (keys <= own - (window or length))
            q = query[rows].transpose(0, 1)
            sink = torch.full((len(q),), -INF, device=q.device) if sinks is None else sinks
            sink = sink[:, None, None].expand(-1, q.shape[1], 1)
            result[rows] = attend(q, k, v, hidden, scale, softcap, sink).transpose(0, 1)
        return result

    return paged_attention


def capped(scores, softcap):
    return softcap * torch.tanh(scores / softcap) if softcap else scores


def product(a, b):
    """Adds in float32 and rounds once, as a 16-bit product on a card does."""
    return (a.float() @ b.float()).to(a.dtype)


def in_float32(q, k, v, hidden, scale, softcap, sink):
    scores = capped(q.float() @ k.float().mT * scale, softcap).masked_fill(hidden, -INF)
    return (torch.cat([scores, sink], -1).softmax(-1)[..., :-1] @ v.float()).to(q.dtype)


def rounding_each_step(q, k, v, hidden, scale, softcap, sink):
    scores = capped(product(q, k.mT) * scale, softcap).masked_fill(hidden, -INF)
    scores = torch.cat([scores, sink.to(q.dtype)], -1)
    weights = (scores - scores.amax(-1, keepdim=True)).float().softmax(-1).to(q.dtype)
    return product(weights[..., :-1], v)


def with_an_online_softmax(q, k, v, hidden, scale, softcap, sink):
    """It goes through the keys backwards, and rounds the scaled query and the weights."""
    q, largest = q * scale, sink.clamp(min=-1e30)
    total, result = (sink - largest).exp(), torch.zeros(q.shape, device=q.device)
    for keys in reversed(torch.arange(k.shape[1]).split(max(48, k.shape[1] // 20))):
        scores = capped(q.float() @ k[:, keys].float().mT, softcap)
        scores = scores.masked_fill(hidden[:, keys], -INF)
        earlier, largest = largest, torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, fading = (scores - largest).exp(), (earlier - largest).exp()
        total = total * fading + weights.sum(-1, keepdim=True)
        result = result * fading + weights.to(q.dtype).float() @ v[:, keys].float()
    return (result / total).to(q.dtype)


def with_split_keys(q, k, v, hidden, scale, softcap, sink):
    """It scales both operands, and rounds each split's weights, result and share."""
    q, k = (each * math.sqrt(scale) for each in (q, k))
    scores = capped(q.float() @ k.float().mT, softcap).masked_fill(hidden, -INF)
    splits = list(zip(scores.chunk(5, -1), v.chunk(5, 1), strict=True))
    results = [product(s.softmax(-1).nan_to_num().to(q.dtype), values) for s, values in splits]
    shares = torch.stack([*(s.logsumexp(-1, keepdim=True) for s, _ in splits), sink]).softmax(0)
    return (shares[:-1].to(q.dtype).float() * torch.stack(results)).sum(0).to(q.dtype)


def write_kv_cache(key, value, key_cache, value_cache, slots):
    kept, size = slots[slots >= 0], key_cache.shape[1]
    key_cache[kept // size, kept % size] = key[slots >= 0]
    value_cache[kept // size, kept % size] = value[slots >= 0]


def merge_attention(outputs, lse, return_lse=False):
    terms = lse.softmax(0)[..., None] * outputs
    merged = terms.masked_fill(lse[..., None] == -INF, 0).sum(0).to(outputs.dtype)
    return (merged, lse.logsumexp(0)) if return_lse else merged


def merging_two_at_a_time(outputs, lse, return_lse=False):
    outputs = outputs.masked_fill(lse[..., None] == -INF, 0)
    merged, total = outputs[0], lse[0]
    for output, own in zip(outputs[1:], lse[1:], strict=True):
        earlier, total = total, torch.logaddexp(total, own)
        a, b = ((x - total).exp().nan_to_num().to(output.dtype)[..., None] for x in (earlier, own))
        merged = a * merged + b * output
    return (merged, total) if return_lse else merged


def rotating_in(dtype):
    def rotary_embedding(query, key, positions, cos, sin, interleaved=False):
        pairs = cos.shape[1]
        first, second = slice(pairs), slice(pairs, 2 * pairs)
        if interleaved:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        c, s = (table[positions][:, None].to(dtype or query.dtype) for table in (cos, sin))
        for x in query, key:
            a, b = x[..., first], x[..., second]
            x[..., first], x[..., second] = a * c - b * s, b * c + a * s
        return query, key

    return rotary_embedding


def rms_norm(x, weight, eps, residual=None, weight_offset=0.0):
    total = x.float() if residual is None else x.float() + residual
    root = (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    result = (total * root * (weight.float() + weight_offset)).to(x.dtype)
    return result if residual is None else (result, total.to(x.dtype))


def normalizing_in_place(x, weight, eps, residual=None, weight_offset=0.0):
    total = x if residual is None else residual.add_(x)
    mean = total.float().square().cumsum(-1)[:, -1:] / x.shape[1]
    x.copy_(total * (mean + eps).rsqrt().to(x.dtype) * (weight + weight_offset))
    return x if residual is None else (x, residual)


def factor_of(gate, activation):
    if activation == "silu":
        return gate.sigmoid()
    if activation == "gelu":
        return (1 + torch.erf(gate / math.sqrt(2))) / 2
    return (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2


def gating_in(dtype):
    def gated_activation(x, activation="silu", limit=None):
        gate, up = x.chunk(2, -1)
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (factor_of(gate.float(), activation).to(dtype or x.dtype) * gate * up).to(x.dtype)

    return gated_activation


def routing_in(dtype):
    def moe_routing(
        logits, top_k, renormalize=False, scoring="softmax", bias=None, groups=None, top_groups=None
    ):
        scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
        scores = scores.to(dtype or logits.dtype)
        ranks = scores.float() + (0 if bias is None else bias)
        if groups:
            runs = ranks.unflatten(1, (groups, -1))
            best = runs.topk(1 if bias is None else 2).values.sum(-1).topk(top_groups).indices
            is_out = torch.ones_like(runs[..., 0], dtype=torch.bool).scatter(1, best, False)
            ranks = runs.masked_fill(is_out[..., None], -INF).flatten(1)
        # One of the two breaks ties towards the last expert, and lists the worst first.
        experts = ranks.topk(top_k).indices if dtype else ranks.argsort(stable=True)[:, -top_k:]
        weights = scores.gather(1, experts)
        return (
            weights / weights.sum(1, keepdim=True) if renormalize else weights
        ).float(), experts.int()

    return moe_routing


def experts_in(dtype):
    def moe_experts(
        x, gate_up, down, weights, experts, activation="silu", gate_up_bias=None, down_bias=None
    ):
        own = dtype or x.dtype
        result, rows, weights = torch.zeros_like(x, dtype=own), x.to(own), weights.to(own)
        for expert in set(experts.flatten().tolist()) - {-1}:
            tokens, places = (experts == expert).nonzero(as_tuple=True)
            both = product(rows[tokens], gate_up[expert].T)
            both = both if gate_up_bias is None else both + gate_up_bias[expert]
            each = product(gating_in(None)(both, activation), down[expert].T)
            each = each if down_bias is None else each + down_bias[expert]
            result[tokens] += each * weights[tokens, places, None]
        return result.to(x.dtype)

    return moe_experts


def top_k_top_p(logits, top_k=None, top_p=None):
    """It keeps no more of some ties than it needs."""
    ranked, order = logits.sort(descending=True)
    if top_k is not None:
        ranks = torch.arange(logits.shape[1], device=logits.device)
        ranked = ranked.masked_fill(ranks >= top_k[:, None], -INF)
    if top_p is not None:
        before = functional.pad(ranked.float().softmax(1).cumsum(1)[:, :-1], (1, 0))
        ranked = ranked.masked_fill(before >= top_p[:, None], -INF)
    return ranked.scatter(1, order, ranked)


def filtering_by_a_threshold(logits, top_k=None, top_p=None):
    """It keeps all ties, adds up from the smallest, and works in place."""
    ranked = logits.sort().values
    if top_k is not None:
        least = ranked.gather(1, logits.shape[1] - top_k.long()[:, None])
        ranked = ranked.masked_fill(ranked < least, -INF)
    if top_p is not None:
        shares = ranked.softmax(1).float().cumsum(1)
        ranked[:, :-1].masked_fill_(shares[:, :-1] <= 1 - top_p[:, None], -INF)
    least = ranked.masked_fill(ranked == -INF, INF).amin(1, keepdim=True)
    return logits.masked_fill_(logits < least, -INF)


def quantizing_in(dtype):
    def quantize(x, target, group_size=None, power_of_two=False, scale=None):
        largest, own = 127 if target == torch.int8 else 448, dtype or x.dtype
        groups = x.float().unflatten(1, (-1, group_size or x.shape[1]))
        span = 127.5 if target == torch.int8 and not (dtype or power_of_two) else largest
        scales = scale
        if scale is None:
            scales = (groups.abs().amax(-1, keepdim=True) / span).to(own).float().clamp(min=1e-10)
            scales = scales.log2().ceil().exp2() if power_of_two else scales
        quotients = (groups * (1 / scales)).to(own).float().clamp(-largest, largest).flatten(1)
        quantized = (quotients.round() if target == torch.int8 else quotients).to(target)
        return (quantized, scales[..., 0]) if scale is None else quantized

    return quantize


USUAL = {
    "paged_attention": each_sequence(in_float32),
    "write_kv_cache": write_kv_cache,
    "merge_attention": merge_attention,
    "rotary_embedding": rotating_in(torch.float32),
    "rms_norm": rms_norm,
    "gated_activation": gating_in(torch.float32),
    "moe_routing": routing_in(torch.float32),
    "moe_experts": experts_in(torch.float32),
    "top_k_top_p": top_k_top_p,
    "quantize": quantizing_in(torch.float32),
}
VARIANTS = {
    "rounding_each_step": ("paged_attention", each_sequence(rounding_each_step)),
    "online_softmax": ("paged_attention", each_sequence(with_an_online_softmax)),
    "split_keys": ("paged_attention", each_sequence(with_split_keys)),
    "two_at_a_time": ("merge_attention", merging_two_at_a_time),
    "narrow_rotation": ("rotary_embedding", rotating_in(None)),
    "norm_in_place": ("rms_norm", normalizing_in_place),
    "narrow_gates": ("gated_activation", gating_in(None)),
    "narrow_routing": ("moe_routing", routing_in(None)),
    "narrow_experts": ("moe_experts", experts_in(None)),
    "threshold": ("top_k_top_p", filtering_by_a_threshold),
    "narrow_scales": ("quantize", quantizing_in(None)),
}
