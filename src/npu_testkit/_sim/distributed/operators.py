"""Stand-ins for the operators that compute and communicate in one call. They find their group by its name."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_testkit._sim.distributed.group import ProcessGroupHCCL, groups
from npu_testkit._sim.distributed.rules import Reduction
from npu_testkit._sim.distributed.wire import Call
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import has_rank, one_of, plus, require, same_dtype, wide

_HALVES = torch.float16, torch.bfloat16
_ROUTE_WIDTH = 128  # int32 values of assist_info_for_combine for each row; the first three are rank, token and choice


def _group(name: str, size: int | None = None) -> ProcessGroupHCCL:
    require(name in groups, f"no HCCL group is named {name!r}; ask the group's backend with get_hccl_comm_name(rank)")
    require(size in (None, groups[name].size()), f"the world size is {size}, but the group has {groups[name].size()}")
    return groups[name]


def _from_all(group: ProcessGroupHCCL, name: str, tensor: Tensor, rows: list[int] | None = None) -> list[Tensor]:
    """Return every rank's tensor. They have this one's shape, unless the number of rows of each is given."""
    call = Call(f"{name}({str(tensor.dtype).removeprefix('torch.')})", f"of shape {list(tensor.shape)}")
    parts = [tensor.new_empty(count, *tensor.shape[1:]) for count in rows or [len(tensor)] * group.size()]
    if not tensor.is_meta:
        sent = [tensor.detach()] * group.size()
        group._start(str(call), lambda: group._wire.exchange(call, sent, parts), None).wait()
    return parts


def _uneven_from_all(group: ProcessGroupHCCL, name: str, *tensors: Tensor) -> list[list[Tensor]]:
    rows = [int(count) for count in _from_all(group, name, torch.tensor([len(tensors[0])]))]
    return [_from_all(group, name, tensor, rows) for tensor in tensors]


def _product(x1: Tensor, x2: Tensor, bias: Tensor | None) -> Tensor:
    one_of("the dtype", x1.dtype, _HALVES)
    same_dtype(x1=x1, x2=x2, bias=bias)
    has_rank("x2", x2, 2)
    return plus(wide(x1) @ wide(x2), bias)


def _summed(group: ProcessGroupHCCL, name: str, part: Tensor, reduce_op: str) -> Tensor:
    one_of("reduce_op", reduce_op, ["sum"])
    return Reduction("SUM").combine(_from_all(group, name, part))


@operator()
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    x3: Tensor | None = None,
    comm_turn: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """Every rank adds `bias` and `x3` before the sum."""
    has_rank("x1", x1, 2, 3)
    return _summed(_group(hcom), "npu_mm_all_reduce_base", plus(_product(x1, x2, bias), x3).to(x1.dtype), reduce_op)


@operator()
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str = "sum",
    bias: Tensor | None = None,
    comm_turn: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    group = _group(hcom, world_size)
    has_rank("self", self, 2)
    require(len(self) % world_size == 0, f"{len(self)} rows cannot be divided among {world_size} ranks")
    total = _summed(group, "npu_mm_reduce_scatter_base", _product(self, x2, bias).to(self.dtype), reduce_op)
    return total.chunk(world_size)[group.rank()]


@operator()
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    gather_output: bool = True,
    comm_turn: int = 0,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    has_rank("self", self, 2)
    gathered = torch.cat(_from_all(_group(hcom, world_size), "npu_all_gather_base_mm", self))
    return _product(gathered, x2, bias).to(self.dtype), gathered if gather_output else self.new_empty(0)


def _expert_group(name: str, size: int, rank: int, experts: int, expert_ids: Tensor) -> ProcessGroupHCCL:
    group = _group(name, size)
    require(rank == group.rank(), f"ep_rank_id is {rank}, but this is rank {group.rank()} of the group")
    require(experts % size == 0, f"{experts} experts cannot be divided among {size} ranks")
    has_rank("expert_ids", expert_ids, 2)
    one_of("the dtype of expert_ids", expert_ids.dtype, [torch.int32])
    require(((expert_ids >= 0) & (expert_ids < experts)).all(), f"expert_ids must be from 0 to {experts - 1}")
    require(expert_ids.sort().values.diff().all(), "a row of expert_ids names an expert twice")
    return group


@operator()
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Bring each token to the ranks of its experts. The rows are ordered by expert, then by rank, then by token."""
    group = _expert_group(group_ep, ep_world_size, ep_rank_id, moe_expert_num, expert_ids)
    has_rank("x", x, 2)
    one_of("the dtype of x", x.dtype, _HALVES)
    one_of("quant_mode", quant_mode, [0, 2])
    one_of("tp_world_size", tp_world_size, [0, 1])
    one_of("expert_token_nums_type", expert_token_nums_type, [0, 1])
    require(len(x) == len(expert_ids), f"x has {len(x)} tokens, but expert_ids has {len(expert_ids)}")
    require(scales is None or quant_mode, "scales needs quant_mode=2")
    active = expert_ids if x_active_mask is None else expert_ids.where(x_active_mask.view(len(x), -1), -1)
    weights = torch.zeros(expert_ids.shape) if expert_scales is None else expert_scales
    xs, ids, all_weights = _uneven_from_all(group, "npu_moe_distribute_dispatch_v2", x, active, weights)
    most = max(map(len, xs)) * ep_world_size
    require(
        global_bs >= most or (not global_bs and len({*map(len, xs)}) == 1),
        f"global_bs must be {most}, the largest batch times ep_world_size; it may be 0 if the batches are equal",
    )

    local = moe_expert_num // ep_world_size
    capacity = (global_bs or most) * min(local, expert_ids.shape[1])
    rows, routes = torch.zeros(capacity, x.shape[1]), torch.full((capacity, _ROUTE_WIDTH), -1, dtype=torch.int32)
    row_weights, ends = torch.zeros(capacity), [0]
    for expert in range(ep_rank_id * local, (ep_rank_id + 1) * local):
        for rank in range(ep_world_size):
            token, choice = (ids[rank] == expert).nonzero(as_tuple=True)
            place = slice(ends[-1], ends[-1] + len(token))
            rows[place] = wide(xs[rank][token]) * (1 if scales is None else scales[expert])
            routes[place, :3] = torch.stack([torch.full_like(token, rank), token, choice], dim=1)
            row_weights[place] = all_weights[rank][token, choice]
            ends.append(place.stop)

    steps = rows.abs().amax(1) / 127 if quant_mode else torch.zeros(capacity)
    sent = (rows / steps[:, None]).nan_to_num().round().to(torch.int8) if quant_mode else rows.to(x.dtype)
    totals = torch.tensor(ends[::ep_world_size])
    return (
        sent,
        steps,
        routes.flatten(),
        totals.diff() if expert_token_nums_type else totals[1:],
        torch.tensor(ends[1:], dtype=torch.int32),
        torch.zeros(tp_world_size, dtype=torch.int32),
        row_weights[: 0 if expert_scales is None else None],
    )


