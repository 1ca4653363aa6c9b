"""Comparing sparse tensors whose dense form would not fit in memory."""

from __future__ import annotations

import numpy as np
import torch

_DENSE_LIMIT = 1 << 19
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def is_sparse(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout in _LAYOUTS


def too_large_to_densify(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (is_sparse(first) and is_sparse(second)):
        return False
    return first.numel() > _DENSE_LIMIT and first.dense_dim() == second.dense_dim() and first.shape == second.shape


class Support:
    """The places where either of two sparse tensors stores something, and the values of each there."""

    def __init__(self, first: torch.Tensor, second: torch.Tensor) -> None:
        tensors = [tensor.detach().cpu().to_sparse_coo().coalesce() for tensor in (first, second)]
        self.shape = tuple(first.shape)
        indices = np.concatenate([tensor.indices().numpy() for tensor in tensors], axis=1)
        self._indices, slots = np.unique(indices, axis=1, return_inverse=True)
        counts = [len(tensor.values()) for tensor in tensors]
        self.values = []
        for tensor, own in zip(tensors, torch.from_numpy(slots.reshape(-1)).split(counts), strict=True):
            values = tensor.values().new_zeros((self._indices.shape[1], *tensor.values().shape[1:]))
            values[own] = tensor.values()
            self.values.append(values)

    def index_of(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Turn an index into `values` into one of the whole tensor."""
        return (*self._indices[:, index[0]].tolist(), *index[1:])
