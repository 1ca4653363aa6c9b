"""Adapting Triton to the simulator as soon as it has been imported. Free of Triton."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from npu_testkit._base.errors import DeviceError
from npu_testkit._sim import imports

OLDEST, NEWEST = (3, 2), (3, 9)


def install() -> None:
    """Adapt Triton now if it is loaded, and otherwise when it is. Call it only in a simulated run."""
    imports.when_imported("triton", _adapt)


@functools.cache
def _adapt(triton: ModuleType) -> None:
    """torch imports Triton for reasons of its own, so the import must succeed. An unsuitable one fails when used."""
    if not hasattr(triton, "JITFunction"):  # an empty placeholder, such as vLLM makes
        return
    problem = f"this is {triton.__version__}"
    if OLDEST <= tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST:
        try:
            importlib.import_module("npu_testkit._sim.triton.adapter").install()
            return
        except (ImportError, AttributeError) as error:
            problem = f"this build of {triton.__version__} differs from them ({error})"
    refusal = _Refusal(problem)
    triton.JITFunction.run = triton.runtime.Autotuner.run = refusal.refuse
    sys.meta_path.insert(0, refusal)


class _Refusal(importlib.abc.MetaPathFinder):
    def __init__(self, problem: str) -> None:
        self._message = (
            f"The simulator runs kernels with Triton {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and "
            f"{problem}. Install one of those with `pip install 'npu-testkit[triton]'`."
        )

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise DeviceError(self._message)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name == "triton.language.extra.cann":
            raise ImportError(self._message, name=name)
