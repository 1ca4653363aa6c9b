"""What must stay where the caller had it, though a check moves a call's tensors to the device."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from npu_testkit._base.operators import TAKING_HOST_INTEGERS
from npu_testkit._execution.case import Case, align, describe_call
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.running import watch


class OpenCalls(TorchFunctionMode):
    """After an error, `functions` holds those of torch that it came through, the innermost last."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.functions.append(func)
        result = func(*args, **kwargs or {})
        self.functions.pop()
        return result


def with_less_moved(case: Case) -> Case | None:
    """Return a case whose device raised with less moved there, if the error may be the doing of the move."""
    call, raising = case.subject, OpenCalls()
    if several_ranks():  # the other ranks would not run again
        return None
    integers = {name for name, each in call.tensors.items() if each.is_cpu and each.dtype in (torch.int32, torch.int64)}
    if lengths := integers - call.resident:
        watch(case, raising, on_device=True)
    if any(getattr(function, "__name__", "") in TAKING_HOST_INTEGERS for function in raising.functions):
        call = dataclasses.replace(call, resident=call.resident | lengths)
    elif call.captured and not case.is_test:
        call = describe_call(call.function, call.args, call.kwargs, captures=False)
    else:
        return None
    return dataclasses.replace(case, subject=call, reference=align(case.reference, call))
