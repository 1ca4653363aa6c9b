"""The reference's run, which writes the trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from npu_testkit._checks.layers import boundaries
from npu_testkit._checks.layers.trace import Call, Role, Source, Store, Trace
from npu_testkit._checks.layers.walker import ModelRun, Tensors, Walker, first_paths
from npu_testkit._execution.bits import on_host, same_bits
from npu_testkit._execution.upstream import upstream_gradient

# A gradient as large as its parameter for every step of a long loop would not fit in memory.
_CALLS_WITH_OWN_GRADIENTS = 4


class Recorder(Walker):
    """`store` keeps the values of a CPU tensor that may change afterwards. By default they stay in memory."""

    def __init__(self, names: Collection[str], tick: Callable[[], None], seed: int, store: Store | None = None) -> None:
        self._seed, self._store = seed, store or _Copies().add
        super().__init__(Trace(), names, tick, self._store)
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._latest: dict[str, Call] = {}

    def run(self, run: ModelRun, dtype: torch.dtype) -> Trace:
        trace = self.trace
        with self._stopping_in(run.function):
            trace.extras = self._stored(self._forward(run, dtype))
            trace.record = run.finish()
            written = {name.removeprefix("parameter ") for name in trace.record.after}
            trace.other_buffers = self._stored(self._other_buffers(run.function, written))
            self._backward(run)
        trace.other_gradients = self._stored(self._other_gradients(run.function))
        trace.dtype, trace.turned_off = dtype, self.draws.turned_off
        return trace

    def _stored(self, tensors: Tensors) -> dict[str, Source]:
        return {name: self._store(tensor) for name, tensor in tensors.items()}

    def _snapshot(self, tensor: torch.Tensor) -> Source:
        return self._store(on_host(tensor))

    def _begin(self, key: tuple[int, str, int], module: nn.Module, inputs: Tensors) -> Call:
        name = key[1]
        parent = self._stack[-1] if self._stack else None
        if parent is None and self.trace.calls:  # recomputed for a checkpoint, on behalf of its first caller
            parent = (self._latest[name].parent if name in self._latest else None) or self.trace.root
        call = self.trace.calls[key] = Call(len(self.trace.calls), name, parent, self._in_backward)
        call.own_gradients = self._counts[name, call.recomputed] < _CALLS_WITH_OWN_GRADIENTS
        self._counts[name, call.recomputed] += 1
        self._latest.setdefault(name, call)
        return call

    def _cross(self, call: Call, role: Role, tensors: Tensors, whole: Any) -> Tensors:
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
        self.trace.add(call, role, path, self._snapshot(gradient))
        return gradient

    def _upstream(self, path: str, output: torch.Tensor) -> torch.Tensor:
        return upstream_gradient(output.shape, output.dtype, self._seed, path).to(output.device)


class _Copies:
    """One module's output is the next one's input, and is kept once."""

    def __init__(self) -> None:
        self._by_address: dict[int, torch.Tensor] = {}

    def add(self, values: torch.Tensor) -> torch.Tensor:
        earlier = self._by_address.get(values.data_ptr())
        if earlier is None or earlier.stride() != values.stride() or not same_bits(earlier, values):
            earlier = self._by_address[values.data_ptr()] = boundaries.keep(values)
        return earlier
