"""Streams and events."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any, NoReturn

import torch

from npu_testkit._sim import machine, queue
from npu_testkit._sim.capture import Capture, Flag, Signal
from npu_testkit._sim.npu.cards import DeviceLike, card_index
from npu_testkit._sim.operators.support import not_modelled, require
from npu_testkit._sim.ordering import races, timelines

__all__ = [
    "Event",
    "ExternalEvent",
    "Stream",
    "StreamContext",
    "_sleep",
    "current_stream",
    "default_stream",
    "set_stream",
    "stream",
]

_ids = itertools.count(1)  # a card's default stream is 0
_last_id = [0]
_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1.value)
_STREAM_KEYWORDS = {"device_index", "device_type", "is_sync_launch", "stream_id", "stream_ptr"}


def _require_ints(**values: object) -> None:
    for name, value in values.items():
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be a bool or an int, not {type(value).__name__}")


def timeline_of(stream: torch.Stream | None) -> timelines.Timeline:
    """None is the current stream."""
    if stream is None:
        return timelines.chosen.timelines[machine.chosen.card]
    return timelines.of_stream(stream.device_index, stream.stream_id)


class Event(torch.Event):
    _timed: bool
    _card: int | None = None  # that of the first stream that records it
    _recorded_at: float | None = None
    _mark: timelines.Mark | None = None

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Event:
        _require_ints(enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)
        require(not (enable_timing and interprocess), "An event cannot have both enable_timing and interprocess")
        created = super().__new__(cls, "cpu")
        created._timed = enable_timing
        return created

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return None if self._card is None else torch.device("npu", self._card)

    @property
    def npu_event(self) -> int:
        return 0 if self._card is None else id(self)

    def record(self, stream: torch.Stream | None = None) -> None:
        card = machine.chosen.card if stream is None else stream.device_index
        require(self._card in (None, card), f"An event of {self.device} cannot be recorded on a stream of npu:{card}")
        self._card, self._recorded_at = card, time.perf_counter()
        self._mark = timeline_of(stream).mark()

    def _capture(self) -> Capture | None:
        """Return the capture in which it was recorded, if that is still going on."""
        timeline = self._mark and self._mark.timeline
        return timeline.capture if timeline and not timeline.done else None  # type: ignore[return-value]

    def wait(self, stream: torch.Stream | None = None) -> None:
        if self._mark is None:
            return
        timeline = timeline_of(stream)
        if isinstance(timeline.holder, Capture):
            timeline.holder.require_inside(self._mark)
        elif capture := self._capture():
            capture.join(timeline)
        timeline.wait_for(self._mark)

    def _wait_on_the_host(self, caller: str) -> None:
        if capture := self._capture():
            capture.before_host_waits(caller)
        if self._mark:
            queue.synchronize(caller, self._mark)

    def synchronize(self) -> None:
        self._wait_on_the_host("Event.synchronize()")

    def query(self) -> bool:
        """A program that is told True relies on that, so this counts as a wait."""
        if self._mark and self._mark.times is None:
            return False
        self._wait_on_the_host("Event.query()")
        return True

    def elapsed_time(self, end_event: Event) -> float:  # type: ignore[override]
        """Return the milliseconds that the host took: no measure of a card's speed."""
        if not (self._timed and end_event._timed):
            raise RuntimeError("Both events must be created with enable_timing=True to measure the time between them")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time")
        self.synchronize()
        end_event.synchronize()
        return (end_event._recorded_at - self._recorded_at) * 1000

    def recorded_time(self) -> int:
        """Return the host's clock, in microseconds."""
        if self._recorded_at is None:
            raise RuntimeError("An event must be recorded before its time is read")
        self.synchronize()
        return int(self._recorded_at * 1e6)

    def ipc_handle(self) -> NoReturn:
        raise not_modelled("events that are shared between processes")

    @classmethod
    def from_ipc_handle(cls, device: DeviceLike, handle: bytes) -> NoReturn:
        raise not_modelled("events that are shared between processes")


class ExternalEvent:
    """An event that a stream or a graph may wait for before it is recorded."""

    def __init__(self) -> None:
        self._flag, self._is_awaited = Flag(), False

    def record(self, stream: torch.Stream | None = None) -> None:
        self._is_awaited = False
        Signal(self._flag, False, races.stamp("record")).submit(timeline_of(stream))

    def wait(self, stream: torch.Stream | None = None) -> None:
        require(not self._is_awaited, "One record of an ExternalEvent cannot serve several waits")
        self._is_awaited = True
        Signal(self._flag, True, races.stamp("wait")).submit(timeline_of(stream))

    def reset(self, stream: torch.Stream | None = None) -> None:
        """With CANN 9 the wait itself clears the flag, and this does nothing."""


class Stream(torch.Stream):
    def __new__(cls, device: DeviceLike = None, priority: int = 0, **kwargs: Any) -> Stream:
        if unknown := kwargs.keys() - _STREAM_KEYWORDS:
            raise TypeError(f"Stream got an unexpected keyword argument {min(unknown)!r}")
        _require_ints(priority=priority, **kwargs)
        number = kwargs["stream_id"] if "stream_id" in kwargs else next(_ids)
        _last_id[0] = _last_id[0] if "stream_id" in kwargs else max(_last_id[0], number)
        is_known = 0 <= number <= _last_id[0] and kwargs.get("device_index", 0) >= 0
        require(
            is_known and kwargs.get("device_type", _DEVICE_TYPE) == _DEVICE_TYPE, f"No stream has the numbers {kwargs}"
        )
        card = card_index(kwargs.get("device_index", device))
        return super().__new__(cls, stream_id=number, device_index=card, device_type=_DEVICE_TYPE)

    @property
    def npu_stream(self) -> int:
        return self.stream_id

    native_handle = npu_stream

    @staticmethod
    def priority_range() -> NoReturn:
        raise RuntimeError("torch_npu can give a stream a priority, but cannot read one")

    @property
    def priority(self) -> NoReturn:
        self.priority_range()

    def synchronize(self) -> None:
        queue.synchronize("Stream.synchronize()", timeline_of(self))

    def query(self) -> bool:
        if timeline_of(self).backlog:
            return False
        queue.synchronize("Stream.query()", timeline_of(self))
        return True

    def is_capturing(self) -> bool:
        return timeline_of(self).clocked.capture is not None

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
    return _defaults[card] if card in _defaults else _defaults.setdefault(card, Stream(card, stream_id=0))


def current_stream(device: DeviceLike = None) -> Stream:
    return _current.streams.get(card_index(device)) or default_stream(device)


def current_raw_stream(card: int) -> int:
    return current_stream(card).npu_stream


def _sleep(cycles: int) -> None:
    """Tests call this to make a race likely on a card. Here a race raises without it."""


def set_stream(stream: Stream | None) -> None:
    """Make a stream its card's current one, and that card the current card."""
    if stream is not None:
        machine.chosen.card = stream.device_index
        _current.streams[stream.device_index] = stream
        timelines.choose(timeline_of(stream))


class StreamContext:
    def __init__(self, stream_ctx: Stream | None) -> None:
        self.stream = stream_ctx

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
