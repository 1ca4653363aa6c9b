"""Seeded random upstream gradients. All ones would hide a backward that reads the wrong position, or returns zeros."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import torch

# Drawing costs more than a cheap operator does, so a large gradient repeats. No stride or block shares a prime period.
PERIOD = 65521


def seeded_generator(seed: int, name: str) -> torch.Generator:
    """Return a CPU generator that depends on the seed and the name alone."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))


def upstream_gradient(shape: Sequence[int], dtype: torch.dtype, seed: int, name: str) -> torch.Tensor:
    """Return values between -2 and 2 on the CPU, rounded to `dtype`. No global random stream is touched."""
    count = math.prod(shape)
    drawn = torch.complex64 if dtype.is_complex else torch.float32
    # Not randn, whose last bit depends on the host's vector unit: goldens are looked up by these values.
    values = torch.rand(min(count, PERIOD), generator=seeded_generator(seed, name), dtype=drawn, device="cpu")
    values = values.sub_(0.5 + 0.5j if dtype.is_complex else 0.5).mul_(4).to(dtype)
    if count > PERIOD:
        values = torch.cat([values] * (count // PERIOD) + [values[: count % PERIOD]])
    return values.view(tuple(shape))
