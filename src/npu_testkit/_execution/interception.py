"""Seeing each operator that a run calls, forward and backward."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import Self


class Interceptor(TorchDispatchMode):
    """A context in which every operator goes through `call`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._entries: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        entry = contextlib.ExitStack()
        # A compiled function that is first called under a mode stays uncompiled for good, and so would go unchecked.
        if "torch._dynamo" in sys.modules:
            entry.enter_context(torch.compiler.set_stance("force_eager"))
        self._entries.append(entry)
        super().__enter__()  # type: ignore[no-untyped-call, unused-ignore]
        return self

    def __exit__(self, *failure: object) -> None:
        with self._entries.pop():
            super().__exit__(*failure)  # type: ignore[no-untyped-call, unused-ignore]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operator imports torch's compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def base_name(operator: Any) -> str:
    """Return "add" for `aten.add.Tensor`, and "add_" for its in-place form."""
    return str(operator.overloadpacket.__name__)


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def map_operands(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply a function to the tensors in an operator's arguments or results."""
    if isinstance(value, (list, tuple)):
        return type(value)([map_operands(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


class Trace(Interceptor):
    """Records what a run calls, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()
        self.devices: set[str] = set()
        self.constants: set[float] = set()
        self.views_bits = False

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        name = base_name(operator)
        self.operators.add(f"{operator.namespace}::{name}")
        map_operands(self._note_device, [args, result])
        self.views_bits |= name == "view" and isinstance(args[1], torch.dtype)
        self.constants.update(value for value in (*args, *kwargs.values()) if isinstance(value, (int, float)))
        if name == "lift_fresh" and result.numel() == 1 and result.is_floating_point():
            self.constants.add(result.item())
        return result

    def _note_device(self, tensor: torch.Tensor) -> torch.Tensor:
        self.devices.add(tensor.device.type)
        return tensor
