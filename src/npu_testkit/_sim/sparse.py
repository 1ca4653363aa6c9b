"""Sparse device tensors: torch's own sparse containers around dense device tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._sim import machine, memory

aten = torch.ops.aten

HOST_KEY_OF = {"SparsePrivateUse1": "SparseCPU", "SparseCsrPrivateUse1": "SparseCsrCPU"}
STRUCTURAL = frozenset(
    """_coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    _values ccol_indices col_indices crow_indices dense_dim indices is_coalesced row_indices sparse_dim
    values""".split()
)
"""Operators whose CPU kernels only handle the container, and so serve device tensors as they are."""


def keys(name: str) -> torch._C.DispatchKeySet:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


def on_requested_card(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A new container takes the current card, whichever one was asked for."""

    def run(*args: Any, **kwargs: Any) -> Any:
        before = machine.chosen.card
        try:
            machine.chosen.card = machine.card_of(kwargs.get("device") or memory.DEVICES[before])
            return kernel(*args, **kwargs)
        finally:
            machine.chosen.card = before

    return run


def _compressed_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _rebuild(tensor: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        parts = [*map(move, (tensor._indices(), tensor._values()) if tensor.is_sparse else _compressed_parts(tensor))]
        options = {"dtype": tensor.dtype, "layout": tensor.layout, "device": parts[0].device}
        if tensor.is_sparse:
            rebuilt = aten._sparse_coo_tensor_with_dims_and_tensors(
                tensor.sparse_dim(),
                tensor.dense_dim(),
                tensor.shape,
                *parts,
                is_coalesced=tensor.is_coalesced(),
                **options,
            )
        else:
            rebuilt = aten._sparse_compressed_tensor_unsafe(*parts, tensor.shape, **options)
    return rebuilt  # type: ignore[no-any-return]


def to_host(tensor: torch.Tensor, read: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    return _rebuild(tensor, read)


def to_device(host: torch.Tensor, card: int) -> torch.Tensor:
    return _rebuild(host, lambda part: memory.adopt(part.clone(), card))


def assign(tensor: torch.Tensor, source: torch.Tensor) -> None:
    with torch._C._AutoDispatchBelowAutograd():
        if tensor.is_sparse:
            aten.copy_sparse_to_sparse_.default.redispatch(keys("SparseCPU"), tensor, source)
            return
        aten.resize_as_sparse_.default.redispatch(keys("SparseCsrCPU"), tensor, source)
        for part, new in zip(_compressed_parts(tensor), _compressed_parts(source), strict=True):
            part.copy_(new)


def reducing_product(matrix: torch.Tensor, other: torch.Tensor, reduce: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The CPU keeps the positions that backward reads, unchecked, only if it sees a gradient is wanted."""
    return aten._sparse_mm_reduce_impl(matrix, other.detach().requires_grad_(), reduce)  # type: ignore[no-any-return]
