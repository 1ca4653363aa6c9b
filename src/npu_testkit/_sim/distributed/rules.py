"""What HCCL refuses, and how it reduces. The messages that programs match are torch_npu's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from npu_testkit._sim import memory, state
from npu_testkit._sim.operators.support import require
from npu_testkit._sim.rules import precision

_REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
_REDUCED_ON_950 = {torch.uint64, torch.float64}
_BYTES = {torch.uint8, torch.bool}
_MOVED = {*_REDUCED, *_REDUCED_ON_950, *_BYTES, torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2}
_NO_PRODUCT = {torch.int16, torch.bfloat16}
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}
_CONFIG_TEXTS = "group_name hccl_algo hccl_buffer_name hccl_retry_enable hccl_retry_params".split()
_CONFIG_NUMBERS = {
    **dict.fromkeys(("hccl_buffer_size", "hccl_op_expansion_mode", "hccl_world_rank_id"), range(2**32)),
    **dict.fromkeys(("hccl_sdma_qos", "qos_service_level", "qos_traffic_class"), range(2**32)),
    "hccl_exec_timeout": range(-(2**31), 2**31),
    "hccl_job_id": range(2**64),
}


def check_config(config: dict[str, int | str]) -> None:
    for key, value in config.items():
        require(key not in _CONFIG_TEXTS or isinstance(value, str), f"hccl_config: {key} must be a string: {value!r}")
        if valid := _CONFIG_NUMBERS.get(key):
            problem = f"hccl_config: {key} must be an int from {valid[0]} to {valid[-1]}: {value!r}"
            require(isinstance(value, int) and value in valid, problem)


def check_tensor(tensor: Tensor, *, contiguous: bool) -> None:
    require(tensor.device.type == "npu" and tensor.layout == torch.strided, "Tensors must be NPU and dense")
    require(tensor.dtype in _MOVED, f"Unsupported data type for HCCL process group: {tensor.dtype}")
    require(
        not (memory.memory_of(tensor.untyped_storage()).blocks and tensor.storage_offset()),
        "For a tensor of internal format, it's storage_offset must be 0",
    )
    require(not contiguous or is_contiguous(tensor), "Tensors must be contiguous")


def is_contiguous(tensor: Tensor) -> bool:
    layouts = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return any(tensor.is_contiguous(memory_format=layout) for layout in layouts)


def check_dense(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        require(in_memory_order.is_contiguous(), "Tensors must be non-overlapping and dense")


def split_rows(tensor: Tensor, sizes: Sequence[int] | None, ranks: int) -> Sequence[Tensor]:
    """Cut a tensor into one part for each rank: equal parts, unless their sizes are given."""
    require(tensor.dim() > 0, "Scalar tensors (0-dim tensors) cannot be split among the ranks")
    if not sizes:
        require(len(tensor) % ranks == 0, "Tensor's dim 0 does not divide equally across group size")
        sizes = [len(tensor) // ranks] * ranks
    require(len(sizes) == ranks, "Number of tensor splits not equal to group size")
    require(sum(sizes) == len(tensor), "Split sizes doesn't match total dim 0 size")
    return tensor.split_with_sizes(sizes)


class Reduction(NamedTuple):
    name: str
    factor: float = 1.0

    @classmethod
    def of(cls, op: Any) -> Reduction:
        kind, factor = (op, None) if isinstance(op, ReduceOp.RedOpType) else op.__getstate__()
        if isinstance(factor, Tensor):
            factor = factor.item()
        return cls(kind.name, 1.0 if factor is None else factor)

    def check(self, collective: str, dtype: torch.dtype) -> None:
        require(self.name in _COMBINE, f"Cannot use ReduceOp.{self.name} with HCCL")
        supported = _REDUCED | (_REDUCED_ON_950 if state.chip.family.label == "950" else set())
        if collective != "reduce_scatter":
            supported |= _BYTES  # torch_npu sends them as int32
        require(dtype in supported, f"HCCL {collective}: Unsupported data type {dtype}")
        require(
            self.name != "PRODUCT" or dtype not in _NO_PRODUCT,
            f"HCCL {collective}: ReduceOp.PRODUCT does not support {dtype}",
        )
        require(
            self.name != "PREMUL_SUM" or dtype.is_floating_point,
            "PreMulSum Data type must be half, float, bfloat16 or double",
        )

    def contribution(self, part: Tensor) -> Tensor:
        return part * self.factor if self.name == "PREMUL_SUM" else part

    def combine(self, parts: Sequence[Tensor]) -> Tensor:
        """Reduce in rank order and in the tensors' dtype, so that every rank gets the same bits."""
        dtype, combine = parts[0].dtype, _COMBINE[self.name]
        if dtype.is_floating_point:
            total = functools.reduce(lambda a, b: precision.narrow(combine(a, b), dtype), parts)
            return total / len(parts) if self.name == "AVG" else total
        total = functools.reduce(combine, [part.long() for part in parts]).to(dtype)
        return total.long().div(len(parts), rounding_mode="trunc").to(dtype) if self.name == "AVG" else total
