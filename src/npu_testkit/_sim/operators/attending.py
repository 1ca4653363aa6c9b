"""What all attention operators share: layouts, masks, and the maths for one sequence of [head, token, size]."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_testkit._sim.operators.support import given, has_rank, not_modelled, one_of, require, running_to_sizes, wide

UNLIMITED = 2147483647
_COMPRESSED = 2048  # the side of the one triangle that stands for a causal mask of any size


def split(name: str, tensor: Tensor, layout: str, heads: int, ends: Sequence[int] | None = None) -> list[Tensor]:
    """Cut a tensor into sequences. A layout with a T packs them end to end, and `ends` says where each stops."""
    require(tensor.dim() == len(layout), f"{name} has shape {list(tensor.shape)}, which is not {layout}")
    values = wide(tensor)
    if layout.endswith("H"):
        require(heads > 0 and tensor.shape[-1] % heads == 0, f"{name} has {tensor.shape[-1]} columns for {heads} heads")
        values, layout = values.unflatten(-1, (heads, -1)), layout[:-1] + "ND"
    found = values.shape[layout.index("N")]
    require(found == heads, f"{name} has {found} heads in layout {layout}, but {heads} were stated")
    if "T" not in layout:
        return list(values.permute([layout.index(axis) for axis in "BNSD"]))
    values = values.permute([layout.index(axis) for axis in "NTD"])
    sizes = running_to_sizes(given(f"the lengths of the sequences in {name}", ends), values.shape[1], "the lengths")
    return list(values[:, : sum(sizes)].split(sizes, 1))


def join(sequences: Sequence[Tensor], layout: str, tokens: int) -> Tensor:
    """Undo `split`, filling up with zeros to a number of tokens."""

    def padded(tensor: Tensor) -> Tensor:
        return torch.nn.functional.pad(tensor, (0, 0, 0, tokens - tensor.shape[1]))

    if "T" in layout:
        return padded(torch.cat(list(sequences), 1)).permute(["NTD".index(axis) for axis in layout])
    joined = torch.stack([padded(sequence) for sequence in sequences])
    joined = joined.permute(["BNSD".index(axis) for axis in layout.replace("H", "ND")])
    return joined.flatten(-2) if layout.endswith("H") else joined


def token_count(tensor: Tensor, layout: str) -> int:
    return tensor.shape[layout.index("T" if "T" in layout else "S")]


def of_entry(name: str, table: Tensor, entry: int, rows: int, columns: int) -> Tensor:
    """Return one sequence's part of a mask or bias of [batch or 1, head or 1, row or 1, column]."""
    require(
        (table.shape[2] == 1 or table.shape[2] >= rows)
        and table.shape[3] >= columns
        and len(table) > entry * (len(table) > 1),
        f"{name} of shape {list(table.shape)} does not cover sequence {entry}, of {rows} queries and {columns} keys",
    )
    return table[entry if len(table) > 1 else 0, :, :rows, :columns]


@dataclass
class Masking:
    """Which keys each query must not see. Without a mask nothing is hidden, whatever the other fields say.

    Attributes:
        mode: 0 is the mask within a band from the top left; 1 the mask alone; 2 and 3 causal from the top left and
            the bottom right; 4 a band from the bottom right; 5 and 6 are like 3, with a prefix that all queries see.
        before: How far the band reaches back, and `after` how far ahead.
        must_agree: The band is only a licence to skip work, so the mask must hide all that lies outside it.
    """

    mask: Tensor | None
    mode: int
    before: int = UNLIMITED
    after: int = UNLIMITED
    prefix: Sequence[int] | None = None
    must_agree: bool = False

    def __post_init__(self) -> None:
        if self.mode in (7, 8):
            raise not_modelled(f"sparse_mode={self.mode}")
        one_of("sparse_mode", self.mode, range(7))
        if self.mask is not None:
            one_of("atten_mask's dtype", self.mask.dtype, (torch.bool, torch.uint8, torch.int8))
            has_rank("atten_mask", self.mask, 2, 3, 4)
            self.mask = self.mask.bool()

    @functools.cached_property
    def _is_compressed(self) -> bool:
        pattern = torch.ones(_COMPRESSED, _COMPRESSED, dtype=torch.bool).triu_(1)
        if self.mode == 6:
            pattern = torch.cat([pattern, pattern[_COMPRESSED // 2 - 1].expand(_COMPRESSED // 2, -1)])
        return self.mask is not None and self.mode != 5 and torch.equal(self.mask.squeeze(), pattern)

    def _implied(self, entry: int, rows: int, columns: int) -> Tensor:
        ahead = torch.arange(columns) - torch.arange(rows).unsqueeze(1) - (columns - rows if self.mode > 2 else 0)
        if self.mode in (0, 4):
            return (ahead > self.after) | (ahead < -self.before)
        if self.mode in (5, 6):
            return (ahead > 0) & (torch.arange(columns) >= given("prefix", self.prefix)[entry])
        return ahead > 0

    def hidden(self, entry: int, rows: int, columns: int) -> Tensor | None:
        if self.mask is None:
            return None
        if self.mode > 1 and self._is_compressed:
            return self._implied(entry, rows, columns)
        table = self.mask[None, None] if self.mask.dim() == 2 else self.mask.unsqueeze(1).flatten(1, -3)
        mask = of_entry("atten_mask", table, entry, rows, columns)
        if self.mode == 1:
            return mask
        implied = self._implied(entry, rows, columns)
        if self.mode == 0:
            require(
                not (self.must_agree and (implied & ~mask).any()),
                f"atten_mask must hide every key outside the band of {self.before} before and {self.after} after",
            )
            return mask | implied
        require(
            (mask == implied).all(),
            f"atten_mask is not the mask of sparse_mode={self.mode}; causal and band modes take "
            f"torch.ones({_COMPRESSED}, {_COMPRESSED}).triu(1).bool()",
        )
        return implied


def for_each_query_head(shared: Tensor, heads: int) -> Tensor:
    require(heads % len(shared) == 0, f"{len(shared)} key and value heads cannot be shared by {heads} query heads")
    return shared if len(shared) == heads else shared.repeat_interleave(heads // len(shared), 0)


def logits(query: Tensor, key: Tensor, scale: float, bias: Tensor | None, hidden: Tensor | None) -> Tensor:
    scores = (query @ for_each_query_head(key, len(query)).mT).mul_(scale)
    if bias is not None:
        scores = scores.add_(bias)
    return scores if hidden is None else scores.masked_fill_(hidden, -math.inf)


def softmax(scores: Tensor, sink: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights, each row's largest score, and its sum of exponentials. A row that sees nothing is all 0."""
    nothing = scores.new_full((*scores.shape[:-1], 1), torch.finfo(torch.float32).min)
    extra = None if sink is None else wide(sink).view(-1, 1, 1)
    largest = nothing.maximum(scores.detach().amax(-1, keepdim=True)) if scores.shape[-1] else nothing
    if extra is not None:
        largest = largest.maximum(extra.detach())
    powers = (scores - largest).exp_()
    total = powers.sum(-1, keepdim=True) + (0 if extra is None else (extra - largest).exp())
    return powers / total.where(total != 0, 1), largest, total.detach()
