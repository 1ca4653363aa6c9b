"""What needs a second rank. Starting ranks is slow, so one pair runs every `check_` function."""

import contextlib
import copy
import os
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import npu_testkit as nt
from npu_testkit._sim import startup

pytestmark = pytest.mark.simulator


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def empty(*shape):
    return torch.full(shape, -1.0, device="npu")


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def check_each_rank_has_its_card(rank, torch_npu):
    assert nt.device() == npu(0).device == torch.device("npu", rank)
    assert (dist.get_backend(), os.environ["LOCAL_RANK"]) == ("hccl", str(rank))


def check_reductions(rank, torch_npu):
    op = dist.ReduceOp
    for reduction, dtype, expected in [
        (op.SUM, torch.bfloat16, [5, -7]),
        (op.PRODUCT, torch.int32, [6, 12]),
        (op.MIN, torch.int64, [2, -4]),
        (op.MAX, torch.float16, [3, -3]),
        (op.AVG, torch.float32, [2.5, -3.5]),
        (op.AVG, torch.int8, [2, -3]),
        (torch_npu.distributed._make_hccl_premul_sum(0.25), torch.float32, [1.25, -1.75]),
    ]:
        own = [2 + rank, -3 - rank]
        dist.all_reduce(everywhere := npu(own, dtype), reduction)
        dist.reduce(at_root := npu(own, dtype), 1, reduction)
        dist.reduce_scatter_tensor(share := npu([0], dtype), npu(own, dtype), reduction)
        assert lists([everywhere, at_root, share]) == [expected, expected if rank else own, [expected[rank]]]
    dist.all_reduce(flags := npu([rank, 0, 1], torch.bool))
    assert flags.tolist() == [True, False, True]


def check_collectives_that_move(rank, torch_npu):
    own = npu([10 * rank, 10 * rank + 1])
    dist.broadcast(copied := own.clone(), 1)
    dist.all_gather(parts := [empty(2), empty(2)], own)
    dist.all_gather_into_tensor(whole := empty(2, 2), own)
    dist.all_to_all_single(swapped := empty(2), own)
    assert lists([copied, *parts, swapped]) == [[10, 11], [0, 1], [10, 11], [rank, 10 + rank]]
    assert whole.tolist() == lists(parts)
    gathered = [empty(2), empty(2)]
    dist.gather(own, gathered if rank else None, dst=1)
    dist.scatter(scattered := empty(2), None if rank else parts[::-1], src=0)
    assert lists(gathered) == (lists(parts) if rank else [[-1, -1]] * 2)
    assert scattered.tolist() == parts[1 - rank].tolist()
    dist.all_gather_object(objects := [None, None], {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]


def check_uneven_sizes(rank, torch_npu):
    own = npu([rank + 1] * (rank + 1))
    dist.all_to_all(received := [empty(1), empty(2)], [own, own * 10])
    assert lists(received) == [[10**rank], [2 * 10**rank] * 2]
    torch_npu.distributed.all_gather_into_tensor_uneven(whole := empty(3), own, [1, 2])
    torch_npu.distributed.reduce_scatter_tensor_uneven(share := empty(rank + 1), whole, [1, 2])
    dist.reduce_scatter(listed := empty(rank + 1), list(whole.split([1, 2])))
    assert lists([whole, share, listed]) == [[1, 2, 2], *lists([own * 2] * 2)]
    dist.all_to_all_single(nothing_for_0 := empty(2 * rank), npu([rank]), [rank, rank], [0, 1])
    assert nothing_for_0.tolist() == [0, 1] * rank


def check_an_internal_format_is_kept(rank, torch_npu):
    torch.npu.config.allow_internal_format = True  # in this rank's own process
    blocked = torch_npu.npu_format_cast(torch.eye(20, device="npu"), 29)
    for work in [dist.all_reduce(blocked, async_op=True) for _ in range(2)]:
        work.wait()
    assert torch_npu.get_npu_format(blocked) == 29
    assert torch.equal(blocked.cpu(), torch.eye(20) * 4)


def check_point_to_point(rank, torch_npu):
    got = [empty(1), empty(1)]
    calls = [dist.P2POp(dist.irecv, got[peer], peer) for peer in (0, 1)]
    calls += [dist.P2POp(dist.isend, npu([10 * rank + peer]), peer) for peer in (0, 1)]
    with dist._coalescing_manager(device=nt.device(), async_ops=True) as batch:
        dist.batch_isend_irecv(calls)
    batch.wait()
    assert lists(got) == [[rank], [10 + rank]]
    if rank:
        with pytest.raises(RuntimeError, match=r"rank 0 called send\(float32\) to rank 1 of shape \[3\]"):
            dist.recv(empty(2), 0)
    else:
        dist.send(empty(3), 1)


def check_asynchronous_work_does_not_block(rank, torch_npu):
    total = npu([1])
    if rank == 0:
        works = [dist.all_reduce(total, async_op=True) for _ in range(2)]
        with pytest.raises(RuntimeError, match="did not end within"):
            works[0].wait(timedelta(milliseconds=1))
        assert not works[0].is_completed()
        dist.send(npu([0]), 1)
        torch.npu.synchronize()
        assert works[1].is_completed()
    else:
        dist.recv(empty(1), 0)
        dist.all_reduce(total)
        assert dist.all_reduce(total, async_op=True).get_future().value()[0] is total
    assert total.item() == 4


def check_a_graph_replays_its_collective(rank, torch_npu):
    graph, source = torch.npu.NPUGraph(), npu([0])
    with torch.npu.graph(graph):
        dist.all_reduce(total := source + rank)
    source.fill_(10)
    graph.replay()
    assert total.item() == 21


def check_subgroups(rank, torch_npu):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200, "group_name": "second"}
    second = dist.new_group([1], pg_options=options)
    if rank:
        dist.all_reduce(alone := npu([3]), group=second)
        assert (alone.item(), second._get_backend(nt.device()).get_hccl_comm_name(rank)) == (3, "second")


