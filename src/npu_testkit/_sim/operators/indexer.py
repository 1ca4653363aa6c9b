"""Choosing the keys that sparse attention will look at."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import given, has_rank, one_of, require, running_to_sizes

_NO_KEY = -1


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
    one_of("layout_query", layout_query, ("BSND", "TND"))
    one_of("layout_key", layout_key, (layout_query, "PA_BSND"))
    one_of("sparse_mode", sparse_mode, (0, 3))
    require(query_quant_mode == key_quant_mode == 0, "query_quant_mode and key_quant_mode must be 0")
    require(sparse_count > 0, f"sparse_count must be positive, but is {sparse_count}")
    has_rank("query", query, len(layout_query))
    has_rank("key", key, len(layout_key.removeprefix("PA_")))
    require(key.shape[-2] == 1, f"key must have one head, but has {key.shape[-2]}")

    def of_queries(tensor: Tensor) -> list[Tensor]:
        return _sequences("actual_seq_lengths_query", tensor, layout_query, actual_seq_lengths_query, None)

    def of_keys(tensor: Tensor) -> list[Tensor]:
        return _sequences("actual_seq_lengths_key", tensor.float(), layout_key, actual_seq_lengths_key, block_table)

    chosen = torch.full((*query.shape[:-2], 1, sparse_count), _NO_KEY, dtype=torch.int32)
    factors = (weights * query_dequant_scale).float()  # a card rounds this product too
    parts = *map(of_queries, (chosen, query.float(), factors)), of_keys(key), of_keys(key_dequant_scale)
    require(len(parts[0]) == len(parts[-1]), "query and key must hold as many sequences")
    for target, rows, factor, columns, scale in zip(*parts, strict=True):
        scores = torch.einsum("qh,qhk->qk", factor, (rows @ columns[:, 0].T).relu()) * scale[:, 0]
        hidden = torch.zeros_like(scores, dtype=torch.bool)
        if sparse_mode == 3:  # causal, with the last query seeing every key
            hidden = (~hidden).triu(len(columns) - len(rows) + 1)
        order = scores.masked_fill(hidden, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :sparse_count]
        target[:, 0, : order.shape[1]] = order.masked_fill(hidden.gather(1, order), _NO_KEY)
    return chosen
