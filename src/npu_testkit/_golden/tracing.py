"""Watching a reference as it runs, for the code and settings that no name in its source leads to."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from npu_testkit._base import user_code

_READ_VARIABLE = type(os.environ).__getitem__.__code__
_LIST_VARIABLES = type(os.environ).__iter__.__code__
_IMPORT = importlib.import_module.__code__
_GO_BETWEENS = ("os", "posixpath", "ntpath", "collections.abc", "_collections_abc")

_UNWATCHED = {"ctypes.dlopen": "ctypes", "socket.connect": "socket"}
_UNWATCHED |= dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"), "subprocess")

_traces: list[Trace] = []
_traces_lock = threading.Lock()


class Trace:
    """What ran in this thread and in those that it started, and the files that any thread opened.

    Args:
        is_users: Tells from a module's name and file whether its code is the user's.
        on_code: Is called with the first frame of each piece of the user's code, before it runs.
    """

    def __init__(self, is_users: Callable[[str, str], bool], on_code: Callable[[FrameType], None]) -> None:
        self.variables: set[str] = set()
        self.lists_variables = False
        self.modules: set[str] = set()
        self.read_files: set[str] = set()  # before they were written, if they were
        self.written_files: set[str] = set()
        self.named_files: set[str] = set()  # by the user's own code
        self.unwatched: set[str] = set()
        self._is_users, self._on_code = is_users, on_code
        self._seen: dict[int, CodeType] = {}
        self._outer_imports = 0
        self._started: list[threading.Thread] = []
        self._users_thread_hook: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _watch_files()
        profiler = sys.getprofile()
        self._outer_imports = _imports_under_way(sys._getframe())
        try:
            with _traces_lock:  # Python has one hook for new threads, which recordings that overlap must share
                self._users_thread_hook = _traces[0]._users_thread_hook if _traces else threading.getprofile()
                _traces.append(self)
                threading.setprofile(self._on_new_thread)
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            with _traces_lock:
                _traces.remove(self)
                if not _traces:
                    threading.setprofile(self._users_thread_hook)
            if hasattr(profiler, "enable"):  # cProfile, before Python 3.12
                profiler.enable()  # type: ignore[union-attr]

    def _on_new_thread(self, frame: FrameType, event: str, result: object) -> None:
        """Hand a thread to the recording that started it, if one did."""
        starters = (trace._on_event for trace in _traces.copy() if threading.current_thread() in trace._started)
        sys.setprofile(hook := next(starters, self._users_thread_hook))
        if hook:
            hook(frame, event, result)

    def _on_event(self, frame: FrameType, event: str, result: object) -> None:
        if self not in _traces:  # a thread that has outlived the recording
            sys.setprofile(None)
        elif event == "call" and id(frame.f_code) not in self._seen:
            self._on_call(frame, frame.f_code)
        elif event == "return":
            if frame.f_code.co_name == "__init__":  # since Python 3.12, a new path has no text before this
                result = frame.f_locals.get("self")
            if issubclass(type(result), PurePath) or (type(result) is str and os.sep in result):
                caller = frame.f_back
                if caller and self._runs_users_code(caller) and not self._is_importing(caller):
                    with contextlib.suppress(AttributeError):
                        self.named_files.add(str(result))

    def on_audit(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        callers = (each for each in user_code.stack(frame) if not user_code.is_pythons(each.f_code.co_filename))
        is_users = (caller := next(callers, None)) and self._runs_users_code(caller) and not self._is_importing(frame)
        if event != "open":
            self.unwatched |= {_UNWATCHED[event]} if is_users else set()
        elif not isinstance(arguments[0], int):
            file, flags = os.path.realpath(os.fsdecode(arguments[0])), arguments[2]
            self.named_files |= {file} if is_users else set()
            if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL) and file not in self.written_files:
                self.read_files.add(file)
            if flags & (os.O_WRONLY | os.O_RDWR):
                self.written_files.add(file)

    def _on_call(self, frame: FrameType, code: CodeType) -> None:
        if code in (_READ_VARIABLE, _LIST_VARIABLES, _IMPORT):
            caller = frame.f_back
            while caller and caller.f_globals.get("__name__") in _GO_BETWEENS:
                caller = caller.f_back
            if caller and self._runs_users_code(caller) and not self._is_importing(caller):
                if code is _READ_VARIABLE:
                    self.variables.add(os.fsdecode(frame.f_locals["key"]))
                elif code is _IMPORT:
                    name, package = frame.f_locals["name"], frame.f_locals["package"]
                    with contextlib.suppress(ImportError):
                        self.modules.add(importlib.util.resolve_name(name, package))
                else:
                    self.lists_variables = True
        elif code.co_name == "start" and frame.f_globals is vars(threading):
            self._started.append(frame.f_locals["self"])
        elif not self._runs_users_code(frame):
            self._seen[id(code)] = code
        elif code.co_name == "<module>" and not code.co_filename.startswith("<"):
            self.modules.add(frame.f_globals["__name__"])
        elif not self._is_importing(frame):  # the whole source of a module that is imported counts
            self._seen[id(code)] = code
            self._on_code(frame)

    def _runs_users_code(self, frame: FrameType) -> bool:
        name = frame.f_globals.get("__name__")
        return isinstance(name, str) and self._is_users(name, frame.f_code.co_filename)

    def _is_importing(self, frame: FrameType) -> bool:
        return _imports_under_way(frame) > self._outer_imports


def _imports_under_way(frame: FrameType | None) -> int:
    count = 0
    while frame:
        count += frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<")
        frame = frame.f_back
    return count


@functools.cache
def _watch_files() -> None:
    """Start listening for opened files. Python cannot remove such a hook, so it is added only once one is needed."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        for trace in _traces.copy() if event == "open" or event in _UNWATCHED else ():
            trace.on_audit(event, arguments, sys._getframe(1))

    sys.addaudithook(on_event)
