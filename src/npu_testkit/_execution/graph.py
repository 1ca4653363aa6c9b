"""The autograd graph behind a run's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def _nodes(outputs: Iterable[torch.Tensor]) -> Iterator[Any]:
    seen: set[Any] = {None}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def leaves_behind(outputs: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Return, by id, the leaves that a backward pass from these outputs would reach."""
    return {id(node.variable): node.variable for node in _nodes(outputs) if type(node).__name__ == "AccumulateGrad"}


def gradients_of(
    outputs: list[torch.Tensor], leaves: list[torch.Tensor], upstream: list[torch.Tensor], retain_graph: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """As `torch.autograd.grad`, but also through a reentrant checkpoint, which works only under `backward`."""
    if not any(type(node).__name__ == "CheckpointFunctionBackward" for node in _nodes(outputs)):
        return torch.autograd.grad(outputs, leaves, upstream, retain_graph, allow_unused=True)
    stored = [(leaf, leaf.grad) for leaf in (*leaves, *leaves_behind(outputs).values())]
    try:
        for leaf, _ in stored:
            leaf.grad = None
        torch.autograd.backward(outputs, upstream, retain_graph)
        return tuple(leaf.grad for leaf in leaves)
    finally:
        for leaf, gradient in stored:
            leaf.grad = gradient


def alias(values: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Return the memory of `values` as no leaf, so that it may be changed in place. Its gradient goes to `source`."""
    return _Alias.apply(values.detach(), source)  # type: ignore[no-untyped-call, no-any-return]


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, _source: torch.Tensor) -> torch.Tensor:
        return values.data

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, gradients[0]
