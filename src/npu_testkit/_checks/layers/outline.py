"""The shape of a call's arguments or result, without their values, so that the call can be made again from a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from npu_testkit._base import walker
from npu_testkit._base.walker import map_leaves
from npu_testkit._checks.layers.boundaries import is_ordinary
from npu_testkit._storage.shards import dimension_order

_PLAIN = (int, float, complex, str, bytes, slice, torch.dtype, torch.Size, type(None))


class Slot:
    """Stands for a tensor that the trace has at `path`. The rest says how this run held it."""

    def __init__(self, path: str, tensor: torch.Tensor) -> None:
        self.path, self.dtype, self.device, self.order = path, tensor.dtype, tensor.device, dimension_order(tensor)

    def holding(self, values: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        order = self.order if len(self.order) == values.dim() else range(values.dim())
        host = torch.empty_permuted(values.shape, tuple(order), dtype=dtype, device="cpu")
        return host.copy_(values.to(self.dtype)).to(device)


class Other:
    """Stands for what is neither an ordinary tensor nor plain data. `value` becomes None if it holds tensors."""

    def __init__(self, value: object) -> None:
        self.kind, self.value = type(value).__name__, value


class Outliner:
    def __init__(self) -> None:
        self._others: dict[int, Other] = {}

    def outline(self, value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
        """Return the containers with a Slot for each of `tensors`, which go by the trace's paths."""
        paths = {id(tensor): path for path, tensor in reversed(list(tensors.items()))}

        def describe(_: str, leaf: Any) -> object:
            if id(leaf) in paths:
                return Slot(paths[id(leaf)], leaf)
            if is_ordinary(leaf):  # only this side has it
                return leaf.detach()
            return leaf if type(leaf) in _PLAIN else self._others.setdefault(id(leaf), Other(leaf))

        return map_leaves(describe, value)

    def drop_state(self) -> None:
        """Call this after the run: a cache is empty when the first layer is given it."""
        for other in self._others.values():
            other.value = None if walker.tensors(other.value) else other.value
        self._others.clear()


def fill(outline: Any, tensor_for: Callable[[Slot], torch.Tensor]) -> Any:
    """Undo `outline`. A tensor that appeared twice does so again."""
    made: dict[str, torch.Tensor] = {}

    def restore(_: str, leaf: object) -> object:
        if isinstance(leaf, Slot):
            return made[leaf.path] if leaf.path in made else made.setdefault(leaf.path, tensor_for(leaf))
        return leaf.value if isinstance(leaf, Other) else leaf

    return map_leaves(restore, outline)
