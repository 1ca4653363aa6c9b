"""A run that shares the model's parameters where they already are, since a large model does not fit twice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from npu_testkit._base import walker
from npu_testkit._base.operands import tensors_in
from npu_testkit._execution import caches
from npu_testkit._execution.bits import on_host, overwrite
from npu_testkit._execution.captured import holding
from npu_testkit._execution.case import Call
from npu_testkit._execution.copying import storage_key, substitute
from npu_testkit._execution.interception import Interceptor, Proceed, leaving_no_mode
from npu_testkit._execution.reach import Reach
from npu_testkit._execution.record import Output, Record
from npu_testkit._execution.setting import Context


class _BeforeNumpy(torch.overrides.TorchFunctionMode):
    """No operator sees a write through numpy."""

    def __init__(self, keep: Callable[[torch.Tensor], None]) -> None:
        self._keep = keep

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            self._keep(args[0])
        return function(*args, **(kwargs or {}))


class SharingRun:
    """Buffers, arguments and the modules themselves are copied, and the copies take the gradients.

    Args:
        device: Where to run; None leaves each tensor where it is.
        start: Called just before the forward pass.
        context: Entered around the forward pass and around the backward pass.
        undo: Is given what restores each parameter that the forward pass writes to.
    """

    def __init__(
        self,
        call: Call,
        device: torch.device | None,
        start: Callable[[], None],
        context: Context,
        undo: contextlib.ExitStack,
    ) -> None:
        self._call, self._start, self._context, self._undo = call, start, context, undo
        self._record = Record()
        self._names: dict[object, str] = {}
        self._shared = {storage_key(each) for each in call.tensors.values() if isinstance(each, nn.Parameter)}
        self._reach = Reach([call.function, *call.args, *call.kwargs.values()])
        self._cached: caches.Entries = []
        self._kept: set[object] = set()
        copies: dict[int, object] = {}
        for name, tensor in call.tensors.items():
            home = tensor.device if device is None or name in call.resident else device
            copy = copies[id(tensor)] = _copy(tensor, home)
            self._names.setdefault(storage_key(copy), name)
        self._parameters = {storage_key(each) for each in copies.values() if isinstance(each, nn.Parameter)}
        parts = call.function, call.args, call.kwargs, tuple(slot.get() for slot in call.captured)
        own = *call.args, *call.kwargs.values()
        self.function, self._args, self._kwargs, self._held = substitute(parts, copies, own=own)

    def forward(self) -> Any:
        self._start()
        with self.entered(), Interceptor(self._spare_the_originals), _BeforeNumpy(self._keep):
            result = self.function(*self._args, **self._kwargs)
        for path, leaf in walker.parts(result, "output").items():
            if isinstance(leaf, torch.Tensor):
                aliases = tuple(filter(None, [self._names.get(storage_key(leaf))]))
                self._record.tensors[path] = Output(leaf.device, leaf.layout, leaf.requires_grad, aliases, None, 0)
        return result

    def _spare_the_originals(self, operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Note what a shared parameter holds before an operator first writes to it."""
        given = zip(operator._schema.arguments, [*args, *[None] * len(operator._schema.arguments)], strict=False)
        written = (kwargs.get(each.name, value) for each, value in given if each.is_write)
        for tensor in tensors_in(*written) if operator._schema.is_mutable else ():
            if (key := storage_key(tensor)) in self._parameters:
                self._keep(tensor)
                self._record.after[self._names[key]] = tensor
        return proceed(*args, **kwargs)

    def _keep(self, tensor: torch.Tensor) -> None:
        if (key := storage_key(tensor)) in self._shared - self._kept:
            self._kept.add(key)
            for original in (each for each in self._call.tensors.values() if storage_key(each) == key):
                self._undo.callback(overwrite, original, on_host(original, copy=True))

    def finish(self) -> Record:
        """Return a record that holds only where the results are, and which parameters were written to."""
        return self._record

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        own_caches = caches.private(self._reach, self._cached)
        with leaving_no_mode(), holding(self._call.captured, self._held), self._context(), own_caches:
            yield


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        parameter = nn.Parameter(tensor.data.to(device, copy=tensor.is_inference()), tensor.requires_grad)
        vars(parameter).update(vars(tensor))
        return parameter
    leaf = tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    return leaf if tensor.is_leaf else leaf.clone()
