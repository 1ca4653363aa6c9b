"""Adapting Triton to the simulator as soon as it has been imported. Free of Triton."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from npu_testkit._base.errors import DeviceError

OLDEST, NEWEST = (3, 2), (3, 8)


def install() -> None:
    """Adapt Triton now if it is loaded, and otherwise when it is. Call it only in a simulated run."""
    if sys.modules.get("triton") is not None:
        _adapt()
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "triton":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "triton":
                    _adapt()

            loader.exec_module = execute_and_adapt
        return spec


@functools.cache
def _adapt() -> None:
    triton = sys.modules["triton"]
    version = getattr(triton, "__version__", None)
    if version is None:  # an empty placeholder, such as vLLM makes
        return
    if OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        from npu_testkit._sim.triton import adapter

        adapter.install()
        return

    # torch imports Triton for reasons of its own, so the import must succeed. Only its use fails.
    refusal = _Refusal(version)
    triton.JITFunction.run = triton.runtime.Autotuner.run = refusal.refuse
    sys.meta_path.insert(0, refusal)


class _Refusal(importlib.abc.MetaPathFinder):
    def __init__(self, version: str) -> None:
        self._message = (
            f"The simulator runs kernels with Triton {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is "
            f"{version}. Install one of those with `pip install 'npu-testkit[triton]'`."
        )

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise DeviceError(self._message)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name == "triton.language.extra.cann":
            raise ImportError(self._message, name=name)
