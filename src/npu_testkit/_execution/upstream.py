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


def upstream_gradient(
    shape: Sequence[int], dtype: torch.dtype, seed: int, name: str, *, centred: bool = False
) -> torch.Tensor:
    """Return values between -1 and 2 on the CPU, rounded to `dtype`. No global random stream is touched.

    Without a mean, each term of a backward pass that sums over a row would cancel. Goldens are stored by the values,
    and so get `centred` ones, between -2 and 2.
    """
    count, low = math.prod(shape), -2 if centred else -1
    drawn = torch.complex64 if dtype.is_complex else torch.float32
    # Not randn, whose last bit depends on the host's vector unit: goldens are looked up by these values.
    values = torch.rand(min(count, PERIOD), generator=seeded_generator(seed, name), dtype=drawn, device="cpu")
    values = values.sub_(-low / (2 - low) * (1 + 1j if dtype.is_complex else 1)).mul_(2 - low).to(dtype)
    if count > PERIOD:
        values = torch.cat([values] * (count // PERIOD) + [values[: count % PERIOD]])
    return values.view(tuple(shape))
