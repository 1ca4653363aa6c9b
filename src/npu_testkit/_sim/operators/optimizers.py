"""Fused optimiser steps, which update `out=(var, m, v)` in place, and the gradient of `renorm`."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import pull_back, refuse, rounded, wide

_State = tuple[Tensor, Tensor, Tensor]
_step = operator(mutates=("out",), has_schema=False)  # a schema cannot describe a tuple for `out`


def _moments(state: _State, grad: Tensor, beta1: float, beta2: float) -> _State:
    var, m, v = map(wide, state)
    return var, m + (1 - beta1) * (grad - m), v + (1 - beta2) * (grad.square() - v)


def _store(state: _State, var: Tensor, m: Tensor, v: Tensor) -> _State:
    return state[0].copy_(var), state[1].copy_(m), state[2].copy_(v)


@_step
def npu_apply_adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_locking: bool | None,  # steps never overlap here
    use_nesterov: bool | None,
    *,
    out: _State,
) -> _State:
    var, m, v = _moments(out, wide(grad), beta1, beta2)
    direction = beta1 * m + (1 - beta1) * wide(grad) if use_nesterov else m
    step = lr * (1 - beta2_power) ** 0.5 * direction / (v.sqrt() + epsilon) / (1 - beta1_power)
    return _store(out, var - step, m, v)


@_step
def npu_apply_adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor | None,  # matters only with amsgrad
    amsgrad: bool | None,
    maximize: bool | None,
    *,
    out: _State,
) -> _State:
    """The powers are those of the step before this one."""
    refuse(amsgrad=amsgrad)
    var, m, v = _moments(out, -wide(grad) if maximize else wide(grad), beta1, beta2)
    step = lr * m / (1 - beta1_power * beta1) / ((v / (1 - beta2_power * beta2)).sqrt() + epsilon)
    return _store(out, var * (1 - lr * weight_decay) - step, m, v)


@_step
def npu_bert_apply_adam(
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: float,
    global_grad_norm: float,
    weight_decay: float,
    step_size: float | None = None,
    adam_mode: int = 0,
    *,
    out: _State,
) -> _State:
    refuse(adam_mode=adam_mode != 0, step_size=step_size)
    clip = max_grad_norm / global_grad_norm if 0 < max_grad_norm < global_grad_norm else 1
    var, m, v = _moments(out, wide(grad) * clip, beta1, beta2)
    return _store(out, var - lr * (m / (v.sqrt() + epsilon) + weight_decay * var), m, v)


@operator()
def npu_renorm_backward(grad: Tensor, self: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    return rounded(pull_back(lambda x: torch.renorm(x, p, dim, maxnorm), [self], grad)[0], grad)
