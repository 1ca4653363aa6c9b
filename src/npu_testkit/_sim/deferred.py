"""Work whose effects come later than its call: in a captured graph, or behind a wait that has stopped its stream."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from npu_testkit._sim import memory, queue
from npu_testkit._sim.operators.support import not_modelled
from npu_testkit._sim.ordering import host_copies, races
from npu_testkit._sim.ordering.races import Stamp
from npu_testkit._sim.ordering.timelines import Timeline
from npu_testkit._sim.queue import Work
from npu_testkit._sim.rules import randomness
from npu_testkit._sim.transfer import Transfer

P = ParamSpec("P")
T = TypeVar("T")

RandomState = tuple[bytes, ...]


def _unobserved(function: Callable[P, T]) -> Callable[P, T]:
    """A card does this by itself, so no dispatch mode, function mode or autocast takes part."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._InferenceMode(True),
        ):
            return function(*args, **kwargs)

    return call


def _dense_tensors(tree: object) -> list[Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, Tensor) and queue.is_dense(each)]


def _host_bytes(tensor: Tensor) -> torch.UntypedStorage:
    storage = tensor.untyped_storage()
    return storage if tensor.is_cpu else memory.memory_of(storage).host


def _same_memory(tensor: Tensor) -> Tensor:
    """Return a tensor that keeps this one's address and shape, whatever is assigned to this one later."""
    if tensor.is_cpu:
        return memory.host_view(tensor.untyped_storage(), memory.geometry_of(tensor))
    return memory.by_address(tensor)


def _write(target: Tensor, values: Tensor) -> None:
    transfer = Transfer()
    transfer.write(target).copy_(transfer.read(values))
    transfer.finish()


@_unobserved
def poison(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        transfer = Transfer()
        memory.poison(transfer.write(tensor))
        transfer.finish()


class _Generators:
    def __init__(self) -> None:
        self._generators = randomness.live_generators()

    @_unobserved
    def state(self) -> RandomState:
        return tuple(bytes(generator.get_state().tolist()) for generator in self._generators)

    @_unobserved
    def restore(self, state: RandomState) -> None:
        for generator, part in zip(self._generators, state, strict=True):
            generator.set_state(torch.tensor(list(part), dtype=torch.uint8, device=memory.HOST))


@dataclasses.dataclass
class Step:
    """Work that was recorded.

    Attributes:
        targets: For each tensor that it returns, the memory of that result; None if it is an argument.
        drew_from: If it draws random numbers, the state in which it began when it was recorded.
    """

    work: Work
    at: Stamp
    targets: list[Tensor | None]
    generators: _Generators
    drew_from: RandomState | None

    def freed_argument(self) -> Tensor | None:
        operands = _dense_tensors((self.work.args, self.work.kwargs))
        return next((x for x in operands if not x.is_cpu and memory.memory_of(x.untyped_storage()).is_freed), None)

    @_unobserved
    def run(self, timeline: Timeline, at: Stamp, states: dict[RandomState, RandomState]) -> None:
        """Steps that began in one random state do so again, as when checkpointing repeats a dropout."""
        at = at[0], f"{self.work.name}{at[1]}", at[2], at[3]
        with contextlib.ExitStack() as stack:
            if self.drew_from in states:
                stack.callback(self.generators.restore, self.generators.state())
                self.generators.restore(states[self.drew_from])
            elif self.drew_from:
                states[self.drew_from] = self.generators.state()
            results = _dense_tensors(queue.execute(self.work, timeline, at))
            queue.perform(timeline, at, lambda: self._store(results, timeline))

    def _store(self, results: list[Tensor], timeline: Timeline) -> None:
        for target, values in zip(self.targets, results, strict=True):
            if target is None:
                continue
            if target.is_cpu:
                host_copies.hand_over(values, target, timeline, queue.running.at)
            else:
                queue.touch(target, True)
                _write(target, values)


class Recorder:
    """Runs work for the shapes of its results, and can then take back all that it did."""

    def __init__(self) -> None:
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._results: list[Tensor] = []
        self._generators = _Generators()
        self._first_random_state = self._generators.state()

    def _keep(self, written: Sequence[Tensor]) -> None:
        for stored in map(_host_bytes, _dense_tensors(written)):
            if stored not in self._before:
                self._before[stored] = stored.clone()

    def record(self, work: Work, timeline: Timeline | None) -> tuple[Any, Step]:
        """Return the result, and the step that computes it again. With a timeline, races are looked for."""
        at, may_draw = races.stamp(work.name), work.signature is None or work.signature.random
        before = self._generators.state() if may_draw else None
        result = queue.execute(work, timeline, at, self._keep)
        has_drawn = before is not None and before != self._generators.state()
        return result, self._step(work, at, result, before if has_drawn else None)

    @_unobserved
    def _step(self, work: Work, at: Stamp, result: Any, drew_from: RandomState | None) -> Step:
        def fixed(tensor: Tensor) -> Tensor:
            # A card keeps the addresses of tensors, but the values of those that the host reads for the call.
            by_address = not tensor.is_cpu or (
                tensor.is_pinned() and (work.copy_direction() or work.notes_its_accesses)
            )
            return _same_memory(tensor) if by_address else tensor.clone()

        operands = _dense_tensors((work.args, work.kwargs))
        given, kept = {x.untyped_storage() for x in operands}, {id(x): fixed(x) for x in operands}
        targets = [None if each.untyped_storage() in given else _same_memory(each) for each in _dense_tensors(result)]
        parts = pytree.tree_map_only(Tensor, lambda x: kept.get(id(x), x), (work.args, work.kwargs, work.written))
        self._results += [target for target in targets if target is not None]
        later = dataclasses.replace(work, args=parts[0], kwargs=parts[1], written=parts[2])
        return Step(later, at, targets, self._generators, drew_from)

    @_unobserved
    def take_back(self) -> None:
        for stored, before in self._before.items():
            if stored.nbytes() == before.nbytes():
                stored.copy_(before)
        poison(self._results)
        self._generators.restore(self._first_random_state)
        self._before, self._results = {}, []


def record_alone(work: Work) -> tuple[Any, Step]:
    """Return results that hold poison until the step has run."""
    recorder = Recorder()
    try:
        return recorder.record(work, None)
    finally:
        recorder.take_back()


def postpone(work: Work, timeline: Timeline) -> Any:
    """Queue work behind what has stopped its stream."""
    if work.name.startswith("c10d::"):
        raise not_modelled(f"a collective on a stream that is stopped at {timeline.stopped_at}")
    result, step = record_alone(work)
    timeline.enqueue(lambda: step.run(timeline, (0, "", *step.at[2:]), {}))
    return result
