"""Telling which tests use the library, from their source, so that the answer does not depend on what ran before."""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import cast

import pytest

from npu_testkit._base.user_code import is_installed

_PACKAGE = "npu_testkit"


class Usage:
    """A test uses the library if its file, a fixture of it, or a project file that these import mentions it."""

    def __init__(self, root: Path, *, by_all: bool = False) -> None:
        self._root, self._by_all = root, by_all
        self._modules: dict[ModuleType, bool] = {}

    def of(self, item: pytest.Item) -> bool:
        if self._by_all or "npu_device" in getattr(item, "fixturenames", ()):
            return True
        definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        fixtures = (_home(definition.func) for chain in definitions.values() for definition in chain)
        modules = [_home(getattr(item, "module", None)), *filter(self._is_local, fixtures)]
        return any(self.of_module(module) for module in modules if module is not None)

    def of_module(self, start: ModuleType) -> bool:
        if self._by_all or start in self._modules:
            return self._by_all or self._modules[start]
        seen, pending = {start}, [start]
        while pending:
            module = pending.pop()
            if self._modules.get(module) is False:
                continue
            imported = {home for home in map(_home, [*_namespace(module).values()]) if home is not None}
            if _mentions_library(_file(module)) or any(map(_is_library, imported)):
                self._modules[start] = True
                return True
            local = set(filter(self._is_local, imported)) - seen
            seen |= local
            pending += local
        self._modules.update(dict.fromkeys(seen, False))
        return False

    def _is_local(self, module: ModuleType | None) -> bool:
        return module is not None and _lies_in(self._root, _file(module)) and not _is_library(module)


def _home(value: object) -> ModuleType | None:
    """Return the module that a value is or comes from. Only types are asked, since a lazy proxy might wake up."""
    if issubclass(type(value), FunctionType | type):
        value = sys.modules.get(str(getattr(value, "__module__", "")))
    return cast("ModuleType", value) if issubclass(type(value), ModuleType) else None


def _is_library(module: ModuleType) -> bool:
    return str(_namespace(module).get("__name__")).partition(".")[0] == _PACKAGE


def _namespace(module: ModuleType) -> dict[str, object]:
    namespace: dict[str, object] = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
    return namespace


def _file(module: ModuleType) -> str:
    return str(_namespace(module).get("__file__") or "")


@functools.cache
def _lies_in(root: Path, file: str) -> bool:
    return Path(file).is_relative_to(root) and not is_installed(file)


@functools.cache
def _mentions_library(file: str) -> bool:
    with contextlib.suppress(OSError):
        source = Path(file).read_bytes()
        return f"import {_PACKAGE}".encode() in source or f"from {_PACKAGE}".encode() in source
    return False
