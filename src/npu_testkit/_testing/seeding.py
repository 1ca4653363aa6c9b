"""Seeding every random stream that a test may draw from."""

from __future__ import annotations

import random
import zlib

import numpy as np
import torch

from npu_testkit._base import settings


def seed_for(test_id: str) -> int:
    """Return the seed of one test. Unlike `hash`, a checksum is the same in every process."""
    return zlib.crc32(f"{settings.seed()}:{test_id}".encode())


def seed_everything(seed: int) -> None:
    """Seed Python, numpy's global stream and torch, on the CPU and on every device that has started."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
