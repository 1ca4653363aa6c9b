"""Run by Python as a child process starts: see `npu_testkit._compat.children`. Any Python may find this file."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _InstallOnImport:
    """Waits for the first import of torch or torch_npu, so that a child which uses neither pays nothing."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name not in ("torch", "torch_npu") or (name == "torch" and _library_is_loading()):
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None) or ModuleSpec(name, None)
        self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_loader"), name)  # for those who only read a package's files

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever sys.modules holds when its loader returns.
        del sys.modules[module.__name__]
        sys.meta_path.remove(self)
        importlib.import_module("npu_testkit._compat.children").install_in_child()


def _library_is_loading() -> bool:
    parts = [module for name, module in list(sys.modules.items()) if name.startswith("npu_testkit._")]
    return any(getattr(part.__spec__, "_initializing", False) for part in parts)


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120  (pathlib would slow every start)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("NPU_TESTKIT_COMPAT_PREFIX") == sys.prefix:
    sys.meta_path.insert(0, _InstallOnImport())
_run_the_hidden_sitecustomize()
