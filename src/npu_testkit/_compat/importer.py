"""Serving torch_npu's modules from this library, in this process only."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from npu_testkit._compat import children
from npu_testkit._device import ascend, loading
from npu_testkit._device.selection import backend
from npu_testkit._sim.package import missing
from npu_testkit._sim.triton import hook as triton_hook

_TESTING = "torch_npu.testing"
_TRANSFER = "torch_npu.contrib.transfer_to_npu"
_REPLACED = {
    f"{_TESTING}.{name}": f"npu_testkit._compat.{name}"
    for name in ("testcase", "common_utils", "decorator", "common_distributed")
}


def install() -> None:
    """Make imports of `torch_npu.testing` find this library. In a simulated run, all of `torch_npu` is replaced.

    Call it before the first `import torch_npu`. It lasts for this process and the Python processes that it starts,
    writes nothing to disk, and can be repeated.
    On hardware it replaces four modules of `torch_npu.testing`, leaves everything else alone, and claims no card.

    Raises:
        DeviceError: The chosen device cannot be used.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if loading.wants_ascend_hardware():
        ascend.load_torch_npu("Hardware was asked for")
        sys.meta_path.insert(0, _Finder(beside_real=True))
        for name in _REPLACED:
            if sys.modules.pop(name, None):
                importlib.import_module(name)
    elif backend().info.kind == "simulated":
        _serve(ascend.simulated_modules(), _SimulatorFinder(beside_real=False))
        triton_hook.install()
    else:
        _serve({"torch_npu": _bare_torch_npu()}, _Finder(beside_real=False))
    children.pass_on()


def _serve(modules: Mapping[str, ModuleType], finder: _Finder) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
        del sys.modules[name]  # a failed import of the real one leaves some behind
    for name, module in modules.items():
        # Each is a package, so that an import of a missing submodule reaches the finder and its explanation.
        vars(module).update(__spec__=ModuleSpec(name, finder, is_package=True), __path__=[], __loader__=finder)
        sys.modules[name] = module
    sys.meta_path.insert(0, finder)


def _bare_torch_npu() -> ModuleType:
    def refuse(name: str) -> object:
        raise AttributeError(f"torch_npu.{name} needs an Ascend device, but the one under test is {backend().device}")

    module = ModuleType("torch_npu")
    vars(module)["__getattr__"] = refuse
    return module


def _run_vendors(spec: Any, module: ModuleType) -> None:
    """The vendor's test modules import torch's, which would forbid setting the flags of torch.backends from then on."""
    with torch.backends.__allow_nonbracketed_mutation():
        spec.loader.exec_module(module)


def _is_a_probe() -> bool:
    """Tell whether a finder was called by `importlib.util.find_spec`, and not by an import."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "_find_spec" and frame.f_back:
        frame = frame.f_back
    return frame.f_back is None or frame.f_back.f_code.co_name == "find_spec"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, *, beside_real: bool) -> None:
        self._beside_real = beside_real

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(("torch_npu.", "torchair.")):
            return None
        if name in _REPLACED:
            return ModuleSpec(name, self, loader_state=PathFinder.find_spec(name, path))
        if name == _TESTING:
            real = PathFinder.find_spec(name, path)
            spec = ModuleSpec(name, self, loader_state=real, is_package=True)
            spec.submodule_search_locations = real.submodule_search_locations if real else []
            return spec
        # Code that probes with importlib.util.find_spec expects None; only an import gets the explanation.
        if self._beside_real or _is_a_probe():
            return None
        raise ModuleNotFoundError(
            f"No module named {name!r}: this torch_npu is served by npu-testkit, which has no such module. "
            + missing.what_is(name),
            name=name,
        )

    def exec_module(self, module: ModuleType) -> None:
        real_spec: Any = getattr(module.__spec__, "loader_state", None)
        if module.__name__ not in _REPLACED:
            if real_spec:
                module.__file__ = real_spec.origin
                _run_vendors(real_spec, module)
            return
        ours = importlib.import_module(_REPLACED[module.__name__])

        @functools.cache
        def load_real() -> ModuleType:
            real = importlib.util.module_from_spec(real_spec)
            _run_vendors(real_spec, real)
            return real

        def from_real(name: str) -> object:
            if real_spec is None or name.startswith("__"):
                raise AttributeError(f"npu-testkit's {module.__name__} has no {name!r}")
            return getattr(load_real(), name)

        vars(module).update({name: getattr(ours, name) for name in ours.__all__}, __getattr__=from_real)
        vars(module).update(__all__=list(ours.__all__), __doc__=ours.__doc__)


class _SimulatorFinder(_Finder):
    """Also serves what the simulator has only on request: transfer_to_npu, and the package's metadata."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _TRANSFER else super().find_spec(name, path)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ != _TRANSFER:
            super().exec_module(module)
            return
        from npu_testkit._sim.package import transfer_to_npu as ours

        vars(module).update({name: getattr(ours, name) for name in ours.__all__}, __all__=[], __doc__=ours.__doc__)
        ours.apply(sys.modules["torch_npu"])

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> list[Distribution]:
        if context and context.name is not None and re.sub(r"[-_.]+", "_", context.name.lower()) != "torch_npu":
            return []
        return [_Distribution(ascend.simulated_modules()["torch_npu"].__version__)]


class _Distribution(Distribution):
    """The simulated torch_npu as `importlib.metadata` sees it. Libraries ask for its version before they import it."""

    def __init__(self, version: str) -> None:
        summary = "The simulated torch_npu of npu-testkit"
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\nSummary: {summary}\n",
            "top_level.txt": "torch_npu\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path
