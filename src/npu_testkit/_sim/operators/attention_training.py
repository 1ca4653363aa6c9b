"""Attention with a gradient and dropout."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim.operators import attending, dropout
from npu_testkit._sim.operators.attending import UNLIMITED, Masking
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.packing import unpack_bits
from npu_testkit._sim.operators.support import (
    given,
    has_dtype,
    has_rank,
    not_modelled,
    one_of,
    pull_back,
    refuse,
    require,
    rounded,
    same_dtype,
    wide,
)

_COPIES = 8  # a card stores each softmax statistic eight times over


def _in_use(ends: Sequence[int] | None) -> list[int] | None:
    """Trailing zeros mark sequences that take no part."""
    return None if ends is None else [end if any(ends[place:]) else max(ends) for place, end in enumerate(ends)]


@dataclass
class _Problem:
    """The settings that the forward and the backward pass share."""

    layout: str
    heads: int
    scale: float
    masking: Masking
    query_ends: Sequence[int] | None
    key_ends: Sequence[int] | None
    softmax_layout: str

    def __post_init__(self) -> None:
        self.layout = self.layout.upper()
        one_of("input_layout", self.layout, ("BSH", "SBH", "BSND", "BNSD", "TND"))
        one_of("softmax_layout", self.softmax_layout, ("", "TND") if self.layout == "TND" else ("",))
        if self.layout != "TND":
            refuse(**{"actual_seq_qlen or actual_seq_kvlen outside layout TND": bool(self.query_ends or self.key_ends)})
        if self.masking.mask is not None:
            has_rank("atten_mask", self.masking.mask, 2, 4)
        if self.masking.mode not in (5, 6):
            refuse(**{"prefix outside sparse_mode 5 and 6": bool(self.masking.prefix)})

    def queries(self, name: str, tensor: Tensor) -> list[Tensor]:
        return attending.split(name, tensor, self.layout, self.heads, _in_use(self.query_ends))

    def scores(self, query: Tensor, key: Tensor, value: Tensor, pse: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each sequence's masked scores and its values."""
        queries = self.queries("query", query)
        require(queries and key.dim() == query.dim(), f"query {list(query.shape)} and key {list(key.shape)} do not fit")
        heads = key.shape[self.layout.index("N")] if "N" in self.layout else key.shape[-1] // queries[0].shape[-1]
        keys = attending.split("key", key, self.layout, heads, _in_use(self.key_ends))
        values = attending.split("value", value, self.layout, heads, _in_use(self.key_ends))
        require(len(queries) == len(keys) == len(values), "query, key and value must hold as many sequences")
        if pse is not None and (self.layout == "TND" or pse.dim() != 4 or 1 < pse.shape[2] < queries[0].shape[1]):
            raise not_modelled(f"a pse of shape {list(pse.shape)} in layout {self.layout}")
        mask, whole = self.masking.mask, [max(part.shape[1] for part in parts) for parts in (queries, keys)]
        if mask is not None and self.masking.mode < 2 and self.layout != "TND":
            require(list(mask.shape[-2:]) == whole, f"atten_mask must be {whole} at its end, but is {list(mask.shape)}")
        biases = None if pse is None else wide(pse) * self.scale  # the bias is added before scaling
        for entry, (rows, columns, payload) in enumerate(zip(queries, keys, values, strict=True)):
            place = entry, rows.shape[1], columns.shape[1]
            bias = None if biases is None else attending.of_entry("pse", biases, *place)
            scores = attending.logits(rows, columns, self.scale, bias, self.masking.hidden(*place))
            yield scores, attending.for_each_query_head(payload, self.heads)

    def store(self, statistics: Sequence[Tensor], tokens: int) -> Tensor:
        copies = [statistic.float().expand(-1, -1, _COPIES) for statistic in statistics]
        if self.layout != "TND" or self.softmax_layout:
            return attending.join(copies, self.softmax_layout or "BNSD", tokens)
        # The shape says [token, head], but each sequence's part is stored head by head.
        return attending.join([part.reshape(-1, self.heads, _COPIES).transpose(0, 1) for part in copies], "TND", tokens)

    def load(self, name: str, stored: Tensor | None) -> list[Tensor]:
        packed = self.layout == "TND"
        statistics = given(name, stored)[..., :1]
        parts = attending.split(name, statistics, "TND" if packed else "BNSD", self.heads, _in_use(self.query_ends))
        by_head = packed and not self.softmax_layout
        return [part.transpose(0, 1).reshape(part.shape) if by_head else part for part in parts]


