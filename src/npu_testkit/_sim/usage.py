"""Counting the memory that is alive on each card."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from npu_testkit._sim import machine

_GRAIN = 512  # the caching allocator's smallest block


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

    __slots__ = ("_blocks", "_bytes", "_dead", "_reserved", "_sizes")

    def __init__(self) -> None:
        self._bytes, self._reserved, self._blocks = Counter(), Counter(), Counter()
        self._sizes: dict[weakref.ref[object], int] = {}
        # Filled by a builtin, so no Python code runs, and can be interrupted, while a tensor dies.
        self._dead: list[weakref.ref[object]] = []

    def _settle(self) -> None:
        try:
            while self._dead:
                freed = self._sizes.pop(self._dead.pop(), 0)
                self._bytes.current -= freed
        except IndexError:  # another thread took the last one
            return

    def record(self, owner: object, size: int) -> None:
        """Count `size` bytes until `owner` dies, in place of what it was counted for before."""
        sizes, counter, blocks, reserved = self._sizes, self._bytes, self._blocks, self._reserved
        if self._dead:
            self._settle()
        reference = weakref.ref(owner, self._dead.append)
        size = -(-size // _GRAIN) * _GRAIN
        change = size - sizes.get(reference, 0)
        blocks.allocated += 1
        sizes[reference] = size
        if len(sizes) > blocks.peak:
            blocks.peak = len(sizes)
        counter.current += change
        if change > 0:
            counter.allocated += change
        if counter.current > reserved.current:
            reserved.allocated += counter.current - reserved.current
            reserved.current = counter.current
            reserved.peak = max(reserved.peak, reserved.current)
        if counter.current > counter.peak:
            counter.peak = counter.current

    def owners(self) -> list[Any]:
        return [owner for reference in list(self._sizes) if (owner := reference()) is not None]

    def allocated(self) -> Counter:
        self._settle()
        return self._bytes

    def blocks(self) -> Counter:
        self._settle()
        self._blocks.current = len(self._sizes)
        return self._blocks

    def reserved(self) -> Counter:
        """Return what a caching allocator would hold: the most in use at once since the cache was last emptied."""
        return self._reserved


of_card = [Usage() for _ in range(machine.MOST_CARDS)]


def live() -> list[Any]:
    """Return the Memory behind every device storage that is alive, on any card."""
    return [owner for card in of_card for owner in card.owners()]
