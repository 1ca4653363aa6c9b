"""What HCCL refuses, which a group of one rank in this process can show."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import npu_testkit as nt
from npu_testkit._sim import startup

pytestmark = pytest.mark.simulator


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def listening():
    """Return the local addresses of this process's listening sockets, as Linux writes them."""
    own = {str(link.readlink()) for link in Path("/proc/self/fd").iterdir() if link.exists()}
    tables = [table for table in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.fixture
def group(monkeypatch):
    nt.device()
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: dist.all_reduce(torch.ones(1)), "No backend type associated with device type cpu"),
        (lambda: dist.all_gather([torch.ones(1)], ones(1)), "must be NPU"),
        (lambda: dist.all_reduce(ones(2, 3).t()), "must be contiguous"),
        (lambda: dist.all_reduce(ones(1, dtype=torch.float64)), "Unsupported data type"),
        (lambda: dist.reduce_scatter_tensor(*[ones(1, dtype=torch.uint8)] * 2), "Unsupported data type"),
        (lambda: dist.all_reduce(ones(1, dtype=torch.int32), dist.ReduceOp.BOR), "Cannot use ReduceOp.BOR with HCCL"),
        (lambda: dist.all_reduce(ones(1, dtype=torch.bfloat16), dist.ReduceOp.PRODUCT), "PRODUCT does not support"),
        (lambda: dist.all_reduce(ones(1, dtype=torch.int32), dist._make_nccl_premul_sum(2.0)), "PreMulSum"),
        (lambda: dist.all_gather_into_tensor(ones(3), ones(2)), "world_size"),
        (lambda: dist.all_gather_into_tensor(ones(2), ones(2, dtype=torch.int32)), "identical type"),
        (lambda: dist.all_gather([ones(1), ones(1)], ones(1)), "one for each rank"),
        (lambda: dist.all_gather([ones(4)[::2]], ones(2)), "non-overlapping and dense"),
        (lambda: dist.all_to_all_single(ones(2), ones(2), [1], [2]), "Split sizes doesn't match"),
        (lambda: dist.broadcast(ones(1), group_src=3), "invalid root rank"),
        (lambda: dist.recv(ones(1)), "does not support recv without a source"),
        (lambda: dist.all_reduce(startup.start()["torch_npu"].npu_format_cast(ones(32, 16), 29)[16:]), "offset must"),
        (lambda: torch.ops.npu.npu_mm_all_reduce_base(ones(2, 2), ones(2, 2), "absent"), "no HCCL group is named"),
    ],
)
def test_refusals(group, internal_formats, call, text):
    with pytest.raises(RuntimeError, match=text):
        call()


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_sockets_are_on_loopback_and_close_with_the_group(monkeypatch):
    nt.device()
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    before = listening()
    dist.init_process_group("hccl", "tcp://127.0.0.1:0", rank=0, world_size=1)
    try:
        dist.all_reduce(ones(1), async_op=True).wait()
        assert [address[:8] for address in listening() - before] == ["0100007F"] * 2
    finally:
        dist.destroy_process_group()
    assert listening() == before


def test_other_backends_keep_their_kernels():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    nt.device()
    dist.init_process_group("npu:fake", store=FakeStore(), rank=0, world_size=2)
    try:
        dist.all_reduce(unreduced := ones(1, dtype=torch.float64))
    finally:
        dist.destroy_process_group()
    assert unreduced.item() == 1


def test_reduce_scatter_tensor_ignores_the_strides_of_its_output(group):
    output = ones(2, 2).t()
    with pytest.warns(nt.PortabilityWarning, match="ignores the strides"):
        dist.reduce_scatter_tensor(output, torch.arange(4.0).npu())
    assert output.tolist() == [[0, 2], [1, 3]]
