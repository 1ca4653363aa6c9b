"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_testkit._sim.operators.activations import halves
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import has_rank, one_of, refuse, require, rounded, same_dtype, wide


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    """Map each pair (a, b) to (-b, a). The mode says which elements form a pair."""
    first, second = halves(x)
    if mode == "half":
        return torch.cat([-second, first], -1)
    if mode == "quarter":
        return torch.cat([_quarter_turn(first, "half"), _quarter_turn(second, "half")], -1)
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, how: str | Tensor) -> Tensor:
    values = wide(x)
    turned = _quarter_turn(values, how) if isinstance(how, str) else values @ how.detach().to(values.dtype)
    return rounded(values * wide(cos).expand_as(x) + turned * wide(sin).expand_as(x), x)


def _rotate_heads(x: Tensor, table: Tensor, head_size: int, mode: str) -> Tensor:
    """Rotate the start of each head of [token, heads * size] by a table of [token, cosines then sines]."""
    heads = x.reshape(len(x), -1, head_size)
    cos, sin = (
        part.repeat(1, 1, 2) if mode == "half" else part.repeat_interleave(2, -1) for part in halves(table[:, None])
    )
    width = table.shape[-1]
    return torch.cat([_rotate(heads[..., :width], cos, sin, mode), heads[..., width:]], -1).reshape(x.shape)


@operator(differentiable=True)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    return _rotate(self, r1, r2, rotary_mode if rotate is None else rotate)


@operator(mutates=("query", "key"))
def npu_apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    one_of("layout", layout, ("BSND", "SBND", "BNSD", "TND", "BSH"))  # broadcasting serves them all
    one_of("rotary_mode", rotary_mode, ("half", "interleave", "quarter"))
    same_dtype(query=query, key=key, cos=cos, sin=sin)
    rotated_query, rotated_key = _rotate(query, cos, sin, rotary_mode), _rotate(key, cos, sin, rotary_mode)
    return query.copy_(rotated_query), key.copy_(rotated_key)


@operator()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotate(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin, "half")


@operator()
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    rotary_mode = rotary_mode or "half"
    one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    one_of("cache_mode", cache_mode, ("default", "interleave", None))
    has_rank("positions", positions, 2 if any(mrope_section or ()) else 1)
    table = cos_sin_cache[positions]
    if mrope_section and any(mrope_section):
        require(
            len(mrope_section) == len(positions) and 2 * sum(mrope_section) == table.shape[-1],
            f"mrope_section {mrope_section} needs one entry per row of positions, adding up to half the cache's width",
        )
        axes = torch.repeat_interleave(torch.tensor(mrope_section))  # the row of positions that each frequency reads
        if cache_mode == "interleave":
            uneven = len(mrope_section) != 3 or mrope_section[1] != mrope_section[2]
            refuse(**{"cache_mode='interleave' with other sections than [a, b, b]": uneven})
            columns = torch.arange(len(axes))
            axes = columns % 3 * (columns < 3 * mrope_section[1])
        table = table.gather(0, axes.repeat(2).expand(1, *table.shape[1:]))[0]
    return _rotate_heads(query, table, head_size, rotary_mode), _rotate_heads(key, table, head_size, rotary_mode)


@operator(mutates=("query", "key"))
def _npu_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    mode = "half" if is_neox_style else "interleave"
    rotated_query, rotated_key = npu_mrope(positions, query, key, cos_sin_cache, head_size, rotary_mode=mode)
    query.copy_(rotated_query)
    key.copy_(rotated_key)
