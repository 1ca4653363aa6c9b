"""Counting the memory that is alive on each card, and refusing more than the card has."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base import settings
from npu_testkit._sim import environment, machine, state
from npu_testkit._sim.ordering.timelines import clock

_GRAIN = 512  # the caching allocator's smallest block
_ROUNDING = _GRAIN - 1 + (0 if state.chip.family.label == "950" else 32)  # it pads a request before it rounds
_reference = weakref.ref
_MIB = 1 << 20
_LARGE = 10 * _MIB
_CHIPS = state.chip.memory_gib << 30

capacity = _CHIPS
"""The bytes of each card. It is set when the simulator starts."""


def _spelled(size: int) -> str:
    power = sum(size > 1 << bits for bits in (10, 20, 30))
    return f"{size / 1024**power:.2f} {'KMG'[power - 1]}iB" if power else f"{size} bytes"


def _with_the_rest_of_its_segment(size: int) -> int:
    """A large block has a segment of its own, in steps of 2 MiB. What is left is split off only if it exceeds 1 MiB."""
    rest = -size % (2 * _MIB)
    return size if rest > _MIB or environment.allocator.get("expandable_segments") == "True" else size + rest


@dataclass(slots=True)
class Counter:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    before_reset: int = 0

    @property
    def freed(self) -> int:
        return self.before_reset + self.allocated - self.current


class Usage:
    """One card's counters."""

    __slots__ = (
        "_blocks",
        "_bytes",
        "_calm_up_to",
        "_dead",
        "_on_death",
        "_reserved",
        "_sizes",
        "fraction",
        "freed_at",
        "limit",
        "number",
    )

    def __init__(self, number: int) -> None:
        self.number, self.freed_at = number, 0
        self.set_fraction(1.0)
        self._bytes, self._reserved, self._blocks = Counter(), Counter(), Counter()
        self._sizes: dict[weakref.ref[object], int] = {}
        # Filled by a builtin, so no Python code runs, and can be interrupted, while a tensor dies.
        self._dead: list[weakref.ref[object]] = []
        self._on_death = self._dead.append

    def set_fraction(self, fraction: float) -> None:
        self.fraction, self.limit = fraction, int(capacity * fraction)
        self._calm_up_to = 0

    def has_room(self, size: int) -> bool:
        self.settle()
        return self._bytes.current + size <= self.limit

    def require_room(self, size: int) -> None:
        """Raise in the words of torch_npu, which programs match."""
        if self.has_room(size):
            return
        used, allowed = _spelled(self._bytes.current), f"{_spelled(self.limit)} allowed; " * (self.fraction < 1)
        why = f" A real {state.chip.name} has {_spelled(_CHIPS)}; {settings.MEMORY_VARIABLE} sets the simulated size."
        raise torch.OutOfMemoryError(
            f"NPU out of memory. Tried to allocate {_spelled(size)} (NPU {self.number}; {_spelled(capacity)} total "
            f"capacity; {used} already allocated; {used} current active; {_spelled(capacity - self._bytes.current)} "
            f"free; {allowed}{used} reserved in total by PyTorch). The card is simulated.{why * (capacity != _CHIPS)}"
        )

    def settle(self) -> None:
        """Count what has died as freed."""
        dead = self._dead
        try:
            while dead:
                self.freed_at = clock.now
                freed = self._sizes.pop(dead.pop(), 0)
                self._bytes.current -= freed
        except IndexError:  # another thread took the last one
            return

    def record(self, owner: object, size: int) -> None:
        """Count `size` bytes until `owner` dies."""
        sizes, counter, blocks = self._sizes, self._bytes, self._blocks
        if self._dead:
            self.settle()
        size = size and (size + _ROUNDING) & -_GRAIN
        if size >= _LARGE:
            size = _with_the_rest_of_its_segment(size)
        if counter.current + size > self._calm_up_to or len(sizes) >= blocks.peak:
            self._rise(size)
        sizes[_reference(owner, self._on_death)] = size
        blocks.allocated += 1
        counter.allocated += size
        counter.current += size

    def _rise(self, size: int) -> None:
        """Deal with a block that may pass the limit, a peak, or what is reserved."""
        if size:
            self.require_room(size)
        current, reserved = self._bytes.current + size, self._reserved
        self._blocks.peak = max(self._blocks.peak, len(self._sizes) + 1)
        self._bytes.peak = max(self._bytes.peak, current)
        reserved.allocated += max(current - reserved.current, 0)
        reserved.current = max(reserved.current, current)
        reserved.peak = max(reserved.peak, current)
        self._calm_up_to = min(self.limit, self._bytes.peak, reserved.current)

    def forget(self, owner: object) -> None:
        self._bytes.current -= self._sizes.pop(weakref.ref(owner), 0)

    def owners(self) -> list[Any]:
        return [owner for reference in list(self._sizes) if (owner := reference()) is not None]

    def allocated(self) -> Counter:
        self.settle()
        self._calm_up_to = 0  # the caller may reset a figure
        return self._bytes

    def blocks(self) -> Counter:
        self.settle()
        self._blocks.current = len(self._sizes)
        return self._blocks

    def reserved(self) -> Counter:
        """Return what a caching allocator would hold: the most in use at once since the cache was last emptied."""
        return self._reserved


of_card = [Usage(card) for card in range(machine.MOST_CARDS)]


def start() -> None:
    """Half of the host is left for Python, the CPU's side of a check, and the wider copies in which operators work."""
    global capacity
    capacity = settings.card_memory() or min(_CHIPS, machine.host_memory() // 2 // machine.count // _MIB * _MIB)
    for card in of_card:
        card.set_fraction(float(environment.allocator.get("per_process_memory_fraction", 1)))


def live() -> list[Any]:
    """Return the Memory behind every device storage that is alive, on any card."""
    return [owner for card in of_card for owner in card.owners()]
