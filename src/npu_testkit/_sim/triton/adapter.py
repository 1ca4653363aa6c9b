"""The one list of what the simulator replaces in Triton, and of the names that it adds."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from torch._compile import _disable_dynamo
from triton.runtime.interpreter import InterpretedFunction

from npu_testkit._sim.triton import driver, launch, tuning
from npu_testkit._sim.triton.builder import builder
from npu_testkit._sim.triton.language import control, kernels, maths
from npu_testkit._sim.triton.language.registry import FUNCTIONS

_ALSO_ON_TL = """compile_hint extract_slice gather get_element insert_slice multibuffer parallel sync_block_all
    sync_block_set sync_block_wait topk make_block_ptr advance make_tensor_descriptor load_tensor_descriptor
    store_tensor_descriptor""".split()
_EXTENSION = [
    *_ALSO_ON_TL,
    *"atan2 cast debug_barrier finitef flip index_select_simd isfinited scope sort sub_vec_id sub_vec_num".split(),
    *control.NOT_MODELLED,
]
_MATHS = [*maths.FORMULAS, *"cdiv div_rz flip float_as_int ilogb nextafter".split()]
_ENUMS = {
    "PIPE": "PIPE_S PIPE_V PIPE_M PIPE_MTE1 PIPE_MTE2 PIPE_MTE3 PIPE_ALL PIPE_FIX",
    "CORE": "VECTOR CUBE CUBE_OR_VECTOR CUBE_AND_VECTOR",
}


def install() -> None:
    triton.JITFunction.run = run = _untraced(launch.run)
    triton.JITFunction.__call__ = InterpretedFunction.__call__ = launch.call_from_kernel
    # A property, because older releases set `run` on each instance.
    InterpretedFunction.run = property(lambda kernel: functools.partial(run, kernel), lambda kernel, value: None)
    InterpretedFunction.__getitem__ = triton.KernelInterface.__getitem__
    triton.runtime.Autotuner.run = _untraced(tuning.run)
    triton.runtime.Autotuner._bench = _untraced(tuning.bench)
    triton.JITFunction.cache_key = tuning.with_own_cache_key(triton.JITFunction.cache_key)
    triton.autotune = triton.runtime.autotune = tuning.with_huawei_arguments(triton.autotune)
    triton.Config.__init__ = tuning.with_launch_options(triton.Config.__init__)
    triton.compile = triton.compiler.compile = functools.partial(control.refuse, "compile")
    triton.runtime.driver.set_active(active := driver.Driver())
    # Programs look for one active driver here. Huawei's build lists its own, which finds no card.
    listed = triton.backends.backends
    listed["ascend"] = triton.backends.Backend(getattr(listed.get("ascend"), "compiler", driver.Compiler), active)
    tl.dtype.to_ir = _keeping_sign(tl.dtype.to_ir)
    tl.core.validate_block_shape = _count_elements
    _add_dialect()


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` from tracing the interpreter, without the seconds that its import takes."""
    hidden = _disable_dynamo(function)
    return lambda *args, **kwargs: (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)


def _keeping_sign(to_ir: Callable[[tl.dtype, Any], Any]) -> Callable[[tl.dtype, Any], Any]:
    """The compiler's integer types have no sign, but NumPy needs it."""
    return lambda dtype, target: dtype if target is builder else to_ir(dtype, target)


def _count_elements(shape: Iterable[Any]) -> int:
    """Triton's own check, without the rule that each size is a power of two."""
    sizes = list(shape)
    if not all(isinstance(size, int) for size in sizes):
        raise TypeError("the sizes of a block must be integers of type tl.constexpr")
    count: int = math.prod(sizes)
    if count > tl.TRITON_MAX_TENSOR_NUMEL:
        raise ValueError(f"a block of shape {sizes} exceeds Triton's maximum of {tl.TRITON_MAX_TENSOR_NUMEL} elements")
    return count


def _add_dialect() -> None:
    libdevice = _ours(_MATHS) | {name: getattr(tl.math, name) for name in ("abs", "fdiv", "umulhi")}
    enums = {name: enum.Enum(name, members) for name, members in _ENUMS.items()}
    buffers = {name: functools.partial(control.refuse, name) for name in "alloc subview to_buffer to_tensor".split()}
    _extend("triton.language", _ours([*_ALSO_ON_TL, "tanh"]))
    _extend("triton.language.math", _ours(_MATHS))
    _extend("triton.language.extra.cann.extension", _ours(_EXTENSION) | enums)
    _extend("triton.language.extra.cann.libdevice", libdevice)
    _extend("triton.language.extra.ascend.libdevice", libdevice | _ours(["index_select_simd"]))
    _extend("triton.language.extra.kernels", {"gather_2d_simd": kernels.gather_2d_simd})
    _extend("triton.extension.buffer.language", buffers)
    # FlagTree's name for the same functions. Its other extensions are missing, so that programs do not choose them.
    slices = _ours(["extract_slice", "insert_slice"]) | {"extract_element": _named("get_element")}
    _extend("triton.experimental.tle.language.dsa", slices)
    # Huawei's only caches compiled kernels, and launches them past `JITFunction.run`.
    entry = {"libentry": lambda: lambda kernel: kernel, "libtuner": triton.autotune}
    vars(_module("triton.runtime.libentry")).update(entry)


def _ours(names: Iterable[str]) -> dict[str, Any]:
    return {name: _named(name) for name in names}


@functools.cache
def _named(name: str) -> Callable[..., Any]:
    """Return our function under Triton's name for it, by which Huawei's compiler finds its own."""
    named: Any = functools.partial(FUNCTIONS[name])
    named.__name__, named.__module__ = name, "triton.language.extra.cann"
    named.__triton_builtin__ = True  # else Triton refuses to work out the cache key of a kernel that uses it
    return named  # type: ignore[no-any-return]


def _extend(name: str, members: dict[str, Any]) -> None:
    namespace = vars(_module(name))
    namespace.update({name: member for name, member in members.items() if name not in namespace})


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        with contextlib.suppress(ImportError):
            if name == "triton.experimental":
                return importlib.import_module(name)
        module = getattr(_module(parent), child, None) or ModuleType(name, f"Huawei's {name}, served by npu_testkit.")
        vars(module).update(__spec__=module.__spec__ or ModuleSpec(name, None, is_package=True))
        vars(module).setdefault("__path__", [])
        sys.modules[name] = module
        setattr(sys.modules[parent], child, module)
    return sys.modules[name]
