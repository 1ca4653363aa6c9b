"""Writing keys and values into paged caches, and reading them back. A negative slot is skipped."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.operators import norms, rotary
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import has_rank, has_shape, one_of, refuse, require, same_dtype, same_shape

_C0 = 16


def _store(name: str, tokens: Tensor, cache: Tensor, slots: Tensor, *, blocked: bool) -> None:
    """Write tokens into a cache of [block, token, head, size], or if blocked of [block, column // C0, token, C0]."""
    same_dtype(**{name: tokens, f"{name}_cache": cache})
    has_rank(f"{name}_cache", cache, 4)
    by_token = cache.transpose(1, 2) if blocked else cache
    used = slots >= 0
    places = slots[used].long()
    by_token[places // by_token.shape[1], places % by_token.shape[1]] = tokens[used].reshape(-1, *by_token.shape[2:])


@operator(mutates=("key_cache", "value_cache"))
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    blocked = key_cache.shape[2:] != key.shape[1:]
    _store("key", key, key_cache, slot_indices, blocked=blocked)
    _store("value", value, value_cache, slot_indices, blocked=blocked)


@operator(mutates=("key_cache", "value_cache"))
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str | None = "PA_NZ",
) -> None:
    one_of("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    _store("key", key, key_cache, slot_mapping, blocked=cache_mode == "PA_NZ")
    _store("value", value, value_cache, slot_mapping, blocked=cache_mode == "PA_NZ")


@operator(mutates=("key", "value"))
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    refuse(**{"a cache other than [block, token, head, size]": key_cache.shape[2:] != key.shape[1:]})
    lengths = (seq_lens.diff() if is_seq_lens_cumsum else seq_lens).long()
    sequences = torch.repeat_interleave(lengths)[: len(key)]
    places = torch.arange(len(sequences)) - (lengths.cumsum(0) - lengths)[sequences]
    block_size = key_cache.shape[1]
    skipped = 0 if seq_offset is None else seq_offset[sequences] // block_size
    blocks = block_tables[sequences, skipped + places // block_size]
    require(blocks.ge(0).all(), "block_tables names a negative block within a sequence's length")
    key[: len(places)] = key_cache[blocks, places % block_size]
    value[: len(places)] = value_cache[blocks, places % block_size]


@operator(mutates=("key", "value"))
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Tensor | None = None,
    cumsum: bool = False,
    key: Tensor | None = None,
    value: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if key is None or value is None:
        tokens = int(context_lens[-1] if cumsum else context_lens.sum())
        key, value = (cache.new_empty(tokens, *cache.shape[2:]) for cache in (key_cache, value_cache))
    npu_gather_pa_kv_cache(
        key_cache, value_cache, block_table, context_lens, key, value, seq_offset=seq_starts, is_seq_lens_cumsum=cumsum
    )
    return key, value


@operator(mutates=("k_cache", "ckv_cache"))
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    epsilon: float = 1e-05,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(**{f"cache_mode={cache_mode!r}": cache_mode.startswith("PA_BLK")})
    one_of("cache_mode", cache_mode, ("Norm", "PA", "PA_BNSD", "PA_NZ"))
    require(kv.dim() == 4 and kv.shape[1] == 1, f"kv must be [batch, 1, token, size], but is {list(kv.shape)}")
    same_shape(cos=cos, sin=sin)
    has_shape("cos", cos, None, 1, None, kv.shape[-1] - len(gamma))
    latent = norms.npu_rms_norm(kv[..., : len(gamma)], gamma, epsilon)[0]
    rotated = rotary.npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    if cache_mode == "Norm":  # each batch entry is a block of its own
        index = torch.where(index < 0, index, index + k_cache.shape[2] * torch.arange(len(kv)).unsqueeze(1))
    for name, tokens, cache in (("k", rotated, k_cache), ("ckv", latent, ckv_cache)):
        if cache_mode == "PA_NZ":  # the cache keeps its plain shape, though its elements are in blocked order
            cache = cache.view(len(cache), -1, cache.shape[1], _C0)
        _store(name, tokens.flatten(0, 2), cache, index.flatten(), blocked=cache_mode in ("Norm", "PA_NZ"))
    if cache_mode == "Norm" or not is_output_kv:  # a card leaves these unwritten
        rotated, latent = torch.full_like(rotated, torch.nan), torch.full_like(latent, torch.nan)
    return k_cache, ckv_cache, rotated, latent
