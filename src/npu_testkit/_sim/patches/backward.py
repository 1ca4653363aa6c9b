"""Keeping autograd's engine alive over a device guard written in Python."""

from __future__ import annotations

import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch

_Error = ctypes.c_void_p * 3
_NO_ERROR = bytes(_Error())
_set_aside: dict[tuple[None, bytes, int], Any] = {}


def _device_type_reporter() -> Callable[[], Any]:
    """Return the guard's `type_`, which C++ calls from places where any exception aborts the process.

    It is called while a failed hook's exception is still pending, so it first sets that aside. And it is a chain of
    builtins, because bytecode would let a tracer (coverage, a debugger) or a signal handler run inside it.
    """
    error = _Error()
    slots = [ctypes.byref(error, index * ctypes.sizeof(ctypes.c_void_p)) for index in range(len(error))]
    fetch = ctypes.PYFUNCTYPE(None)(("PyErr_Fetch", ctypes.pythonapi))
    never = object()
    fetches = iter(functools.partial(fetch, *slots), never)
    keys = zip(fetches, map(bytes, itertools.repeat(error)), iter(threading.get_ident, never), strict=False)
    device_type = torch._C._autograd.DeviceType.PrivateUse1
    return map(_set_aside.setdefault, keys, itertools.repeat(device_type)).__next__


def _raise_error_set_aside() -> None:
    for key in list(_set_aside):
        if key[2] == threading.get_ident():
            del _set_aside[key]
            if key[1] != _NO_ERROR:
                restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))
                restore(*_Error.from_buffer_copy(key[1]))


class DeviceGuard(torch._C._acc.DeviceGuard):
    type_ = staticmethod(_device_type_reporter())


class _Engine(torch._C._ImperativeEngine):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            # The engine has no worker thread for this device. The setting is per thread, so it is made per call.
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)
        except SystemError as error:
            substitute = error  # what the engine makes of an exception that vanished
        _raise_error_set_aside()
        raise substitute


def prepare_engine() -> None:
    """Call before the device exists. The engine then starts no thread for it, so backward still works after a fork."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()


def install() -> None:
    torch.autograd.Variable._execution_engine = _Engine()
