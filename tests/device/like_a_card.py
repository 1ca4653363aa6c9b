"""Making the simulator do what only a card does, so that the library's answer to it can be tested."""

import contextlib
import contextvars
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch.utils import _python_dispatch

import npu_testkit as nt
from npu_testkit._device.selection import started_backend

QUEUED_ERROR = "The process exits for this inner error: aicore exception"


@contextlib.contextmanager
def failing_queue():
    """Yield `fail`. After `fail()`, the next operator or synchronize raises, once; later work is dropped in silence."""
    nt.device()
    from npu_testkit._sim import deferred, queue
    from npu_testkit._sim.npu import streams
    from npu_testkit._sim.ordering import races

    class Queue:
        failed = reported = False

        def take(self, work, timeline):
            self.before_host_waits(work.name)
            return deferred.record_alone(work)[0] if self.failed else queue.execute(work, timeline, races.stamp(""))

        def before_host_waits(self, caller):
            if self.failed and not self.reported:
                self.reported = True
                raise RuntimeError(QUEUED_ERROR)

    holder, timeline = Queue(), streams.timeline_of(None)
    timeline.hold(holder)
    try:
        with mock.patch.object(started_backend(), "fatal_error", None):
            yield lambda: setattr(holder, "failed", True)
    finally:
        timeline.hold(None)


@contextlib.contextmanager
def backward_in_another_thread(stashed=("context", "npu_testkit.findings")):
    """Run every backward pass in a new thread. It gets torch's state, but no ContextVar and no threading.local.

    A card's engine carries every object in torch's thread-local store. Python cannot list them, so name them here.
    """
    nt.device()
    engine = torch.autograd.Variable._execution_engine

    def run_backward(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return engine.run_backward(*args, **kwargs)
        objects = {key: torch._C._get_obj_in_tls(key) for key in stashed if torch._C._is_key_in_tls(key)}
        modes = [
            *torch.overrides._get_current_function_mode_stack(),
            *_python_dispatch._get_current_dispatch_mode_stack(),
        ]
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        casts = [
            torch.autocast(kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "npu")
            if torch.is_autocast_enabled(kind)
        ]

        def work():
            with contextlib.ExitStack() as stack:
                for key, value in objects.items():
                    torch._C._stash_obj_in_tls(key, value)
                    stack.callback(torch._C._remove_obj_from_tls, key)
                for context in (*modes, *casts, *([torch.autograd.graph.saved_tensors_hooks(*hooks)] if hooks else [])):
                    stack.enter_context(context)
                return engine.run_backward(*args, **kwargs)

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.Context().run, work).result()

    other = mock.Mock(wraps=engine, run_backward=run_backward)
    with mock.patch.object(torch.autograd.Variable, "_execution_engine", other):
        yield
