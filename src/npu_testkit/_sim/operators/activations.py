"""Activations, gated activations and softmax."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import one_of, pull_back, refuse, require, rounded, wide

_MASKED_LOGIT = -10000.0


def halves(x: Tensor, dim: int = -1) -> tuple[Tensor, ...]:
    require(x.shape[dim] % 2 == 0, f"dimension {dim} must have an even size, but the shape is {list(x.shape)}")
    return x.tensor_split(2, dim)


def fast_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def swiglu(x: Tensor, dim: int = -1, *, activate_left: bool = True) -> Tensor:
    gate, value = halves(x, dim)[:: 1 if activate_left else -1]
    return functional.silu(gate) * value


def clipped_swiglu(gate: Tensor, value: Tensor, alpha: float, limit: float, bias: float) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (value.clamp(-limit, limit) + bias)


def gelu(x: Tensor, approximate: str) -> Tensor:
    one_of("approximate", approximate, ("none", "tanh"))
    return functional.gelu(x, approximate=approximate)


@operator("npu_fast_gelu", "fast_gelu", differentiable=True)
def npu_fast_gelu(self: Tensor) -> Tensor:
    return rounded(fast_gelu(wide(self)), self)


@operator(differentiable=True)
def npu_gelu(self: Tensor, *, approximate: str = "none") -> Tensor:
    return rounded(gelu(wide(self), approximate), self)


@operator()
def npu_gelu_backward(grad_output: Tensor, self: Tensor, *, approximate: str = "none") -> Tensor:
    dtype = torch.result_type(grad_output, self)
    return pull_back(lambda x: gelu(x, approximate), [self], grad_output)[0].to(dtype)


@operator()
def npu_gelu_mul(input: Tensor, *, approximate: str = "none") -> Tensor:
    gate, value = halves(wide(input))
    return rounded(gelu(gate, approximate) * value, input)


@operator(differentiable=True)
def npu_geglu(self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False) -> tuple[Tensor, Tensor]:
    one_of("approximate", approximate, (0, 1))
    gate, value = halves(wide(self), dim)[:: 1 if activate_left else -1]
    activated = gelu(gate, "tanh" if approximate else "none")
    return rounded(activated * value, self), rounded(activated.detach(), self)


@operator(differentiable=True)
def npu_silu(self: Tensor) -> Tensor:
    return rounded(functional.silu(wide(self)), self)


@operator(mutates=("self",))
def npu_silu_(self: Tensor) -> Tensor:
    return self.copy_(npu_silu(self))


@operator(differentiable=True)
def npu_mish(self: Tensor) -> Tensor:
    return rounded(functional.mish(wide(self)), self)


@operator(differentiable=True)
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    return rounded(swiglu(wide(self), dim), self)


@operator()
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    return rounded(pull_back(lambda x: swiglu(x, dim), [self], grad_output)[0], self)


@operator()
def npu_clipped_swiglu(
    x: Tensor, *, dim: int = -1, alpha: float = 1.702, limit: float = 7.0, bias: float = 1.0, interleaved: bool = True
) -> Tensor:
    gate, value = halves(wide(x), dim)
    if interleaved:
        refuse(**{"interleaved along another dim than the last": dim % x.dim() != x.dim() - 1})
        gate, value = wide(x).unflatten(-1, (-1, 2)).unbind(-1)
    return rounded(clipped_swiglu(gate, value, alpha, limit, bias), x)


@operator(differentiable=True)
def npu_scaled_masked_softmax(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    refuse(fixed_triu_mask=fixed_triu_mask)
    require(mask.dtype == torch.bool, f"mask must hold bools, but is {mask.dtype}")
    return rounded((wide(x) * scale).masked_fill(mask.expand_as(x), _MASKED_LOGIT).softmax(-1), x)
