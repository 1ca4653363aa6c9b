"""Keeping Python's signal handlers out of the device guard, where one that raises would abort the process."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from npu_testkit._sim import tracing
from npu_testkit._sim.unsafe import device_guard

# The functions of `signal` call these by name, so code that imported those earlier is covered too.
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class _Handler:
    def __init__(self, handle: Callable[[int, FrameType | None], Any]) -> None:
        self.handle = handle

    def __call__(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if not device_guard.put_off_if_inside(number):
            self.handle(number, frame)


def _as_given(handler: Any) -> Any:
    return handler.handle if isinstance(handler, _Handler) else handler


def _signal_function(number: int, handler: Any) -> Any:
    return _as_given(_set_handler(number, _Handler(handler) if callable(handler) else handler))


def _wrap_earlier_handlers(unused: object = None) -> int:
    for number in _signal.valid_signals():
        if callable(handler := _get_handler(number)):
            _signal_function(number, _as_given(handler))
    return 0


_in_main_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_wrap_earlier_handlers)


def install() -> None:
    tracing.hide(_Handler.__call__)
    _signal.signal, _signal.getsignal = _signal_function, lambda number: _as_given(_get_handler(number))
    if threading.current_thread() is threading.main_thread():
        _wrap_earlier_handlers()
    else:  # only the main thread may set a handler
        ctypes.pythonapi.Py_AddPendingCall(_in_main_thread, None)
