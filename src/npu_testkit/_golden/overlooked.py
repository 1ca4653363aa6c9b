"""What an object holds that bears on a result, and that `Fingerprinter` leaves out of the file's name."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import enum
import functools
import inspect
import io
import re
import sys
import types
import unittest
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from npu_testkit._base.source import nested_code, read_source
from npu_testkit._golden import fingerprint
from npu_testkit._golden.fingerprint import CONTAINERS, MISSING, Fingerprinter, Met, closure, read_attribute

_Parts = Iterator[tuple[str, object]]

# Their objects report, synchronize or compile, and do not change what is computed.
_NO_BEARING = re.compile(
    r"_?(abc|concurrent|io|logging|npu_testkit|pytest|tempfile|thread|threading|tqdm|typing|unittest)\b"
    r"|torch\.(_dynamo|fx|jit|library)\b"
)
_USUAL_BASES = (nn.Module, torch.autograd.Function)
_HOOKS = sorted(name for name in fingerprint.MODULE_INTERNALS if "ward_" in name and "hooks" in name)
_GENERATED = re.compile(r"_.*_|_(abc_impl|fields|field_defaults|is_(runtime_)?protocol|backward_cls|class_\w+)")
_SEARCH_DEPTH = 4  # enough for a custom operator's table of wrapped kernels; code that lies deeper is found as it runs


class UndescribableError(Exception):
    """An object's state cannot be read. The message says why."""


