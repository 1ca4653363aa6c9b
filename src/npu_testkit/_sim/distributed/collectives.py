"""The device's kernels for torch's `c10d` operators. Their parameters are the schemas', with the group first."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from npu_testkit._base import user_code
from npu_testkit._base.errors import PortabilityWarning
from npu_testkit._sim.distributed import rules
from npu_testkit._sim.distributed.group import Collective, ProcessGroupHCCL as Group
from npu_testkit._sim.distributed.rules import Reduction
from npu_testkit._sim.operators.support import require

Tensors = Sequence[Tensor]


def _single(tensors: Sequence[Any]) -> Any:
    require(len(tensors) == 1, f"HCCL takes one tensor from each process, but got {len(tensors)}")
    return tensors[0]


def _same_dtype(*tensors: Tensor) -> None:
    dtypes = sorted({str(tensor.dtype) for tensor in tensors})
    require(len(dtypes) == 1, f"Tensors must have identical type, but they are {' and '.join(dtypes)}")


def _one_per_rank(call: Collective, tensors: Tensors) -> None:
    require(len(tensors) == call.size, f"The list must hold {call.size} tensors, one for each rank, not {len(tensors)}")


def _shares(call: Collective, whole: Tensor, share: Tensor) -> Tensors:
    _same_dtype(whole, share)
    require(
        whole.numel() == share.numel() * call.size,
        f"One tensor must be world_size ({call.size}) times the size of the other, "
        f"but they have {whole.numel()} and {share.numel()} elements",
    )
    return whole.as_strided((call.size, share.numel()), (share.numel(), 1)).unbind()


def all_reduce(group: Group, tensors: Tensors, reduction: Reduction, _sparse: object, is_async: bool) -> Any:
    call = Collective(group, "all_reduce")
    host = call.write(_single(tensors))
    call.reduce(reduction, [host] * call.size, host)
    return call.start(is_async)


def all_reduce_coalesced(group: Group, tensors: Tensors, reduction: Reduction, is_async: bool) -> Any:
    call = Collective(group, "all_reduce")
    _same_dtype(*tensors)
    rules.check_dense(tensors)
    for tensor in tensors:
        host = call.write(tensor, contiguous=False)
        call.reduce(reduction, [host] * call.size, host)
    return call.start(is_async)


def reduce(group: Group, tensors: Tensors, reduction: Reduction, root: int, _index: int, is_async: bool) -> Any:
    call = Collective(group, "reduce", root=root)
    host = call.write(_single(tensors))
    call.reduce(reduction, call.only(root, host), host if call.rank == root else None)
    return call.start(is_async)


def broadcast(group: Group, tensors: Tensors, root: int, _index: int, is_async: bool) -> Any:
    call = Collective(group, "broadcast", root=root)
    host = call.write(_single(tensors))
    call.move([host if call.rank == root else None] * call.size, call.only(root, host))
    return call.start(is_async)


def all_gather(group: Group, output_lists: Sequence[Tensors], inputs: Tensors, is_async: bool) -> Any:
    call, outputs = Collective(group, "all_gather"), _single(output_lists)
    _one_per_rank(call, outputs)
    _same_dtype(*outputs, *inputs)
    receives = [call.write(output, contiguous=False) for output in outputs]
    rules.check_dense(outputs)
    call.move([call.read(_single(inputs))] * call.size, receives)
    return call.start(is_async)


def all_gather_into_tensors(group: Group, outputs: Tensors, inputs: Tensors, is_async: bool) -> Any:
    call = Collective(group, "all_gather")
    for output, input in zip(outputs, inputs, strict=True):
        whole, share = call.write(output), call.read(input)
        call.move([share] * call.size, _shares(call, whole, share))
    return call.start(is_async)


def all_gather_uneven(group: Group, output: Tensor, input: Tensor, sizes: Sequence[int] | None, is_async: bool) -> Any:
    call = Collective(group, "all_gather")
    _same_dtype(output, input)
    receives = rules.split_rows(call.write(output), sizes, call.size)
    call.move([call.read(input)] * call.size, receives)
    return call.start(is_async)


def reduce_scatter(
    group: Group, outputs: Tensors, input_lists: Sequence[Tensors], reduction: Reduction, is_async: bool
) -> Any:
    call, inputs = Collective(group, "reduce_scatter"), _single(input_lists)
    _same_dtype(*outputs, *inputs)
    parts = [call.read(input, contiguous=False) for input in inputs]
    rules.check_dense(inputs)
    output = call.write(_single(outputs))

    def recut() -> Tensors:
        """torch_npu joins inputs of one shape, and takes from that what the outputs need."""
        joined, needed = torch.cat([part.flatten() for part in parts]), call.size * output.numel()
        return torch.nn.functional.pad(joined, (0, needed - len(joined))).view(call.size, output.numel()).unbind()

    if len({part.shape for part in parts}) == 1:
        call.reduce(reduction, recut, output)
    else:
        _one_per_rank(call, inputs)
        call.reduce(reduction, parts, output)
    return call.start(is_async)


def reduce_scatter_tensors(
    group: Group, outputs: Tensors, inputs: Tensors, reduction: Reduction, is_async: bool
) -> Any:
    call = Collective(group, "reduce_scatter")
    for output, input in zip(outputs, inputs, strict=True):
        whole, share = call.read(input), call.write(output)
        call.reduce(reduction, _shares(call, whole, share), share)
    return call.start(is_async)


def reduce_scatter_tensor(group: Group, output: Tensor, input: Tensor, reduction: Reduction, is_async: bool) -> Any:
    if not rules.is_contiguous(output):  # torch_npu checks only the input
        text = "reduce_scatter_tensor ignores the strides of its output, as on a card. Give it a contiguous tensor."
        warnings.warn(text, PortabilityWarning, stacklevel=user_code.caller()[1])
        output = output.as_strided((output.numel(),), (1,))
    return reduce_scatter_tensors(group, [output], [input], reduction, is_async)


def reduce_scatter_uneven(
    group: Group, output: Tensor, input: Tensor, sizes: Sequence[int] | None, reduction: Reduction, is_async: bool
) -> Any:
    call = Collective(group, "reduce_scatter")
    _same_dtype(output, input)
    parts = rules.split_rows(call.read(input), sizes, call.size)
    call.reduce(reduction, parts, call.write(output))
    return call.start(is_async)


def _root_list(call: Collective, lists: Sequence[Tensors], root: int, like: Tensor) -> Tensors:
    if call.rank != root:
        return []
    tensors: Tensors = _single(lists)
    _one_per_rank(call, tensors)
    _same_dtype(like, *tensors)
    return tensors


def gather(group: Group, output_lists: Sequence[Tensors], inputs: Tensors, root: int, is_async: bool) -> Any:
    call, input = Collective(group, "gather", root=root), _single(inputs)
    outputs = _root_list(call, output_lists, root, input)
    receives = [call.write(output, contiguous=False) for output in outputs]
    rules.check_dense(outputs)  # torch_npu hands them to all_gather
    call.move(call.only(root, call.read(input)), receives or [None] * call.size)
    return call.start(is_async)


def scatter(group: Group, outputs: Tensors, input_lists: Sequence[Tensors], root: int, is_async: bool) -> Any:
    call, output = Collective(group, "scatter", root=root), _single(outputs)
    if call.rank == root and [input.shape for input in _single(input_lists)] != [output.shape] * call.size:
        raise ValueError(f"scatter needs one tensor for each of the {call.size} ranks, of shape {list(output.shape)}")
    sends = [call.read(input, contiguous=False) for input in _root_list(call, input_lists, root, output)]
    call.move(sends or [None] * call.size, call.only(root, call.write(output)))
    return call.start(is_async)


def all_to_all(group: Group, outputs: Tensors, inputs: Tensors, is_async: bool) -> Any:
    call = Collective(group, "all_to_all")
    _one_per_rank(call, outputs)
    _one_per_rank(call, inputs)
    _same_dtype(*outputs, *inputs)
    receives = [call.write(output) for output in outputs]
    call.move([call.read(input) for input in inputs], receives)
    return call.start(is_async)


def all_to_all_single(
    group: Group, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], is_async: bool
) -> Any:
    call = Collective(group, "all_to_all")
    _same_dtype(output, input)
    receives = rules.split_rows(call.write(output), output_sizes, call.size)
    call.move(rules.split_rows(call.read(input), input_sizes, call.size), receives)
    return call.start(is_async)


def barrier(group: Group, _tensor: Tensor, _cards: Sequence[int], is_async: bool) -> Any:
    call = Collective(group, "barrier")
    call.move([None] * call.size, [None] * call.size)
    return call.start(is_async)


def _point_to_point(name: str) -> Callable[..., Any]:
    return lambda group, tensors, peer, _tag: Collective(group, name).point_to_point(_single(tensors), peer)


def _unsupported(what: str) -> Callable[..., Any]:
    return lambda *_: require(False, f"ProcessGroupHCCL does not support {what}")


KERNELS: dict[str, Callable[..., Any]] = {
    "_allgather_base_": lambda group, whole, share, *rest: all_gather_into_tensors(group, [whole], [share], *rest),
    "_reduce_scatter_base_": reduce_scatter_tensor,
    "allgather_": all_gather,
    "allgather_coalesced_": _unsupported("allgather_coalesced"),
    "allgather_into_tensor_coalesced_": all_gather_into_tensors,
    "allreduce_": all_reduce,
    "allreduce_coalesced_": all_reduce_coalesced,
    "alltoall_": all_to_all,
    "alltoall_base_": all_to_all_single,
    "barrier": barrier,
    "broadcast_": broadcast,
    "gather_": gather,
    "recv_": _point_to_point("recv"),
    "recv_any_source_": _unsupported("recv without a source rank"),
    "reduce_": reduce,
    "reduce_scatter_": reduce_scatter,
    "reduce_scatter_tensor_coalesced_": reduce_scatter_tensors,
    "scatter_": scatter,
    "send": _point_to_point("send"),
}
