"""Walking nested lists, tuples, dicts and dataclasses, with a path such as `[0]['logits'].mean` for each leaf."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, cast

import torch

from npu_testkit._base.nesting import check_depth

Ancestors = tuple[int, ...]


def is_record(value: object) -> bool:
    """Tell whether a value is an instance of a dataclass."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def children(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, field name or position; None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, (list, tuple, deque, UserList)):
        return None if isinstance(value, torch.Size) else dict(enumerate(value))
    if is_record(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return None


def step(container: object, key: Any) -> str:
    """Return the piece of a path that leads from a container to one of its children."""
    return f".{key}" if is_record(container) and not isinstance(container, Mapping) else f"[{key!r}]"


def descend(container: object, path: str, ancestors: Ancestors) -> Ancestors:
    """Return the ancestors of a container's children, refusing a container that holds itself."""
    if id(container) in ancestors:
        raise ValueError(f"the {type(container).__name__} at {path} contains itself: the structure is self-referring")
    check_depth(len(ancestors))
    return (*ancestors, id(container))


def leaves(value: object, path: str = "", _ancestors: Ancestors = ()) -> Iterator[tuple[str, Any]]:
    """Yield `(path, leaf)` for everything in `value` that is not a container, in order."""
    held = children(value)
    if held is None:
        yield path, value
        return
    ancestors = descend(value, path, _ancestors)
    for key, child in held.items():
        yield from leaves(child, path + step(value, key), ancestors)


def map_leaves(change: Callable[[str, Any], Any], value: Any, path: str = "", _ancestors: Ancestors = ()) -> Any:
    """Return new containers of the same types, holding `change(path, leaf)` in the order of `leaves`."""
    held = children(value)
    if held is None:
        return change(path, value)
    ancestors = descend(value, path, _ancestors)
    changed = {key: map_leaves(change, child, path + step(value, key), ancestors) for key, child in held.items()}
    return _rebuild(value, changed)


def _rebuild(original: Any, held: dict[Any, Any]) -> Any:
    if isinstance(original, tuple):
        return getattr(type(original), "_make", type(original))(list(held.values()))
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return held
    # A copy keeps what the constructor would need: a default factory, a maximum length, other attributes.
    if not isinstance(original, (MutableMapping, list, deque, UserList)):
        record = copy.copy(original)
        for name, child in held.items():
            object.__setattr__(record, name, child)
        return record
    try:
        rebuilt = copy.copy(original)
        if not isinstance(original, (dict, list, deque, UserList)) and _shares_state(original, rebuilt):
            return held
        for key, child in held.items():
            rebuilt[key] = child
    except TypeError:  # a frozen subclass
        return cast(Any, type(original))(held if isinstance(original, Mapping) else held.values())
    return rebuilt


def _shares_state(original: object, duplicate: object) -> bool:
    """Tell whether writing to a shallow copy of a hand-written mapping might write to the original."""
    if not hasattr(original, "__dict__"):
        return True
    return any(isinstance(v, (dict, list)) and v is vars(duplicate).get(k) for k, v in vars(original).items())
