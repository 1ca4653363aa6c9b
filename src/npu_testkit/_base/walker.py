"""The one walker of users' values, with a path such as `[0]['logits'].mean` for each part.

`leaves` and `map_leaves` enter containers. `walk` and `parts` also enter modules and other objects.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import types
import unittest
from collections import OrderedDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, cast

import numpy as np
import torch

Ancestors = tuple[int, ...]

# A walker may take four Python frames for each level: 600 of the interpreter's default 1000, with room for the caller.
DEEPEST = 150

SEQUENCES = (list, tuple, deque, UserList)
SCRIPTED: Any = getattr(torch.jit, "ScriptModule", ())  # torch is removing TorchScript, a piece at a time

_PLAIN = (int, float, complex, np.ndarray, np.generic)
_SHARED = (type, types.ModuleType, types.FunctionType, unittest.TestCase)
MACHINERY = ("_pytest", "pytest", "logging", "threading", "npu_testkit")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def check_depth(depth: int) -> None:
    """Refuse to enter a container that already lies inside `depth` others, if that is too many."""
    if depth >= DEEPEST:
        raise ValueError(f"containers are nested more than {DEEPEST} deep, which is the limit; flatten the structure")


def is_record(value: object) -> bool:
    """Tell whether a value holds its children as attributes: a dataclass's instance, or a SimpleNamespace."""
    return isinstance(value, types.SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def children(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, field name or position; None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, SEQUENCES):
        return None if isinstance(value, torch.Size) else dict(enumerate(value))
    if isinstance(value, types.SimpleNamespace):
        return dict(vars(value))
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


def attributes(value: object) -> dict[str, Any]:
    """Return the instance attributes of an object that may hold tensors. Classes and test machinery hold none."""
    kind = type(value)
    if issubclass(kind, _SHARED) or kind.__module__.partition(".")[0] in MACHINERY:
        return {}
    slots = (
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) and base.__module__.partition(".")[0] not in sys.stdlib_module_names
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return {**{name: getattr(value, name) for name in slots if hasattr(value, name)}, **getattr(value, "__dict__", {})}


def _is_empty_table(value: object) -> bool:
    return type(value) in (dict, OrderedDict, set) and not value


def _held(value: object) -> list[tuple[str, object]]:
    if isinstance(value, (Mapping, *SEQUENCES)):
        # An optimizer keys its state by parameter, whose text differs from side to side.
        return [
            (f"[tensor {index}]" if isinstance(key, torch.Tensor) else step(value, key), item)
            for index, (key, item) in enumerate(value.items() if isinstance(value, Mapping) else enumerate(value))
        ]
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    if isinstance(value, functools.partial):
        return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, SCRIPTED):
        return list(registered(value, ".").items())
    found = attributes(value)
    if isinstance(value, torch.nn.Module):
        tables = [found.pop(table) for table in _MODULE_TABLES]
        found = {name: item for table in (*tables, found) for name, item in table.items() if not _is_empty_table(item)}
    return [(f".{name}", item) for name, item in found.items()]


def registered(module: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    """Return a module's parameters and buffers."""
    return {prefix + name: tensor for name, tensor in (*module.named_parameters(), *module.named_buffers())}


def stored_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors in a module's plain attributes, such as an auxiliary loss. Private ones are left out."""
    public = ((name, held) for name, held in vars(module).items() if name[0] != "_")
    boxes = torch.Tensor, list, tuple, dict, types.SimpleNamespace
    filled = ((name, held) for name, held in public if isinstance(held, boxes) or dataclasses.is_dataclass(held))
    found = (pair for name, held in filled for pair in walk(held, name, into_modules=False))
    return {path: each for path, each in found if isinstance(each, torch.Tensor)}


def walk(value: object, path: str = "", *, into_modules: bool = True) -> Iterator[tuple[str, object]]:
    """Yield each distinct object that a value holds, with its first path. Numbers and strings are left out."""
    seen: dict[int, object] = {}
    waiting = [(path, value)]
    while waiting:
        path, value = waiting.pop()
        if isinstance(value, (int, float, str, type(None))) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        if not isinstance(value, torch.Tensor) and (into_modules or not isinstance(value, torch.nn.Module)):
            waiting += [(path + piece, child) for piece, child in reversed(_held(value))]


def tensors(value: object, path: str = "") -> dict[str, torch.Tensor]:
    """Return each distinct tensor that a value holds, by its first path: in containers, modules and other objects."""
    return {where: item for where, item in walk(value, path) if isinstance(item, torch.Tensor)}


def modules(value: object) -> list[torch.nn.Module]:
    """Return each distinct module that a value holds, submodules included."""
    found = (item for _, item in walk(value) if isinstance(item, torch.nn.Module))
    return list({id(inner): inner for module in found for inner in module.modules()}.values())


def outermost_modules(value: object) -> list[torch.nn.Module]:
    """Return each distinct module that a value holds, without looking inside any."""
    return [item for _, item in walk(value, into_modules=False) if isinstance(item, torch.nn.Module)]


def parts(value: object, path: str = "", _ancestors: Ancestors = ()) -> dict[str, Any]:
    """Return what a result is made of, by path: tensors, numbers, None and so on. A repeated one appears each time.

    Raises:
        ValueError: The value contains itself.
    """
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, (Mapping, *SEQUENCES)) or is_record(value):
        ancestors, found = descend(value, path, _ancestors), {}
        for piece, child in _held(value):
            found.update(parts(child, path + piece, ancestors))
        return found
    if not (held := tensors(value, path)):
        return {path: value}
    public = (pair for pair in _held(value) if not pair[0].startswith("._"))
    return {**held, **{path + piece: item for piece, item in public if isinstance(item, _PLAIN)}}
