"""Walking arguments and results. Unlike the comparator's walker, this one also enters modules and other objects."""

from __future__ import annotations

import functools
import sys
import types
import unittest
from collections import OrderedDict, UserList, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from npu_testkit._base.nesting import check_depth
from npu_testkit._compare import tree as containers

SEQUENCES = (list, tuple, deque, UserList)
SCRIPTED: Any = getattr(torch.jit, "ScriptModule", ())  # torch is removing TorchScript, a piece at a time

_PLAIN = (int, float, complex, np.ndarray, np.generic)
_SHARED = (type, types.ModuleType, types.FunctionType, unittest.TestCase)
_MACHINERY = ("_pytest", "pytest", "logging", "threading", "npu_testkit")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def attributes(value: object) -> dict[str, Any]:
    """Return the instance attributes of an object that may hold tensors. Classes and test machinery hold none."""
    kind = type(value)
    if issubclass(kind, _SHARED) or kind.__module__.partition(".")[0] in _MACHINERY:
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


def _children(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        # An optimizer keys its state by parameter, whose text differs from side to side.
        return [
            (f"[tensor {index}]" if isinstance(key, torch.Tensor) else f"[{key!r}]", item)
            for index, (key, item) in enumerate(value.items())
        ]
    if isinstance(value, SEQUENCES):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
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
            waiting += [(path + step, child) for step, child in reversed(_children(value))]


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


def leaves(value: object, path: str = "", _above: tuple[int, ...] = ()) -> dict[str, Any]:
    """Return what a result is made of, by path: tensors, numbers, None and so on. A repeated one appears each time.

    Raises:
        ValueError: The value contains itself.
    """
    if id(value) in _above:
        raise ValueError(f"{path or 'the value'} contains itself, so it cannot be compared")
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, (Mapping, *SEQUENCES, types.SimpleNamespace)) or containers.is_record(value):
        check_depth(len(_above))
        found: dict[str, Any] = {}
        for step, child in _children(value):
            found.update(leaves(child, path + step, (*_above, id(value))))
        return found
    if not (held := tensors(value, path)):
        return {path: value}
    public = (pair for pair in _children(value) if not pair[0].startswith("._"))
    return {**held, **{path + step: item for step, item in public if isinstance(item, _PLAIN)}}
