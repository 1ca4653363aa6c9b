"""The dropout layers of `torch_npu.contrib`."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn


def _check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def dropout_with_byte_mask(input1: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    _check_probability(p)
    if inplace:
        raise ValueError("dropout_with_byte_mask cannot work in place")
    dropped: Tensor = torch.ops.npu.dropout_with_byte_mask(input1, p, training)
    return dropped


class DropoutWithByteMask(nn.Module):
    def __init__(self, p: float = 0.5, inplace: bool = False, max_seed: int = 1023) -> None:
        super().__init__()
        _check_probability(p)
        self.p, self.inplace = p, inplace

    def forward(self, input1: Tensor) -> Tensor:
        return dropout_with_byte_mask(input1, self.p, self.training, self.inplace)


class NpuDropPath(nn.Module):
    """Drops whole samples. A card draws its numbers one pass ahead, and only after `enable_droppath_ensemble`."""

    _requested: ClassVar[set[object]] = set()
    _drawn: ClassVar[set[object]] = set()

    def __init__(self, drop_prob: float | None = None) -> None:
        if drop_prob is None:
            raise TypeError("NpuDropPath needs drop_prob, although it has a default")
        super().__init__()
        self.drop_prob, self.keep_prob = drop_prob, 1 - drop_prob

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.drop_prob):
            return x
        if not isinstance(x, Tensor):
            raise RuntimeError(f"NpuDropPath takes a tensor, not {type(x).__name__}")
        self._requested.add(kind := (x.shape, x.dtype, x.device))
        if kind not in self._drawn:
            return x
        return x / self.keep_prob * x.new_empty(len(x), *[1] * (x.dim() - 1)).bernoulli_(self.keep_prob)

    @classmethod
    def enable_droppath_ensemble(cls, model: nn.Module) -> None:
        model.register_forward_pre_hook(lambda *_: cls._drawn.update(cls._requested))
