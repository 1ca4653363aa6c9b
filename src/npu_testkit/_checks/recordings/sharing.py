"""A run that shares the model's parameters where they already are, since a large model does not fit twice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from npu_testkit._base import walker
from npu_testkit._execution.captured import holding
from npu_testkit._execution.case import Call
from npu_testkit._execution.copying import storage_key, substitute
from npu_testkit._execution.interception import leaving_no_mode
from npu_testkit._execution.record import Output, Record
from npu_testkit._execution.setting import Context


class SharingRun:
    """Buffers, arguments and the modules themselves are copied, and the copies take the gradients.

    Args:
        device: Where to run; None leaves each tensor where it is.
        start: Called just before the forward pass.
        context: Entered around the forward pass and around the backward pass.
    """

    def __init__(self, call: Call, device: torch.device | None, start: Callable[[], None], context: Context) -> None:
        self._call, self._start, self._context = call, start, context
        self._record = Record()
        self._resident: dict[object, str] = {}
        copies: dict[int, object] = {}
        for name, tensor in call.tensors.items():
            home = tensor.device if device is None or name in call.resident else device
            copy = copies[id(tensor)] = _copy(tensor, home)
            if name in call.resident:
                self._resident[storage_key(copy)] = name
        parts = call.function, call.args, call.kwargs, tuple(slot.get() for slot in call.captured)
        own = *call.args, *call.kwargs.values()
        self.function, self._args, self._kwargs, self._held = substitute(parts, copies, own=own)

    def forward(self) -> Any:
        self._start()
        with self.entered():
            result = self.function(*self._args, **self._kwargs)
        for path, leaf in walker.parts(result, "output").items():
            if isinstance(leaf, torch.Tensor):
                aliases = tuple(filter(None, [self._resident.get(storage_key(leaf))]))
                self._record.tensors[path] = Output(leaf.device, leaf.layout, leaf.requires_grad, aliases, None, 0)
        return result

    def finish(self) -> Record:
        """Return a record that holds only where the results are."""
        return self._record

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with leaving_no_mode(), holding(self._call.captured, self._held), self._context():
            yield


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        parameter = nn.Parameter(tensor.data.to(device, copy=tensor.is_inference()), tensor.requires_grad)
        vars(parameter).update(vars(tensor))
        return parameter
    leaf = tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    return leaf if tensor.is_leaf else leaf.clone()
