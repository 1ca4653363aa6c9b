"""The inputs of a test that builds its own tensors: those that it puts on `device`, so that probes can vary them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from npu_testkit._base.operands import tensors_in
from npu_testkit._execution.case import Case, align
from npu_testkit._execution.copying import CPU
from npu_testkit._execution.graph import alias
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import Setting

DEVICE = "device"


class _Arrivals(TorchFunctionMode):
    """Hands `arrive` each tensor that is made on, or moved to, this very device object."""

    def __init__(self, device: torch.device, arrive: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._device, self._arrive = device, arrive
        self._computed = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        named = any(value is self._device for value in (*args, *kwargs.values()))
        source = args[0] if func is torch.Tensor.to else None
        # What the test has computed, or what holds nothing yet, is not an input.
        if named and type(result) is torch.Tensor and "empty" not in func.__name__:
            if source is None or not (source.requires_grad or source in self._computed):
                result = self._arrive(result)
            elif type(source) is torch.Tensor and source.is_leaf and source not in self._computed:
                result = self._arrive_connected(result)
        if named or any(operand in self._computed for operand in operands):
            for tensor in tensors_in([result]):
                self._computed[tensor] = True
        return result

    def _arrive_connected(self, own: torch.Tensor) -> torch.Tensor:
        result = alias(self._arrive(own.detach()), own)
        if own.is_leaf and result.requires_grad:  # on the CPU, `to` gave the leaf itself
            result.retain_grad()
        return result


def _call(test: Callable[..., Any], arrive: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    with _Arrivals(kwargs[DEVICE], arrive):
        return test(*args, **kwargs)


def _replay(test: Callable[..., Any], inputs: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    waiting = iter(inputs)

    def arrive(own: torch.Tensor) -> torch.Tensor:
        return next(waiting, own).requires_grad_(own.requires_grad)

    return _call(test, arrive, *args, **kwargs)


def with_placed_inputs(case: Case) -> Case:
    """Return the case with the test's placed tensors as "argument 0", "argument 1" and so on, in order of arrival."""
    call, found = case.subject, list[torch.Tensor]()

    def record(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor.detach().to(CPU, copy=True))
        return tensor.detach().requires_grad_(tensor.requires_grad)  # another object, as in a replay

    recording = dataclasses.replace(case.reference, function=functools.partial(_call, call.function, record))
    Run(dataclasses.replace(case, reference=recording), Setting(), on_device=False).forward()
    tensors = {f"argument {index}": tensor for index, tensor in enumerate(found)}
    held = {f"fixture {name.removeprefix('argument ')}": tensor for name, tensor in call.tensors.items()}
    subject = dataclasses.replace(
        call,
        function=functools.partial(_replay, call.function, found),
        tensors={**tensors, **held},
        resident=frozenset(held),
    )
    return dataclasses.replace(case, subject=subject, reference=align(subject, subject))
