"""Fused losses."""

import torch
from torch.nn import functional

from checks.calibration.registry import draw, kernel, whole_blocks, with_backward


def classified(dtype, rows=40, classes=300):
    targets = torch.randint(max(classes, 1), (rows,))
    targets[1::8] = -100
    return draw(dtype, rows, classes, scale=2), targets


def cross_entropy(logits, targets, smoothing=0.0):
    logs, counts = logits.softmax(-1).clamp(min=1e-7).log() if smoothing else logits.log_softmax(-1), targets >= 0
    losses = -(1 - smoothing) * logs.gather(1, targets.clamp(min=0)[:, None])[:, 0] - smoothing * logs.mean(-1)
    return (losses * counts).sum() / counts.sum()


def picked(logits, targets):
    return logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]


@kernel(cross_entropy, classified, "ignored rows counted", "last classes dropped")
def online_cross_entropy(fault, logits, targets):
    seen = logits[:, : whole_blocks(logits.shape[1], 128)] if fault == "last classes dropped" else logits
    totals = torch.stack([block.logsumexp(-1) for block in seen.float().split(128, -1)]).logsumexp(0)
    count = len(targets) if fault == "ignored rows counted" else (targets >= 0).sum()
    return (torch.where(targets >= 0, totals - picked(logits.float(), targets), 0).sum() / count).to(logits.dtype)


@kernel(cross_entropy, classified, "upstream ignored", "ignored rows get a gradient")
def cross_entropy_backward(fault, logits, targets):
    def backward(gradient, _, logits, targets):
        counts = targets >= 0
        slopes = logits.float().softmax(-1) - functional.one_hot(targets.clamp(min=0), logits.shape[1])
        slopes = slopes if fault == "ignored rows get a gradient" else slopes * counts[:, None]
        stored = (slopes / counts.sum()).to(logits.dtype)
        return (stored if fault == "upstream ignored" else stored * gradient), None

    return with_backward(lambda x, t: functional.cross_entropy(x.float(), t).to(x.dtype), backward)(logits, targets)


def hidden_states(dtype, rows=40, width=64, classes=300):
    return draw(dtype, rows, width), draw(dtype, classes, width, scale=0.2), classified(dtype, rows, classes)[1]


@kernel(lambda x, w, t: cross_entropy(x @ w.T, t), hidden_states, "mean of the means", "weight of one chunk detached")
def chunked_linear_cross_entropy(fault, x, weight, targets):
    losses = []
    for number, (rows, wanted) in enumerate(zip(x.split(16), targets.split(16), strict=True)):
        used = weight.detach() if fault == "weight of one chunk detached" and number == 1 else weight
        reduction = "mean" if fault == "mean of the means" else "sum"
        losses.append(functional.cross_entropy((rows @ used.T).float(), wanted, reduction=reduction))
    return (sum(losses) / (len(losses) if fault == "mean of the means" else (targets >= 0).sum())).to(x.dtype)


def smoothed(logits, targets):
    return functional.cross_entropy(logits, targets, label_smoothing=0.1)


@kernel(smoothed, classified, "target not lowered", "smoothing of 0.12")
def smoothed_cross_entropy(fault, logits, targets):
    share, wide = 0.12 if fault == "smoothing of 0.12" else 0.1, logits.float()
    kept = 1 if fault == "target not lowered" else 1 - share
    losses = wide.logsumexp(-1) - kept * picked(wide, targets) - share * wide.mean(-1)
    return ((losses * (targets >= 0)).sum() / (targets >= 0).sum()).to(logits.dtype)


def two_sets(dtype, rows=24, classes=100):
    return draw(dtype, rows, classes), draw(dtype, rows, classes, grad=False)


def divergence(student, teacher):
    return (teacher.softmax(-1) * (teacher.softmax(-1).log() - student.softmax(-1).log())).sum(-1)


@kernel(divergence, two_sets, "sides swapped", "entropy left out")
def fused_divergence(fault, student, teacher):
    ours, theirs = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    ours, theirs = (theirs, ours) if fault == "sides swapped" else (ours, theirs)
    return (theirs.exp() * ((0 if fault == "entropy left out" else theirs) - ours)).sum(-1).to(student.dtype)


def scored(dtype, rows=24, width=100):
    return draw(dtype, rows, width, scale=1.5), torch.rand(rows, width).round().to(dtype)


def binary_cross_entropy(x, target):
    return -(target * x.sigmoid().log() + (1 - target) * (-x).sigmoid().log())


@kernel(binary_cross_entropy, scored, "no absolute value", "series for the logarithm")
def stable_binary_cross_entropy(fault, x, target):
    wide = x.float()
    tail = (-wide if fault == "no absolute value" else -wide.abs()).exp()
    tail = tail - tail**2 / 2 + tail**3 / 3 if fault == "series for the logarithm" else tail.log1p()
    return (wide.clamp(min=0) - wide * target.float() + tail).to(x.dtype)
