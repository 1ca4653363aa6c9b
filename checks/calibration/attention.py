"""Attention and rotary embeddings."""

import math

import torch
from torch.nn import functional

from checks.calibration.registry import draw, kernel, whole_blocks, with_backward


def heads(dtype, batch=2, length=72, size=32):
    return tuple(draw(dtype, batch, 2, length, size) for _ in "qkv")


def heads_with_a_mean(dtype, batch=2, length=40, size=32):
    """As after a linear layer with a bias."""
    return tuple((torch.randn(batch, 2, length, size) + torch.randn(size)).to(dtype).requires_grad_() for _ in "qkv")


def future(q, k, offset=1):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(offset)


def eager(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def eager_causal(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(q, k), -math.inf).softmax(-1) @ v


def online(q, k, v, *, hidden=None, rescale=True, keys=None, block=32):
    """Online softmax over blocks of keys. The weights are rounded before their product, as the cube unit needs."""
    peak = q.new_full((*q.shape[:-1], 1), -1e30, dtype=torch.float32)
    total, result = torch.zeros_like(peak), torch.zeros_like(q, dtype=torch.float32)
    for start in range(0, k.shape[-2] if keys is None else keys, block):
        part = slice(start, start + block)
        scores = q.float() @ k[..., part, :].float().mT * q.shape[-1] ** -0.5
        scores = scores if hidden is None else scores.masked_fill(hidden[:, part], -math.inf)
        new_peak = peak.maximum(scores.detach().amax(-1, True))
        weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        total = total * decay + weights.sum(-1, True)
        result = (result * decay if rescale else result) + weights.to(v.dtype).float() @ v[..., part, :].float()
        peak = new_peak
    return (result / total).to(q.dtype)


@kernel(eager, heads, "no rescaling", "last block dropped")
def tiled_attention(fault, q, k, v):
    keys = whole_blocks(k.shape[-2], 32) if fault == "last block dropped" else None
    return online(q, k, v, rescale=fault != "no rescaling", keys=keys)


@kernel(eager_causal, heads, "sees one ahead", "scale 2% off")
def tiled_causal_attention(fault, q, k, v):
    q = (q.float() * 1.02).to(q.dtype) if fault == "scale 2% off" else q
    return online(q, k, v, hidden=future(q, k, 2 if fault == "sees one ahead" else 1))


def flash(fault, causal):
    def weights_of(q, k):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.masked_fill(future(q, k), -math.inf) if causal else scores).softmax(-1)

    def backward(gradient, output, q, k, v):
        weights, upstream = weights_of(q, k), gradient.float()
        centre = 0 if fault == "row sum left out" else (upstream * output.float()).sum(-1, True)
        by_score = (weights * (upstream @ v.float().mT - centre)).to(q.dtype).float() * q.shape[-1] ** -0.5
        by_key = by_score.mT @ q.float() * (math.sqrt(q.shape[-1]) if fault == "key gradient unscaled" else 1)
        by_value = weights.to(q.dtype).float().mT @ upstream * (1.015 if fault == "value gradient 1.5% off" else 1)
        by_query = by_score @ k.float()
        if fault == "last query unwritten":
            by_query[..., -1, :] = 0
        return by_query.to(q.dtype), by_key.to(q.dtype), by_value.to(q.dtype)

    return with_backward(lambda q, k, v: (weights_of(q, k).to(v.dtype).float() @ v.float()).to(v.dtype), backward)


@kernel(eager_causal, heads_with_a_mean, "row sum left out", "last query unwritten")
def flash_causal_backward(fault, q, k, v):
    return flash(fault, True)(q, k, v)


@kernel(functional.scaled_dot_product_attention, heads_with_a_mean, "key gradient unscaled", "value gradient 1.5% off")
def flash_backward(fault, q, k, v):
    return flash(fault, False)(q, k, v)


