"""Sparse attention, and choosing the keys that it will look at."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from npu_testkit._sim.operators import attending
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import (
    given,
    has_rank,
    has_shape,
    one_of,
    require,
    running_to_sizes,
    same_dtype,
    same_shape,
    wide,
)

_NO_KEY = -1
_Cut = Callable[[Tensor], list[Tensor]]


def _sequences(name: str, tensor: Tensor, layout: str, lengths: Tensor | None, table: Tensor | None) -> list[Tensor]:
    """Return a view or copy of each sequence, with its tokens first."""
    if layout == "TND":
        sizes = running_to_sizes(given(name, lengths).tolist(), len(tensor), name)
        return list(tensor[: sum(sizes)].split(sizes))
    if layout == "PA_BSND":
        blocks = zip(given("block_table", table), given(name, lengths).tolist(), strict=True)
        tensor_rows = [tensor[row[: -(-size // tensor.shape[1])].long()].flatten(0, 1) for row, size in blocks]
    else:
        tensor_rows = list(tensor)
    sizes = [len(row) for row in tensor_rows] if lengths is None else lengths.tolist()
    fits = len(sizes) == len(tensor_rows) and all(0 <= n <= len(row) for n, row in zip(sizes, tensor_rows, strict=True))
    require(fits, f"{name} must give a length for each of {len(tensor_rows)} sequences that fits it, not {sizes}")
    return [row[:size] for row, size in zip(tensor_rows, sizes, strict=True)]


def _cuts(
    layout_query: str, query_lengths: Tensor | None, layout_key: str, key_lengths: Tensor | None, table: Tensor | None
) -> tuple[_Cut, _Cut]:
    return (
        lambda tensor: _sequences("actual_seq_lengths_query", tensor, layout_query, query_lengths, None),
        lambda tensor: _sequences("the keys' lengths", tensor, layout_key, key_lengths, table),
    )


def _check_layouts(query: Tensor, key: Tensor, layout_query: str, layout_key: str, sparse_mode: int) -> None:
    one_of("layout_query", layout_query, ("BSND", "TND"))
    one_of("the keys' layout", layout_key, (layout_query, "PA_BSND"))
    one_of("sparse_mode", sparse_mode, (0, 3))
    has_rank("query", query, len(layout_query))
    has_rank("key", key, len(layout_key.removeprefix("PA_")))
    require(query.numel() and key.numel(), "query and key must not be empty")
    require(key.shape[-2] == 1, f"key must have one head, but has {key.shape[-2]}")


def _hidden(rows: int, columns: int, sparse_mode: int) -> Tensor:
    """Mode 3 is causal, with the last query seeing every key."""
    return torch.full((rows, columns), sparse_mode == 3).triu(columns - rows + 1)


def _best_keys(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    key_scale: Tensor,
    cuts: tuple[_Cut, _Cut],
    count: int,
    sparse_mode: int,
) -> tuple[Tensor, Tensor]:
    """Return the positions of each query's best keys, and their scores."""
    require(count > 0, f"sparse_count must be positive, but is {count}")
    has_shape("weights", weights, *query.shape[:-1])
    chosen = torch.full((*query.shape[:-2], 1, count), _NO_KEY, dtype=torch.int32)
    best, (of_queries, of_keys) = torch.full(chosen.shape, -torch.inf, dtype=torch.float32), cuts
    parts = *map(of_queries, (chosen, best, query, weights)), of_keys(key), of_keys(key_scale)
    require(len(parts[0]) == len(parts[-1]), "query and key must hold as many sequences")
    for places, values, rows, factor, columns, scale in zip(*parts, strict=True):
        products = (rows.float() @ columns[:, 0].T.float()).relu()
        hidden = _hidden(len(rows), len(columns), sparse_mode)
        scores = (torch.einsum("qh,qhk->qk", factor.float(), products) * scale[:, 0]).masked_fill(hidden, -torch.inf)
        order = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
        places[:, 0, : order.shape[1]] = order.masked_fill(hidden.gather(1, order), _NO_KEY)
        values[:, 0, : order.shape[1]] = scores.gather(1, order)
    return chosen, best


@operator()
def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Tensor:
    _check_layouts(query, key, layout_query, layout_key, sparse_mode)
    require(query_quant_mode == key_quant_mode == 0, "query_quant_mode and key_quant_mode must be 0")
    cuts = _cuts(layout_query, actual_seq_lengths_query, layout_key, actual_seq_lengths_key, block_table)
    factors = weights * query_dequant_scale  # a card rounds this product too
    return _best_keys(query, key, factors, key_dequant_scale, cuts, sparse_count, sparse_mode)[0]


@operator()
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    _check_layouts(query, key, layout_query, layout_key, sparse_mode)
    same_dtype(query=query, key=key)
    cuts = _cuts(layout_query, actual_seq_lengths_query, layout_key, actual_seq_lengths_key, block_table)
    chosen, scores = _best_keys(query, key, weights, torch.ones(key.shape[:-1]), cuts, sparse_count, sparse_mode)
    return chosen, scores.to(query.dtype) if return_value else query.new_empty(0)


@operator()
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    attention_mode: int = 0,  # mode 2 says that the rotary parts are given
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_layouts(query, key, layout_query, layout_kv, sparse_mode)
    same_dtype(query=query, key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    same_shape(key=key, value=given("value", value))
    has_shape("sparse_indices", sparse_indices, *query.shape[:-2], 1, None)
    require(sparse_indices.numel() and sparse_block_size > 0, "sparse_indices and its blocks must not be empty")
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope come together")
    of_queries, of_keys = _cuts(layout_query, actual_seq_lengths_query, layout_kv, actual_seq_lengths_kv, block_table)

    def whole(cut: _Cut, *parts: Tensor | None) -> list[Tensor]:
        pieces = zip(*(cut(part) for part in parts if part is not None), strict=True)
        return [wide(torch.cat(each, -1)).transpose(0, 1) for each in pieces]

    output = torch.zeros_like(query, memory_format=torch.contiguous_format)
    of_tokens = of_queries(output), of_queries(sparse_indices), whole(of_queries, query, query_rope)
    for target, blocks, rows, columns, payload in zip(
        *of_tokens, whole(of_keys, key, key_rope), whole(of_keys, value), strict=True
    ):
        count = columns.shape[1]
        last = -(-count // sparse_block_size)  # stands for every block that is none
        chosen = torch.zeros(len(blocks), last + 1, dtype=torch.bool)
        chosen.scatter_(1, blocks[:, 0].long().where((blocks[:, 0] >= 0) & (blocks[:, 0] < last), last), True)
        hidden = ~chosen[:, torch.arange(count) // sparse_block_size] | _hidden(len(blocks), count, sparse_mode)
        weights = attending.softmax(attending.logits(rows, columns, scale_value, None, hidden), sinks)[0]
        target.copy_((weights @ payload).transpose(0, 1))
    return output, torch.empty(0, dtype=torch.float32), torch.empty(0, dtype=torch.float32)
