"""Counting the device memory that is alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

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


_bytes = Counter()
_sizes: dict[weakref.ref[object], int] = {}
# Filled by a builtin, so no Python code runs, and can be interrupted, while a tensor dies.
_dead: list[weakref.ref[object]] = []
_reserved = Counter()
_blocks = Counter()


def _settle() -> None:
    try:
        while _dead:
            freed = _sizes.pop(_dead.pop(), 0)
            _bytes.current -= freed
    except IndexError:  # another thread took the last one
        return


def record(owner: object, size: int) -> None:
    """Count `size` bytes until `owner` dies, in place of what it was counted for before."""
    if _dead:
        _settle()
    reference = weakref.ref(owner, _dead.append)
    size = -(-size // _GRAIN) * _GRAIN
    change = size - _sizes.get(reference, 0)
    _blocks.allocated += 1
    _sizes[reference] = size
    if len(_sizes) > _blocks.peak:
        _blocks.peak = len(_sizes)
    _bytes.current += change
    if change > 0:
        _bytes.allocated += change
    if _bytes.current > _reserved.current:
        _reserved.allocated += _bytes.current - _reserved.current
        _reserved.current = _bytes.current
        _reserved.peak = max(_reserved.peak, _reserved.current)
    if _bytes.current > _bytes.peak:
        _bytes.peak = _bytes.current


def allocated() -> Counter:
    _settle()
    return _bytes


def blocks() -> Counter:
    _settle()
    _blocks.current = len(_sizes)
    return _blocks


def reserved() -> Counter:
    """Return what a caching allocator would hold: the most in use at once since the cache was last emptied."""
    return _reserved
