"""Wherever Ctrl-C or a timeout lands in the simulator, the thread can go on."""

import pytest

from tests.processes import run_code

pytestmark = pytest.mark.simulator


def test_an_interrupt_at_any_point_leaves_no_switch_changed():
    """Python runs signal handlers where a function begins and after a builtin returns. A profiler is told of both."""
    run_code(
        """
        import itertools, sys
        import torch, npu_testkit as nt

        x = torch.ones(4, 4, device=nt.device(), requires_grad=True)
        from npu_testkit._sim.queue import running

        def switches():
            keys = str(torch._C._dispatch_tls_local_exclude_set()), str(torch._C._dispatch_tls_local_include_set())
            return keys, torch.is_grad_enabled(), torch._C._is_torch_function_enabled(), running.is_inside

        def is_interrupted(work, point):
            points = itertools.count()

            def interrupt(frame, event, builtin):
                # Pairing a builtin's __enter__ with its __exit__ is the interpreter's job.
                is_point = event == "call" or (event == "c_return" and builtin.__name__ != "__enter__")
                if is_point and next(points) == point:
                    raise KeyboardInterrupt

            try:
                sys.setprofile(interrupt)
                work()
                sys.setprofile(None)
            except BaseException:
                assert switches() == before, "while a notebook or pytest holds the traceback"
            assert switches() == before
            return next(points) > point

        graph, before = torch.npu.NPUGraph(), switches()
        with torch.npu.graph(graph):
            kept = torch.dropout(x.detach(), 0.5, True)
        for work in (lambda: torch.dropout(x, 0.5, True).sum().backward(), torch.npu.get_rng_state, graph.replay):
            work()
            assert next(point for point in itertools.count() if not is_interrupted(work, point)) > 10
        """
    )
