"""What must stay where the caller had it, though a check moves a call's tensors to the device."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.overrides import TorchFunctionMode

from npu_testkit._base.operators import TAKING_HOST_INTEGERS
from npu_testkit._execution.case import Case, align, describe_call, is_host_index
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import Setting


class _Raising(TorchFunctionMode):
    """`name` is that of the torch function that raised last."""

    name = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            self.name = getattr(func, "__name__", "")
            raise


def with_less_moved(case: Case) -> Case | None:
    """Return a case whose device raised with less moved there, if the error may be the doing of the move."""
    call, raising = case.subject, _Raising()
    if several_ranks():  # the other ranks would not run again
        return None
    if lengths := {name for name, tensor in call.tensors.items() if is_host_index(tensor)} - call.resident:
        with optional_run(on_device=True):
            Run(case, Setting(context=lambda: raising), on_device=True).forward()
    if raising.name in TAKING_HOST_INTEGERS:
        call = dataclasses.replace(call, resident=call.resident | lengths)
    elif call.captured and not case.is_test:
        call = describe_call(call.function, call.args, call.kwargs, captures=False)
    else:
        return None
    return dataclasses.replace(case, subject=call, reference=align(case.reference, call))
