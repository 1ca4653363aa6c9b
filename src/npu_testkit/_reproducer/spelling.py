"""Python source for a kernel and its arguments: an import where one will do, else a copy of the definition."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import inspect
import io
import keyword
import math
import pickle
import sys
import sysconfig
import textwrap
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from npu_testkit._base import walker
from npu_testkit._execution.reach import is_users_class

_LIBRARY = "npu_testkit"
_USUAL_HOMES = ("torch_npu", "torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.fft")
_PLAIN_BASES = {types.SimpleNamespace, *argparse.Namespace.__mro__, torch.nn.Module}
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def _is_ours(value: object) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.partition(".")[0] == _LIBRARY


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _is_importable(module: types.ModuleType) -> bool:
    """Tell whether another process can import it without this library. A test module usually cannot."""
    if module.__name__.partition(".")[0] in ("torch", "torch_npu"):
        return True
    named = [value for value in vars(module).values() if isinstance(value, _NAMED)]
    has_name = module.__name__ != "__main__" and all(map(_is_name, module.__name__.split(".")))
    return has_name and not any(map(_is_ours, [module, *named]))


def _is_text(value: object) -> bool:
    leaves = [leaf for _, leaf in walker.leaves(value)]
    return any(isinstance(leaf, str | bytes | Path) for leaf in leaves) and not walker.tensors(value)


def _body(value: Any) -> Any:
    """Return the function behind a Triton kernel, a custom operator or another decorated function."""
    while not isinstance(value, _NAMED) and (inner := getattr(value, "_init_fn", None) or getattr(value, "fn", None)):
        value = inner
    return inspect.unwrap(value) if callable(value) else value


def _definition(function: Any) -> ast.AST:
    if function.__name__ != "<lambda>":
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    code = function.__code__
    nodes = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
    found = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    if len(found) > 1 and hasattr(code, "co_positions"):  # the innermost one that holds all of the code
        places = [(line, column) for line, _, column, end in code.co_positions() if end]
        found = [node for node in found if min(places) >= (node.body.lineno, node.body.col_offset)]
        found = sorted(found, key=lambda node: node.col_offset)[-1:]
    if len(found) != 1:
        raise OSError("it is one of several lambdas on its line")
    return found[0]


def _scope(definition: Any) -> dict[str, Any]:
    """Return the variables that the source of a function or class can see."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    scope: dict[str, Any] = dict(getattr(sys.modules.get(definition.__module__), "__dict__", {}))
    for function in (getattr(member, "__func__", member) for member in members):
        if isinstance(function, types.FunctionType):
            scope |= function.__globals__
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # not assigned yet
                    scope[name] = cell.cell_contents
    return scope