class Overlooked:
    """The rules, one for each kind of object. `key` has digested the call, and tells what is covered already."""

    def __init__(self, key: Fingerprinter) -> None:
        self._key = key
        self._covered = {id(met.value) for met in key.met if met.read == "source"}

    def parts(self, met: Met) -> Iterator[Met]:
        """Yield the parts that the digest of a value does not cover. They may have such parts themselves."""
        if met.read == "source":
            yield from self._of_source(met.value, met.owner)
        elif attribute := self._attribute_read(met):
            yield attribute
        else:
            yield from (Met(f"{met.path}.{name}", part) for name, part in self._of_value(met))

    def global_hooks(self) -> Iterator[Met]:
        for name in _HOOKS:
            hooks = getattr(nn.modules.module, f"_global{name}", {})
            yield from (Met(f"global{name}", hook) for hook in self._users_code(hooks))

    def is_log(self, receiver: object) -> bool:
        """Tell whether a statement such as `receiver.append(x)` can only write to it."""
        return isinstance(receiver, (*CONTAINERS, collections.deque)) and not self._key.is_users(type(receiver))

    def _of_source(self, function: types.FunctionType, owner: Any) -> Iterator[Met]:
        code, source = function.__code__, read_source(function.__code__)
        for _, met in self._key.resolve(function, owner, source.receivers):
            if not self.is_log(met.value):
                yield met
        if owner is not None and "super" in source.global_names:
            names = sorted({name for inner in nested_code(code) for name in inner.co_names})
            for base in (owner if isinstance(owner, type) else type(owner)).__mro__[1:]:
                for name in (name for name in names if name in vars(base) and self._key.is_users(base)):
                    member = vars(base)[name]
                    member = getattr(member, "fget", None) or getattr(member, "__func__", member)
                    is_method = inspect.isfunction(member)
                    yield Met(f"{base.__name__}.{name}", types.MethodType(member, owner) if is_method else member)
        if {"globals", "eval"} & source.global_names or ("sys", "modules") in source.reads:
            for name, value in sorted(function.__globals__.items()):
                if name.isidentifier() and not name.startswith("__") and _is_data(value):
                    yield Met(name, value)

    def _attribute_read(self, met: Met) -> Met | None:
        """Of a settings object, only the attribute that the code reads counts. A method may read them all."""
        value, attributes = met.value, met.attributes
        is_gradient = isinstance(value, torch.Tensor) and attributes[:1] in (("grad",), ["grad"])
        if attributes and (met.read == "class only" or inspect.isfunction(value) or is_gradient):
            found = read_attribute(value, attributes[0])
            if getattr(found, "__self__", None) is not value:
                return Met(f"{met.path}.{attributes[0]}", None if found is MISSING else found, attributes[1:])
        return None

    def _of_value(self, met: Met) -> _Parts:
        value, kind = met.value, type(met.value)
        if isinstance(value, type):
            yield from self._of_class(value, in_key=not isinstance(value, enum.EnumMeta))
        elif isinstance(value, types.ModuleType):
            yield from self._of_python_module(met)
        elif inspect.ismethod(value) or inspect.isbuiltin(value):
            yield from self._of_method(value)
        elif self._key.is_users(kind):
            yield from self._of_instance(met)
        elif inspect.isroutine(value) and not inspect.ismethoddescriptor(value):  # from Python 3.14, not only functions
            yield from () if self._is_users_code(value) else self._of_wrapper(value)
        elif met.read == "class only":
            yield from self._of_library_object(value)
        elif isinstance(value, torch.Tensor):
            yield from _public(vars(value)).items()
        elif isinstance(value, np.ma.MaskedArray):
            yield "mask", np.ma.getmaskarray(value)
        elif isinstance(value, collections.defaultdict) and self._is_users_code(value.default_factory):
            yield "default_factory", value.default_factory
        if isinstance(value, nn.Module):
            yield from ((name, list(hooks.values())) for name in _HOOKS if (hooks := vars(value).get(name)))
            yield from _of_script_module(value) if hasattr(value, "_concrete_type") else ()

    def _of_class(self, kind: type, *, in_key: bool) -> _Parts:
        """Yield library bases, and members: all of them, or for a class `in_key` the private ones."""
        bases = [base for base in kind.__mro__ if self._key.is_users(base)]
        members = [(name, member) for base in bases for name, member in sorted(vars(base).items())]
        for name, member in members:
            yield from ((name, method) for method in self._methods(member) if not in_key)
            if _GENERATED.fullmatch(name) or isinstance(member, kind) or hasattr(member, "__get__"):
                continue
            if not in_key or (name.startswith("_") and type(member) not in (int, float)):
                yield name, member
        for parent in (parent for base in bases for parent in base.__bases__ if parent not in (*bases, *_USUAL_BASES)):
            if parent.__module__.partition(".")[0] not in (*sys.stdlib_module_names, "npu_testkit"):
                yield "base", parent

    def _methods(self, member: Any) -> list[types.FunctionType]:
        found = [member, *(inspect.getattr_static(member, name, None) for name in ("func", "__wrapped__"))]
        found += [getattr(member, name, None) for name in ("fget", "__func__")]
        written = (one for one in found if inspect.isfunction(one) and self._key.is_users(one))
        return [one for one in written if not one.__code__.co_filename.startswith("<")]

    def _of_python_module(self, met: Met) -> _Parts:
        value = met.value
        if self._key.is_users(value):  # passed whole, as to getattr
            yield from ((name, item) for name, item in _public(vars(value)).items() if not inspect.ismodule(item))
            return
        if value is sys and "argv" in met.attributes:
            yield "argv", sys.argv[1:]
        for name in met.attributes:  # a library's function may have been replaced by the user's
            value = vars(value).get(name) if inspect.ismodule(value) else None
            if inspect.isfunction(value) and self._key.is_users(value):
                yield ".".join(met.attributes), value

    def _of_method(self, method: Any) -> _Parts:
        owner, function = method.__self__, getattr(method, "__func__", None)
        inner = inspect.unwrap(function) if function else None
        if inspect.isfunction(inner) and self._key.is_users(inner):
            if not inner.__code__.co_argcount:
                yield "self", owner
            elif inner is not function and self._key.is_users(function) and self._key.is_namespace(owner):
                yield "self", types.MethodType(inner, owner)  # a decorator hides what it reads from `self`
        elif inspect.isbuiltin(method) and method.__module__:
            file = getattr(sys.modules.get(method.__module__), "__file__", "")
            if self._key.is_users_file(method.__module__, file):
                raise UndescribableError("compiled code")
        elif self._key.is_namespace(owner) and not isinstance(owner, unittest.TestCase):
            yield "self", owner  # a library's method may use all that its owner has, as autograd.Function.apply does
        elif function is None and not isinstance(owner, type | types.ModuleType | None):
            yield "self", owner

    def _of_instance(self, met: Met) -> _Parts:
        value, kind = met.value, type(met.value)
        is_whole = met.read == "all attributes" or isinstance(value, nn.Module)
        is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, CONTAINERS)
        yield from self._of_class(kind, in_key=is_whole or is_dataclass or met.read == "class only")
        if not is_whole:
            fields = [field.name for field in dataclasses.fields(value)] if is_dataclass else []
            for name, item in _attributes(value).items():
                is_cached = isinstance(getattr(kind, name, None), functools.cached_property)
                if not (name in fields or is_cached or _GENERATED.fullmatch(name)):
                    yield name, item
        if met.read == "class only" and isinstance(value, collections.deque):
            yield "items", list(value)

    def _of_wrapper(self, wrapper: Any) -> _Parts:
        """Yield the user's code inside a library's callable, and options such as a registry or `in_dims`."""
        wrapped = {id(code): code for code in self._users_code(wrapper)}.values()
        for held in _held(wrapper, is_wrapper=True) if wrapped else ():
            if self._key.is_users(type(held)) and hasattr(type(held), getattr(wrapper, "__name__", "")):
                yield "self", held  # a descriptor, such as singledispatchmethod, bound one of its methods
                return
        yield from (("code", code) for code in wrapped if id(code) not in self._covered)
        if wrapped and inspect.isfunction(wrapper) and not _NO_BEARING.match(wrapper.__globals__.get("__name__", "")):
            for name, item in (closure(wrapper) | _public(vars(wrapper))).items():
                if isinstance(item, torch.autocast):
                    yield "autocast", (item.fast_dtype, item._enabled)
                elif _is_data(item):
                    yield name, item

    def _of_library_object(self, value: Any) -> _Parts:
        kind, attributes = type(value), _attributes(value)
        if (callable(value) or _is_triton_kernel(value)) and any(self._users_code(value)):
            yield from self._of_wrapper(value)
        elif kind.__name__ in ("ScriptFunction", "ScriptMethod"):
            yield "graph", _graph(value)
        elif isinstance(value, io.IOBase) and "r" in str(getattr(value, "mode", "")):
            yield from [("file", Path(name))] if isinstance(name := getattr(value, "name", None), str) else ()
        elif kind is object or _NO_BEARING.match(kind.__module__) or re.search("Script|Concrete", kind.__name__):
            return
        elif isinstance(value, contextvars.ContextVar | weakref.ref):
            yield "value", value() if isinstance(value, weakref.ref) else _current(value)
        elif isinstance(value, Iterator):
            raise UndescribableError("an iterator")
        elif attributes or fingerprint.is_pure_python(kind):
            for name, item in attributes.items():
                if not name.endswith("version") and not (isinstance(item, str) and PurePath(item).is_absolute()):
                    yield name, item
        else:
            yield "state", _pickled_state(value)

    def _users_code(self, value: Any, depth: int = 0) -> Iterator[object]:
        if self._is_users_code(value):
            yield value
        elif depth < _SEARCH_DEPTH:
            for held in _held(value, is_wrapper=depth == 0):
                yield from self._users_code(held, depth + 1)

    def _is_users_code(self, value: Any) -> bool:
        value = value.__func__ if inspect.ismethod(value) else value
        definition = value if isinstance(value, type | types.FunctionType) else type(value)
        return callable(value) and self._key.is_users(definition)


