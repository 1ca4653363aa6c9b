"""A launch as plain data, from which another process can compile it without importing the user's modules.

It holds only what changes the compiled code, so it is also the key of the cache. A value is a list: its kind, then
what `worker` needs to make it again.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
from triton import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from npu_testkit._sim.triton import rewriting

_ALIGNMENT = 16  # Triton compiles apart for integers and addresses that are multiples of this, and for the integer 1
_IMPORTABLE = ("triton", "math", "builtins")


class UndescribableError(Exception):
    """The kernel uses a value that cannot be sent to another process."""


@dataclass(frozen=True)
class Pointer:
    """What the compiler sees of a tensor."""

    dtype: object
    misalignment: int

    def data_ptr(self) -> int:
        return self.misalignment


def without_tensors(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments that can be described later, and keep no memory alive until then."""
    return {
        name: Pointer(value.dtype, value.data_ptr() % _ALIGNMENT) if hasattr(value, "data_ptr") else value
        for name, value in arguments.items()
    }


def describe(kernel: JITFunction, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    functions = _Functions()
    functions.value(kernel)
    given = {
        param.name: functions.value(value) if param.is_constexpr else _argument(value, functions)
        for param, value in zip(kernel.params, arguments.values(), strict=True)
    }
    settings = {name: functions.value(value) for name, value in options.items() if name != "stream"}
    return {"functions": functions.described, "arguments": given, "options": settings}


def _argument(value: Any, functions: _Functions) -> list[Any]:
    if hasattr(value, "data_ptr"):
        return ["pointer", str(value.dtype), value.data_ptr() % _ALIGNMENT == 0]
    if isinstance(value, bool | float):
        return ["literal", 0.5 if isinstance(value, float) else value]
    if isinstance(value, int) and value != 1:
        like = _ALIGNMENT if -(2**31) <= value < 2**31 else 2**32 if value < 2**63 else 2**63
        return ["literal", like + (value % _ALIGNMENT != 0)]
    if isinstance(value, tuple):
        raise UndescribableError("a tuple is an argument, which this release of the compiler does not know")
    return functions.value(value)


@functools.lru_cache(maxsize=1024)
def _dotted_names(source: str) -> list[tuple[str, ...]]:
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name | ast.Attribute))
    names = {tuple(ast.unparse(node).split(".")) for node in nodes}
    return sorted(name for name in names if all(map(str.isidentifier, name)))


def _is_importable(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _IMPORTABLE


class _Functions:
    """The kernel, and each of the user's functions that it can reach."""

    def __init__(self) -> None:
        self.described: list[dict[str, Any]] = []
        self._numbers: dict[int, int] = {}

    def value(self, value: Any) -> list[Any]:
        if value is None or isinstance(value, bool | int | float | str):
            return ["literal", value]
        if isinstance(value, tl.constexpr):
            return ["constexpr", self.value(value.value)]
        if isinstance(value, tuple | list):
            return ["tuple", *map(self.value, value)]
        if isinstance(value, tl.dtype | torch.dtype):
            return ["dtype", str(value)]
        if isinstance(value, tl.PropagateNan):
            return ["member", "triton.language", f"PropagateNan.{value.name}"]
        if isinstance(value, ModuleType) and _is_importable(value.__name__):
            return ["member", value.__name__, ""]
        if isinstance(value, JITFunction | InterpretedFunction):
            if not _is_importable(value.fn.__module__):
                return ["function", self._number(rewriting.jit_function(value))]
            value = value.fn
        if _is_importable(getattr(value, "__module__", None)) and hasattr(value, "__name__"):
            return ["member", value.__module__, value.__name__]
        raise UndescribableError(f"it uses a {type(value).__name__}, which cannot be sent to the compiler's process")

    def _number(self, function: JITFunction) -> int:
        if id(function) not in self._numbers:
            self._numbers[id(function)] = len(self.described)
            entry = {"name": function.__name__, "source": function.src, "not_specialized": function.do_not_specialize}
            self.described.append(entry)
            entry["annotations"] = {param.name: param.annotation for param in function.params if param.annotation}
            entry["globals"] = self._globals(function)
            annotations = function.fn.__globals__.get("__annotations__", {})
            entry["constants"] = [name for name in entry["globals"] if "constexpr" in str(annotations.get(name))]
        return self._numbers[id(function)]

    def _globals(self, function: JITFunction) -> dict[str, list[Any]]:
        """Describe each outer name that the source uses. Of a user's module or class, only the members in use."""
        code = function.fn.__code__
        cells = dict(zip(code.co_freevars, function.fn.__closure__ or (), strict=True))
        found = {}
        for root, *members in _dotted_names(function.src):
            if root in code.co_varnames or (root not in cells and root not in function.fn.__globals__):
                continue
            path, value = [root], cells[root].cell_contents if root in cells else function.fn.__globals__[root]
            while _is_namespace(value) and members and hasattr(value, members[0]):
                path.append(members.pop(0))
                value = getattr(value, path[-1])
            found[".".join(path)] = ["namespace"] if _is_namespace(value) else self.value(value)
        return found


def _is_namespace(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return not _is_importable(value.__name__)
    return inspect.isclass(value) and not _is_importable(value.__module__)