@operator()
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    global_bs: int = 0,
    comm_alg: str = "",
) -> Tensor:
    """Bring the experts' rows back to their tokens, and sum them with the weights `expert_scales`."""
    group = _expert_group(group_ep, ep_world_size, ep_rank_id, moe_expert_num, expert_ids)
    one_of("the dtype of expand_x", expand_x.dtype, _HALVES)
    one_of("tp_world_size", tp_world_size, [0, 1])
    require(expert_scales.shape == expert_ids.shape, "expert_scales must have the shape of expert_ids")
    require(
        assist_info_for_combine.numel() == len(expand_x) * _ROUTE_WIDTH,
        "expand_x and assist_info_for_combine must have the sizes that npu_moe_distribute_dispatch_v2 gave them",
    )
    own_routes = assist_info_for_combine.view(-1, _ROUTE_WIDTH)[:, :3]
    rows, routes = map(torch.cat, _uneven_from_all(group, "npu_moe_distribute_combine_v2", expand_x, own_routes))
    mine = routes[:, 0] == ep_rank_id
    _, token, choice = routes[mine].long().unbind(1)
    weighted = wide(rows[mine]) * expert_scales[token, choice, None]
    total = torch.zeros(len(expert_ids), expand_x.shape[1]).index_add_(0, token, weighted)
    return plus(total, None if shared_expert_x is None else shared_expert_x.reshape(total.shape)).to(expand_x.dtype)
