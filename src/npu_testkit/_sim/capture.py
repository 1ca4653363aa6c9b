"""A graph's capture and its replay: the streams that take part, external events, and task groups with their updates."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from npu_testkit._sim import deferred, memory, queue
from npu_testkit._sim.deferred import RandomState, Step
from npu_testkit._sim.operators.support import require
from npu_testkit._sim.ordering import races, timelines
from npu_testkit._sim.ordering.races import Stamp, Tracked
from npu_testkit._sim.ordering.timelines import Mark, Timeline, Times
from npu_testkit._sim.queue import Work

_NEVER_RUNS = 1 << 62
# With auto_dispatch_capture, torch_npu makes a task group of each call of these.
_UPDATED = frozenset(
    """_npu_paged_attention npu_fused_infer_attention_score npu_fused_infer_attention_score_v2
    npu_fusion_attention_grad_v3 npu_fusion_attention_v3 npu_multi_head_latent_attention""".split()
)


class Flag:
    """What an ExternalEvent is on a card. A wait stops its stream until the flag is set, and clears it."""

    def __init__(self, cure: str = "Record it, on a stream that does not wait for this one") -> None:
        self._times: Times | None = None
        self._cure = cure

    def set(self, timeline: Timeline) -> None:
        self._times = timeline.times()
        timelines.resume()

    def take(self, timeline: Timeline, at: Stamp) -> bool:
        times, self._times = self._times, None
        timeline.stopped_at = (
            f"the wait for an ExternalEvent from {races.place(at)}. {self._cure}; one record serves one wait"
        )
        timeline.learn(times or {})
        return times is not None


@dataclasses.dataclass
class Signal:
    """Recording an external event, or waiting for it."""

    flag: Flag
    waits: bool
    at: Stamp

    def run(self, timeline: Timeline) -> bool | None:
        return self.flag.take(timeline, self.at) if self.waits else self.flag.set(timeline)  # type: ignore[func-returns-value]

    def submit(self, timeline: Timeline) -> None:
        if isinstance(timeline.holder, Capture):
            timeline.holder.nodes.append(self)
        else:
            timeline.enqueue(functools.partial(self.run, timeline))


class TaskGroup(Tracked):
    """Steps of a graph that an update can replace. A replay reads them and an update writes them."""

    def __init__(self, card: int) -> None:
        self.card = card
        self.steps: list[Step] = []

    def describe(self) -> str:
        return "a task group of a graph, which needs an ExternalEvent between its update and its replay"

    def run(self, timeline: Timeline, at: Stamp, states: dict[RandomState, RandomState]) -> None:
        _touch(self, False, timeline, (0, "replay", *at[2:]))
        _require_memory(self.steps)
        for step in self.steps:
            step.run(timeline, at, states)

    def replace(self, steps: list[Step], timeline: Timeline) -> None:
        old, new = ([step.work.name for step in each] for each in (self.steps, steps))
        require(old == new, f"An update must have the operators of its task group, {old}, but has {new}")
        at = races.stamp("its update")

        def write() -> None:
            _touch(self, True, timeline, at)
            self.steps = steps

        timeline.enqueue(write)


def _touch(tracked: races.Tracked, writes: bool, timeline: Timeline, at: Stamp) -> None:
    queue.perform(timeline, at, lambda: races.touch(tracked, (timeline, writes, None), queue.running.at))


def _require_memory(steps: list[Step]) -> None:
    for step in steps:
        if (tensor := step.freed_argument()) is not None:
            races.report(
                f"A replay touches freed memory. {step.work.name}, captured at {races.place(step.at)}, was given a "
                f"tensor of shape {list(tensor.shape)}, which has since been freed or moved. The replay is at "
                f"{races.place(races.stamp(''))}.\nA graph keeps addresses. Keep the tensor alive, and give it new "
                "values with copy_."
            )


class Pool(Tracked):
    """The memory in which graphs keep what they allocate. A later graph may get what an earlier one has freed."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakValueDictionary[int, Capture] = weakref.WeakValueDictionary()

    def describe(self) -> str:
        return "the memory pool of a graph"

    def use(self, capture: Capture, timeline: Timeline, at: Stamp) -> None:
        """A replay writes its temporaries, and so perhaps the results of a graph that was captured after it."""
        _touch(self, True, timeline, (0, "replay", *at[2:]))
        for began, other in list(self.graphs.items()):
            if began > capture.began and other.has_results:
                other.has_results = False
                deferred.poison(other.results(in_use=True))


class Update:
    """Takes the calls that are to replace those of a task group. They do not run."""

    def __init__(self, group: TaskGroup) -> None:
        self.group, self.steps = group, list[Step]()

    def take(self, work: Work, timeline: Timeline) -> Any:
        result, step = deferred.record_alone(work)
        self.steps.append(step)
        return result

    def before_host_waits(self, caller: str) -> NoReturn:
        raise RuntimeError(f"{caller} makes the host wait for the card, which is not allowed in a task update.")


