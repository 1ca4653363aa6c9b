"""Dropout with masks of packed bits.

A seed and an offset fix a mask, as on a card, though the bits are not the ones that a card would draw.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.packing import pack_bits, unpack_bits
from npu_testkit._sim.operators.support import require, rounded, wide

_MASK_ALIGNMENT = 128


def _word(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**31, (), device="npu", generator=generator))


def _first_word(seed: int) -> int:
    return _word(torch.Generator("npu").manual_seed(seed))


def next_position() -> tuple[int, int]:
    """Advance the device's random stream, and name where it stood. Straight after seeding, the offset is 0."""
    seed = torch.get_device_module("npu").initial_seed()
    return (seed + 2**63) % 2**64 - 2**63, _word() ^ _first_word(seed)


def draw(count: int, p: float, seed: int, offset: int) -> Tensor:
    """Return flags of which a share p is False."""
    require(0 <= p <= 1, f"the dropout probability must be from 0 to 1, but is {p}")
    generator = torch.Generator().manual_seed(_first_word(seed) ^ offset)
    return torch.rand(count, generator=generator, dtype=torch.float32) >= p


def _mask(size: Sequence[int], p: float, seed: int, offset: int) -> Tensor:
    count = math.prod(size)
    return pack_bits(functional.pad(draw(count, p, seed, offset), (0, -count % _MASK_ALIGNMENT)))


@operator()
def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool | None = True,  # both options only choose a stream
    sync: bool | None = None,
) -> Tensor:
    return _mask(size, p, seed, offset)


@operator(differentiable=True)
def npu_dropout_do_mask(self: Tensor, mask: Tensor, p: float) -> tuple[Tensor, Tensor]:
    require(0 <= p <= 1, f"the dropout probability must be from 0 to 1, but is {p}")
    kept = unpack_bits(mask, self.numel()).view(self.shape)
    return rounded(wide(self) * kept * (1 / (1 - p) if p < 1 else 0), self), mask


@operator(differentiable=True)
def _npu_dropout(self: Tensor, p: float) -> tuple[Tensor, Tensor]:
    return npu_dropout_do_mask(self, _mask(self.shape, p, *next_position()), p)


@operator(differentiable=True, on_device=True)
def dropout_with_byte_mask(self: Tensor, p: float, train: bool) -> Tensor:
    return torch.dropout(self, p, train)


@operator(differentiable=True)
def npu_dropout_with_add_softmax(
    self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    shares = torch.add(wide(x1), wide(self), alpha=alpha).softmax(dim)
    dropped, mask = _npu_dropout(shares, prob)
    mask = functional.pad(mask, (0, max(self.numel() - len(mask), 0)))[: self.numel()]  # a byte for each element
    return mask, rounded(shares.detach(), self), rounded(dropped, self)
