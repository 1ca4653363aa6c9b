"""The reference's run, which writes the trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from npu_testkit._base import settings
from npu_testkit._compare.tree import map_leaves
from npu_testkit._execution.bits import on_host, same_bits
from npu_testkit._execution.running import Run
from npu_testkit._execution.upstream import upstream_gradient
from npu_testkit._layers import boundaries
from npu_testkit._layers.trace import Call, Role, Trace
from npu_testkit._layers.walker import Tensors, Walker, first_paths

# A gradient as large as its parameter for every step of a long loop would not fit in memory.
_CALLS_WITH_OWN_GRADIENTS = 4


class Recorder(Walker):
    def __init__(self, names: Collection[str], tick: Callable[[], None]) -> None:
        super().__init__(Trace(), names, tick, recording=True)
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._latest: dict[str, Call] = {}
        self._snapshots: dict[int, torch.Tensor] = {}

    def run(self, run: Run, dtype: torch.dtype) -> Trace:
        with self._stopping_in(run.function):
            self.trace.extras = self._forward(run, dtype)
            self.trace.other_buffers = self._other_buffers(run.function)
            self.trace.record = run.finish()
            self._backward(run)
        self.trace.other_gradients = self._other_gradients(run.function)
        return self.trace

    def _snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy. One module's output is the next one's input, and is kept once."""
        values = on_host(tensor)
        earlier = self._snapshots.get(values.data_ptr())
        if earlier is None or earlier.stride() != values.stride() or not same_bits(earlier, values):
            earlier = self._snapshots[values.data_ptr()] = boundaries.keep(values)
        return earlier

    def _begin(self, key: tuple[int, str, int], module: nn.Module, inputs: Tensors, arguments: Any) -> Call:
        name = key[1]
        parent = self._stack[-1] if self._stack else None
        if parent is None and self.trace.calls:  # recomputed for a checkpoint, on behalf of its first caller
            parent = (self._latest[name].parent if name in self._latest else None) or self.trace.root
        call = self.trace.calls[key] = Call(len(self.trace.calls), name, parent, self._in_backward)
        call.own_gradients = self._counts[name, call.recomputed] < _CALLS_WITH_OWN_GRADIENTS
        self._counts[name, call.recomputed] += 1
        self._latest.setdefault(name, call)
        for path, tensor in inputs.items():
            self.trace.add(call, Role.INPUT, path, self._snapshot(tensor))
        recorded = {id(inputs[path]): value.tensor for path, value in self.trace.of(call, Role.INPUT).items()}
        call.arguments = map_leaves(lambda _, leaf: recorded.get(id(leaf), _light(leaf)), arguments)
        return call

    def _cross(self, call: Call, role: Role, tensors: Tensors) -> Tensors:
        if role is Role.OUTPUT:
            for path, tensor in tensors.items():
                self.trace.add(call, role, path, self._snapshot(tensor))
        firsts = first_paths(tensors)
        call.repeats |= firsts
        wanted = {path: tensor for path, tensor in tensors.items() if firsts[path] == path and tensor.requires_grad}
        call.differentiable |= wanted.keys()
        return wanted

    def _after(self, call: Call, changed: Tensors, buffers: Tensors) -> None:
        for role, tensors in ((Role.CHANGED, changed), (Role.BUFFER, buffers)):
            for path, tensor in tensors.items():
                self.trace.add(call, role, path, self._snapshot(tensor))

    def _gradient(self, call: Call, role: Role, path: str, gradient: torch.Tensor) -> torch.Tensor:
        kept = on_host(gradient) if role is Role.PARAMETER_GRADIENT else self._snapshot(gradient)
        self.trace.add(call, role, path, kept)
        return gradient

    def _upstream(self, path: str, output: torch.Tensor) -> torch.Tensor:
        return upstream_gradient(output.shape, output.dtype, settings.seed(), path).to(output.device)


class Unsaved:
    """Stands for an argument that is neither a tensor nor plain data, such as a cache."""

    def __init__(self, value: object) -> None:
        self.kind = type(value).__name__


def _light(leaf: object) -> object:
    plain = (int, float, complex, str, bytes, slice, torch.dtype, torch.Size, type(None))
    return leaf if type(leaf) in plain else Unsaved(leaf)
