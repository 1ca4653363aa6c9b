"""The gated delta rule: attention whose memory is one matrix for each head."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import given, has_rank, has_shape, require, same_shape, wide


@operator()
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A card works in chunks. Taking the tokens one by one gives the same."""
    has_rank("value", value, 3)
    (tokens, heads, size), lengths = value.shape, given("actual_seq_lengths", actual_seq_lengths).tolist()
    has_shape("key", key, tokens, None, None)
    same_shape(query=query, key=key)
    has_shape("beta", beta := given("beta", beta), tokens, heads)
    has_shape("g", g, tokens, heads)
    has_shape("initial_state", first := given("initial_state", initial_state), len(lengths), heads, size, key.shape[2])
    require(
        value.numel() and key.numel() and heads % key.shape[1] == 0, "key's heads must divide value's, and not be 0"
    )
    require(sum(lengths) == tokens and min(lengths) >= 0, f"actual_seq_lengths must add up to {tokens}, not {lengths}")

    queries, keys = (wide(each).repeat_interleave(heads // key.shape[1], 1).unsqueeze(-1) for each in (query, key))
    values, strengths = wide(value).unsqueeze(-1), wide(beta)[..., None, None]
    decays = torch.ones_like(strengths) if g is None else wide(g).exp()[..., None, None]
    outputs, states = [], []
    for state, span in zip(wide(first), torch.arange(tokens).split(lengths), strict=True):
        for token in span.tolist():
            state = state * decays[token]
            state = state + strengths[token] * (values[token] - state @ keys[token]) @ keys[token].mT
            outputs.append(state @ queries[token] * given("scale", scale))
        states.append(state)
    return torch.stack(outputs).squeeze(-1).to(value.dtype), torch.stack(states).to(first.dtype)