@kernel(functional.scaled_dot_product_attention, heads, "softmax over queries", "scaled by the length")
def unfused_attention(fault, q, k, v):
    scores = (q * (k.shape[-2] if fault == "scaled by the length" else q.shape[-1]) ** -0.5) @ k.mT
    return scores.float().softmax(-2 if fault == "softmax over queries" else -1).to(v.dtype) @ v


def grouped_heads(dtype, batch=2, length=24, size=32):
    return draw(dtype, batch, 4, length, size), *(draw(dtype, batch, 2, length, size) for _ in "kv")


def eager_grouped(q, k, v):
    return eager(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))


@kernel(eager_grouped, grouped_heads, "heads tiled", "last key dropped")
def grouped_query_attention(fault, q, k, v):
    if fault == "heads tiled":
        return online(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))
    k, v = (x[:, :, :-1] if fault == "last key dropped" else x for x in (k, v))
    return online(q.reshape(len(q), 2, -1, q.shape[-1]), k, v).view(q.shape)


def one_query(dtype, batch=4, length=300, size=64):
    return draw(dtype, batch, 2, 1, size, grad=False), *(draw(dtype, batch, 2, length, size, grad=False) for _ in "kv")


@kernel(eager, one_query, "parts averaged", "base 2 weights")
def split_decoding(fault, q, k, v):
    parts = list(zip(k.split(128, -2), v.split(128, -2), strict=True))
    sums = torch.stack([(q.float() @ k.float().mT * q.shape[-1] ** -0.5).logsumexp(-1, True) for k, _ in parts])
    shares = (sums * {"parts averaged": 0, "base 2 weights": math.log(2)}.get(fault, 1)).softmax(0)
    return (shares * torch.stack([online(q, k, v) for k, v in parts]).float()).sum(0).to(q.dtype)


def capped(q, k, v):
    return (3 * (q @ k.mT / math.sqrt(q.shape[-1]) / 3).tanh()).softmax(-1) @ v


@kernel(capped, heads, "no cap", "cap without a gradient")
def capped_attention(fault, q, k, v):
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    limited = scores if fault == "no cap" else 6 * (scores * (2 / 3)).sigmoid() - 3
    limited = scores + (limited - scores).detach() if fault == "cap without a gradient" else limited
    return (limited.softmax(-1).to(v.dtype).float() @ v.float()).to(v.dtype)


def positioned(dtype, tokens=48, pairs=32):
    return draw(dtype, tokens, 2 * pairs), torch.arange(tokens) + 100


def angles(positions, pairs, dtype, base=1e4):
    return positions.to(dtype)[:, None] * base ** (-torch.arange(pairs, device=positions.device).to(dtype) / pairs)


def rotary(x, positions):
    angle, (left, right) = angles(positions, x.shape[-1] // 2, x.dtype), x.chunk(2, -1)
    return torch.cat([left * angle.cos() - right * angle.sin(), right * angle.cos() + left * angle.sin()], -1)


@kernel(rotary, positioned, "one position late", "another base")
def rotary_in_fp32(fault, x, positions):
    base = 1.1e4 if fault == "another base" else 1e4
    angle = angles(positions + (fault == "one position late"), x.shape[-1] // 2, torch.float32, base)
    pairs = x.float().unflatten(-1, (2, -1))
    turned = torch.stack([-pairs[:, 1], pairs[:, 0]], 1)
    return (pairs * angle.cos()[:, None] + turned * angle.sin()[:, None]).flatten(1).to(x.dtype)


@kernel(rotary, positioned, "pairs interleaved", "sine negated")
def rotary_with_a_rounded_table(fault, x, positions):
    angle = angles(positions, x.shape[-1] // 2, torch.float32)
    angle = angle.repeat_interleave(2, -1) if fault == "pairs interleaved" else angle.repeat(1, 2)
    left, right = x.chunk(2, -1)
    turned = torch.cat([right, -left] if fault == "sine negated" else [-right, left], -1)
    return x * angle.cos().to(x.dtype) + turned * angle.sin().to(x.dtype)
