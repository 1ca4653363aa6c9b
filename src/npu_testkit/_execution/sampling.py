"""A part of a large tensor that stands for the whole."""

from __future__ import annotations

import torch


def sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return about `size` evenly spaced values. The step is odd, so as not to fall in line with rows or blocks."""
    step = tensor.numel() // size | 1
    return tensor.flatten()[::step] if step > 1 else tensor.flatten()


def typical_size(tensor: torch.Tensor) -> float:
    """Return the median magnitude of the finite values that are not zero, from a sample."""
    sizes = sample(tensor.detach(), 4096).to(torch.complex128 if tensor.is_complex() else torch.float64).abs()
    sizes = sizes[sizes.isfinite() & (sizes != 0)]
    return float(sizes.median()) if sizes.numel() else 0.0
