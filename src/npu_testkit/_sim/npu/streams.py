"""Streams and events. Work runs in the order of its calls, so one stream never has to wait for another."""

from __future__ import annotations

import itertools
import threading
import time

import torch

from npu_testkit._sim import machine, queue
from npu_testkit._sim.npu.cards import DeviceLike, card_index

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
]

_ids = itertools.count()


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._recorded_at: float | None = None
        self._position = 0

    def record(self, stream: Stream | None = None) -> None:
        self._recorded_at = time.perf_counter()
        self._position = mode.position() if (mode := queue.current_mode()) else 0

    def wait(self, stream: Stream | None = None) -> None:
        """Later work comes later anyway."""

    def synchronize(self) -> None:
        queue.synchronize("Event.synchronize()", self._position)

    def query(self) -> bool:
        queue.synchronize("Event.query()", self._position)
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
        kind = int(torch._C._autograd.DeviceType.PrivateUse1.value)
        created = super().__new__(cls, stream_id=next(_ids), device_index=card_index(device), device_type=kind)
        created.priority = priority
        return created

    @property
    def npu_stream(self) -> int:
        return self.stream_id

    def synchronize(self) -> None:
        queue.synchronize("Stream.synchronize()")

    def query(self) -> bool:
        queue.synchronize("Stream.query()")
        return True

    def wait_event(self, event: Event) -> None:  # type: ignore[override]
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:  # type: ignore[override]
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:  # type: ignore[override]
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Stream:
        _current.outer.append((current_stream(self.device), current_stream()))
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        for outer in _current.outer.pop():
            set_stream(outer)


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.outer: list[tuple[Stream, Stream]] = []


_defaults: dict[int, Stream] = {}
_current = _Current()


def default_stream(device: DeviceLike = None) -> Stream:
    card = card_index(device)
    return _defaults[card] if card in _defaults else _defaults.setdefault(card, Stream(card))


def current_stream(device: DeviceLike = None) -> Stream:
    return _current.streams.get(card_index(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    """Make a stream its card's current one, and that card the current card."""
    if stream is not None:
        machine.chosen.card = stream.device_index
        _current.streams[stream.device_index] = stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
