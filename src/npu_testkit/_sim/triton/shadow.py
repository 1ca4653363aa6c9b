"""Which program of a launch has read and written each cell, and the error when two of them are in no order.

Programs run one after another, so numbering their accesses in turn tells whose each one is: all those from the running
program's first on are its own. A program is ordered behind another's access when it uses the result of an atomic
operation on a cell, and that access came before the other's atomic operation on the same cell. Locks work so.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from npu_testkit._sim.ordering import footprints, races
from npu_testkit._sim.triton import program
from npu_testkit._sim.triton.program import Line
from npu_testkit._sim.triton.values import Array

__tracebackhide__ = True

Action = Literal["load", "volatile load", "store", "atomic operation"]
_Knowledge = dict[tuple[int, ...], int]
"""For each program, the last of its accesses that is known to be over."""

_NOBODY = 2**31 - 1
_MOST_LOCKS = 64  # an atomic operation on more cells counts as one on the whole storage


@dataclass(slots=True)
class _Access:
    program: tuple[int, ...]
    line: Line
    action: Action


class _Launch:
    def __init__(self) -> None:
        self.accesses: list[_Access] = []
        self.first_own = 0
        self.known: list[_Knowledge] = []
        self.doubts: dict[Shadow, str] = {}
        self.has_reported = False

    def is_ordered(self, number: int) -> bool:
        return any(each.get(self.accesses[number].program, -1) >= number for each in self.known)

    def learn(self, knowledge: _Knowledge) -> None:
        if not any(knowledge is each for each in self.known):
            self.known.append(knowledge)

    def report(self, text: str) -> None:
        if not self.has_reported:
            self.has_reported = True
            races.report(text)


_launch = _Launch()


def clear() -> None:
    _launch.__init__()  # type: ignore[misc]


def end_program() -> None:
    doubts, _launch.doubts, _launch.known, _launch.first_own = _launch.doubts, {}, [], len(_launch.accesses)
    for text in doubts.values():
        _launch.report(text)


class Shadow:
    """The accesses to one storage, in cells of the smallest element that has been used.

    Each cell has a mark for its first reader, and one for its last writer, which is odd once the value has changed.
    Marks count down from `_NOBODY` in steps of two, so that the zeros of untouched pages mean no access.
    Fresh pages are costly, so an access without gaps, beyond all earlier ones, is marked only when that is needed.
    """

    def __init__(self, size: int) -> None:
        self._size, self._unit = size, 0
        self._readers = self._writers = np.zeros(0, np.int32)
        self._spans: dict[bool, tuple[int, int]] = {}
        self._unmarked: list[tuple[slice, Any, int]] = []
        self._released: dict[Hashable, _Knowledge] = {}
        self._own_loads: list[int] = []
        self._has_hidden_writers = False

    def _cells(self, offsets: Any, itemsize: int) -> Any:
        if not self._unit:
            self._unit = itemsize
            pages = mmap.mmap(-1, 8 * (self._size // itemsize + 1), access=mmap.ACCESS_COPY)  # np.zeros may fill them
            marks = np.frombuffer(pages, np.int32)
            self._readers, self._writers = marks[: len(marks) // 2], marks[len(marks) // 2 :]
        elif itemsize < self._unit:
            parts, self._unit = self._unit // itemsize, itemsize
            self._readers, self._writers = self._readers.repeat(parts), self._writers.repeat(parts)
        parts = itemsize // self._unit
        if isinstance(offsets, slice):
            return slice(offsets.start // self._unit, (offsets.stop - 1) // self._unit + parts)
        cells = offsets >> (self._unit.bit_length() - 1)
        return cells if parts == 1 else (cells[:, None] + np.arange(parts)).reshape(-1)

    def _mark_the_unmarked(self) -> None:
        for offsets, changes, mark in self._unmarked:
            cells = self._cells(offsets, offsets.step)
            if changes is None:
                self._readers[cells] = mark
            else:
                self._writers[cells] = changes.repeat(offsets.step // self._unit) + np.int32(mark - 1)
        self._unmarked.clear()

    def note(self, action: Action, offsets: Any, itemsize: int, changes: Any, name: Callable[[int], str]) -> None:
        """Check an access against the earlier ones, and record it.

        Args:
            action: Its kind.
            offsets: The first byte of each element, as an array or a slice.
            itemsize: The bytes of each.
            changes: For a write, which elements get another value. None for a read.
            name: Says which element starts at a byte.
        """
        is_dense, writes, number = isinstance(offsets, slice), changes is not None, len(_launch.accesses)
        low, high = (offsets.start, offsets.stop - 1) if is_dense else (int(offsets.min()), int(offsets.max()))
        can_wait = is_dense and all(low >= stop or high + itemsize <= start for start, stop in self._spans.values())
        start, stop = self._spans.get(writes, (self._size, 0))
        self._spans[writes] = min(start, low), max(stop, high + itemsize)
        mark = _NOBODY - 2 * number
        _launch.accesses.append(_Access(program.current.id, program.line(), action))
        if action == "load":
            self._own_loads.append(number)
        if can_wait:
            self._unmarked.append((offsets, changes, mark))
            return
        self._mark_the_unmarked()
        cells = self._cells(offsets, itemsize)
        writers = self._writers[cells] if True in self._spans else None
        if changes is None:
            if writers is not None and writers.any():
                self._check(action, cells, np.where(writers & 1, writers, 0), name)
            self._readers[cells] = np.maximum(self._readers[cells], mark)
            return
        assert writers is not None
        changes = changes if itemsize == self._unit else changes.repeat(itemsize // self._unit)
        if False in self._spans or self._has_hidden_writers:
            self._check(action, cells, self._readers[cells] * changes, name)
        if is_dense and program.current.id in (lock := self._released.get(low, {})):
            lock[program.current.id] = number  # a plain store gives it back
        if writers.any():
            self._check(action, cells, writers * changes, name)
            if action != "store" or not changes.all():  # a later change must still meet the writer that this hides
                self._has_hidden_writers = True
                self._readers[cells] = np.maximum(self._readers[cells], writers * (~changes | (action != "store")))
            changes = changes | (writers & 1).astype(bool)
        self._writers[cells] = changes + np.int32(mark - 1)

    def _check(self, action: Action, cells: Any, marks: Array, name: Callable[[int], str]) -> None:
        others = marks > _NOBODY - 2 * _launch.first_own
        if not others.any():
            return
        for mark in np.unique(marks[others]).tolist():
            earlier = _launch.accesses[number := (_NOBODY - mark) // 2]
            if action == "volatile load":  # it polls a flag, behind which lies the writer's earlier work
                _launch.learn({earlier.program: number})
            elif earlier.action == "volatile load" or earlier.action == action == "atomic operation":
                continue
            elif not _launch.is_ordered(number):
                lane = int((marks == mark).argmax())
                cell = cells.start + lane if isinstance(cells, slice) else int(cells[lane])
                text = _described(earlier, name(cell * self._unit))
                if action == "load" and earlier.action == "atomic operation":
                    _launch.doubts.setdefault(self, text)
                else:
                    _launch.report(text)

    def synchronize(self, offsets: Array, *, acquires: bool, releases: bool) -> None:
        """Call it before an atomic operation or a volatile load is noted."""
        keys = [None, *set(offsets.tolist())] if len(offsets) <= _MOST_LOCKS else [None]
        for knowledge in self._locks(keys) if acquires else ():
            _launch.learn(knowledge)
        if not releases:
            return
        for key in keys[1:] or keys:
            released = self._released.setdefault(key, {})
            for known in (each for each in _launch.known if each is not released):
                released.update({other: last for other, last in known.items() if released.get(other, -1) < last})
            released[program.current.id] = len(_launch.accesses)
        # A load that an atomic operation follows is only a guess, as in a loop around atomic_cas.
        _launch.doubts.pop(self, None)
        for number in (number for number in self._own_loads if number >= _launch.first_own):
            _launch.accesses[number].action = "volatile load"
        self._own_loads.clear()

    def _locks(self, keys: list[Any]) -> Iterator[_Knowledge]:
        return (self._released[key] for key in (keys if keys[1:] else list(self._released)) if key in self._released)

    def footprints(self) -> Iterator[tuple[bool, footprints.Footprint]]:
        """Yield whether it was a write, and the bytes, for the detector of races between streams."""
        for writes, (start, stop) in self._spans.items():
            unmarked = (each for each, changes, _ in self._unmarked if (changes is not None) == writes)
            if sum(each.stop - 1 + each.step - each.start for each in unmarked) == stop - start:
                yield writes, footprints.of_stretch(start, stop - start, self._size)
                continue
            self._mark_the_unmarked()
            first = start // self._unit
            flags = (self._writers if writes else self._readers)[first : -(-stop // self._unit)] != 0
            yield writes, footprints.of_cells(flags, first, self._unit, self._size)


def _described(earlier: _Access, element: str) -> str:
    lines = (
        f"\n  {each.action} by program {each.program}, at {program.quoted(each.line)}"
        for each in (earlier, _launch.accesses[-1])
    )
    return (
        f"A race between two programs of the Triton kernel {program.current.kernel}, on {element}:{''.join(lines)}\n"
        "A card runs programs at the same time, in no order. Give each its own elements, combine their values with an "
        "atomic operation such as tl.atomic_add, or do the second step in another launch."
    )
