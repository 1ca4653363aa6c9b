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
    """Return uniform values with a mean, on the CPU and rounded to `dtype`. No global random stream is touched.

    Without a mean, each term of a backward pass that sums over a row would cancel. With large values, a long sum would
    overflow fp16. Goldens are stored by the values, and so get `centred` ones, between -2 and 2.
    """
    count, least = math.prod(shape), 2**-4 if dtype == torch.bfloat16 else 2**-7  # 16 roundings
    mean, width = (0, 4) if centred else (min(max(8 / math.sqrt(count or 1), least), 1 / 2), 3)
    scale = 1 / 16 if count > PERIOD and not centred else 1  # as for the logits of a language model
    drawn = torch.complex64 if dtype.is_complex else torch.float32
    # Not randn, whose last bit depends on the host's vector unit: goldens are looked up by these values.
    values = torch.rand(min(count, PERIOD), generator=seeded_generator(seed, name), dtype=drawn, device="cpu")
    values = values.sub_((1 / 2 - mean / width) * (1 + 1j if dtype.is_complex else 1)).mul_(width * scale).to(dtype)
    if count > PERIOD:
        values = torch.cat([values] * (count // PERIOD) + [values[: count % PERIOD]])
    return values.view(tuple(shape))
