"""The one answer to "is this the user's code?", and the places in it that messages name."""

from __future__ import annotations

import dis
import functools
import signal
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

_PYTHON = sysconfig.get_path("stdlib")
_FRAMEWORKS = frozenset({"npu_testkit", "numpy", "torch", "torch_npu", "triton", "typing_extensions"})


@functools.cache
def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def is_pythons(file: str) -> bool:
    return file.startswith((_PYTHON, "<frozen")) and not is_installed(file)


@functools.cache
def is_users(module: str, file: str) -> bool:
    """All code is the user's but Python's own, this library's and the frameworks'. A model from a package is too."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        return bool(file) and not (file.startswith((_PYTHON, "<")) or is_installed(file))
    return package not in _FRAMEWORKS


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_users_frame(frame: FrameType) -> bool:
    return is_users(module_of(frame), frame.f_code.co_filename)


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames outwards from this one, or from the caller's."""
    return (each for each, _ in traceback.walk_stack(frame or sys._getframe(1)))


def caller() -> tuple[FrameType, int]:
    """Return the nearest frame of the user's, and its stack level as seen from the function that asks."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and not is_users_frame(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def place_of(error: BaseException | None = None) -> str:
    """Return where in the user's code an error was raised, or else where that code is now, within the calling check."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__))) if error else traceback.walk_stack(sys._getframe())
    for frame, line in frames:
        if module_of(frame) == "npu_testkit._execution.running":
            break
        if is_users_frame(frame):
            file = Path(frame.f_code.co_filename)
            return f"{file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file}:{line}"
    return ""


def raised_by_user(error: BaseException) -> bool:
    """Tell a `raise` in the user's code from an error that a call of theirs ended in."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if entry is None or not is_users_frame(entry.tb_frame):
        return False
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def is_interruption(error: BaseException) -> bool:
    """Tell a timeout, or whatever a signal's handler has raised, from an error of the code that was running."""
    handlers = (getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return isinstance(error, TimeoutError) or any(f.f_code in codes for f, _ in traceback.walk_tb(error.__traceback__))
