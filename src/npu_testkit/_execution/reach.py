"""The user's code and objects that a call can reach by the names in that code."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from npu_testkit._base import user_code
from npu_testkit._base.source import WRITERS, nested_code, read_source
from npu_testkit._base.walker import MACHINERY
from npu_testkit._execution.recorded import MARK

_CALLED_BY_OTHERS = "__call__ __getitem__ forward backward setup_context step __wrapped__ _init_fn fn".split()
_LARGEST = 1000  # a container with more items holds data, and no code
_PLAIN = (int, float, str, bytes, type(None), torch.Tensor)


def _is_followed(module: str, file: str) -> bool:
    return user_code.is_users(module, file) and module.partition(".")[0] not in MACHINERY


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_followed(kind.__module__, file or "")


class _Function(NamedTuple):
    """`variables` are those that outlive a call."""

    code: types.CodeType
    variables: set[str]
    attributes: set[str]


class Reach:
    """Of a namespace, only the entries count whose names some of the code has.

    Attributes:
        names: Those of all variables and attributes in the code, and its strings.
        places: What can hold a value, with the name that led to it: dicts, lists, cells, classes and `lru_cache`s.
            The name of a namespace is empty.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.names = set(_CALLED_BY_OTHERS)
        self.places: dict[int, tuple[str, Any]] = {}
        self._code: list[_Function] = []
        self._seen: dict[int, object] = {}
        self._namespaces: list[tuple[Mapping[str, Any], set[str]]] = []
        self._waiting: list[tuple[str, Any]] = [("", root) for root in roots]
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.pop())
            for namespace, taken in self._namespaces:
                new = (namespace.keys() & self.names) - taken
                taken |= new
                self._waiting += [(name, namespace[name]) for name in new]

    def reads(self, name: str) -> bool:
        """Tell a cache from a log, which the code only adds to."""
        reading = (each for each in self._code if name in each.variables or name in each.attributes)
        return any(
            chain[-1] not in WRITERS and (name in chain[1:] or (chain[0] == name and name in each.variables))
            for each in reading
            for chain in read_source(each.code).reads
        )

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)  # not isinstance, which would wake a lazy proxy
        if issubclass(kind, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind is types.FunctionType:
            self._function(value)
        elif kind in (types.MethodType, staticmethod, classmethod):
            self._waiting += [("", value.__func__), ("", getattr(value, "__self__", None))]
        elif kind in (property, functools.cached_property, functools.partial):
            self._waiting += [(name, getattr(value, part, None)) for part in ("fget", "func", "args", "keywords")]
        elif issubclass(kind, (dict, list, tuple, deque)):
            self.places |= {} if issubclass(kind, tuple) else {id(value): (name, value)}
            if len(value) <= _LARGEST:
                self._waiting += [(name, item) for item in (value.values() if issubclass(kind, dict) else value)]
        elif issubclass(kind, type):
            for base in filter(is_users_class, value.__mro__):
                self._namespace(base, vars(base))
        elif issubclass(kind, torch.nn.Module):  # its own attributes are copied for each run
            held = (each for each in vars(value).values() if callable(each))
            self._waiting += [("", each) for each in (kind, *value.children(), *held)]
        else:
            self._object(name, value)

    def _object(self, name: str, value: Any) -> None:
        kind, attributes = type(value), None
        with contextlib.suppress(AttributeError):
            attributes = vars(value) if kind is threading.local else object.__getattribute__(value, "__dict__")
        if not isinstance(attributes, dict):
            return
        if issubclass(kind, types.ModuleType):
            if _is_followed(attributes.get("__name__", ""), attributes.get("__file__") or ""):
                self._namespace(attributes, attributes)
        elif kind in (types.SimpleNamespace, threading.local) or is_users_class(kind):
            self._namespace(attributes, attributes)
            self._waiting.append(("", kind))
        else:  # a library's wrapper of the user's function
            self.places |= {id(value): (name, value)} if hasattr(kind, "cache_clear") else {}
            self._waiting += [("", attributes.get(part)) for part in _CALLED_BY_OTHERS]

    def _function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if getattr(function, MARK, False):
            return
        self._namespace(vars(function), vars(function))
        if not _is_followed(str(namespace.get("__name__")), code.co_filename):
            return
        own = {name for inner in nested_code(code) for name in inner.co_names}
        self.names |= own | {each for inner in nested_code(code) for each in inner.co_consts if isinstance(each, str)}
        self.places[id(namespace)] = "", namespace
        self._waiting += [(name, namespace[name]) for name in own & namespace.keys()]
        self._waiting += [("", sys.modules[name]) for name in own & sys.modules.keys()]  # imported in the body
        parameters, given = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
        defaults = dict(zip(parameters[::-1], given[::-1], strict=False)) | (function.__kwdefaults__ or {})
        self._waiting += defaults.items()
        self._code.append(_Function(code, {*code.co_freevars, *defaults, *own & namespace.keys()}, own))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                self._waiting.append((name, cell.cell_contents))
                self.places[id(cell)] = name, cell

    def _namespace(self, place: object, entries: Mapping[str, Any]) -> None:
        if id(place) not in self.places:
            self._namespaces.append((entries, set()))
        self.places.setdefault(id(place), ("", place))
