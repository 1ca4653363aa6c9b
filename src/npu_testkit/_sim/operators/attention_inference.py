"""Attention without a gradient, over padded, packed or paged keys and values."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim.operators import attending
from npu_testkit._sim.operators.attending import UNLIMITED, Masking
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import (
    given,
    has_rank,
    has_shape,
    one_of,
    plus,
    refuse,
    require,
    rounded,
    same_dtype,
    times,
    wide,
)

_WORKSPACE_SIZE = 512
_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSND_BNSD", "BSH_BNSD", "TND_NTD", "NTD_TND"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"),
)


def _lengths(name: str, lengths: Sequence[int], limits: Sequence[int]) -> list[int]:
    """One length serves every sequence, and spare ones are dropped."""
    chosen = (list(lengths) * len(limits) if len(lengths) == 1 else list(lengths))[: len(limits)]
    require(
        len(chosen) == len(limits) and all(0 <= length <= limit for length, limit in zip(chosen, limits, strict=True)),
        f"{name} must give {len(limits)} lengths of at most {max(limits, default=0)}, not {list(lengths)}",
    )
    return chosen


def _sequences(name: str, tensor: Tensor, layout: str, heads: int, lengths: Sequence[int] | None) -> list[Tensor]:
    parts = attending.split(name, tensor, layout, heads, lengths)
    if "T" in layout or not lengths:
        return parts
    chosen = _lengths(f"the lengths of {name}", lengths, [part.shape[1] for part in parts])
    return [part[:, :length] for part, length in zip(parts, chosen, strict=True)]


def _pages(
    name: str, cache: Tensor, heads: int, table: Tensor, lengths: Sequence[int], block_size: int
) -> list[Tensor]:
    """Collect sequences from a cache of [block, token, heads * size], [block, head, token, size] or its NZ form."""
    has_rank(name, cache, 3, 4, 5)
    has_rank("block_table", table, 2)
    if cache.dim() == 3:
        cache = cache.unflatten(-1, (heads, -1)).transpose(1, 2)
    elif cache.dim() == 5:
        cache = cache.transpose(2, 3).flatten(3)
    require(
        cache.shape[1:3] == (heads, block_size),
        f"{name} has {cache.shape[1]} heads and blocks of {cache.shape[2]}, but {heads} and {block_size} were stated",
    )
    chosen = _lengths(f"the lengths of {name}", lengths, [table.shape[1] * block_size] * len(table))
    return [
        wide(cache.index_select(0, blocks[: -(-length // block_size)])).transpose(0, 1).flatten(1, 2)[:, :length]
        for blocks, length in zip(table, chosen, strict=True)
    ]


def _dequantized(parts: list[Tensor], scale: Tensor | None, offset: Tensor | None) -> list[Tensor]:
    """Apply one scale to all, or one for each channel, to sequences of [head, token, size]."""

    def table(numbers: Tensor | None, like: Tensor) -> Tensor | None:
        return numbers if numbers is None or numbers.numel() == 1 else numbers.reshape(len(like), 1, like.shape[2])

    return [times(plus(part, table(offset, part)), table(scale, part)) for part in parts]


@operator()
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,  # only trades speed for precision
    block_size: int = 0,
    softmax_lse_flag: bool = False,
    _sink: Tensor | None = None,  # only the second version has it
) -> tuple[Tensor, Tensor]:
    if key_antiquant_scale is value_antiquant_scale is key_antiquant_offset is value_antiquant_offset is None:
        same_dtype(query=query, key=key, value=value)
    else:
        require(
            key_antiquant_scale is not None and value_antiquant_scale is not None, "key and value each need a scale"
        )
        refuse(**{"a quantised cache that is not int8": not key.dtype == value.dtype == torch.int8})
    same_dtype(query=query, query_rope=query_rope, key_rope=key_rope)
    has_shape("learnable_sink", _sink, num_heads)
    one_of("input_layout", input_layout, _LAYOUTS)
    one_of("sparse_mode", sparse_mode, range(5))
    require((query_rope is None) == (key_rope is None), "query_rope and key_rope come together")
    layout, _, output_layout = input_layout.partition("_")

    def of_queries(name: str, tensor: Tensor) -> list[Tensor]:
        is_decoding = "S" in layout and tensor.dim() == len(layout) and attending.token_count(tensor, layout) == 1
        return _sequences(name, tensor, layout, num_heads, None if is_decoding else actual_seq_lengths)

    def of_keys(name: str, tensor: Tensor) -> list[Tensor]:
        heads = num_key_value_heads or num_heads
        if block_table is None:
            return _sequences(name, tensor, layout, heads, actual_seq_lengths_kv)
        return _pages(name, tensor, heads, block_table, given("the keys' lengths", actual_seq_lengths_kv), block_size)

    queries, keys, values = of_queries("query", query), of_keys("key", key), of_keys("value", value)
    require(len(queries) == len(keys) == len(values), "query, key and value must hold as many sequences")
    keys = _dequantized(keys, key_antiquant_scale, key_antiquant_offset)
    values = _dequantized(values, value_antiquant_scale, value_antiquant_offset)
    if query_rope is not None and key_rope is not None:
        queries = [torch.cat(pair, -1) for pair in zip(queries, of_queries("query_rope", query_rope), strict=True)]
        keys = [torch.cat(pair, -1) for pair in zip(keys, of_keys("key_rope", key_rope), strict=True)]

    tokens = attending.token_count(query, layout)
    masking = Masking(atten_mask, sparse_mode, pre_tokens, next_tokens)
    if tokens == 1 and "T" not in layout and query_rope is None and atten_mask is not None:
        # Decoding has a kernel of its own, which knows no sparse mode and reads one row of the mask per sequence.
        require(
            len(atten_mask) in (1, len(queries)), f"one query takes a mask per sequence, not {list(atten_mask.shape)}"
        )
        masking = Masking(atten_mask.unsqueeze(1) if atten_mask.dim() == 2 else atten_mask, 1)
    if pse_shift is not None:
        has_rank("pse_shift", pse_shift, 4)

    outputs, log_sums = [], []
    for entry, (rows, columns, payload) in enumerate(zip(queries, keys, values, strict=True)):
        place = entry, rows.shape[1], columns.shape[1]
        bias = None if pse_shift is None else attending.of_entry("pse_shift", pse_shift, *place)
        weights, largest, total = attending.softmax(
            attending.logits(rows, columns, scale, bias, masking.hidden(*place)), _sink
        )
        outputs.append(weights @ attending.for_each_query_head(payload, num_heads))
        log_sums.append(largest + total.log())
    log_sum = (
        attending.join(log_sums, "TND" if "T" in layout else "BNSD", tokens) if softmax_lse_flag else torch.zeros(0)
    )
    return rounded(attending.join(outputs, output_layout or layout, tokens), query), log_sum.float()


@operator()
def npu_fused_infer_attention_score_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    return npu_fused_infer_attention_score(
        query, key, value, _sink=learnable_sink, pse_shift=pse_shift, atten_mask=atten_mask,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen, block_table=block_table, query_rope=query_rope, key_rope=key_rope,
        num_heads=num_query_heads, scale=softmax_scale, pre_tokens=pre_tokens, next_tokens=next_tokens,
        input_layout=input_layout, num_key_value_heads=num_key_value_heads, sparse_mode=sparse_mode,
        inner_precise=inner_precise, block_size=block_size, softmax_lse_flag=return_softmax_lse,
    )  # fmt: skip


@operator()
def npu_prompt_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    sparse_mode: int = 0,
) -> Tensor:
    return npu_fused_infer_attention_score(
        query, key, value, pse_shift=pse_shift, atten_mask=atten_mask, actual_seq_lengths=actual_seq_lengths,
        actual_seq_lengths_kv=actual_seq_lengths_kv, num_heads=num_heads, scale=scale_value, pre_tokens=pre_tokens,
        next_tokens=next_tokens, input_layout=input_layout, num_key_value_heads=num_key_value_heads,
        sparse_mode=sparse_mode,
    )[0]  # fmt: skip


@operator()
def npu_incre_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = None,
    pse_shift: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> Tensor:
    one_of("input_layout", input_layout, ("BSH", "BSND", "BNSD"))
    require(attending.token_count(query, input_layout) == 1, "each sequence must have exactly one query")
    return npu_fused_infer_attention_score(
        query, key, value, pse_shift=pse_shift, atten_mask=atten_mask, actual_seq_lengths_kv=actual_seq_lengths,
        block_table=block_table, num_heads=num_heads, scale=scale_value, input_layout=input_layout,
        num_key_value_heads=num_key_value_heads, inner_precise=inner_precise, block_size=block_size,
    )[0]  # fmt: skip


@operator(mutates=("out",), host_arguments=("context_lens",))
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
    *,
    workspace: Tensor | None = None,  # scratch memory
) -> None:
    refuse(**{"a cache other than [block, token, head, size]": key_cache.shape[2:] != (num_kv_heads, query.shape[-1])})
    output = npu_incre_flash_attention(
        query.unsqueeze(1), key_cache.flatten(2), value_cache.flatten(2), actual_seq_lengths=context_lens.tolist(),
        block_table=block_table, num_heads=num_heads, scale_value=scale_value, input_layout="BSND",
        num_key_value_heads=num_kv_heads, block_size=key_cache.shape[1],
    )  # fmt: skip
    out.copy_(output.reshape(out.shape))


@operator(mutates=("out",), host_arguments=("seq_len",))
def _npu_flash_attention_unpad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    ends = seq_len.cumsum(0).tolist()
    output, _ = npu_fused_infer_attention_score(
        query, key, value, actual_seq_lengths=ends, actual_seq_lengths_kv=ends, num_heads=num_heads, scale=scale_value,
        input_layout="TND", num_key_value_heads=num_kv_heads,
    )  # fmt: skip
    out.copy_(output.reshape(out.shape))


def _workspace(query: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return scratch memory. A stand-in needs none, so its size says nothing about a card's."""
    return torch.empty(_WORKSPACE_SIZE, dtype=dtype, device=query.device)


