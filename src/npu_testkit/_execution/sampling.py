"""A part of a large tensor that stands for the whole."""

from __future__ import annotations

import torch


def sample(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return about `size` evenly spaced values. The step is odd, so as not to fall in line with rows or blocks."""
    return tensor.flatten()[:: tensor.numel() // size | 1]
