"""Matrix products, sums and scans."""

import torch
from torch.nn import functional

from checks.calibration.registry import draw, kernel, whole_blocks, with_backward


def factors(dtype, rows=24, inner=1000, columns=40):
    return draw(dtype, rows, inner), draw(dtype, inner, columns)


def by_blocks(a, b, block):
    return (x @ y for x, y in zip(a.split(block, 1), b.split(block, 0), strict=True))


@kernel(torch.matmul, factors, "last block dropped", "one term lost")
def split_k(fault, a, b):
    inner = {"last block dropped": whole_blocks(len(b), 256), "one term lost": len(b) - 1}.get(fault, len(b))
    return sum(by_blocks(a[:, :inner].float(), b[:inner].float(), 256)).to(a.dtype)


@kernel(lambda a, b: sum(by_blocks(a, b, 32)), factors, "operands in fp8", "blocks overlap")
def split_k_with_rounded_parts(fault, a, b):
    if fault == "operands in fp8":
        step = a.detach().float().abs().clamp(min=1e-3).log2().floor().exp2() / 8
        a = a + ((a.detach() / step).round() * step - a.detach()).to(a.dtype)
    extra = a[:, 248:256] @ b[248:256] if fault == "blocks overlap" else 0
    return sum(by_blocks(a, b, 256)) + extra


def layer(dtype, rows=64, inner=96, columns=80):
    return draw(dtype, rows, inner), draw(dtype, columns, inner, scale=0.1), draw(dtype, columns)


@kernel(lambda x, w, b: (x @ w.T + b).relu(), layer, "mask left out", "bias gradient averaged")
def linear_relu_backward(fault, x, weight, bias):
    def backward(gradient, output, x, weight, _):
        passed = gradient.float() if fault == "mask left out" else gradient.float() * (output > 0)
        total = passed.mean(0) if fault == "bias gradient averaged" else passed.sum(0)
        return tuple(each.to(x.dtype) for each in (passed @ weight.float(), passed.T @ x.float(), total))

    return with_backward(lambda x, w, b: (x @ w.T + b).clamp(min=0), backward)(x, weight, bias)


def two_layers(dtype, rows=48, width=64, hidden=128):
    return draw(dtype, rows, width), draw(dtype, hidden, width, scale=0.12), draw(dtype, width, hidden, scale=0.1)


@kernel(lambda x, up, down: (x @ up.T).relu() @ down.T, two_layers, "leaks 5%", "last row unwritten")
def relu_network(fault, x, up, down):
    hidden = functional.leaky_relu(sum(by_blocks(x, up.T, 32)), 0.05 if fault == "leaks 5%" else 0.0)
    result = hidden @ down.T
    return torch.cat([result[:-1], 0 * result[-1:]]) if fault == "last row unwritten" else result


def positive(dtype, rows=600, width=48):
    return (torch.rand(rows, width).to(dtype).requires_grad_(),)


@kernel(lambda x: sum(x, x.new_zeros(x.shape[1])), positive, "last rows dropped", "bf16 accumulator")
def column_sum(fault, x):
    if fault == "bf16 accumulator":
        return sum(x.bfloat16().unflatten(0, (-1, 2)).sum(1)).to(x.dtype)
    rows = x[: whole_blocks(len(x), 64)] if fault == "last rows dropped" else x
    return sum(block.sum(0) for block in rows.float().split(64)).to(x.dtype)


def series(dtype, rows=8, length=500):
    return (draw(dtype, rows, length),)


@kernel(lambda x: x.cumsum(-1), series, "exclusive", "carry of one block only")
def blocked_scan(fault, x):
    carry, parts = 0, []
    for block in x.float().split(128, -1):
        inner = block.cumsum(-1)
        parts.append(carry + inner - (block if fault == "exclusive" else 0))
        carry = inner[:, -1:] + (0 if fault == "carry of one block only" else carry)
    return torch.cat(parts, -1).to(x.dtype)


def pictures(dtype, batch=2, height=9, width=11):
    return draw(dtype, batch, 6, height, width), draw(dtype, 8, 6, 3, 3, scale=0.2)


@kernel(lambda x, w: functional.conv2d(x, w, padding=1), pictures, "kernel flipped", "edges repeated")
def convolution_by_columns(fault, x, weight):
    padded = functional.pad(x, (1, 1, 1, 1), "replicate" if fault == "edges repeated" else "constant")
    rows = (weight.flip(-1) if fault == "kernel flipped" else weight).flatten(1)
    return (rows @ functional.unfold(padded, 3)).unflatten(-1, x.shape[-2:])


def routed(dtype, tokens=200, width=48):
    return draw(dtype, tokens, width), torch.arange(tokens) * 7 % 12


@kernel(lambda x, ids: x.new_zeros(12, x.shape[1]).index_add(0, ids, x), routed, "last token lost", "averaged")
def segment_sum(fault, x, ids):
    members = functional.one_hot(ids, 12).T.float()
    members[:, -1:] *= fault != "last token lost"
    return ((members / members.sum(1, True) if fault == "averaged" else members) @ x.float()).to(x.dtype)
