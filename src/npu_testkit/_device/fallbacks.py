"""Noticing that torch_npu handed an operator to the CPU, so that a test would compare the CPU with itself.

Whether torch's fall-back does it or a kernel of torch_npu, the same thing happens: inside one call of an operator,
a tensor is copied to the host and another is copied back.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_testkit._base import user_code

# torch_npu writes this to the process's stderr, not to Python's warnings, and only once for each operator.
WARNING = re.compile(r"The operator '([\w:.]+)' is not currently supported on the NPU backend and will fall back")
# A key that is above autograd and that nothing else uses. Only a thread that includes it pays for the observer.
_KEY = "TESTING_ONLY_GenericMode"
_PARSED_KEY: Any = torch._C._parse_dispatch_key(_KEY)
_backward_node: Any = torch._C._current_autograd_node
_STDERR = 2
_RECENT_BYTES = 4096


def _stderr_size() -> int | None:
    """Return how much stderr holds, if it is a file that can be read back, as under pytest."""
    try:
        status = os.fstat(_STDERR)
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


@dataclass(eq=False)
class _Watch:
    operators: list[str] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)
    stderr_read: int | None = field(default_factory=_stderr_size)


_watches: list[_Watch] = []
_name_by_place: dict[str, str] = {}
_copies = threading.local()


def _concerned() -> list[_Watch]:
    """Return this thread's watches. A card runs backward in a thread of its own, which works for any of them."""
    watches = list(_watches)
    own = [each for each in watches if each.thread == threading.get_ident()]
    return own or (watches if len({each.thread for each in watches}) == 1 or _backward_node() else [])


def note(operator: str) -> bool:
    """Record that an operator ran on the CPU. Return whether anything was watching."""
    watches = _concerned()
    for each in watches:
        if operator not in each.operators:
            each.operators.append(operator)
    return bool(watches)


def _place() -> str:
    if node := _backward_node():
        return f"an operator in {node.name()}"
    frame, _ = user_code.caller()
    path, line = frame.f_code.co_filename, frame.f_lineno
    return f"an operator in `{linecache.getline(path, line).strip()}` ({Path(path).name}:{line})"


def _just_named(watching: _Watch) -> str | None:
    """Return the operator in the warning that torch_npu has just written. Stderr is only read, never redirected."""
    start, end = watching.stderr_read, _stderr_size()
    watching.stderr_read = end
    if start is None or end is None:
        return None
    try:
        with Path(f"/dev/fd/{_STDERR}").open("rb") as file:  # opened anew, since a shell opens it for writing only
            start = max(start, end - _RECENT_BYTES)
            names = WARNING.findall(os.pread(file.fileno(), max(end - start, 0), start).decode(errors="replace"))
    except OSError:
        return None
    return names[-1] if names else None


def _on_copy(source: object, target: torch.device | None) -> None:
    # Only inside a kernel has autograd been passed. The frame and the node tell one call from the next.
    is_inside = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    if not (is_inside and isinstance(source, torch.Tensor) and target is not None):
        return
    frame = sys._getframe(1).f_back
    call, way = (frame, frame and frame.f_lasti, _backward_node()), (source.device.type, target.type)
    if way == ("npu", "cpu"):
        _copies.fetching = call
    elif way == ("cpu", "npu") and vars(_copies).pop("fetching", None) == call and (watches := _concerned()):
        place = _place()
        if name := [*map(_just_named, watches)][-1]:
            _name_by_place[place] = name
        note(_name_by_place.get(place, place))


def _as_tensor(source: Any) -> torch.Tensor:
    """torch hands a Python kernel the number that it had wrapped in a tensor."""
    if isinstance(source, torch.Tensor):
        return source
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        dtype = {float: torch.float64, complex: torch.complex128}.get(type(source))
        return torch.tensor(source, dtype=dtype, device="cpu")


@functools.cache
def _observers() -> list[torch.library.Library]:
    """Return the registrations, which last as long as the cache keeps them."""
    own = torch._C.DispatchKeySet(_PARSED_KEY)

    def copy(keys: torch._C.DispatchKeySet, target: torch.Tensor, source: Any, *options: Any) -> Any:
        _on_copy(source, target.device)
        with torch._C._ExcludeDispatchKeyGuard(own):
            return torch.ops.aten.copy_.default.redispatch(keys - own, target, _as_tensor(source), *options)

    def convert(keys: torch._C.DispatchKeySet, source: Any, **options: Any) -> Any:
        _on_copy(source, options.get("device"))
        with torch._C._ExcludeDispatchKeyGuard(own):
            return torch.ops.aten._to_copy.default.redispatch(keys - own, _as_tensor(source), **options)

    others, copies = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    copies.impl("copy_", copy, _KEY, with_keyset=True)
    copies.impl("_to_copy", convert, _KEY, with_keyset=True)
    return [others, copies]


@contextlib.contextmanager
def observing_copies() -> Iterator[None]:
    """Tell the watches of each fall-back of the real torch_npu, in this thread and in its backward passes."""
    _observers()
    try:
        with torch._C._IncludeDispatchKeyGuard(_PARSED_KEY):
            yield
    finally:
        vars(_copies).clear()


@contextlib.contextmanager
def watch() -> Iterator[list[str]]:
    """Yield a list that gets the operators which fall back in the block: by name where known, or else by place."""
    watching = _Watch()
    try:
        _watches.append(watching)
        yield watching.operators
    finally:
        _watches.remove(watching)
