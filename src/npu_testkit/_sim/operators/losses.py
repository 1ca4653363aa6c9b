"""Cross entropy, whole and split by vocabulary, and filtering logits for sampling."""

from __future__ import annotations

import math

from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.packing import pack_bits, unpack_bits
from npu_testkit._sim.operators.support import (
    given,
    has_rank,
    has_shape,
    one_of,
    refuse,
    require,
    rounded,
    same_dtype,
    same_shape,
    wide,
)


@operator(differentiable=True)
def npu_softmax_cross_entropy_with_logits(self: Tensor, labels: Tensor) -> Tensor:
    has_rank("self", self, 2)
    has_rank("labels", labels, 1, 2)
    return rounded(-(wide(labels.detach()) * wide(self).log_softmax(-1)).sum(-1), self)


@operator(differentiable=True)
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(lse_square_scale_for_zloss=lse_square_scale_for_zloss != 0, return_zloss=return_zloss)
    has_rank("input", input, 2)
    one_of("reduction", reduction, ("mean", "sum", "none"))
    logits = wide(input)
    weights = None if weight is None else weight.detach().to(logits.dtype)
    loss = functional.cross_entropy(
        logits, target.long(), weights, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    log_shares = logits.detach().log_softmax(-1)
    return rounded(loss.reshape(-1), input), rounded(log_shares, input), input.new_empty(0), input.new_empty(0)


def _shares(logits: Tensor, logits_max: Tensor, sum_exp_logits: Tensor) -> Tensor:
    return (wide(logits) - logits_max.unsqueeze(-1)).exp() / sum_exp_logits.unsqueeze(-1)


@operator()
def npu_fused_linear_online_max_sum(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    return_logits: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    same_dtype(input=input, weight=weight)
    has_shape("target", target, len(input))
    require(0 <= vocab_start_index <= vocab_end_index, "the vocabulary's range must start at 0 or later and not fall")
    logits = wide(input) @ wide(weight).T
    largest = logits.amax(-1)
    shifted = logits - largest.unsqueeze(-1)
    elsewhere = (target < vocab_start_index) | (target > vocab_end_index)
    local = (target - vocab_start_index).masked_fill(elsewhere, 0)
    predicted = shifted.gather(-1, local.long().unsqueeze(-1)).squeeze(-1).masked_fill(elsewhere, 0)
    kept_logits = rounded(logits, input) if return_logits else None
    return largest, shifted.exp().sum(-1), predicted, pack_bits(elsewhere, padding=True), local, kept_logits


@operator()
def npu_fused_cross_entropy_loss_with_max_sum(
    logits_max: Tensor, sum_exp_logits: Tensor, predicted_logits: Tensor, *, vocab_parallel_logits: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    has_rank("logits_max", logits_max, 1)
    same_shape(logits_max=logits_max, sum_exp_logits=sum_exp_logits, predicted_logits=predicted_logits)
    same_dtype(logits_max=logits_max, sum_exp_logits=sum_exp_logits, predicted_logits=predicted_logits)
    has_shape("vocab_parallel_logits", vocab_parallel_logits, len(logits_max), None)
    softmax = None if vocab_parallel_logits is None else _shares(vocab_parallel_logits, logits_max, sum_exp_logits)
    return sum_exp_logits.log() - predicted_logits, None if softmax is None else softmax.to(logits_max.dtype)


@operator()
def npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    target_mask: Tensor,
    masked_target: Tensor,
    label_smoothing: float = 0.0,
    logits_max: Tensor | None = None,
    sum_exp_logits: Tensor | None = None,
    softmax: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    refuse(label_smoothing=label_smoothing != 0)
    if softmax is None:
        logits = wide(input) @ wide(weight).T
        softmax = _shares(logits, given("logits_max", logits_max), given("sum_exp_logits", sum_exp_logits))
    is_here = ~unpack_bits(target_mask, len(grad))
    hits = functional.one_hot(masked_target.long(), len(weight)) * is_here.unsqueeze(-1)
    grad_logits = (softmax - hits) * grad.unsqueeze(-1)
    return rounded(grad_logits @ wide(weight), input), rounded(grad_logits.T @ wide(input), weight)


@operator()
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    has_rank("logits", logits, 2)
    require(p is not None or k is not None, "p or k is required")
    rising, order = wide(logits).sort(stable=True)
    if k is not None:
        place = (logits.shape[1] - k.long()).clamp(min=0)
        rising = rising.masked_fill(rising < rising.gather(1, place.unsqueeze(1)), -math.inf)
    if p is not None:
        tail = rising.softmax(-1).cumsum(-1)[:, :-1] <= 1 - wide(p).unsqueeze(1)
        rising[:, :-1].masked_fill_(tail, -math.inf)
    return rounded(rising.scatter(1, order, rising), logits)
