"""Mixtures of experts: choosing them, and moving tokens to them and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators import activations
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.quantizing import quantize, quantize_rows
from npu_testkit._sim.operators.support import (
    given,
    has_rank,
    has_shape,
    is_on,
    not_modelled,
    one_of,
    plus,
    refuse,
    require,
    rounded,
    running_to_sizes,
    same_dtype,
    times,
    unwritten,
    wide,
)


def _best(scores: Tensor, k: int, name: str = "k") -> Tensor:
    """Return the positions of the k largest scores. Of equal ones the earlier wins."""
    require(0 < k <= scores.shape[-1], f"{name} must be from 1 to {scores.shape[-1]}, but is {k}")
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def _retire(experts: Tensor, finished: Tensor | None, count: int) -> Tensor:
    """Send finished rows to an expert that does not exist."""
    has_shape("finished", finished, *experts.shape[:-1])
    return (experts if finished is None else experts.masked_fill(finished.unsqueeze(-1), count)).int()


def _rows_or_zeros(rows: Tensor, positions: Tensor) -> Tensor:
    """Gather rows, where position -1 stands for a row of zeros."""
    require(positions.ge(-1).all() and positions.lt(len(rows)).all(), f"a row index is outside -1 to {len(rows) - 1}")
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[positions.long()]


@operator()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    has_rank("x", x, 2, 3)
    shares = rounded(wide(x).softmax(-1), x)
    experts = _best(shares, k)
    row_idx = torch.arange(experts.numel(), dtype=torch.int32).view(k, -1).T.reshape(experts.shape)
    return shares.gather(-1, experts), _retire(experts, finished, x.shape[-1]), row_idx


@operator()
def npu_moe_gating_top_k_softmax_v2(
    x: Tensor,
    *,
    k: int = 1,
    finished: Tensor | None = None,
    renorm: int | None = 0,
    output_softmax: bool | None = False,
) -> tuple[Tensor, Tensor, Tensor]:
    has_rank("x", x, 2, 3)
    one_of("renorm", renorm or 0, (0, 1))
    experts, shares = _best(x, k), wide(x).softmax(-1)
    chosen = wide(x).gather(-1, experts).softmax(-1) if renorm else shares.gather(-1, experts)
    every_share = shares.float() if output_softmax and not renorm else torch.empty(0, dtype=torch.float32)
    return rounded(chosen, x), _retire(experts, finished, x.shape[-1]), every_share


@operator(differentiable=True)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    has_rank("x", x, 2)
    has_shape("bias", bias, x.shape[1])
    same_dtype(x=x, bias=bias)
    one_of("group_select_mode", group_select_mode, (0, 1))
    refuse(norm_type=norm_type not in (0, 1))
    shares = wide(x).sigmoid() if norm_type else wide(x).softmax(-1)
    groups = plus(shares, bias).detach().unflatten(-1, (group_count, -1))
    merit = groups.topk(1 + group_select_mode).values.sum(-1)
    open_groups = torch.zeros_like(merit, dtype=torch.bool).scatter(-1, _best(merit, k_group, "k_group"), True)
    experts = _best(groups.where(open_groups.unsqueeze(-1), -math.inf).flatten(1), k)
    chosen = shares.gather(-1, experts)
    if norm_type:
        chosen = chosen / (chosen.sum(-1, keepdim=True) + eps)
    # A card leaves the last result unwritten unless it is asked for.
    every_share = shares.detach() if out_flag else torch.full_like(shares, math.nan)
    return rounded(chosen * routed_scaling_factor, x), experts.int(), every_share.float()


@operator()
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    has_rank("x", x, 2)
    require(
        expert_idx.dim() == 2 and row_idx.shape == expert_idx.shape and len(expert_idx) == len(x) and active_num >= 0,
        f"row_idx and expert_idx must both be [{len(x)}, k], and active_num must not be negative",
    )
    experts, order = expert_idx.flatten().sort(stable=True)
    sources = row_idx.flatten()[order].long()
    return x[sources[: active_num * expert_idx.shape[1]] % max(len(x), 1)], sources.argsort().int(), experts


def _token_counts(counts: Tensor, kind: int, first: int, expert_num: int) -> Tensor:
    if kind < 2:
        return counts if kind else counts.cumsum(0)
    busy = counts.nonzero()
    return functional.pad(torch.cat([busy + first, counts[busy]], 1), (0, 0, 0, expert_num - len(busy)))


@operator()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,  # the counts are returned either way
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if quant_mode not in (-1, 0, 1):
        raise not_modelled(f"quant_mode={quant_mode}")
    has_rank("x", x, 2)
    require(expert_idx.dim() == 2 and len(expert_idx) == len(x), f"expert_idx must be [{len(x)}, k]")
    one_of("drop_pad_mode", drop_pad_mode, (0, 1))
    one_of("row_idx_type", row_idx_type, (0,) if drop_pad_mode else (0, 1))
    one_of("expert_tokens_num_type", expert_tokens_num_type, (0, 1, 2))
    require(offset is None or quant_mode == 0, "only quant_mode=0 takes an offset")
    first, stop = active_expert_range or (0, expert_num)
    require(0 <= first < stop, "expert_num or active_expert_range must name at least one expert")
    is_older_kernel = is_on("310P")
    if is_older_kernel:
        require(not drop_pad_mode and quant_mode == -1, "the 310P's kernel neither drops nor quantises")

    # A copy is one token sent to one expert. `sources` holds the copy in each row of the result, or -1.
    experts = expert_idx.flatten().long() - first
    order = experts.where(experts >= 0, torch.iinfo(torch.int64).max).argsort(stable=True)
    counts = experts[experts >= 0].bincount(minlength=stop - first)[: stop - first]
    copies = order[: int(counts.sum())]
    slots, rows = torch.arange(len(copies)), len(experts) if active_num <= 0 else min(active_num, len(experts))
    if drop_pad_mode:
        require(expert_capacity > 0, f"drop_pad_mode=1 needs a positive expert_capacity, not {expert_capacity}")
        places = slots - (counts.cumsum(0) - counts)[experts[copies]]
        fits = places < expert_capacity
        copies, slots = copies[fits], (experts[copies] * expert_capacity + places)[fits]
        rows = len(counts) * expert_capacity
    sources = torch.full((max(rows, len(experts)),), -1).scatter(0, slots, copies)[:rows]
    row_idx = order if row_idx_type else torch.full_like(experts, -1).scatter(0, copies, slots)

    tokens = sources // max(expert_idx.shape[1], 1)
    expanded, scales = _rows_or_zeros(x, tokens), unwritten(torch.empty(rows, dtype=torch.float32))
    if quant_mode == 0:
        shifted = plus(times(wide(expanded), given("scale", scale)), given("offset", offset))
        expanded = quantize(shifted * (sources >= 0).unsqueeze(1))
    elif quant_mode == 1:
        if scale is not None and len(scale) != 1:
            scale = scale[_rows_or_zeros(experts, sources)]
        expanded, scales = quantize_rows(times(wide(expanded), scale if rows else None))
    elif scale is not None:
        scales = _rows_or_zeros(scale, tokens)
    if drop_pad_mode:
        expanded = expanded.unflatten(0, (-1, expert_capacity))
    else:
        expanded = torch.cat([expanded[: len(copies)], unwritten(expanded[len(copies) :])])
    if is_older_kernel:
        return expanded, row_idx.int(), counts.cumsum(0).int(), unwritten(torch.empty(expert_num, dtype=torch.int32))
    return expanded, row_idx.int(), _token_counts(counts, expert_tokens_num_type, first, expert_num), scales


@operator()
def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    has_rank("sorted_expert_for_source_row", sorted_expert_for_source_row, 1)
    ends = torch.searchsorted(sorted_expert_for_source_row.contiguous(), torch.arange(num_expert), right=True)
    return ends.to(sorted_expert_for_source_row.dtype)


@operator()
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    one_of("drop_pad_mode", drop_pad_mode or 0, (0, 1, 2, 3))
    k = (k or 1) if scales is None else scales.shape[1]
    by_token = drop_pad_mode in (2, 3)
    positions = expanded_src_to_dst_row.reshape(-1, k) if by_token else expanded_src_to_dst_row.reshape(k, -1).T
    copies = _rows_or_zeros(wide(expanded_permuted_rows).flatten(0, -2), positions)
    if bias is not None:
        copies = plus(copies, bias[given("export_for_source_row", export_for_source_row).long()])
    mixed = times(copies, None if scales is None else scales.unsqueeze(-1)).sum(1)
    return rounded(plus(plus(mixed, skip1), skip2), expanded_permuted_rows)


@operator(differentiable=True)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    refuse(padded_mode=padded_mode)
    has_rank("tokens", tokens, 2)
    require(len(indices) == len(tokens), f"indices has {len(indices)} rows for {len(tokens)} tokens")
    order = indices.flatten().argsort(stable=True)
    sources = order[: num_out_tokens or None] // indices.shape[1:].numel()
    return wide(tokens)[sources].to(tokens.dtype), order.argsort().int()


@operator(differentiable=True)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,  # only padded_mode reads it
) -> Tensor:
    refuse(padded_mode=padded_mode)
    has_rank("permuted_tokens", permuted_tokens, 2)
    has_rank("sorted_indices", sorted_indices, 1)
    has_shape("probs", probs, None, None)
    copies = _rows_or_zeros(wide(permuted_tokens), sorted_indices.where(sorted_indices < len(permuted_tokens), -1))
    if probs is not None:
        copies = times(copies.unflatten(0, probs.shape), probs.unsqueeze(-1)).sum(1)
    return rounded(copies, permuted_tokens)


_FFN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "fastgelu": activations.fast_gelu,
    "silu": functional.silu,
}


@operator()
def npu_ffn(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    activation: str,
    *,
    expert_tokens: Sequence[int] | None = None,
    expert_tokens_index: Sequence[int] | None = None,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    inner_precise: int | None = None,  # only trades speed for precision
) -> Tensor:
    refuse(**{f"activation={activation!r}": activation.endswith("glu")})
    one_of("activation", activation, _FFN_ACTIVATIONS)
    same_dtype(x=x, weight1=weight1, weight2=weight2)
    require(not (expert_tokens and expert_tokens_index), "expert_tokens and expert_tokens_index exclude each other")
    rows = wide(x).flatten(0, -2)
    sizes = expert_tokens or running_to_sizes(expert_tokens_index or [], len(rows), "expert_tokens_index")
    has_rank("weight1", weight1, 3 if sizes else 2)

    def layer(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not sizes:
            return plus(values @ wide(weight), bias)
        products = [part @ matrix for part, matrix in zip(values.split(list(sizes)), wide(weight), strict=True)]
        return plus(torch.cat(products), None if bias is None else bias.repeat_interleave(torch.tensor(sizes), 0))

    hidden = rounded(_FFN_ACTIVATIONS[activation](layer(rows, weight1, bias1)), x)  # the matrix unit takes x's dtype
    return rounded(layer(wide(hidden), weight2, bias2), x).view(*x.shape[:-1], -1)