@operator(
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    on_device=True,
)
def _largest_workspace(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    layout = options.get("input_layout", "BSH")
    one_of("input_layout", layout, _LAYOUTS)
    has_rank("query", query, len(layout.partition("_")[0]))
    if options.get("block_table") is None:
        has_rank("value", value, query.dim())
    require(options.get("num_heads", options.get("num_query_heads", 1)) > 0, "the number of heads must be positive")
    return _workspace(query, query.dtype)


@operator(on_device=True, host_arguments=("context_lens",))
@functools.wraps(_npu_paged_attention, assigned=())  # for its parameters
def _npu_paged_attention_get_workspace(query: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return _workspace(query)


@operator()
def npu_attention_update(lse: list[Tensor], local_out: list[Tensor], update_type: int) -> tuple[Tensor, Tensor | None]:
    """Merge attention over several parts of the keys, given each part's result and its log of the sum."""
    one_of("update_type", update_type, (0, 1))
    require(0 < len(lse) == len(local_out), "lse and local_out must hold as many tensors")
    logs, parts = wide(torch.stack(lse)), wide(torch.stack(local_out))
    has_shape("each of local_out", parts[0], logs[0].numel(), None)
    total = logs.logsumexp(0)
    merged = (parts * (logs - total).exp().unsqueeze(-1)).sum(0)
    return rounded(merged, local_out[0]), rounded(total, lse[0]) if update_type else None
