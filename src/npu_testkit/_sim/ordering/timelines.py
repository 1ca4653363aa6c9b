"""The order of a card's work. Each stream has a timeline, with a vector clock of the others that it has waited for.

Work is computed when it is submitted, unless its stream is stopped at an event that nobody has recorded yet.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from npu_testkit._sim import machine

Times = dict["Timeline", int]
Task = Callable[[], object]
"""One step of a stream. It returns False if it cannot be taken yet."""

_SECONDS_FOR_OTHER_THREADS = 5


class _Clock:
    now = 1


clock = _Clock()
crowded: dict[object, None] = {}
"""Empty while only default streams have work. Nothing can race then, so operators only note what they touch."""
after_host_waits: list[Callable[[], None]] = []

_progress = threading.Condition(threading.RLock())
_stopped: dict[Timeline, None] = {}
_reported: set[Timeline] = set()


class Holder(Protocol):
    """Takes a stream's work in place of the card, as a capture does."""

    def take(self, work: Any, timeline: Timeline) -> Any: ...

    def before_host_waits(self, caller: str) -> None: ...


class Timeline:
    """One stream's work, or that of one group's collectives.

    Attributes:
        seen: For each other timeline, the time up to which its work comes before this one's next.
        done: The time up to which the host has seen this one's work end.
        latest: The stamp of its latest work, which begins with the time.
        backlog: The tasks behind a wait that has stopped it, that wait first. `stopped_at` names that wait.
        clocked: The timeline to which its work counts. In a capture that is the graph's copy of the stream.
        capture: Set for such a copy.
        freed: The blocks that were allocated here and are free again, though another stream may still use them.
        has_forward: Autograd has recorded work here since the last backward pass.
    """

    def __init__(self, name: str, card: int, *, is_collective: bool = False, capture: object = None) -> None:
        self.name, self.card, self.is_collective, self.capture = name, card, is_collective, capture
        self.seen: Times = {}
        self.done = 0
        self.latest: Any = None
        self.backlog: collections.deque[Task] = collections.deque()
        self.stopped_at = ""
        self.holder: Holder | None = None
        self.clocked = self
        self.freed: list[Any] = []
        self.has_forward = False

    def follows(self, other: Timeline, time: int) -> bool:
        """Tell whether what another timeline did at that time has ended before this one's next work begins."""
        return other is self or time <= other.done or time <= self.seen.get(other, 0)

    def hold(self, holder: Holder | None) -> None:
        self.holder = holder
        if holder:
            crowded[self.name] = None
        else:
            crowded.pop(self.name, None)

    @property
    def last(self) -> int:
        return self.latest[0] if self.latest else 0

    def begin_work(self, stamp: Any) -> None:
        self.latest = stamp
        if self is not defaults[self.card]:
            crowded[self] = None

    def times(self) -> Times:
        """Return how far everything has come once the work so far has ended."""
        reached = {other: time for other, time in list(self.seen.items()) if time > other.done} if self.seen else {}
        reached[self] = clock.now
        clock.now += 1
        return reached

    def learn(self, times: Times) -> None:
        self.seen |= {other: time for other, time in times.items() if time > self.seen.get(other, other.done)}

    def enqueue(self, task: Task) -> None:
        with _progress:
            if self.backlog or task() is False:
                self.backlog.append(task)
                _stopped[self] = crowded[self] = None

    def mark(self) -> Mark:
        mark = Mark(self.clocked)

        def reach() -> None:
            mark.times = mark.timeline.times()

        self.clocked.enqueue(reach)
        return mark

    def wait_for(self, mark: Mark) -> None:
        waiter = self.clocked

        def wait() -> bool:
            waiter.stopped_at = mark.timeline.stopped_at
            waiter.learn(mark.times or {})
            return mark.times is not None

        waiter.enqueue(wait)


@dataclass
class Mark:
    """A point on a timeline, as an event holds it. `times` is None until the stream has come that far."""

    timeline: Timeline
    times: Times | None = None


defaults = [Timeline(f"the default stream of npu:{card}", card) for card in range(machine.MOST_CARDS)]
HOST = Timeline("the host", 0)
_of_streams = {(card, 0): timeline for card, timeline in enumerate(defaults)}


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.timelines = list(defaults)


chosen = _Chosen()
"""`chosen.timelines[card]` is that of this thread's current stream."""


def of_stream(card: int, number: int) -> Timeline:
    found = _of_streams.get((card, number))
    return found or _of_streams.setdefault((card, number), Timeline(f"stream {number} of npu:{card}", card))


def choose(timeline: Timeline) -> None:
    chosen.timelines[timeline.card], reason = timeline, (threading.get_ident(), timeline.card)
    if timeline is defaults[timeline.card]:
        crowded.pop(reason, None)
    else:
        crowded[reason] = None


def has_had_streams() -> bool:
    return len(_of_streams) > len(defaults)


def busy() -> list[Timeline]:
    """Return the timelines, other than default ones, that have work which the host has not seen end."""
    return [each for each in list(crowded) if isinstance(each, Timeline)]


def resume() -> None:
    """Let stopped streams go on as far as they can. Call after recording an event."""
    with _progress:
        while any(_advance(timeline) for timeline in list(_stopped)):
            pass
        _progress.notify_all()


def _advance(timeline: Timeline) -> bool:
    if timeline not in _stopped:  # an outer call is at work on it
        return False
    del _stopped[timeline]
    backlog, before = timeline.backlog, len(timeline.backlog)
    try:
        while backlog and backlog[0]() is not False:
            backlog.popleft()
    except BaseException:
        backlog.clear()  # as on a card, an error drops the rest
        raise
    if backlog:
        _stopped[timeline] = None
    else:
        _reported.discard(timeline)
    return len(backlog) < before


def drop_reported_work() -> None:
    """Empty the streams whose hang has raised, so that the next test can use them."""
    with _progress:
        while _reported:
            (timeline := _reported.pop()).backlog.clear()
            _stopped.pop(timeline, None)


def host_waits(caller: str, mark: Mark) -> None:
    """Raise where a card would wait for ever."""
    if mark.times is None:
        with _progress:
            patience = _SECONDS_FOR_OTHER_THREADS * (threading.active_count() > 1)
            _progress.wait_for(lambda: mark.times is not None or not mark.timeline.backlog, patience)
        if mark.times is None and mark.timeline.backlog:
            _reported.update(_stopped)
            raise RuntimeError(
                f"{caller} would hang a card: it waits for {mark.timeline.name}, which is stopped at "
                f"{mark.timeline.stopped_at}."
            )
    host_has_seen(mark.times or {})


def host_has_seen(times: Times) -> None:
    for timeline, time in times.items():
        timeline.done = max(timeline.done, time)
        if crowded and timeline.last <= time and not timeline.backlog:
            crowded.pop(timeline, None)
    for settle in after_host_waits:
        settle()
