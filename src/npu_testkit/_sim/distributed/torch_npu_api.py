"""The functions of `torch_npu.distributed`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _make_nccl_premul_sum as _make_hccl_premul_sum

from npu_testkit._sim.distributed import collectives
from npu_testkit._sim.distributed.group import backend_of
from npu_testkit._sim.distributed.rules import Reduction

__all__ = [
    "_make_hccl_premul_sum",
    "all_gather_into_tensor_uneven",
    "is_available",
    "is_hccl_available",
    "reduce_scatter_tensor_uneven",
]


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


is_available = is_hccl_available


def _run(collective: Any, group: Any, async_op: bool, output: Tensor, input: Tensor, *args: object) -> Any:
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if {output.device.type, input.device.type} != {"npu"}:
        warnings.warn("An uneven collective does nothing with tensors that are not on the npu", stacklevel=3)
        return None
    work = collective(backend_of(group or dist.distributed_c10d._get_default_group()), output, input, *args, async_op)
    return work if async_op else None


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Gather along the first dimension; rank r gives `output_split_sizes[r]` rows."""
    return _run(collectives.all_gather_uneven, group, async_op, output, input, output_split_sizes)


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Reduce, and scatter along the first dimension; rank r gets `input_split_sizes[r]` rows."""
    return _run(collectives.reduce_scatter_uneven, group, async_op, output, input, input_split_sizes, Reduction.of(op))
