"""Adapting a module as soon as it has been imported, without the time that importing it would take."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Adapter = Callable[[ModuleType], None]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, adapt: Adapter) -> None:
        self.name, self._adapt, self._searching = name, adapt, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute_and_adapt, loader.exec_module)
        return spec

    def _execute_and_adapt(self, execute: Adapter, module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self.name:
            self._adapt(module)


def when_imported(name: str, adapt: Adapter) -> None:
    """Adapt the module now if it is loaded, and otherwise when it is."""
    if loaded := sys.modules.get(name):
        adapt(loaded)
    elif not any(isinstance(finder, _Finder) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder(name, adapt))
