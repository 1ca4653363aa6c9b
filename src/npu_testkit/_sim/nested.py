"""Nested device tensors, which nn.TransformerEncoder makes unasked: torch's container around a device buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._sim import memory

aten = torch.ops.aten

KEY, HOST_KEY = "NestedTensorPrivateUse1", "NestedTensorCPU"
STRUCTURAL = frozenset(
    {"_nested_tensor_size", "_nested_tensor_storage_offsets", "_nested_tensor_strides", "is_same_size"}
)
"""Operators that, like the views, only handle the container."""

_around_buffer: Any = aten._nested_view_from_buffer.default._handle.redispatch_boxed


def view_of_buffer(buffer: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
    if memory.memory_of(buffer.untyped_storage()).blocks:
        raise NotImplementedError("the simulated npu has no nested view of a tensor in an internal format")
    return _around_buffer(memory.CPU_KEYS, buffer, *parts)  # type: ignore[no-any-return]


def _around(buffer: torch.Tensor, like: Any) -> torch.Tensor:
    parts = like._nested_tensor_size(), like._nested_tensor_strides(), like._nested_tensor_storage_offsets()
    return _around_buffer(memory.CPU_KEYS, buffer, *parts)  # type: ignore[no-any-return]


def to_host(tensor: torch.Tensor, read: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    storage = tensor.untyped_storage()
    whole = tensor.dtype, (storage.nbytes() // tensor.dtype.itemsize,), (1,), 0
    return _around(read(memory.device_view(storage, whole)), tensor)


def to_device(host: torch.Tensor, card: int) -> torch.Tensor:
    return _around(memory.adopt(memory.flat(host.untyped_storage(), host.dtype).clone(), card), host)
