"""Launches at production sizes, on tensors without values."""

import pytest
import torch
import triton
import triton.language as tl

import npu_testkit as nt
from tests.triton.kernels import add

pytestmark = pytest.mark.simulator


@triton.jit
def double_rows(x, out, rows, width, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = (row.to(tl.int64) if WIDE else row) * width + tl.arange(0, BLOCK)
        while tl.load(x) == 0:  # which would never end on unfilled memory
            at += 0
        tl.store(out + at, 2 * tl.load(x + at))


def double(x, programs=48, wide=True):
    out = torch.empty_like(x)
    double_rows[(programs,)](x, out, *x.shape, wide, BLOCK=x.shape[1])
    return out


def test_a_terabyte_is_checked_and_takes_no_memory():
    before = torch.npu.memory_allocated()
    with nt.sim.dry_run():
        x = torch.randn(2**26, 4096, device="npu", requires_grad=True)
        out = double((x * 2).t().t().contiguous()).half()[1:].sum(0)
        (x @ torch.ones(4096, 2).npu()).sum().backward()
        torch.npu.synchronize()
    assert (out.shape, out.dtype, out.device.type, x.grad.shape) == ((4096,), torch.float16, "npu", x.shape)
    assert torch.npu.memory_allocated() <= before


def test_the_grid_and_the_offsets():
    with nt.sim.dry_run():
        x = torch.empty(2**19 + 1, 4096, device="npu")
        double(x[:-1], wide=False)
        with pytest.raises(RuntimeError, match="overflowed 32 bits"):
            double(x, programs=1, wide=False)
        with pytest.raises(RuntimeError, match="less than 65536"):
            double(x, programs=len(x))


READS = {
    "item": lambda x: x[0, 0].item(),
    "cpu": lambda x: x.cpu(),
    "list": lambda x: x.tolist(),
    "truth": lambda x: bool(x.any()),
    "print": repr,
    "copy": lambda x: torch.empty(2, 4).copy_(x),
    "mask": lambda x: x[x > 0],
    "equal": lambda x: torch.equal(x, x + 1),
    "compare": lambda x: nt.assert_close(x, torch.zeros(2, 4)),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_no_value_can_be_read(read):
    x = torch.ones(2, 4, device="npu")
    with nt.sim.dry_run():
        out = double(x)
        with pytest.raises(RuntimeError, match="no values to read"):
            read(out)
        assert x.tolist() == [[1] * 4] * 2
    with pytest.raises(RuntimeError, match="no values to read"):
        read(out)


def test_nothing_is_computed_from_it_later_and_older_tensors_stay():
    x = torch.ones(4, device="npu")
    with nt.sim.dry_run():
        out = x + 1
        for write in (lambda: add[(1,)](out, out, x, 4, 4), x.zero_):
            with pytest.raises(RuntimeError, match="made before it began"):
                write()
    assert x.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="no values to read"):
        add[(1,)](out, out, x, 4, 4)


def test_a_stand_in_gives_only_shapes():
    with nt.sim.dry_run():
        x = torch.empty(2**20, 4096, dtype=torch.bfloat16, device="npu")
        assert torch.ops.npu.npu_swiglu(torch.ops.npu.npu_rms_norm(x, x[0])[0]).shape == (2**20, 2048)


def test_a_check_cannot_pass_in_a_dry_run():
    with nt.sim.dry_run(), pytest.raises((RuntimeError, nt.MismatchError), match="no values to read"):
        nt.assert_parity(double, (torch.ones(2, 4),), reference=lambda x: 2 * x)