def _held(value: Any, *, is_wrapper: bool) -> list[object]:
    if isinstance(value, dict | types.MappingProxyType):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args]
    if inspect.isfunction(value):
        return [*closure(value).values(), *vars(value).values()]
    attributes = {} if isinstance(value, type | types.ModuleType) else _attributes(value)
    if attributes and _is_triton_kernel(value):  # its other attributes are caches
        return [value.fn]
    return list(attributes.values()) if is_wrapper else []


def _is_triton_kernel(value: object) -> bool:
    return "fn" in getattr(value, "__dict__", ()) and hasattr(type(value), "run")


def _of_script_module(module: Any) -> _Parts:
    yield "weights", dict([*module.named_parameters(), *module.named_buffers()])
    for name, inner in module.named_modules():
        for method in sorted(inner._c._method_names()):
            yield f"{name}.{method}", _graph(inner._c._get_method(method))
        yield from ((f"{name}.{key}", getattr(inner, key)) for key in sorted(inner._concrete_type.get_attributes()))


def _graph(scripted: Any) -> str:
    """Return TorchScript's graph without the paths and class names, which differ between processes."""
    graph = scripted.inlined_graph
    nodes = graph.findAllNodes("prim::Constant")
    constants = [node.t("value") for node in nodes if "Tensor" in node.output().type().kind()]
    text = re.sub(r" *#.*|, scope: .*|__torch__[\w.]*", "", str(graph))
    return fingerprint.digest(text, [fingerprint.tensor_digest(constant) for constant in constants])


def _pickled_state(value: Any) -> object:
    try:
        _, *state = value.__reduce_ex__(4)
    except Exception:
        raise UndescribableError(f"a {type(value).__name__}, whose state cannot be read") from None
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _current(variable: contextvars.ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return None


def _attributes(value: object) -> dict[str, object]:
    slots = (slot for base in type(value).__mro__ if "__slots__" in vars(base) for slot in vars(base).values())
    found = {slot.__name__: read_attribute(value, slot.__name__) for slot in slots if inspect.ismemberdescriptor(slot)}
    found |= getattr(value, "__dict__", {})
    return {name: item for name, item in sorted(found.items()) if item is not MISSING}


def _public(attributes: Mapping[str, object]) -> dict[str, object]:
    return {name: item for name, item in sorted(attributes.items()) if name.isidentifier() and name[0] != "_"}


def _is_data(value: object) -> bool:
    kinds = (torch.Tensor, tuple, list, dict, types.MappingProxyType)
    return isinstance(value, kinds) or fingerprint.plain_digest(value, True) is not None
