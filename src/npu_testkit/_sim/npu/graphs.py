"""Capturing work in a graph, and replaying it."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

from npu_testkit._sim import deferred, environment, queue
from npu_testkit._sim.npu import cards, streams

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]

Pool = tuple[int, int]

_pools = itertools.count(1)
_ERROR_MODES = ("global", "thread_local", "relaxed")


def graph_pool_handle() -> Pool:
    """Return a token for a pool. Simulated graphs share no memory, whichever pool they are given."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return isinstance(queue.current_mode(), deferred.Capture)


class NPUGraph:
    def __init__(self) -> None:
        self._capturing: tuple[deferred.Capture, streams.Stream, Pool] | None = None
        self._captured: tuple[deferred.Capture, Pool] | None = None
        self._modes = contextlib.ExitStack()
        self.auto_dispatch_capture = False

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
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
        self._capturing = deferred.Capture(), streams.current_stream(), pool or graph_pool_handle()
        self._modes.enter_context(queue.using(self._capturing[0]))

    def capture_end(self) -> None:
        if self._capturing is None:
            raise RuntimeError("capture_end() was called before capture_begin()")
        (capture, stream, pool), self._capturing = self._capturing, None
        self._modes.close()
        capture.take_back()
        if streams.current_stream() != stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._captured = capture, pool

    def _require_captured(self, method: str) -> tuple[deferred.Capture, Pool]:
        if self._captured is None:
            raise RuntimeError(f"Called NPUGraph.{method} without a preceding successful capture.")
        return self._captured

    def replay(self) -> None:
        queue.submit("NPUGraph.replay", self._require_captured("replay")[0].replay, (), {})

    def register_generator_state(self, generator: Any) -> None:
        """A capture follows every generator of the device anyway."""

    def pool(self) -> Pool:
        return self._require_captured("pool")[1]

    def reset(self) -> None:
        self._captured = None

    def update(self, cpu_update_input: Any) -> None:
        if not self.auto_dispatch_capture:
            raise RuntimeError("NPUGraph.update needs a graph that was captured with auto_dispatch_capture=True")
        raise NotImplementedError("the simulator does not model NPUGraph.update; capture a new graph")


class graph:
    default_capture_stream: streams.Stream | None = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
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
        self._entered.close()
