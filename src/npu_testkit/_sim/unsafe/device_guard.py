"""The device guard, which C++ calls from places where any Python exception aborts the process.

Two kinds of exception could arise there. A failed hook's may still be pending, so the guard sets it aside. And pybind11
runs signal handlers between looking up the guard's method and calling it, so a signal is put off for that moment. Both
steps are chains of builtins, because bytecode would let a tracer (coverage, a debugger) or a handler run inside them.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_Error = ctypes.c_void_p * 3
_NO_ERROR = bytes(_Error())
_NEVER = object()
_set_aside: dict[tuple[None, bytes, int], None] = {}
# For each thread that is between look-up and call: an iterator that raises again the signals that were put off.
_inside: dict[int, Iterable[None]] = {}


def _threads() -> Iterator[int]:
    return iter(threading.get_ident, _NEVER)


def _after(*steps: Iterator[Any], result: Any) -> Iterator[Any]:
    return map(operator.itemgetter(-1), zip(*steps, itertools.repeat(result), strict=False))


def _method() -> Callable[[], Any]:
    raise_signals = map(list, map(_inside.pop, _threads(), itertools.repeat(())))
    return _after(raise_signals, result=torch._C._autograd.DeviceType.PrivateUse1).__next__


def _look_up() -> Callable[[Any], Any]:
    error = _Error()
    slots = [ctypes.byref(error, index * ctypes.sizeof(ctypes.c_void_p)) for index in range(len(error))]
    fetch = functools.partial(ctypes.PYFUNCTYPE(None)(("PyErr_Fetch", ctypes.pythonapi)), *slots)
    errors = zip(iter(fetch, _NEVER), map(bytes, itertools.repeat(error)), _threads(), strict=False)
    enter = map(_inside.setdefault, _threads(), itertools.repeat(()))
    return functools.partial(next, _after(map(_set_aside.setdefault, errors), enter, result=_method()))


class DeviceGuard(torch._C._acc.DeviceGuard):
    type_ = property(_look_up())


def put_off_if_inside(signal_number: Any) -> bool:
    """If the guard is being called, have the signal raised again once it has answered, and return True."""
    thread = threading.get_ident()
    if thread in _inside:
        _inside[thread] = itertools.chain(_inside[thread], map(_thread.interrupt_main, [signal_number]))
    return thread in _inside


def raise_error_set_aside() -> None:
    for key in list(_set_aside):
        if key[2] == threading.get_ident():
            del _set_aside[key]
            if key[1] != _NO_ERROR:
                restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
                restore(*_Error.from_buffer_copy(key[1]))
