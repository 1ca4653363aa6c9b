"""Pinned host memory. It is ordinary memory that is known to be pinned.

Factories ask the backend's hooks for an allocator of pinned memory, and torch lets Python override only three other
methods of those hooks. So that one entry of their virtual table is replaced. A Python kernel for `aten::empty` would do
too, but would make every small allocation on the CPU several times slower.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import re
import sys
import weakref
from pathlib import Path

import torch

from npu_testkit._sim import tracing

_HOOKS_HEADER = "include/ATen/detail/AcceleratorHooksInterface.h"
_Word = ctypes.c_void_p
_WORD_BYTES = ctypes.sizeof(_Word)
_TABLE_PREFIX = 2  # words of type information come before the methods
_TABLE_WORDS = 48  # more than the hooks have
_STORAGE_WORDS = 16  # torch's storage object names its allocator within these

_library = torch.library.Library("aten", "IMPL")
_marked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
# A second instance of the CPU's allocator, which has no state but its virtual table. A storage that names it is pinned.
_allocator = _Word()
_allocator_offset: int | None = None


def mark(tensor: torch.Tensor) -> torch.Tensor:
    _marked.add(tensor.untyped_storage())
    return tensor


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    return mark(tensor.clone())


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    storage = tensor.untyped_storage()
    if storage in _marked or _allocator_offset is None:
        return storage in _marked
    return _Word.from_address(storage._cdata + _allocator_offset).value == ctypes.addressof(_allocator)


def _native_address(mangled_getter: str) -> int:
    address: int = ctypes.CFUNCTYPE(_Word)((mangled_getter, ctypes.CDLL(torch._C.__file__)))()
    return address


def _serve_factories() -> None:
    global _allocator_offset
    in_wheel, in_conda = Path(torch.__file__).parent / _HOOKS_HEADER, Path(sys.prefix, _HOOKS_HEADER)
    header = re.sub(r"//.*", "", (in_wheel if in_wheel.exists() else in_conda).read_text(encoding="utf-8"))
    # The table has the methods in the header's order. The destructor is the first, and takes two entries.
    entry = re.findall(r"\bvirtual\b[^(]*?(\w+)\(", header).index("getPinnedMemoryAllocator") + 1
    hooks = _Word.from_address(_native_address("_ZN2at6detail19getPrivateUse1HooksEv"))
    cpu_allocator = _native_address("_ZN3c1022GetDefaultCPUAllocatorEv")
    sample = torch.UntypedStorage(1, device="cpu")
    words = (_Word * _STORAGE_WORDS).from_address(sample._cdata)
    _allocator_offset = operator.indexOf(words, cpu_allocator) * _WORD_BYTES
    _allocator.value = _Word.from_address(cpu_allocator).value

    # Made of builtins, so that no signal handler can run, and raise, inside it.
    method = ctypes.CFUNCTYPE(_Word, _Word)(functools.partial(next, itertools.repeat(ctypes.addressof(_allocator))))
    table = (_Word * _TABLE_WORDS)()
    ctypes.memmove(table, (hooks.value or 0) - _TABLE_PREFIX * _WORD_BYTES, ctypes.sizeof(table))
    table[_TABLE_PREFIX + entry] = ctypes.cast(method, _Word)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((table, method, _allocator)))  # torch outlives this module
    hooks.value = ctypes.addressof(table) + _TABLE_PREFIX * _WORD_BYTES


def install() -> None:
    for name, kernel in (("_pin_memory", _pin_memory), ("is_pinned", _is_pinned)):
        tracing.hide(kernel)
        _library.impl(name, kernel, "CPU")
    # A build without these headers or symbols, such as one for Windows, is left to raise torch's own error.
    with contextlib.suppress(OSError, AttributeError, ValueError):
        _serve_factories()