def _dropout_factors(
    scores: Sequence[Tensor], keep_prob: float, seed: int, offset: int, mask: Tensor | None = None
) -> Iterator[Tensor | float]:
    """Yield what each sequence's weights are multiplied by."""
    require(0 < keep_prob <= 1, f"keep_prob must be above 0 and at most 1, but is {keep_prob}")
    if keep_prob == 1:
        return itertools.repeat(1.0, len(scores))
    sizes = [part.numel() for part in scores]
    kept = dropout.draw(sum(sizes), 1 - keep_prob, seed, offset) if mask is None else unpack_bits(mask, sum(sizes))
    return (
        flags.view(part.shape).to(part.dtype) / keep_prob for flags, part in zip(kept.split(sizes), scores, strict=True)
    )


@operator(differentiable=True)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,  # this option and two more only trade speed for precision or order the work
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    refuse(padding_mask=padding_mask)
    same_dtype(query=query, key=key, value=value)
    masking = Masking(atten_mask, sparse_mode, pre_tockens, next_tockens, prefix, must_agree=True)
    problem = _Problem(input_layout, head_num, scale, masking, actual_seq_qlen, actual_seq_kvlen, softmax_layout)
    scores, values = zip(*problem.scores(query, key, value, pse), strict=True)
    if keep_prob < 1 and dropout_mask is None and not seed:
        seed, offset = dropout.next_position()

    outputs, maxima, sums = [], [], []
    factors = _dropout_factors(scores, keep_prob, seed, offset, dropout_mask)
    for part, payload, factor in zip(scores, values, factors, strict=True):
        weights, largest, total = attending.softmax(part, sink)
        outputs.append(weights * factor @ payload)
        maxima.append(largest)
        sums.append(total)
    tokens = attending.token_count(query, problem.layout)
    output = rounded(attending.join(outputs, problem.layout, tokens), query)
    cells = sum(part.numel() for part in scores)
    return output, problem.store(maxima, tokens), problem.store(sums, tokens), query.new_empty(0), seed, offset, cells


@operator(differentiable=True, host_arguments=("actual_seq_qlen", "actual_seq_kvlen"), host_results=(4, 5))
def npu_fusion_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    query_ends, key_ends = (None if ends is None else ends.tolist() for ends in (actual_seq_qlen, actual_seq_kvlen))
    output, largest, total, unused, seed, offset, _ = npu_fusion_attention(
        query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, scale, keep_prob, pre_tockens,
        next_tockens, inner_precise, prefix, query_ends, key_ends, sparse_mode, gen_mask_parallel, sync, softmax_layout,
        sink,
    )  # fmt: skip
    return output, largest, total, unused, torch.tensor([seed]), torch.tensor([offset])


@operator()
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNLIMITED,
    next_tockens: int = UNLIMITED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,  # follows from the shapes
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
) -> tuple[Tensor, Tensor, Tensor, None, Tensor]:
    """Use the statistics and output that are passed in: in ring attention they span more keys than this call sees."""
    refuse(softmax_in=softmax_in is not None and softmax_in.numel() > 0)
    masking = Masking(atten_mask, sparse_mode, pre_tockens, next_tockens, prefix, must_agree=True)
    problem = _Problem(input_layout, head_num, scale_value, masking, actual_seq_qlen, actual_seq_kvlen, softmax_layout)

    def potential(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A number whose gradient, with the statistics held fixed, is the one that is wanted."""
        scores, values = zip(*problem.scores(query, key, value, None), strict=True)
        terms = []
        for part, payload, factor, largest, total, upstream, output in zip(
            scores,
            values,
            _dropout_factors(scores, keep_prob, seed, offset),
            problem.load("softmax_max", softmax_max),
            problem.load("softmax_sum", softmax_sum),
            problem.queries("dy", dy.clone()),
            problem.queries("attention_in", given("attention_in", attention_in)),
            strict=True,
        ):
            weights = (part - largest).exp() / total.where(total != 0, 1)
            terms.append((weights * (upstream @ payload.mT * factor - (upstream * output).sum(-1, True))).sum())
        return torch.stack(terms).sum()

    dq, dk, dv = pull_back(potential, [query, key, value], torch.ones(()))
    return rounded(dq, query), rounded(dk, key), rounded(dv, value), None, torch.empty(0, dtype=torch.float32)


@operator(host_arguments=("seed", "offset", "actual_seq_qlen", "actual_seq_kvlen"))
def npu_fusion_attention_grad_v3(
    *arguments: Any,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """The same as `npu_fusion_attention_grad`, with tensors for its integers."""
    refuse(**{name: options.pop(name, None) for name in ("pse", "padding_mask", "sink")})
    for name, number in (("seed", seed), ("offset", offset)):
        has_dtype(name, given(name, number), torch.int32, torch.int64)
        options[name] = int(given(name, number))
    for name, ends in (("actual_seq_qlen", actual_seq_qlen), ("actual_seq_kvlen", actual_seq_kvlen)):
        options[name] = None if ends is None else ends.tolist()
    return npu_fusion_attention_grad(*arguments, **options)
