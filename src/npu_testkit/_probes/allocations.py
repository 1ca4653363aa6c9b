"""Poison in the tensors that a kernel allocates, and guard bands around them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base import user_code
from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.copying import is_plain, storage_key
from npu_testkit._execution.interception import Interceptor, base_name
from npu_testkit._probes.embedding import band_value, sentinel

BUILT_IN = frozenset({"aten", "prim", "prims", "npu", "atb", "profiler", "quantized", "c10d", "_c10d_functional"})
"""The namespaces of torch's and torch_npu's own operators. Any other holds custom operators."""

_UNINITIALISED = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "empty_with_format"}
)
_FILLED = frozenset({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "ones", "ones_like", "clone"})
_EVERY_RESULT = 64  # operators; after that many, only those of the two sets above get bands, which cost time
_BEFORE, _AFTER = 512, 8192  # bytes: the first keeps a card's alignment, and the second holds a tile
_MOST_HELD = 2**28  # bytes; beyond that, the oldest allocations are checked and let go


class OutOfBoundsError(RuntimeError):
    """A kernel wrote outside a tensor that it had allocated."""


@dataclass(frozen=True)
class _Guarded:
    buffer: torch.Tensor
    start: int
    end: int
    filling: torch.Tensor
    shape: tuple[int, ...]
    place: str

    def check(self) -> None:
        for side, band in (("past the end", self.buffer[self.end :]), ("before the start", self.buffer[: self.start])):
            if band.numel() and not same_bits(band, self.filling.expand(band.shape)):
                place = f" at {self.place}" if self.place else ""
                raise OutOfBoundsError(f"the device wrote {side} of a tensor of shape {self.shape}, allocated{place}")


class Allocations(Interceptor):
    """Puts each new tensor on the device between guard bands. Unless `finite` is None, it poisons the uninitialised."""

    def __init__(self, finite: bool | None) -> None:
        super().__init__()
        self._finite = finite
        self._depth = self._count = self._held = self._marks = 0
        self._guarded: dict[object, _Guarded] = {}

    def __enter__(self) -> Allocations:
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        self._depth -= 1
        if not self._depth and failure[0] is None:
            for guarded in self._guarded.values():
                guarded.check()

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in(args, kwargs)
        if key := _kernel_key(operator, operands):
            with self:  # so as to see what the operator's kernel allocates
                return operator.redispatch(key, *args, **kwargs)
        if base_name(operator) in ("resize_", "resize_as_"):
            self._release(args[0])
        result = operator(*args, **kwargs)
        if operator.is_view or operator._schema.is_mutable or backend().is_capturing():  # a capture forbids our copies
            return result
        is_blank = base_name(operator) in _UNINITIALISED
        self._count += 1
        if self._count > _EVERY_RESULT and not is_blank and base_name(operator) not in _FILLED:
            return result
        keys = [storage_key(tensor) for tensor in (*operands, *tensors_in(result))]

        def guard(tensor: torch.Tensor) -> torch.Tensor:
            is_new = keys.count(storage_key(tensor)) == 1
            if is_new and _can_move(tensor):
                return self._moved(tensor, is_blank=is_blank)
            if is_blank and self._finite is not None and tensor.layout == torch.strided and not tensor.is_meta:
                tensor.fill_(sentinel(tensor.dtype, finite=self._finite))
            return tensor

        return map_tensors(guard, result)

    def _release(self, tensor: torch.Tensor) -> None:
        """Give a tensor that is about to be resized memory of its own, without bands."""
        if guarded := self._guarded.pop(storage_key(tensor), None):
            guarded.check()
            tensor.set_(tensor.clone())  # type: ignore[call-overload]

    def _moved(self, tensor: torch.Tensor, *, is_blank: bool) -> torch.Tensor:
        # A native kernel may take a new tensor's storage for its address, so the offset stays 0. A band before it
        # then needs a slice of a storage, which torch_npu cannot describe.
        start = 0 if backend().info.is_torch_npu else _BEFORE // tensor.itemsize
        self._marks += 1
        end, filling = start + tensor.numel(), band_value(tensor.dtype, finite=bool(self._finite), mark=self._marks)
        buffer = filling.repeat(end + _AFTER // tensor.itemsize).to(tensor.device)
        storage = buffer.untyped_storage()[start * tensor.itemsize :] if start else buffer.untyped_storage()
        moved = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
        if not is_blank or self._finite is None:
            moved.copy_(tensor)
        guarded = _Guarded(buffer, start, end, filling, tuple(tensor.shape), user_code.place_of())
        self._guarded[storage_key(moved)] = guarded
        self._held += buffer.nbytes
        while self._held > _MOST_HELD and len(self._guarded) > 1:
            oldest = self._guarded.pop(next(iter(self._guarded)))
            oldest.check()
            self._held -= oldest.buffer.nbytes
        return moved


def _can_move(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.device.type != backend().device.type or not is_plain(tensor):
        return False
    is_whole = tensor.numel() and not tensor._is_zerotensor() and not tensor.storage_offset()
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(is_whole) and span == tensor.numel()


def _kernel_key(operator: Any, operands: list[torch.Tensor]) -> torch._C.DispatchKeySet | None:
    """Return the key under which a custom operator's kernel for the device runs."""
    device = backend().device.type
    if operator.namespace in BUILT_IN or not any(tensor.device.type == device for tensor in operands):
        return None
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device)))
