"""Capturing work in a graph, and replaying it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

from npu_testkit._sim import environment, queue
from npu_testkit._sim.capture import Capture, Pool, TaskGroup, Update
from npu_testkit._sim.npu import cards, streams
from npu_testkit._sim.operators.support import require

__all__ = [
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
]

Handle = tuple[int, int]

_numbers = itertools.count(1)
_pools: weakref.WeakValueDictionary[Handle, Pool] = weakref.WeakValueDictionary()
_ERROR_MODES = ("global", "thread_local", "relaxed")


def graph_pool_handle() -> Handle:
    return 0, next(_numbers)


def is_current_stream_capturing() -> bool:
    return isinstance(streams.timeline_of(None).holder, Capture)


def _capture_of(stream: streams.Stream, caller: str) -> Capture:
    if not isinstance(capture := streams.timeline_of(stream).holder, Capture):
        raise RuntimeError(f"{caller} needs a stream that is being captured")
    return capture


@dataclass(frozen=True)
class _NPUTaskGroupHandle:
    _group: TaskGroup


def graph_task_group_begin(stream: streams.Stream) -> None:
    capture = _capture_of(stream, "graph_task_group_begin")
    require(not capture.open_group, "Task groups cannot be nested. Call graph_task_group_end first.")
    capture.open_group = TaskGroup(stream.device_index)
    capture.nodes.append(capture.open_group)


def graph_task_group_end(stream: streams.Stream) -> _NPUTaskGroupHandle:
    capture = _capture_of(stream, "graph_task_group_end")
    group, capture.open_group = capture.open_group, None
    if group is None:
        raise RuntimeError("graph_task_group_end was called before graph_task_group_begin")
    return _NPUTaskGroupHandle(group)


def graph_task_update_begin(stream: streams.Stream, handle: _NPUTaskGroupHandle) -> None:
    if not isinstance(handle, _NPUTaskGroupHandle):
        raise TypeError(f"handle must come from graph_task_group_end, but is {handle!r}")
    timeline = streams.timeline_of(stream)
    require(not timeline.holder, "A task update cannot begin on a stream that is in a capture or in another update")
    timeline.hold(Update(handle._group))


def graph_task_update_end(stream: streams.Stream) -> None:
    timeline = streams.timeline_of(stream)
    if not isinstance(update := timeline.holder, Update):
        raise RuntimeError("graph_task_update_end was called before graph_task_update_begin")
    timeline.hold(None)
    update.group.replace(update.steps, timeline)


@functools.cache
def _update_stream(card: int) -> streams.Stream:
    return streams.Stream(card)


class NPUGraph:
    def __init__(self) -> None:
        self._capturing: tuple[Capture, streams.Stream, Handle] | None = None
        self._captured: tuple[Capture, Handle] | None = None
        self.auto_dispatch_capture = False

    def capture_begin(self, pool: Handle | None = None, capture_error_mode: str = "global") -> None:
        if not isinstance(pool, tuple | list | None):
            raise TypeError(f"pool must come from graph_pool_handle() or NPUGraph.pool(), but is {pool!r}")
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                f"capture_error_mode is {capture_error_mode!r}; valid values are {', '.join(_ERROR_MODES)}"
            )
        if environment.task_queue_level == 2:
            raise RuntimeError("An NPU graph cannot be captured under TASK_QUEUE_ENABLE=2. Set it to 0 or 1.")
        if environment.allocator.get("pin_memory_expandable_segments") == "True":
            raise RuntimeError(
                "An NPU graph cannot be captured while PYTORCH_NPU_ALLOC_CONF has pin_memory_expandable_segments:True."
            )
        if self._captured:
            raise RuntimeError("This NPUGraph already owns a captured graph. Reset it, or create a new one.")
        if is_current_stream_capturing():
            raise RuntimeError("An NPU graph is already being captured, and captures cannot be nested.")
        if streams.current_stream() == streams.default_stream():
            raise RuntimeError("NPU graphs must be captured on a non-default stream. Use `with torch.npu.graph(g):`.")
        handle = (pool[0], pool[1]) if pool else graph_pool_handle()
        shared = _pools.setdefault(handle, Pool())
        capture = Capture(streams.timeline_of(None), shared, groups_attention=self.auto_dispatch_capture)
        self._capturing = capture, streams.current_stream(), handle
        queue.running.capture = None if capture_error_mode == "relaxed" else capture

    def capture_end(self) -> None:
        if self._capturing is None:
            raise RuntimeError("capture_end() was called before capture_begin()")
        (capture, stream, pool), self._capturing, queue.running.capture = self._capturing, None, None
        refusal = capture.end()
        require(streams.current_stream() == stream, "Capture must end on the same stream it began on.")
        require(not refusal, refusal)
        self._captured = capture, pool

    def _require_captured(self, method: str) -> tuple[Capture, Handle]:
        if self._captured is None:
            raise RuntimeError(f"Called NPUGraph.{method} without a preceding successful capture.")
        return self._captured

    def replay(self) -> None:
        capture = self._require_captured("replay")[0]
        timeline = streams.timeline_of(streams.current_stream(capture.streams[0].card))
        require(not timeline.holder, "An NPU graph cannot be replayed during a capture or a task update.")
        capture.replay(timeline)

    def register_generator_state(self, generator: Any) -> None:
        """A capture follows every generator of the device anyway."""

    def pool(self) -> Handle:
        return self._require_captured("pool")[1]

    def reset(self) -> None:
        self._captured = None

    def update(self, cpu_update_input: Any) -> None:
        if not self.auto_dispatch_capture:
            raise RuntimeError("NPUGraph.update needs a graph that was captured with auto_dispatch_capture=True")
        capture = self._require_captured("update")[0]
        capture.update(list(cpu_update_input), streams.timeline_of(_update_stream(capture.streams[0].card)))


class graph:
    default_capture_stream: streams.Stream | None = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Handle | None = None,
        stream: streams.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        default = type(self).default_capture_stream = self.default_capture_stream or streams.Stream()
        self.npu_graph, self.capture_stream = npu_graph, stream or default
        npu_graph.auto_dispatch_capture = auto_dispatch_capture
        self._options = pool, capture_error_mode

    def __enter__(self) -> None:
        cards.synchronize()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.capture_stream)
            self.npu_graph.capture_begin(*self._options)
            stack.callback(self.npu_graph.capture_end)
            self._entered = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(RuntimeError) if exception[0] else contextlib.nullcontext():  # the first error counts
            self._entered.close()
