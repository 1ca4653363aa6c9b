"""Work whose effects come later than its call: in a captured graph, and in a non-blocking copy to the host."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from npu_testkit._sim import memory, queue
from npu_testkit._sim.queue import Work
from npu_testkit._sim.rules import randomness
from npu_testkit._sim.transfer import Transfer

_ticks = itertools.count(1)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """A card does this by itself, so no dispatch mode, function mode or autocast takes part."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(),
    ):
        yield


def _dense_tensors(tree: object) -> list[torch.Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.layout == torch.strided]


def _host_bytes(tensor: torch.Tensor) -> torch.UntypedStorage:
    storage = tensor.untyped_storage()
    return storage if tensor.is_cpu else memory.memory_of(storage).host


def _same_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that keeps this one's address and shape, whatever is assigned to this one later."""
    if tensor.is_cpu:
        return memory.host_view(tensor.untyped_storage(), memory.geometry_of(tensor))
    return tensor.detach()


def _write(target: torch.Tensor, values: torch.Tensor) -> None:
    transfer = Transfer()
    transfer.write(target).copy_(transfer.read(values))
    transfer.finish()


def _poison(tensor: torch.Tensor) -> None:
    """Fill a tensor with what cannot pass for its values: NaN, or other integers."""
    values = Transfer().read(tensor)
    if tensor.is_floating_point() or tensor.is_complex():
        _write(tensor, torch.full((), torch.nan, device=memory.HOST))
    else:
        _write(tensor, values == 0 if tensor.dtype == torch.bool else (~values.long()).to(tensor.dtype))


def _digest(states: list[torch.Tensor]) -> bytes:
    with _unobserved():
        return hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).digest()


class WithoutEffect(queue.Mode):
    """Runs work for the shapes of its results, and can then take back all that it did."""

    def __init__(self) -> None:
        self._before: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._results: list[torch.Tensor] = []

    def run_part(self, work: Work) -> Any:
        for stored in map(_host_bytes, _dense_tensors(work.written)):
            if stored not in self._before:
                self._before[stored] = stored.clone()
        return work.run()

    def run_and_find_new(self, work: Work) -> tuple[Any, list[torch.Tensor | None]]:
        """Return the result; and for each tensor in it, that tensor's memory unless it is an argument's."""
        result = self.run_part(work)
        given = {tensor.untyped_storage() for tensor in _dense_tensors((work.args, work.kwargs))}
        with _unobserved():
            new = [None if each.untyped_storage() in given else _same_memory(each) for each in _dense_tensors(result)]
        self._results += [tensor for tensor in new if tensor is not None]
        return result, new

    def take_back(self) -> None:
        with _unobserved():
            for stored, before in self._before.items():
                if stored.nbytes() == before.nbytes():
                    stored.copy_(before)
            for tensor in self._results:
                _poison(tensor)
        self._before, self._results = {}, []


@dataclasses.dataclass
class _Step:
    """Captured work, the memory of its new results and, if it may draw, a digest of the random state before it."""

    work: Work
    targets: list[torch.Tensor | None]
    random_state: bytes | None


class Capture(WithoutEffect):
    """Records work for a graph. As on a card, none of it takes effect until the graph is replayed."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._generators = randomness.live_generators()
        self._first_random_state = self._random_state()

    def _random_state(self) -> list[torch.Tensor]:
        with _unobserved():
            return [generator.get_state() for generator in self._generators]

    def _set_random_state(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def take_back(self) -> None:
        super().take_back()
        self._set_random_state(self._first_random_state)

    def run(self, work: Work) -> Any:
        if work.blocks_the_host():
            name = (
                "Reading a value, as .item() or `if tensor:` does," if work.name == "_local_scalar_dense" else work.name
            )
            direction = work.copy_direction()
            self.synchronize("A blocking copy from {} to {}".format(*direction) if direction else name, None)
        may_draw = work.signature is None or work.signature.random
        random_state = _digest(self._random_state()) if may_draw else None
        result, new = self.run_and_find_new(work)

        def fixed(tensor: torch.Tensor) -> torch.Tensor:
            # A graph keeps the addresses of tensors, but the values of scalars.
            is_scalar = tensor.is_cpu and tensor.dim() == 0 and work.name not in ("_to_copy", "copy_")
            return tensor.clone() if is_scalar else _same_memory(tensor)

        with _unobserved():
            given = work.args, work.kwargs
            kept = {id(tensor): fixed(tensor) for tensor in _dense_tensors(given)}
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: kept.get(id(tensor), tensor), given)
        self._steps.append(_Step(dataclasses.replace(work, args=args, kwargs=kwargs, written=()), new, random_state))
        return result

    def synchronize(self, caller: str, until: int | None) -> None:
        raise RuntimeError(
            f"{caller} makes the host wait for the card, which is not allowed while an NPU graph is captured. "
            "Move it out of the capture, or keep the value on the device."
        )

    def replay(self) -> None:
        # Steps that began in one random state do so again, as when checkpointing repeats a dropout.
        states: dict[bytes, list[torch.Tensor]] = {}
        latest = self._random_state()
        with _unobserved():
            for step in self._steps:
                if step.random_state is None:
                    result = step.work.run()
                else:
                    begins_at = states.setdefault(step.random_state, latest)
                    self._set_random_state(begins_at)
                    result = step.work.run()
                    if begins_at is latest and _digest(reached := self._random_state()) != _digest(latest):
                        latest = reached
                for target, values in zip(step.targets, _dense_tensors(result), strict=True):
                    if target is not None:
                        _write(target, values)
        self._set_random_state(latest)


class DelayedHostCopies(queue.Mode):
    """The target of a non-blocking copy to the host holds poison until the host has waited for the card."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, torch.Tensor, torch.Tensor]] = []

    def position(self) -> int:
        return next(_ticks)

    def run(self, work: Work) -> Any:
        if work.blocks_the_host():
            self.synchronize(work.name, None)
            return work.run()
        # The card works in order, so its later work on that host memory comes after the copy.
        hosts = {tensor.untyped_storage() for tensor in _dense_tensors(work.args) if tensor.is_cpu}
        touched = [tick for tick, target, _ in self._pending if target.untyped_storage() in hosts]
        if touched and work.copy_direction() == ("cpu", "npu"):
            self.synchronize(work.name, touched[-1])
        result = work.run()
        if work.copy_direction() == ("npu", "cpu") and result.layout == torch.strided:
            with _unobserved():
                target = _same_memory(result)
                self._pending.append((self.position(), target, target.clone()))
                _poison(target)
        return result

    def synchronize(self, caller: str, until: int | None) -> None:
        with _unobserved():
            while self._pending and (until is None or self._pending[0][0] <= until):
                _, target, values = self._pending.pop(0)
                target.copy_(values)


@contextlib.contextmanager
def delayed_host_copies() -> Iterator[None]:
    mode = DelayedHostCopies()
    try:
        with queue.using(mode):
            yield
    finally:
        mode.synchronize("the end of the block", None)
