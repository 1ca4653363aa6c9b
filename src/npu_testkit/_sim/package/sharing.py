"""Device memory that outlives, or is shared beyond, its tensor: `torch_npu.multiprocessing` and weak references."""

from __future__ import annotations

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim import memory
from npu_testkit._sim.operators.support import not_modelled


def weak_ref_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor over the same memory. Unlike on a card it keeps that memory alive, since none is ever reused."""
    return tensor.data


def reduce_npu_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """Move a tensor's bytes to shared memory, and describe it with torch_npu's fifteen arguments."""
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError("Cannot send a non-leaf tensor which requires_grad to another process; detach() it first")
    storage = tensor.untyped_storage()
    held = memory.memory_of(storage)
    if held.blocks:
        raise not_modelled("sharing a tensor in an internal format between processes")
    held.host.share_memory_()
    memory.point(tensor, memory.follow_host(storage), memory.geometry_of(tensor))
    handle = bytes(ForkingPickler.dumps(held.host))
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
    place = tensor.device.index, handle, storage.nbytes(), 0
    reference_counting = None, 0, None, False
    kinds = torch.storage.TypedStorage, tensor.dtype
    return rebuild_npu_tensor, (type(tensor), *geometry, *kinds, *place, tensor.requires_grad, *reference_counting)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: type,
    dtype: torch.dtype,
    storage_device: int,
    storage_handle: bytes,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: object,
    ref_counter_offset: int,
    event_handle: object,
    event_sync_required: bool,
) -> Tensor:
    geometry = dtype, tensor_size, tensor_stride, tensor_offset
    tensor = memory.adopt(memory.host_view(pickle.loads(storage_handle), geometry), storage_device)
    if tensor_cls is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def install() -> None:
    reductions: Any = torch.multiprocessing.reductions
    for_other_devices = reductions.reduce_tensor

    def reduce_tensor(tensor: Tensor) -> Any:
        is_ours = tensor.device.type == "npu" and tensor.layout == torch.strided and not tensor.is_nested
        return reduce_npu_tensor(tensor) if is_ours else for_other_devices(tensor)

    reductions.reduce_tensor = reduce_tensor
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, reduce_tensor)
