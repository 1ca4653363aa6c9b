"""Running work in a forked copy of this process, where a crash harms nothing."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import gc
import inspect
import mmap
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Generic, NoReturn, TypeVar

import torch

from npu_testkit._base import settings, user_code
from npu_testkit._base.operands import map_tensors
from npu_testkit._execution.copying import is_plain
from npu_testkit._execution.interception import Proceed
from npu_testkit._execution.setting import Placed

M = TypeVar("M")
R = TypeVar("R")

_IDLE_SECONDS = 3  # a copy that uses no CPU for this long waits for a thread that was not copied
_STUCK = 113  # its exit status then
_SPARE_BYTES = 2**29
_FENCE_BYTES = 2**20


class UnavailableError(Exception):
    """This platform has no fork, or the work does not survive one."""


@dataclass(frozen=True)
class Crash:
    """How the copy ended, such as "SIGSEGV at kernel.py:12"."""

    cause: str


class Sandbox(Generic[M, R]):
    """Calls `work` in a copy of this process, made at the first call and again after each crash.

    The copy sees every object as it was then, so only messages and results are pickled.
    """

    def __init__(self, work: Callable[[M], R], cpu_seconds: float) -> None:
        self._work, self._cpu_seconds = work, cpu_seconds
        self._child: tuple[int, Connection[Any, Any], IO[bytes]] | None = None

    def call(self, message: M) -> R | Crash:
        _, pipe, _ = self._child = self._child or self._start()
        with contextlib.suppress(EOFError, OSError):
            pipe.send(message)
            if not pipe.poll(20 * self._cpu_seconds):
                self.close()
                raise UnavailableError
            result: R = pipe.recv()
            return result
        return self._crash()

    def close(self) -> None:
        if self._child:
            (pid, pipe, log), self._child = self._child, None
            with pipe, log, contextlib.suppress(ChildProcessError, ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _start(self) -> tuple[int, Connection[Any, Any], IO[bytes]]:
        if not hasattr(os, "fork"):
            raise UnavailableError
        most_bytes = _memory_limit()
        try:
            log = tempfile.TemporaryFile()  # noqa: SIM115
            ours, theirs = multiprocessing.Pipe()
            pid = os.fork()
        except OSError as error:
            raise UnavailableError from error
        if not pid:
            ours.close()
            self._serve(theirs, log, most_bytes)
        theirs.close()
        return pid, ours, log

    def _serve(self, pipe: Connection[Any, Any], log: IO[bytes], most_bytes: int) -> NoReturn:
        status = _STUCK
        try:
            _isolate(log, most_bytes)
            busy = threading.Event()
            threading.Thread(target=_leave_if_idle, args=(busy,), daemon=True).start()
            while True:
                message = pipe.recv()
                signal.setitimer(signal.ITIMER_PROF, self._cpu_seconds)
                busy.set()
                result = self._work(message)
                busy.clear()
                pipe.send(result)
        except SystemExit as request:
            status = request.code if isinstance(request.code, int) else 1
        finally:
            os._exit(status)

    def _crash(self) -> Crash:
        assert self._child
        (pid, pipe, log), self._child = self._child, None
        with pipe, log:
            try:
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            except ChildProcessError as error:
                raise UnavailableError from error
            log.seek(0)
            stack = log.read().decode(errors="replace")
        if status == _STUCK:
            raise UnavailableError
        if status == -signal.SIGPROF:
            cause = f"no end after {self._cpu_seconds:.0f} s of CPU time"
        else:
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        place = user_code.place_in(
            (getattr(inspect.getmodule(None, file), "__name__", ""), file, int(line))
            for file, line in re.findall(r'File "(.*)", line (\d+)', stack)
        )
        return Crash(f"{cause} at {place}" if place else cause)


def _isolate(log: IO[bytes], most_bytes: int) -> None:
    """Make the copy silent, single-threaded and bounded in memory, and have it log where it crashes."""
    import resource

    sys.stdout = sys.stderr = nowhere = Path(os.devnull).open("r+")  # noqa: SIM115
    for descriptor in (0, 1, 2):
        os.dup2(nowhere.fileno(), descriptor)
    warnings.simplefilter("ignore")
    gc.freeze()  # a collection would copy the whole heap, and run the finalizers of the parent's garbage
    torch.set_num_threads(1)  # OpenMP's threads were not copied
    os.environ[settings.TRITON_COMPILE_VARIABLE] = "0"  # the compiler's process belongs to the parent
    faulthandler.disable()
    faulthandler.enable(log, all_threads=False)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    faulthandler.register(signal.SIGPROF, log, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if most_bytes:
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def _memory_limit() -> int:
    """Return what this process has, with twice what it has ever needed beyond that, and some to spare. 0 if unknown."""
    with contextlib.suppress(OSError, KeyError):  # Linux only
        status = Path("/proc/self/status").read_text()
        sizes = {key: 1024 * int(size) for key, size in re.findall(r"(\w+):\s+(\d+) kB", status)}
        return sizes["VmData"] + 2 * (sizes["VmHWM"] - sizes["VmRSS"]) + _SPARE_BYTES
    return 0


def _leave_if_idle(busy: threading.Event) -> None:
    while busy.wait():
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if busy.is_set() and time.process_time() - before < 1e-3:
            os._exit(_STUCK)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def fenced(values: torch.Tensor, _device: torch.device) -> Placed:
    """Place a CPU tensor just before memory that cannot be touched, so that an overrun is a certain crash."""
    room = -(-max(values.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    if not values.numel():
        return Placed(values.clone())
    memory = mmap.mmap(-1, room + _FENCE_BYTES, flags=mmap.MAP_PRIVATE)
    tensor = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=room - values.nbytes)
    end = ctypes.c_void_p(tensor.data_ptr() + values.nbytes)
    _libc().mprotect(end, ctypes.c_size_t(_FENCE_BYTES), 0)
    return Placed(tensor.view(values.shape).copy_(values).detach())


def fence_operands(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Do the same for what an operator reads, since the tensor that is too short may be an intermediate one."""
    if operator.is_view or operator._schema.is_mutable or torch.Tag.pointwise in operator.tags:
        return proceed(*args, **kwargs)

    def fence(tensor: torch.Tensor) -> torch.Tensor:
        is_whole = is_plain(tensor) and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        is_ordinary = (
            type(tensor) is torch.Tensor and tensor.is_cpu and is_whole and tensor.untyped_storage().resizable()
        )
        return fenced(tensor, tensor.device).tensor if is_ordinary and tensor.nbytes <= _FENCE_BYTES else tensor

    return proceed(*map_tensors(fence, args), **kwargs)
