"""Streams and events. Work is done when its call returns, so there is never anything to wait for."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator

import torch

from npu_testkit._sim import memory
from npu_testkit._sim.npu.cards import DeviceLike, set_device

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]

_ids = itertools.count()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        """Nothing is pending."""

    def synchronize(self) -> None:
        """Nothing is pending."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """Return the milliseconds that the host took: no measure of a card's speed."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("Both events must be created with enable_timing=True to measure the time between them")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time")
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream(torch.Stream):
    priority: int

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> Stream:
        set_device(device)
        kind = int(torch._C._autograd.DeviceType.PrivateUse1.value)
        created = super().__new__(cls, stream_id=next(_ids), device_index=memory.DEVICE.index, device_type=kind)
        created.priority = priority
        created._outer = []
        return created

    _outer: list[Stream]

    @property
    def npu_stream(self) -> int:
        return self.stream_id

    def wait_event(self, event: Event) -> None:  # type: ignore[override]
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:  # type: ignore[override]
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._outer.pop())


_default = Stream()
_current = threading.local()


def default_stream(device: DeviceLike = None) -> Stream:
    set_device(device)
    return _default


def current_stream(device: DeviceLike = None) -> Stream:
    return getattr(_current, "stream", default_stream(device))


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _current.stream = stream


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield


StreamContext = stream


def is_current_stream_capturing() -> bool:
    return False
