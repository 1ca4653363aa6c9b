"""Collectives in flight. Each runs in a thread of its own, so that a wait for it can be interrupted."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from npu_testkit._sim import queue
from npu_testkit._sim.ordering import timelines

# C++ may call a Work whose Python half has gone, and would then wait for ever.
_kept: collections.deque[Work] = collections.deque(maxlen=4096)
_unchecked: dict[Job, None] = {}
_awaited: dict[int, Job] = {}
_numbers = itertools.count()

transfers: set[object] = set()
"""Holds an item while data is moving, which takes time although no rank is missing."""


class Job:
    """A function that runs once `after` has ended, as on a stream."""

    def __init__(self, description: str, function: Callable[[], None], after: Job | None) -> None:
        self.description, self.number = description, next(_numbers)
        self.error: Exception | None = None
        self.mark: timelines.Mark | None = None
        self._thread = threading.Thread(target=self._run, args=(function, after), name="hccl", daemon=True)
        _unchecked[self] = None
        self._thread.start()

    def _run(self, function: Callable[[], None], after: Job | None) -> None:
        if after is not None:
            after._thread.join()
        try:
            with torch.inference_mode():  # the only mode in which every kind of tensor may be written to
                function()
        except Exception as error:
            self.error = error.with_traceback(None)
        else:
            _unchecked.pop(self, None)

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, seconds: float | None = None) -> None:
        _awaited[threading.get_ident()] = self
        try:
            self._thread.join(seconds)
        finally:
            del _awaited[threading.get_ident()]
        if not self.is_done:
            raise torch.distributed.DistBackendError(f"HCCL: {self.description} did not end within {seconds} s")
        _unchecked.pop(self, None)
        if self.error is not None:
            raise self.error


def wait_for_all() -> None:
    """Wait as `torch.npu.synchronize` does, and raise any error that nobody has been given yet."""
    for job in list(_unchecked):
        job.wait()


def forget_all() -> None:
    """Drop the jobs of the groups that have been destroyed."""
    _unchecked.clear()


def awaited_by(thread: threading.Thread) -> Job | None:
    return _awaited.get(thread.ident or 0)


class Work(c10d.Work):
    """What an asynchronous collective returns."""

    def __init__(self, jobs: Sequence[Job], results: Sequence[torch.Tensor] = ()) -> None:
        super().__init__()
        self._jobs = jobs
        self._held = list(results)
        self._results = [weakref.ref(tensor) for tensor in results]
        _kept.append(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for job in self._jobs:
            job.wait(timeout.total_seconds() or None)
            if job.mark:  # on a card it is the current stream that waits, and not the host
                timelines.chosen.timelines[job.mark.timeline.card].wait_for(job.mark)
        self._held = []
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if is_done := all(job.is_done for job in self._jobs):
            queue.synchronize("Work.is_completed()", *(job.mark for job in self._jobs if job.mark))
        return is_done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return next((job.error for job in self._jobs if job.error), None)

    def result(self) -> list[torch.Tensor]:
        return [tensor for reference in self._results if (tensor := reference()) is not None]

    def get_future(self) -> torch.futures.Future[Any]:
        """Wait first: the future's callbacks then run in the caller's thread, and may start collectives."""
        results = self.result()
        self.wait()
        return _completed(results)


def _completed(results: Sequence[torch.Tensor]) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(list(results))
    return future


def finished(results: Sequence[torch.Tensor]) -> Any:
    """Return the work of a collective that has ended."""
    return c10d._create_work_from_future(_completed(results))  # type: ignore[attr-defined]
