"""Keeping what one run leaves in the user's caches from the other side, and from runs in other dtypes."""

from __future__ import annotations

import contextlib
import gc
import types
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._base import walker
from npu_testkit._execution.reach import Reach

_ABSENT = object()

Entries = list[tuple[Any, Any, Any]]
"""For each: where it lies, its key there, and its value."""


def _contents(place: Any) -> dict[Any, Any]:
    if isinstance(place, types.CellType):
        return {"": place.cell_contents}
    if isinstance(place, (dict, type)):
        return dict(vars(place) if isinstance(place, type) else dict.items(place))  # no override of a subclass runs
    return {"": place.cache_info().misses} if hasattr(place, "cache_clear") else dict(enumerate(place))


def _put(place: Any, key: Any, value: Any) -> None:
    if isinstance(place, types.CellType):
        place.cell_contents = value
    elif isinstance(place, type):
        delattr(place, key) if value is _ABSENT else setattr(place, key, value)
    elif value is _ABSENT:
        del place[key]
    elif isinstance(place, dict) or key < len(place):
        place[key] = value
    else:
        place.append(value)


@contextlib.contextmanager
def private(reach: Reach, own: Entries) -> Iterator[None]:
    """Put in the entries that a run has made so far, and afterwards move them, and its new ones, back to `own`."""
    before = [(name, place, _contents(place)) for name, place in reach.places.values()]
    versions = _versions(before)
    while own:
        _put(*own.pop())
    try:
        yield
    finally:
        changes = []
        for name, place, earlier in before:
            for key, value in reversed(_contents(place).items()):
                if value is (old := earlier.get(key, _ABSENT)):
                    continue
                if hasattr(type(place), "cache_clear"):
                    results = (each for each in gc.get_referents(place) if not callable(each))
                    if value != old and any(map(walker.tensors, results)):
                        place.cache_clear()
                elif reach.reads(name or str(key)):
                    changes.append((place, key, value, old))
        # All or none: the length or the flag beside a table must not outlast it.
        has_filled_a_buffer = versions != _versions(before)  # it is shared, so each run must fill it again
        if has_filled_a_buffer or not all(_only_counts(*change) for change in changes):
            for place, key, value, old in changes:
                own += [] if has_filled_a_buffer else [(place, key, value)]
                _put(place, key, old)


def _only_counts(place: Any, key: Any, value: Any, old: Any) -> bool:
    """A count or a list of calls goes on from run to run, as it would in the user's program."""
    is_listed = isinstance(place, list) and old is _ABSENT and isinstance(value, int | str | None)
    return is_listed or type(value) is type(old) is int


def _versions(places: list[tuple[str, Any, dict[Any, Any]]]) -> list[int]:
    tensors = (each for *_, contents in places for each in contents.values() if type(each) is torch.Tensor)
    return [tensor._version for tensor in tensors if not tensor.is_inference()]