class Speller:
    """Gives an expression for each value, and collects the statements that those expressions need.

    Attributes:
        statements: Imports and definitions, each before its first use.
        folders: What must be on `sys.path` for the imports.

    Text under a name that is not among the `used` ones is left out of dicts and objects, since it may be a secret.
    """

    def __init__(self, tensor: Callable[[torch.Tensor], str], store: Callable[[bytes], str], used: set[str]) -> None:
        self._tensor, self._store, self._used = tensor, store, used
        self._bound: dict[str, object] = {"torch": torch}
        self.statements: list[str] = []
        self.folders: dict[str, None] = {}

    def spell(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if (text := self._literal(value)) is not None:
            return text
        if type(value) is functools.partial:
            return f"functools.partial({self.spell(value.func)}, {self.arguments(value.args, value.keywords)})"
        if inspect.isroutine(value) and isinstance(owner := getattr(value, "__self__", None), (type, torch.nn.Module)):
            return self._import(value) or f"getattr({self.spell(owner)}, {value.__name__!r})"
        if isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
            name = "::".join(str(value).split(".")[:2])
            if (custom := torch._library.custom_ops.OPDEFS.get(name)) is not None:
                self.spell(custom)  # its definition registers it
            return f"torch.ops.{value}"
        try:
            return self._import(value) or (self._copy(value) if self._has_source(value) else self._pickle(value))
        except (OSError, TypeError, AttributeError, RuntimeError, SyntaxError, pickle.PicklingError) as error:
            return f"missing({f'a {type(value).__name__} that could not be saved ({error})'!r})"

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        named = (
            f"{key}={self.spell(item)}" if _is_name(key) else f"**{self.spell({key: item})}"
            for key, item in kwargs.items()
        )
        return ", ".join([*map(self.spell, args), *named])

    def _literal(self, value: Any) -> str | None:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f'float("{value}")'
        if kind in (bool, int, float, complex, str, bytes, range, type(None), type(...), torch.Size):
            return repr(value)
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return str(value)
        if kind is torch.device:
            return 'torch.device("cpu")' if value.type == "cpu" else "DEVICE"
        if kind is slice:
            return f"slice({self.arguments((value.start, value.stop, value.step), {})})"
        if kind is tuple:
            return f"({self.arguments(value, {})}{',' * (len(value) == 1)})"
        if kind is list:
            return f"[{self.arguments(tuple(value), {})}]"
        if kind is dict:
            return (
                "{"
                + ", ".join(f"{self.spell(key)}: {self.spell(item)}" for key, item in self._needed(value).items())
                + "}"
            )
        return None

    def _needed(self, entries: dict[Any, Any], *, by_name: bool = False) -> dict[Any, Any]:
        """A dict of which the code names no key is used in another way, and stays whole."""
        if not by_name and self._used.isdisjoint(entries):
            return entries
        return {key: item for key, item in entries.items() if key in self._used or not _is_text(item)}

    def _import(self, value: Any) -> str | None:
        if isinstance(value, types.ModuleType):
            name = next((name for name in _USUAL_HOMES if sys.modules.get(name) is value), value.__name__)
            if name.partition(".")[0] == _LIBRARY:
                raise TypeError("it is part of the library that found the failure")
            return self._import_module(name)
        body = _body(value)
        name = getattr(body, "__qualname__", "")
        homes = [(home, getattr(value, "__name__", "")) for home in _USUAL_HOMES]
        for home, path in (
            *homes,
            (getattr(body, "__module__", ""), name),
            ("torch", name.replace("TensorBase", "Tensor")),
        ):
            module = sys.modules.get(home)
            with contextlib.suppress(AttributeError):
                if module and functools.reduce(getattr, path.split("."), module) is value and _is_importable(module):
                    return f"{self._import_module(home)}.{path}"
        return None

    def _import_module(self, name: str) -> str:
        if (statement := f"import {name}") not in self.statements and name != "torch":
            self.statements.append(statement)
        root = name.partition(".")[0]
        if root not in _USUAL_HOMES and (file := getattr(sys.modules.get(root), "__file__", None)):
            path = Path(file).resolve()
            if not any(path.is_relative_to(sysconfig.get_path(part)) for part in ("stdlib", "purelib", "platlib")):
                self.folders[str(path.parents[path.stem == "__init__"])] = None
        return name

    def _has_source(self, value: object) -> bool:
        return not isinstance(value, torch.nn.Module) and isinstance(_body(value), (type, types.FunctionType))

    def _copy(self, value: Any) -> str:
        body = _body(value)
        if _is_ours(body):
            raise TypeError("it is part of the library that found the failure")
        node, scope = _definition(body), _scope(body)
        name = getattr(node, "name", "")
        if name and not self._claim(name, value):
            return name
        if decorators := getattr(node, "decorator_list", None):
            decorators[:] = [each for each in decorators if not _is_ours(scope.get(_root_name(each)))]
        own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        own |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
        for used in dict.fromkeys(each.id for each in names):
            if used in scope and used not in own and used != name:
                self._bind(used, scope[used])
        if not name:
            return f"({ast.unparse(node)})"
        self.statements.append(f"\n\n# A copy, from {Path(inspect.getfile(body)).name!a}\n{ast.unparse(node)}\n\n")
        return name

    def _claim(self, name: str, value: object) -> bool:
        """Tell whether the name is still to be defined."""
        if name not in self._bound:
            self._bound[name] = value
            return True
        if _body(self._bound[name]) is not _body(value):
            raise TypeError(f"two different things are named {name}")
        return False

    def _bind(self, name: str, value: object) -> None:
        text = self.spell(value)
        if text != name and self._claim(name, value):
            self.statements.append(f"{name} = {text}")

    def _pickle(self, value: object) -> str:
        """Store an object such as a module. Its tensors, functions and classes are given by expressions."""
        parts: list[str] = []

        def persistent_id(item: object) -> int | None:
            is_code = isinstance(item, (type, types.FunctionType))
            home = sys.modules.get(item.__module__) if is_code else None
            is_installed = home and home.__name__.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names)
            if not isinstance(item, (torch.Tensor, torch.device)) and (not is_code or is_installed):
                return None
            parts.append(self.spell(item))
            return len(parts) - 1

        def without_secrets(item: Any) -> Any:
            if isinstance(item, tuple) and hasattr(item, "_asdict"):
                needed = self._needed(fields := item._asdict())
                return type(item), tuple(map(needed.get, fields))
            # Only of the user's own classes is all the code known.
            bases = set(type(item).__mro__) - _PLAIN_BASES
            if isinstance(item, type) or not hasattr(item, "__dict__") or not all(map(is_users_class, bases)):
                return NotImplemented
            reduced: Any = item.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            if not (reduced[2:] and type(reduced[2]) is dict):
                return reduced
            state = {k: self._needed(v) if type(v) is dict and k[0] != "_" else v for k, v in reduced[2].items()}
            return *reduced[:2], self._needed(state, by_name=True), *reduced[3:]

        file, hooks = io.BytesIO(), {"persistent_id": persistent_id, "reducer_override": without_secrets}
        type("Pickler", (pickle.Pickler,), {name: staticmethod(hook) for name, hook in hooks.items()})(file).dump(value)
        return f"unpickle({self._store(file.getvalue())}, [{', '.join(parts)}])"


def _root_name(node: ast.AST) -> str:
    return next((each.id for each in ast.walk(node) if isinstance(each, ast.Name)), "")
