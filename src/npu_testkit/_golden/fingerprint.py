"""Digests of values and functions that are the same in every process and on every machine.

These digests name users' recorded files: a change to what goes into them makes those files unreachable. What
they leave out is found by `overlooked`, from the list of values that were met.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import re
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from npu_testkit._base import user_code
from npu_testkit._base.source import read_source
from npu_testkit._base.walker import check_depth
from npu_testkit._storage.files import raw_bytes

_DEVICE_NAME = re.compile(r"(cpu|cuda|npu|mps|xpu)(:\d+)?")
MODULE_INTERNALS = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
MODULE_INTERNALS.add("_torchdynamo_wrapper_id")  # an address
_NAMED = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme, range, type(None), type(...))
CONTAINERS = (tuple, list, set, frozenset, Mapping, types.SimpleNamespace)
MISSING = object()


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def tensor_digest(tensor: torch.Tensor) -> str:
    values = tensor.cpu().dequantize() if tensor.is_quantized else tensor
    content = hashlib.sha256(raw_bytes(values).data).hexdigest()
    return digest(str(tensor.dtype), str(tensor.layout), list(tensor.shape), content)


@dataclasses.dataclass
class Met:
    """A value that went into a digest."""

    path: str
    value: Any
    attributes: Sequence[str] = ()
    """What the code goes on to take from it."""
    read: Literal["as usual", "all attributes", "class only", "source"] = "as usual"
    owner: object = None
    """For a method whose source was read, its `self`."""


class Fingerprinter:
    """Digests the values of one call, and lists the tensors and other objects that it meets on the way.

    Args:
        package: The reference's top-level package, which counts as the user's code wherever it is installed.
        ignore: Names of arguments and variables to leave out.
        structure_only: Leave out what is in tensors and modules.
    """

    def __init__(self, package: str, ignore: Collection[str], *, structure_only: bool = False) -> None:
        self.tensors: list[torch.Tensor] = []
        self.tensor_digests: list[str] = []
        self.met: list[Met] = []
        self.texts: set[str | PurePath] = set()  # each may lead to a file
        self.namespaces: list[object] = []  # objects of which only the attributes that are read count
        self.ignored: list[object] = []
        self.package = package
        self.ignore = ignore
        self._structure_only = structure_only
        self._indices: dict[int, int] = {}
        self._open: list[int] = []
        self._done: dict[tuple[int, int], str] = {}

    def value(self, value: Any, path: str, *, captured: bool = False, attributes: Sequence[str] = ()) -> str:
        """Digest a value. A `captured` one is read from outside the function, and is never refused."""
        if isinstance(value, torch.Tensor | nn.Module) and self._structure_only:
            return ""
        met = Met(path, value, attributes)
        if isinstance(value, str | PurePath):
            self.texts.add(value)
        if type(value) not in (int, float, str, bool):
            self.met.append(met)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if (plain := plain_digest(value, captured)) is not None:
            return plain
        if id(value) in self._open:
            return "cycle"
        check_depth(len(self._open))
        self._open.append(id(value))
        try:
            return self._composite(met, captured)
        finally:
            self._open.pop()

    def dependencies(self, function: types.FunctionType, owner: object = None) -> Iterator[tuple[str, bool, str]]:
        """Yield what a function reads from outside itself: its name, whether it is global, and its digest.

        `owner` is the object behind the first parameter, of which only the attributes that are read count.
        """
        self.met.append(Met(function.__name__, function, read="source", owner=owner))
        for is_global, met in self.resolve(function, owner, read_source(function.__code__).reads):
            yield met.path, is_global, self.value(met.value, met.path, captured=True, attributes=met.attributes)

    def resolve(
        self, function: types.FunctionType, owner: object, chains: Iterable[Sequence[str]]
    ) -> Iterator[tuple[bool, Met]]:
        """Look up those chains of names that start outside a function. Yield whether each is global, and its value."""
        code = function.__code__
        cells = closure(function)
        for root, *attributes in chains:
            is_global = False
            if owner is not None and code.co_argcount and root == code.co_varnames[0]:
                value = owner
            elif root in cells:
                value = cells[root]
            elif root in read_source(code).global_names:
                value, is_global = function.__globals__.get(root, MISSING), True
            else:
                continue
            if met := self.follow(root, value, attributes):
                yield is_global, met

    def follow(self, name: str, value: object, attributes: Sequence[str]) -> Met | None:
        """Take attributes for as long as they come from the user's own objects. Give None if absent or ignored."""
        while attributes and self.is_namespace(value) and name not in self.ignore:
            self.namespaces.append(value)
            name, value, attributes = f"{name}.{attributes[0]}", read_attribute(value, attributes[0]), attributes[1:]
        if name in self.ignore:
            self.ignored.append(value)
        return None if value is MISSING or name in self.ignore else Met(name, value, attributes)

    def is_users(self, definition: Any) -> bool:
        """Tell whether a function, class or module is the user's own, and so has source that counts."""
        if isinstance(definition, types.FunctionType):  # its __module__ may be that of a function that it wraps
            module, file = definition.__globals__.get("__name__"), definition.__code__.co_filename
        else:
            module = definition.__name__ if isinstance(definition, types.ModuleType) else definition.__module__
            loaded = definition if isinstance(definition, types.ModuleType) else sys.modules.get(module)
            file = getattr(loaded, "__file__", None) or ""
        return self.is_users_file(str(module), file)

    def is_users_file(self, module: str, file: str) -> bool:
        """An installed package counts by its version, unless the reference is part of it."""
        is_read = module.partition(".")[0] == self.package or not user_code.is_installed(file)
        return is_read and user_code.is_users(module, file)

    def is_namespace(self, value: Any) -> bool:
        if isinstance(value, type | types.ModuleType):
            return self.is_users(value) and not isinstance(value, enum.EnumMeta)
        whole = (torch.Tensor, nn.Module, np.ndarray, *CONTAINERS)
        return not isinstance(value, whole) and plain_digest(value, True) is None and self.is_users(type(value))

    def _tensor(self, tensor: torch.Tensor, path: str) -> str:
        if tensor.is_meta or tensor.is_nested:
            raise TypeError(f"golden: {path} is a meta or nested tensor, whose values cannot go into a key")
        index = self._indices.setdefault(id(tensor), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(tensor)
            self.tensor_digests.append(tensor_digest(tensor))
        return digest("tensor", index, self.tensor_digests[index], tensor.requires_grad and torch.is_grad_enabled())

    def _composite(self, met: Met, captured: bool) -> str:
        value, path = met.value, met.path

        def items(pairs: Any, template: str = "{}[{!r}]") -> list[tuple[str, str]]:
            return [
                (self.value(key, path, captured=captured), self.value(v, template.format(path, key), captured=captured))
                for key, v in pairs
            ]

        kind = type(value)
        if isinstance(value, tuple | list):
            return digest("list" if isinstance(value, list) else "tuple", items(enumerate(value)))
        if isinstance(value, set | frozenset):
            return digest("set", sorted(self.value(item, path, captured=captured) for item in value))
        if isinstance(value, Mapping):
            return digest("dict", items(value.items()))
        if isinstance(value, slice):
            return digest("slice", items(enumerate((value.start, value.stop, value.step))))
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind == "O":
                return digest("objects", items(enumerate(np.ravel(value))), value.shape)
            array = np.asarray(value, dtype=value.dtype.newbyteorder("<"))
            return digest("array", array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest())
        if isinstance(value, nn.Module):
            state = {k: v for k, v in vars(value).items() if k not in MODULE_INTERNALS and k not in self.ignore}
            attributes = self.value(dict(sorted(state.items())), path, captured=True)
            return digest("module", self._class(kind, path), attributes)
        if (code := self._code(value, path, captured)) is not None:
            if not (callable(value) or inspect.ismodule(value) or self.is_users(kind)):
                met.read = "class only"  # settings with a function named `fn` among them
            return code
        if dataclasses.is_dataclass(value):
            fields = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
            return digest("object", self._class(kind, path), items(fields, "{}.{}"))
        has_state = hasattr(value, "__dict__") and not hasattr(kind, "__slots__") and is_pure_python(kind)
        if has_state and (not captured or self.is_users(kind) or isinstance(value, types.SimpleNamespace)):
            met.read = "all attributes"
            return digest("object", self._class(kind, path), items(sorted(vars(value).items()), "{}.{}"))
        if captured:
            met.read = "class only"
            return digest("opaque", self._class(kind, path))
        raise TypeError(
            f"golden: {path} is a {kind.__name__}, whose value cannot go into a key. Pass tensors, arrays, numbers, "
            "strings, modules or containers of them; or, if it does not affect the result, name it in ignore="
        )

    def _code(self, value: Any, path: str, captured: bool) -> str | None:
        """Digest a function, method, class or module; give None for anything else."""
        if isinstance(value, functools.partial):
            return digest("partial", self.value((value.func, value.args, value.keywords), path, captured=captured))
        if isinstance(value, types.MethodType):
            owner = value.__self__
            if self.is_namespace(owner) and isinstance(value.__func__, types.FunctionType):
                return self._function(value.__func__, path, owner)
            return digest("method", self.value((value.__func__, owner), path, captured=True))
        if isinstance(value, types.FunctionType):
            return self._function(value, path)
        if isinstance(value, type):
            return self._class(value, path)
        if isinstance(value, types.ModuleType):
            return digest("module", value.__name__.rpartition(".")[2])
        for attribute in ("__wrapped__", "fn"):  # lru_cache and the like; a Triton kernel
            if isinstance(inner := inspect.getattr_static(value, attribute, None), types.FunctionType):
                return digest("wrapper", self._function(inner, path))
        if inspect.isroutine(value) or isinstance(value, np.ufunc) or type(value).__module__ == "torch._ops":
            return digest("library", getattr(value, "__name__", ""))
        return None

    def _function(self, function: types.FunctionType, path: str, owner: object = None) -> str:
        if not self.is_users(function):
            inner = getattr(function, "__wrapped__", None)
            if isinstance(inner, types.FunctionType):
                return self._function(inner, path, owner)
            return digest("library", function.__name__)
        key = (id(function), id(owner))
        if key not in self._done:
            self._done[key] = "recursion"
            defaults = self.value((function.__defaults__, function.__kwdefaults__), path, captured=True)
            reads = [(name, value) for name, _, value in self.dependencies(function, owner)]
            self._done[key] = digest("function", read_source(function.__code__).text, defaults, reads)
        return self._done[key]

    def _class(self, kind: type, path: str) -> str:
        key = (id(kind), 0)
        if key not in self._done:
            self._done[key] = "recursion"
            members = [
                (name, self.value(member, f"{path}.{name}", captured=True))
                for base in kind.__mro__
                if self.is_users(base)
                for name, member in _members(base)
            ]
            self._done[key] = digest("class", kind.__name__, members)
        return self._done[key]


def plain_digest(value: Any, captured: bool) -> str | None:
    """Digest a value that holds no others; give None for any other."""
    if isinstance(value, torch.device) or (captured and isinstance(value, str) and _DEVICE_NAME.fullmatch(value)):
        return "device"  # recording on one and replaying on another is the point
    if isinstance(value, PurePath):
        return "path" if captured else digest("path", value.as_posix())
    if isinstance(value, enum.Enum):
        return digest("enum", type(value).__name__, value.name, repr(value.value))
    if isinstance(value, np.generic):
        return None
    if isinstance(value, (numbers.Number, str, bytes, bytearray, *_NAMED)):
        return digest(type(value).__name__, repr(value))
    return digest("dtype", value.name) if isinstance(value, np.dtype) else None


def _members(kind: type) -> Iterator[tuple[str, object]]:
    """Yield what the body of a class defines, without what Python adds to it, which varies by version."""
    if isinstance(kind, enum.EnumMeta):
        yield from sorted(kind.__members__.items())
        return
    for name, member in sorted(vars(kind).items()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        if isinstance(member, types.FunctionType):
            written_in = getattr(inspect.unwrap(member), "__code__", member.__code__).co_filename
            generated = user_code.is_pythons(written_in)
            generated |= written_in == "<string>" and name.startswith("__") and dataclasses.is_dataclass(kind)
            if not generated and not name.startswith(("test_", "__annotate")):
                yield name, member
        elif name.startswith("_"):
            if not name.startswith("__") and type(member) in (int, float):
                yield name, member
        elif not inspect.isdatadescriptor(member):
            yield name, member


def is_pure_python(kind: type) -> bool:
    """Tell whether instances keep all their state in `__dict__`."""
    heap_type = 1 << 9
    bases = [base for base in kind.__mro__ if base not in (object, types.SimpleNamespace)]
    return all(base.__flags__ & heap_type and not inspect.isbuiltin(vars(base).get("__new__")) for base in bases)


def closure(function: types.FunctionType) -> dict[str, object]:
    """Return the variables that a function closes over. One that is not yet assigned is MISSING."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: read_attribute(cell, "cell_contents") for name, cell in cells}


def read_attribute(value: object, name: str) -> object:
    try:
        return getattr(value, name)
    except Exception:  # a property may fail on a machine that only replays
        return MISSING