def check_ranks_that_disagree(rank, torch_npu):
    with pytest.raises(RuntimeError, match=r"(?s)different collectives.*0 waits in barrier.*1 waits in all_reduce"):
        dist.all_reduce(npu([1])) if rank else dist.barrier(device_ids=[rank])
    with pytest.raises(RuntimeError, match=r"(?s)sizes.*shape \[1\].*shape \[2\]"):
        dist.all_reduce(empty(1 + rank))
    with pytest.raises(RuntimeError, match="different collectives"):
        dist.broadcast(empty(1), rank)
    with pytest.raises(RuntimeError, match="two ranks use the same card"):
        dist.all_reduce(torch.ones(1, device="npu:0"))
    dist.all_reduce(empty(1 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="sizes"):
        torch.npu.synchronize()


def check_matrix_products_that_communicate(rank, torch_npu):
    name = dist.group.WORLD._get_backend(nt.device()).get_hccl_comm_name(rank)
    a, b = (torch.randint(-3, 4, (2, *shape)).half() for shape in ((4, 8), (8, 6)))
    x, weight, total = a[rank].npu(), b[rank].npu(), a[0] @ b[0] + a[1] @ b[1]
    assert torch.equal(torch_npu.npu_mm_all_reduce_base(x, weight, name).cpu(), total)
    assert torch.equal(torch_npu.npu_mm_reduce_scatter_base(x, weight, name, 2).cpu(), total.chunk(2)[rank])
    product, gathered = torch_npu.npu_all_gather_base_mm(x, weight, name, 2)
    assert lists([gathered, product]) == lists([a.flatten(0, 1), a.flatten(0, 1) @ b[rank]])


def check_tokens_reach_their_experts_and_return(rank, torch_npu):
    group = dist.group.WORLD._get_backend(nt.device()).get_hccl_comm_name(rank), 2, rank, 4
    x = npu([[1, 2], [3, 4]], torch.float16) + 10 * rank
    ids, weights = npu([[[0, 3], [3, 1]], [[2, 3], [0, 2]]][rank], torch.int32), npu([[1, 2], [3, 4]])
    rows, _, routes, counts, ends, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, *group)
    assert counts.tolist() == [[2, 1], [2, 3]][rank]
    assert rows[: counts.sum(), 0].tolist() == [[1, 13, 3], [11, 13, 1, 3, 11]][rank]
    quantized, steps, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, *group, quant_mode=2)
    torch.testing.assert_close((quantized * steps[:, None]).cpu(), rows.float().cpu(), rtol=0.01, atol=0)
    rows[: counts[0]] *= 2 * rank  # each expert multiplies by its own number
    rows[counts[0] :] *= 2 * rank + 1
    combined = torch_npu.npu_moe_distribute_combine_v2(rows, ids, routes, ends, weights, *group)
    assert combined.tolist() == (x * (weights * ids).sum(1, keepdim=True)).tolist()


def check_data_parallel_training_matches_the_whole_batch(rank, torch_npu):
    whole = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh())
    local = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).npu()
    parallel = torch.nn.parallel.DistributedDataParallel(local, device_ids=[rank], find_unused_parameters=True)
    batch = torch.randn(8, 4)
    whole(batch).square().mean().backward()
    parallel(batch.chunk(2)[rank].npu()).square().mean().backward()
    for ours, expected in zip(local.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad)
    torch.testing.assert_close(local[1].running_var.cpu(), whole[1].running_var)


def check_parity(rank, torch_npu):
    shards = torch.randn(2, 4, 8)

    def summed(shard):
        dist.all_reduce(total := shard.clone())
        return total

    def reference(shard):
        return shard + shards[1 - rank].to(shard.dtype)

    nt.assert_parity(torch.tanh, (shards[rank],))
    nt.assert_parity(summed, (shards[rank],), reference=reference)
    with pytest.raises(ValueError, match="must not communicate"):
        nt.assert_parity(summed, (shards[rank],))
    # A miss on one rank alone must not make that rank run the collective again.
    with pytest.raises(nt.MismatchError) if rank else contextlib.nullcontext():
        nt.assert_parity(lambda x: summed(x) * (1 + rank), (shards[rank].half(),), reference=reference)
    with pytest.raises(ValueError, match="cannot be probed"):
        nt.assert_parity(summed, (shards[rank],), reference=reference, probes="all")
    dist.barrier(device_ids=[rank])


CHECKS = {name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}


@nt.distributed_test(2)
def run_every_check(folder):
    for name, check in CHECKS.items():
        outcome = folder / f"{name}-{dist.get_rank()}"
        try:
            check(dist.get_rank(), startup.start()["torch_npu"])
            outcome.write_text("passed")
        except (Exception, pytest.fail.Exception):
            outcome.write_text(traceback.format_exc())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    run_every_check(folder := tmp_path_factory.mktemp("ranks"))
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, outcomes):
    assert [(outcomes / f"{name}-{rank}").read_text() for rank in (0, 1)] == ["passed"] * 2
