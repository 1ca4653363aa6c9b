"""Running backward in the calling thread, and handing on an error that the device guard has set aside."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._sim.ordering import timelines
from npu_testkit._sim.unsafe import device_guard


class _Engine(torch._C._ImperativeEngine):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        forwards = [each for each in timelines.busy() if each.has_forward and not each.capture]
        for timeline in forwards:  # a card runs each node on its forward pass's stream, and then joins them
            timelines.chosen.timelines[timeline.card].wait_for(timeline.mark())
        try:
            # The engine has no worker thread for this device. The setting is per thread, so it is made per call.
            with torch.autograd.set_multithreading_enabled(False):
                return super().run_backward(*args, **kwargs)
        except SystemError as error:
            substitute = error  # what the engine makes of an exception that vanished
        device_guard.raise_error_set_aside()
        raise substitute


def prepare_engine() -> None:
    """Call before the device exists. The engine then starts no thread for it, so backward still works after a fork."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()


def install() -> None:
    torch.autograd.Variable._execution_engine = _Engine()
