"""The helpers of TestCase for sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from npu_testkit._compare import api
from npu_testkit._testing.assertions import ValueAssertions

__unittest = True  # unittest and pytest leave this module's frames out of their tracebacks


class SparseHelpers(ValueAssertions):
    """Making and checking COO tensors."""

    def genSparseTensor(
        self, size: Sequence[int], sparse_dim: int, nnz: int, is_uncoalesced: bool, device: torch.device | str = "cpu"
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return a random COO tensor, with copies of its indices and values.

        An uncoalesced one lists each of its `nnz` indices twice.

        Raises:
            ValueError: Entries were asked for, but a sparse dimension is empty.
        """
        if nnz and not all(size[:sparse_dim]):
            raise ValueError(f"a tensor of size {tuple(size)} has no room for {nnz} entries")
        values = torch.randn(nnz, *size[sparse_dim:], device=device)
        lengths = torch.tensor(size[:sparse_dim], device=device).reshape(-1, 1)
        indices = (torch.rand(sparse_dim, nnz, device=device) * lengths).long()
        if is_uncoalesced:
            values, indices = torch.cat([values, torch.randn_like(values)]), indices.repeat(1, 2)
        tensor = torch.sparse_coo_tensor(indices, values, tuple(size), check_invariants=False)
        tensor = tensor if is_uncoalesced else tensor.coalesce()
        return tensor, tensor._indices().clone(), tensor._values().clone()

    def safeCoalesce(self, t: torch.Tensor) -> torch.Tensor:
        """Return `t.coalesce()`, having checked it against a plain sum of the entries on the CPU."""
        coalesced = t.coalesce()
        self.assertTrue(coalesced.is_coalesced(), "coalesce() returned an uncoalesced tensor")
        indices, values = t._indices().cpu(), t._values().detach().cpu()
        if indices.numel():
            indices, slots = torch.unique(indices, dim=1, return_inverse=True)
            values = values.new_zeros((indices.shape[1], *values.shape[1:])).index_add_(0, slots, values)
        elif len(values):  # no sparse dimension: every entry has the same, empty, index
            indices, values = indices[:, :1], values.sum(0, keepdim=True, dtype=values.dtype)
        found = {"indices": coalesced._indices(), "values": coalesced._values()}
        api.assert_passes(api.evaluate(found, {"indices": indices, "values": values}), "coalesce() is wrong")
        return coalesced

    def safeToDense(self, t: torch.Tensor) -> torch.Tensor:
        """Return the dense form of `safeCoalesce(t)`."""
        return self.safeCoalesce(t).to_dense()