class Capture:
    """Records work for a graph. As on a card, none of it takes effect until the graph is replayed.

    Attributes:
        streams: Those that take part: the first, and each that has waited for an event of one that does.
        updated: With auto_dispatch_capture, each task group with the flag that its replay waits for.
    """

    def __init__(self, origin: Timeline, pool: Pool, *, groups_attention: bool) -> None:
        self.nodes: list[Step | Signal | TaskGroup] = []
        self.streams: list[Timeline] = []
        self.updated: list[tuple[TaskGroup, Flag]] = []
        self.open_group: TaskGroup | None = None
        self._groups_attention, self._recorder = groups_attention, deferred.Recorder()
        timelines.clock.now += 1
        self.began, self._latest = timelines.clock.now, dict[Timeline, Stamp]()
        self.pool, self.has_results, self._has_temporaries = pool, False, False
        pool.graphs[self.began] = self
        self.join(origin)

    def steps(self) -> Iterator[Step]:
        for node in self.nodes:
            yield from node.steps if isinstance(node, TaskGroup) else [node] if isinstance(node, Step) else ()

    def results(self, *, in_use: bool) -> list[torch.Tensor]:
        """Return what the graph has allocated on the card: that which the program still has, or the rest."""
        targets = (each for step in self.steps() for each in step.targets if each is not None and not each.is_cpu)
        return [each for each in targets if memory.memory_of(each.untyped_storage()).is_in_use == in_use]

    def join(self, timeline: Timeline) -> None:
        timeline.hold(self)
        timeline.clocked = Timeline(timeline.name, timeline.card, capture=self)
        self.streams.append(timeline)

    def require_inside(self, mark: Mark) -> None:
        """A wait for work from before the capture is harmless, but work beside it is missing from the graph."""
        require(
            mark.timeline.capture is self or mark.timeline.last < self.began,
            f"A capturing stream cannot wait for {mark.timeline.name}, whose work was not captured. Before that work, "
            "call wait_stream on that stream with the capturing one.",
        )

    def take(self, work: Work, timeline: Timeline) -> Any:
        result, step = self._recorder.record(work, timeline.clocked)
        self._latest[timeline] = step.at
        if self.open_group:
            self.open_group.steps.append(step)
        elif self._groups_attention and work.name in _UPDATED:
            self.updated.append(
                (group := TaskGroup(timeline.card), flag := Flag("Call update() on the graph, which records it"))
            )
            self.nodes += Signal(flag, True, step.at), group
            group.steps.append(step)
        else:
            self.nodes.append(step)
        return result

    def before_host_waits(self, caller: str) -> NoReturn:
        raise RuntimeError(
            f"{caller} makes the host wait for the card, which is not allowed while an NPU graph is captured. "
            "Move it out of the capture, or keep the value on the device."
        )

    def end(self) -> str:
        """Return why a card would refuse the graph, if it would."""
        origin = self.streams[0].clocked
        loose = [each for each in self._latest if not origin.follows(each.clocked, each.clocked.last)]
        for timeline in self.streams:
            timeline.clocked.done = _NEVER_RUNS
            timelines.crowded.pop(timeline.clocked, None)
            timeline.hold(None)
            timeline.clocked = timeline
        self._recorder.take_back()
        self._has_temporaries = bool(self.results(in_use=False))
        for timeline in loose:
            return (
                f"The capture ended while {timeline.name} had not joined it again (a card's error 107025). Its last "
                f"work is at {races.place(self._latest[timeline])}. After that, call wait_stream on the capturing "
                "stream with it."
            )
        return "The capture ended inside a task group. Call graph_task_group_end." * bool(self.open_group)

    def replay(self, timeline: Timeline) -> None:
        _require_memory([node for node in self.nodes if isinstance(node, Step)])
        at, states = races.stamp(" in a replay"), dict[RandomState, RandomState]()
        if self._has_temporaries:
            timeline.enqueue(functools.partial(self.pool.use, self, timeline, at))
        self.has_results = True
        for node in self.nodes:
            details = () if isinstance(node, Signal) else (at, states)
            timeline.enqueue(functools.partial(node.run, timeline, *details))

    def update(self, changes: list[dict[str, Any]], timeline: Timeline) -> None:
        """Give each automatic task group other values for some arguments, and let its replay go on."""
        changes = changes * len(self.updated) if len(changes) == 1 else changes
        require(
            len(changes) == len(self.updated),
            f"The graph has {len(self.updated)} operators to update, but cpu_update_input has {len(changes)} entries",
        )
        for (group, flag), change in zip(self.updated, changes, strict=True):
            work = (step := group.steps[0]).work
            args = tuple(change.get(name, value) for name, value in zip(work.names, work.args, strict=False))
            kwargs = {name: change.get(name, value) for name, value in work.kwargs.items()}  # it ignores any other
            group.replace(
                [dataclasses.replace(step, work=dataclasses.replace(work, args=args, kwargs=kwargs))], timeline
            )
            Signal(flag, False, step.at).submit(timeline)
