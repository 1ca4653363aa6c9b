"""Telling which tests use the library, from their source, so that the answer does not depend on what ran before."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import cast

import pytest

_PACKAGE = "npu_testkit"


class Usage:
    """A test uses the library if its file, a fixture of it, or a project file that these import mentions it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._modules: dict[ModuleType, bool] = {}

    def of(self, item: pytest.Item) -> bool:
        if "npu_device" in getattr(item, "fixturenames", ()):
            return True
        definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
        fixtures = (_home(definition.func) for chain in definitions.values() for definition in chain)
        modules = [getattr(item, "module", None), *filter(self._is_local, fixtures)]
        return any(self._reaches_library(module) for module in modules if module is not None)

    def _reaches_library(self, start: ModuleType) -> bool:
        if start not in self._modules:
            self._modules[start] = any(self._signs(start, set()))
        return self._modules[start]

    def _signs(self, module: ModuleType, seen: set[ModuleType]) -> Iterator[bool]:
        seen.add(module)
        yield _mentions_library(_file(module))
        for home in {_home(value) for value in list(_namespace(module).values())}:
            if home is not None and home not in seen:
                yield _is_library(home)
                if self._is_local(home):
                    yield from self._signs(home, seen)

    def _is_local(self, module: ModuleType | None) -> bool:
        return module is not None and _lies_in(self._root, _file(module)) and not _is_library(module)


def _home(value: object) -> ModuleType | None:
    """Return the module that a value is or comes from. Only types are asked, since a lazy proxy might wake up."""
    if issubclass(type(value), ModuleType):
        return cast("ModuleType", value)
    if issubclass(type(value), FunctionType | type):
        return sys.modules.get(str(getattr(value, "__module__", "")))
    return None


def _is_library(module: ModuleType) -> bool:
    return str(_namespace(module).get("__name__")).partition(".")[0] == _PACKAGE


def _namespace(module: ModuleType) -> dict[str, object]:
    namespace: dict[str, object] = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
    return namespace


def _file(module: ModuleType) -> str:
    return str(_namespace(module).get("__file__") or "")


@functools.cache
def _lies_in(root: Path, file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(root) and not {"site-packages", "dist-packages"} & set(path.parts)


@functools.cache
def _mentions_library(file: str) -> bool:
    with contextlib.suppress(OSError):
        source = Path(file).read_bytes()
        return f"import {_PACKAGE}".encode() in source or f"from {_PACKAGE}".encode() in source
    return False
