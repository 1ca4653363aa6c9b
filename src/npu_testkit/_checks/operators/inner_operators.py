"""CPU references for the operators into which the real torch_npu turns torch's own. The simulator never calls them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _gradients(function: Callable[..., Any], upstream: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        results = function(*leaves)
    pairs = zip(results, upstream, strict=True) if isinstance(results, tuple) else [(results, upstream)]
    outputs, sent = zip(*((result, each) for result, each in pairs if each is not None), strict=True)
    return torch.autograd.grad(outputs, leaves, sent)


def _backward_of(forward: Callable[..., Tensor], position: int = 0) -> Callable[..., Tensor]:
    """For a backward operator that takes the upstream gradient, and then the arguments of the forward one."""

    def backward(upstream: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def varied(input: Tensor) -> Tensor:
            return forward(*args[:position], input, *args[position + 1 :], **kwargs)

        return _gradients(varied, upstream, args[position])[0]

    return backward


def _gather_backward(upstream: Tensor, shape: list[int], dim: int, index: Tensor, sparse: bool) -> Tensor:
    return upstream.new_zeros(shape).scatter_add(dim, index, upstream)


def _real_fft_backward(upstream: Tensor, dims: list[int], scaling: int, onesided: bool, length: int) -> Tensor:
    shape = list(upstream.shape)
    shape[dims[-1]] = length
    return _backward_of(aten._fft_r2c)(upstream, upstream.real.new_zeros(shape), dims, scaling, onesided)


def _inverse_fft_backward(upstream: Tensor, dims: list[int], scaling: int) -> Tensor:
    spectrum = aten._fft_r2c(upstream, dims, scaling, True)  # only for its shape
    return _backward_of(aten._fft_c2r)(upstream, spectrum, dims, scaling, upstream.shape[dims[-1]])


def _recurrent(
    operator: Any, input: Tensor, *args: Any, batch_first: bool = False, batch_sizes: Tensor | None = None
) -> Any:
    return (
        operator.input(input, *args, batch_first) if batch_sizes is None else operator.data(input, batch_sizes, *args)
    )


def _lstm_backward(*args: Any, **options: Any) -> tuple[Any, ...]:
    upstream, (input, states, weights), settings = args[:3], args[3:6], args[-5:]

    def forward(input: Tensor, *rest: Tensor) -> Any:
        return _recurrent(aten.lstm, input, rest[:2], rest[2:], *settings, **options)

    found = _gradients(forward, upstream, input, *states, *weights)
    return *found[:3], list(found[3:])


def _gru_backward(*args: Any, **options: Any) -> tuple[Any, ...]:
    upstream, (input, state, weights), settings = args[:2], args[2:5], args[-5:]

    def forward(input: Tensor, state: Tensor, *rest: Tensor) -> Any:
        return _recurrent(aten.gru, input, state, rest, *settings, **options)

    found = _gradients(forward, upstream, input, state, *weights)
    return *found[:2], list(found[2:])


REFERENCES: dict[str, Callable[..., Any]] = {
    "_npu_dtype_cast": Tensor.to,
    "_npu_dtype_cast_backward": Tensor.to,
    "_lstm_npu": functools.partial(_recurrent, aten.lstm),
    "_lstm_npu_backward": _lstm_backward,
    "_gru_npu": functools.partial(_recurrent, aten.gru),
    "_gru_npu_backward": _gru_backward,
    "fft_c2r_backward": _inverse_fft_backward,
    "fft_r2c_backward": _real_fft_backward,
    "kl_div_backward": _backward_of(aten.kl_div),
    "kl_div_target_backward": _backward_of(aten.kl_div, 1),
    "l1_loss_backward": _backward_of(aten.l1_loss),
    "npu_binary_cross_entropy_with_logits_backward": _backward_of(aten.binary_cross_entropy_with_logits),
    "npu_gather_backward": _gather_backward,
    "repeat_interleave_backward_int": _backward_of(torch.repeat_interleave),
    "repeat_interleave_backward_tensor": _backward_of(torch.repeat_interleave),
    "stft_backward": _backward_of(aten.stft.default),
}
