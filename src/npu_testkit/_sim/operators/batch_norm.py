"""The pieces of synchronised batch normalisation. Statistics run over every axis but the second."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.operators.support import plus, require, times, wide, write_out


def channel_rows(input: Tensor) -> Tensor:
    """Return the values as [channel, everything else]."""
    require(input.dim() >= 2, f"input must have at least 2 dimensions, but has shape {list(input.shape)}")
    require(input.is_floating_point(), f"input must hold floats, but is {input.dtype}")
    return wide(input).transpose(0, 1).unsqueeze(-1).flatten(1)


def _per_channel(name: str, values: Tensor, input: Tensor) -> Tensor:
    """Shape one value per channel so that it broadcasts against the input."""
    require(input.dim() >= 2, f"input must have at least 2 dimensions, but has shape {list(input.shape)}")
    channels = input.shape[1]
    require(values.numel() == channels, f"{name} has {values.numel()} elements for {channels} channels")
    return wide(values).reshape(channels, *[1] * (input.dim() - 2))


def _optional(name: str, values: Tensor | None, input: Tensor) -> Tensor | None:
    return None if values is None else _per_channel(name, values, input)


def _centred(input: Tensor, mean: Tensor, grad_out: Tensor | None = None) -> Tensor:
    if grad_out is not None:
        require(grad_out.shape == input.shape, f"grad_out is {list(grad_out.shape)} but input is {list(input.shape)}")
    return wide(input) - _per_channel("mean", mean, input)


def statistics_dtype(input: Tensor, mean: Tensor) -> torch.dtype:
    return torch.float16 if input.dtype == mean.dtype == torch.float16 else torch.float32


def move_towards(running: Tensor | None, value: Tensor, momentum: float) -> None:
    if running is not None:
        require(running.shape == value.shape, f"a running statistic is {list(running.shape)}, not {list(value.shape)}")
        running.copy_((1 - momentum) * wide(running) + momentum * value)


def stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(channel_rows(input), dim=1, correction=0)
    return mean.float(), (variance + eps).rsqrt().float()


def elemt(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,  # already part of invstd
    *,
    out: Tensor | None = None,
) -> Tensor:
    normalised = _centred(input, mean) * _per_channel("invstd", invstd, input)
    result = plus(times(normalised, _optional("weight", weight, input)), _optional("bias", bias, input)).to(input.dtype)
    return result if out is None else write_out(out, result)


def backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,  # no sum depends on it
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor | None, ...]:
    sum_dy = channel_rows(grad_out).sum(1)
    sum_dy_xmu = channel_rows(wide(grad_out) * _centred(input, mean, grad_out)).sum(1)
    grad_weight = sum_dy_xmu * _per_channel("invstd", invstd, input).flatten()
    dtype = statistics_dtype(input, mean)
    results = ((sum_dy, input_g), (sum_dy_xmu, input_g), (grad_weight, weight_g), (sum_dy, bias_g))
    return tuple(result.to(dtype, copy=True) if wanted else None for result, wanted in results)


def backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.double().sum().item()
    scale = _per_channel("invstd", invstd, input)
    slope = scale.square() * _per_channel("sum_dy_xmu", sum_dy_xmu, input) / total
    explained = _per_channel("sum_dy", sum_dy, input) / total + _centred(input, mean, grad_out) * slope
    return times((wide(grad_out) - explained) * scale, _optional("weight", weight, input)).to(input.dtype)


def gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    require(
        mean.dim() == 2 and mean.shape == invstd.shape and counts.numel() == len(mean),
        "mean and invstd must be [replicas, channels] and counts [replicas], but they are "
        f"{list(mean.shape)}, {list(invstd.shape)} and {list(counts.shape)}",
    )
    weights = wide(counts).reshape(-1, 1)
    present = weights[:, 0] > 0  # an empty replica has no statistics to contribute
    weights, means, invstds = weights[present], wide(mean)[present], wide(invstd)[present]
    total = weights.sum()
    overall = (weights * means).sum(0) / total
    squares = (weights * (invstds.pow(-2) - eps + (means - overall).square())).sum(0)
    move_towards(running_mean, overall, momentum)
    move_towards(running_var, squares / (total - 1), momentum)
    dtype = statistics_dtype(input, mean)
    return overall.to(dtype), (squares / total + eps).rsqrt().to(dtype)
