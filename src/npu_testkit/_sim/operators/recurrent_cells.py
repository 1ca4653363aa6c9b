"""The fused LSTM and GRU cells, through which torch runs recurrent layers on an accelerator."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.operators.support import plus, require, same_dtype, wide


def _check(input_gates: Tensor, hidden_gates: Tensor, state: Tensor, gates: int) -> None:
    same_dtype(input_gates=input_gates, hidden_gates=hidden_gates, state=state)
    require(
        state.dim() == 2 and input_gates.shape == hidden_gates.shape == (len(state), gates * state.shape[1]),
        f"the gates must be [batch, {gates} * hidden] and the state [batch, hidden], but they are "
        f"{list(input_gates.shape)}, {list(hidden_gates.shape)} and {list(state.shape)}",
    )


def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the hidden state, the cell state and the activated gates."""
    _check(input_gates, hidden_gates, cx, 4)
    gates = plus(wide(input_gates), input_bias) + plus(wide(hidden_gates), hidden_bias)
    admit, forget, candidate, emit = gates.tensor_split(4, dim=1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cy = forget * wide(cx) + admit * candidate
    workspace = torch.cat([admit, forget, candidate, emit], dim=1)
    return (emit * cy.tanh()).to(cx.dtype), cy.to(cx.dtype), workspace.to(cx.dtype)


def lstm_cell_backward(
    grad_hy: Tensor | None, grad_cy: Tensor | None, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of the gates, the old cell state and either bias."""
    if grad_hy is None and grad_cy is None:
        return None, None, None
    admit, forget, candidate, emit = wide(workspace).tensor_split(4, dim=1)
    squashed = wide(cy).tanh()
    from_hidden = torch.zeros_like(squashed) if grad_hy is None else wide(grad_hy)
    cell = plus(from_hidden * emit * (1 - squashed.square()), grad_cy)
    parts = [
        cell * candidate * admit * (1 - admit),
        cell * wide(cx) * forget * (1 - forget),
        cell * admit * (1 - candidate.square()),
        from_hidden * squashed * emit * (1 - emit),
    ]
    gates = torch.cat(parts, dim=1)
    return gates.to(cx.dtype), (cell * forget).to(cx.dtype), gates.sum(0).to(cx.dtype) if has_bias else None


def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the hidden state and what `gru_cell_backward` needs."""
    _check(input_gates, hidden_gates, hx, 3)
    input_reset, input_keep, input_new = plus(wide(input_gates), input_bias).tensor_split(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = plus(wide(hidden_gates), hidden_bias).tensor_split(3, dim=1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    workspace = torch.cat([reset, keep, new, wide(hx), hidden_new], dim=1)
    return (new + keep * (wide(hx) - new)).to(hx.dtype), workspace.to(hx.dtype)


def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    """Return the gradients of both sets of gates, the old state and both biases."""
    reset, keep, new, hx, hidden_new = wide(workspace).tensor_split(5, dim=1)
    upstream = wide(grad_hy)
    grad_new = upstream * (1 - keep) * (1 - new.square())
    grad_keep = upstream * (hx - new) * keep * (1 - keep)
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    input_gates = torch.cat([grad_reset, grad_keep, grad_new], dim=1)
    hidden_gates = torch.cat([grad_reset, grad_keep, grad_new * reset], dim=1)
    biases = [gates.sum(0) if has_bias else None for gates in (input_gates, hidden_gates)]
    results = (input_gates, hidden_gates, upstream * keep, *biases)
    return tuple(None if result is None else result.to(workspace.dtype) for result in results)
