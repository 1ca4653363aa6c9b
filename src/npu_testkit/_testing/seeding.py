"""Seeding every random stream that a test may draw from."""

from __future__ import annotations

import random

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    """Seed Python, numpy's global stream and torch, on the CPU and on every device that has started."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
