"""Sparse device tensors: torch's own sparse containers around dense device tensors."""

from __future__ import annotations

from collections.abc import Callable

import torch

from npu_testkit._sim import memory

aten = torch.ops.aten
COO_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)

STRUCTURAL = frozenset(
    """_coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    _values dense_dim indices is_coalesced sparse_dim values""".split()
)
"""Operators whose CPU kernels only handle the container, and so serve device tensors as they are."""


def _rebuild(tensor: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    if tensor.layout == torch.sparse_coo:
        values = move(tensor._values())
        rebuilt: torch.Tensor = aten._sparse_coo_tensor_with_dims_and_tensors(
            tensor.sparse_dim(),
            tensor.dense_dim(),
            tensor.shape,
            move(tensor._indices()),
            values,
            dtype=values.dtype,
            layout=tensor.layout,
            device=values.device,
            is_coalesced=tensor.is_coalesced(),
        )
        return rebuilt
    raise NotImplementedError(f"the layout {tensor.layout} is not currently supported on the NPU backend.")


def to_host(tensor: torch.Tensor, read: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return _rebuild(tensor, read)


def to_device(host: torch.Tensor) -> torch.Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return _rebuild(host, lambda part: memory.adopt(part.clone()))


def assign(tensor: torch.Tensor, source: torch.Tensor) -> None:
    with torch._C._AutoDispatchBelowAutograd():
        aten.copy_sparse_to_sparse_.default.redispatch(COO_KEYS, tensor, source)
