"""Walking nested arguments and results."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
import unittest
from collections.abc import Iterator, Mapping
from typing import Any

import torch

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


def _children(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    if isinstance(value, functools.partial):
        return [("", value.func), (".args", value.args), (".keywords", value.keywords)]
    if isinstance(value, torch.jit.ScriptModule):
        return [(f".{name}", item) for name, item in (*value.named_parameters(), *value.named_buffers())]
    found = attributes(value)
    if isinstance(value, torch.nn.Module):
        tables = [found.pop(table) for table in _MODULE_TABLES]
        found = {name: item for table in (*tables, found) for name, item in table.items()}
    return [(f".{name}", item) for name, item in found.items()]


def _walk(value: object, path: str, seen: dict[int, object]) -> Iterator[tuple[str, object]]:
    if isinstance(value, (int, float, str, type(None))) or id(value) in seen:
        return
    seen[id(value)] = value
    yield path, value
    if not isinstance(value, torch.Tensor):
        for step, child in _children(value):
            yield from _walk(child, path + step, seen)


def tensors(value: object, path: str = "") -> dict[str, torch.Tensor]:
    """Return each distinct tensor that a value holds, by its first path: in containers, modules and other objects."""
    return {where: item for where, item in _walk(value, path, {}) if isinstance(item, torch.Tensor)}


def modules(value: object) -> list[torch.nn.Module]:
    """Return each distinct module that a value holds, submodules included."""
    found = (item for _, item in _walk(value, "", {}) if isinstance(item, torch.nn.Module))
    return list({id(inner): inner for module in found for inner in module.modules()}.values())


def leaves(value: object, path: str = "", _above: tuple[int, ...] = ()) -> dict[str, Any]:
    """Return what a result is made of, by path: tensors, numbers, None and so on. A repeated one appears each time.

    Raises:
        ValueError: The value contains itself.
    """
    if id(value) in _above:
        raise ValueError(f"{path or 'the value'} contains itself, so it cannot be compared")
    if isinstance(value, torch.Tensor):
        return {path: value}
    if isinstance(value, (Mapping, list, tuple)) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        found: dict[str, Any] = {}
        for step, child in _children(value):
            found.update(leaves(child, path + step, (*_above, id(value))))
        return found
    return {**tensors(value, path)} or {path: value}
