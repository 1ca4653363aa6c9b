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

    class Queue(deferred.WithoutEffect):
        failed = reported = False

        def run(self, work):
            self.synchronize(work.name, None)
            if not self.failed or work.blocks_the_host():
                return work.run()
            result, _ = self.run_and_find_new(work)
            self.take_back()
            return result

        def run_part(self, work):
            return super().run_part(work) if self.failed else work.run()

        def synchronize(self, caller, until):
            if self.failed and not self.reported:
                self.reported = True
                raise RuntimeError(QUEUED_ERROR)

    mode = Queue()
    with queue.using(mode), mock.patch.object(started_backend(), "fatal_error", None):
        yield lambda: setattr(mode, "failed", True)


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
