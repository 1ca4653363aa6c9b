"""The process that runs Huawei's compiler: a request on stdin, and what the compiler said in the file that is named.

It imports neither torch nor the simulator, so Triton is as Huawei made it.
"""

from __future__ import annotations
import __future__

import contextlib
import functools
import importlib
import json
import linecache
import resource
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

_CPU_SECONDS = 300
_DIALECT = "triton.language.extra.cann"


def _dialect_member(name: str) -> Any:
    """Later releases moved these names to `extra.cann`."""
    for home in (tl.math, getattr(getattr(tl.extra, "ascend", None), "libdevice", None), tl):
        if hasattr(home, name):
            return getattr(home, name)
    raise AttributeError(f"module {_DIALECT!r} has no attribute {name!r}")


def _add_dialect() -> None:
    for name in (_DIALECT, f"{_DIALECT}.extension", f"{_DIALECT}.libdevice"):
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(__getattr__=_dialect_member, __path__=[])
        parent, _, child = name.rpartition(".")
        setattr(importlib.import_module(parent), child, module)


def _make(functions: list[Any], kind: str, *parts: Any) -> Any:
    match kind:
        case "literal":
            return parts[0]
        case "namespace":
            return ModuleType("namespace")
        case "function":
            return functions[parts[0]]
        case "constexpr":
            return tl.constexpr(_make(functions, *parts[0]))
        case "tuple":
            return tuple(_make(functions, *part) for part in parts)
        case "dtype":
            return tl.dtype(parts[0])
        case "pointer":
            return _Pointer(*parts)
    return functools.reduce(getattr, filter(None, parts[1].split(".")), importlib.import_module(parts[0]))


class _Pointer:
    def __init__(self, dtype: str, aligned: bool) -> None:
        self.dtype, self._aligned = dtype, aligned

    def data_ptr(self) -> int:
        return 0 if self._aligned else 1


def _fill(namespace: dict[str, Any], path: str, value: Any) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        namespace = vars(namespace[parent])
    namespace[name] = value


def _functions(entries: list[dict[str, Any]]) -> list[Any]:
    functions: list[Any] = [None] * len(entries)
    namespaces = []
    for number, entry in enumerate(entries):
        namespace = {"__name__": "kernel", "__annotations__": dict.fromkeys(entry["constants"], tl.constexpr)}
        for path, value in entry["globals"].items():
            _fill(namespace, path, _make(functions, *value))
        source, filename, defined = entry["source"], f"{entry['name']}_{number}.py", dict[str, Any]()
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        exec(compile(source, filename, "exec", __future__.annotations.compiler_flag), namespace, defined)
        defined[entry["name"]].__annotations__ = entry["annotations"]
        functions[number] = triton.JITFunction(defined[entry["name"]], do_not_specialize=entry["not_specialized"])
        namespaces.append(namespace)
    for entry, namespace in zip(entries, namespaces, strict=True):  # again, now that every function exists
        for path, value in entry["globals"].items():
            _fill(namespace, path, _make(functions, *value))
    return functions


def _stand_in_for_card(chip: str) -> None:
    huawei = triton.backends.backends.get("ascend")
    target = GPUTarget("npu", chip, 0) if huawei else GPUTarget("cuda", 80, 32)  # stock Triton is asked only for TTIR
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
        )
    )
    if huawei:
        huawei.compiler.add_stages.__globals__["NPUUtils"] = lambda: SimpleNamespace(get_arch=lambda: chip)
    sys.modules["triton.compiler.compiler"].triton_key = str  # type: ignore[attr-defined]  # it hashes 130 MB


class _FirstStageDone(BaseException):
    """Carries the TTIR past the compiler's own error handling."""


def _stop_after_first_stage(backend: Any) -> None:
    add_stages = backend.add_stages

    def stop(first_stage: Any, *args: Any) -> None:
        raise _FirstStageDone(str(first_stage(*args)))

    def add_and_stop(self: Any, stages: dict[str, Any], *args: Any) -> None:
        add_stages(self, stages, *args)
        stages["ttir"] = functools.partial(stop, stages["ttir"])

    backend.add_stages = add_and_stop


def _compile(request: dict[str, Any]) -> dict[str, Any]:
    _stand_in_for_card(request["chip"])
    _add_dialect()
    backend = triton.compiler.make_backend(triton.runtime.driver.active.get_current_target())
    if request.get("only_ttir"):
        _stop_after_first_stage(type(backend))
    known = vars(backend.parse_options({}))
    given = request["arguments"] | {name: value for name, value in request["options"].items() if name in known}
    errors: list[BaseException] = []
    try:
        functions = _functions(request["functions"])
        functions[0].run(grid=None, warmup=True, **{name: _make(functions, *value) for name, value in given.items()})
    except _FirstStageDone as done:
        return {"ttir": done.args[0]}
    except Exception as error:
        errors.append(error)
        while cause := errors[-1].__cause__ or errors[-1].__context__:
            errors.append(cause)
    return {
        "errors": [[type(error).__name__, str(error)] for error in errors],
        "unknown_options": sorted(request["options"].keys() - known.keys()),
    }


if __name__ == "__main__":
    # The compiler inherits the limit, so it ends even if this process is killed first.
    with contextlib.suppress(ValueError):  # a lower limit is set already
        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    Path(sys.argv[1]).write_text(json.dumps(_compile(json.load(sys.stdin))))
