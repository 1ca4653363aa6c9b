"""Every access is checked against its own storage."""

import pytest
import torch
import triton
import triton.language as tl

from npu_testkit._sim.triton import switches
from npu_testkit._sim.triton.switches import KernelFaultError
from tests.triton.kernels import add

pytestmark = pytest.mark.simulator


def count(n, dtype=torch.float32):
    return torch.arange(n).to(dtype).npu()


@triton.jit
def put(target, index, value):
    tl.store(target + index, value)


def test_the_error_names_the_line_the_argument_the_index_and_the_program():
    out = count(10)
    with pytest.raises(KernelFaultError) as caught:
        add[(3,)](count(12), count(12), out, 12, 4)
    message = str(caught.value)
    assert "kernel add, program id (2, 0, 0): store out of bounds at index 10 of `out`" in message
    assert "indices 0 to 9 (2 lanes are outside)" in message
    assert f"kernels.py:{add.fn.__code__.co_firstlineno + 3}: tl.store(out + at" in message
    assert out[8:].tolist() == [8, 9], "no lane of the faulty store is written"


def test_a_view_reaches_its_whole_storage_and_no_further():
    whole = count(8)
    put[(1,)](whole[3:5], -3, 9.0)
    put[(1,)](whole[3:5], 4, 9.0)
    assert whole.tolist() == [9, 1, 2, 3, 4, 5, 6, 9]
    for index in (-4, 5, 2**40, -(2**40)):
        with pytest.raises(KernelFaultError, match=f"index {index} of `target`, whose storage holds indices -3 to 4"):
            put[(1,)](whole[3:5], index, 9.0)
    with pytest.raises(KernelFaultError, match="in no tensor"):
        put[(1,)](whole, 2**58, 9.0)
    with pytest.raises(KernelFaultError, match="storage is empty"):
        put[(1,)](count(0), 0, 9.0)


def test_a_pointer_cannot_stray_into_another_argument():
    @triton.jit
    def stray(first, second, distance):
        put(first, distance, 1.0)

    first, second = count(4), count(4)
    with pytest.raises(KernelFaultError, match=r"(?s)of `first`.*put\(first.*tl.store\(target"):
        stray[(1,)](first, second, (second.data_ptr() - first.data_ptr()) // 4)
    assert second[0] == 0


def test_one_block_may_point_into_two_arguments():
    @triton.jit
    def interleave(even, odd, out):
        at = tl.arange(0, 4)
        tl.store(out + at, tl.load(tl.where(at % 2 == 0, even + at, odd + at)))

    out = count(4)
    interleave[(1,)](count(3), count(4) + 10, out)
    assert out.tolist() == [0, 11, 2, 13]
    with pytest.raises(KernelFaultError, match="index 3 of `odd`"):
        interleave[(1,)](count(3), count(3), out)


def test_a_table_of_addresses_reaches_tensors_that_are_no_argument():
    @triton.jit
    def fill(table, index):
        put(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)), index, 7.0)

    @triton.jit
    def address_of(x, out):
        tl.store(out, (x + 1).to(tl.int64))

    tensors = [count(3), count(2)]
    table = torch.tensor([tensor.data_ptr() for tensor in tensors]).npu()
    fill[(2,)](table, 1)
    assert [tensor.tolist() for tensor in tensors] == [[0, 7, 2], [0, 7]]
    with pytest.raises(KernelFaultError, match=r"\(1, 0, 0\): store out of bounds at index 2 of a tensor reached"):
        fill[(2,)](table, 2)
    host = torch.zeros(2)
    with pytest.raises(KernelFaultError, match="in no tensor on the device"):
        fill[(1,)](torch.tensor([host.data_ptr()]).npu(), 0)
    address_of[(1,)](tensors[0], table)
    assert table[0].item() == tensors[0].data_ptr() + 4


@pytest.mark.parametrize(("row", "index"), [(2, -(2**31)), (4, 0)])
def test_an_offset_that_wraps_is_reported_even_inside_the_tensor(row, index):
    @triton.jit
    def rows(x, row, stride, WIDE: tl.constexpr):
        start = (row.to(tl.int64) if WIDE else row) * stride
        tl.load(x + (start + tl.arange(0, 2)[None, :]).to(tl.int64))

    with pytest.raises(KernelFaultError, match=f"index {index} of `x`, after the offset overflowed 32 bits"):
        rows[(1,)](count(2), row, 2**30, False)
    with pytest.raises(KernelFaultError, match=f"out of bounds at index {row * 2**30} "):
        rows[(1,)](count(2), row, 2**30, True)


def test_a_wrap_is_harmless_if_it_is_masked_off_cancelled_or_reduced():
    @triton.jit
    def harmless(x, big):
        at = tl.arange(0, 4)
        total = tl.load(x + at * big, at == 0, 0) + tl.load(x + (at * big - at * big)) + tl.load(x + ((at * big) & 3))
        tl.store(x + at, total)

    x = count(4) + 1
    harmless[(1,)](x, 2**30 + 1)
    assert x.tolist() == [3, 3, 4, 5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_only_lanes_without_other_hold_poison(dtype):
    @triton.jit
    def tails(x, out):
        at = tl.arange(0, 2)
        tl.store(out + at, tl.load(x + at, at < 1))
        tl.store(out + 2 + at, tl.load(x + at, at < 1, other=0))
        tl.store(out + 4 + at, tl.load(x + at, at < 1, care_padding=True))

    x, out = count(1, dtype) + 1, count(6, dtype)
    with switches.watch() as seen:
        tails[(1,)](x, out)
    assert [line.rpartition(": ")[2] for line in seen.undefined] == ["tl.store(out + at, tl.load(x + at, at < 1))"]
    assert out.tolist() == [1, 0, 1, 0, 1, 0]
    with switches.switched(poison=lambda dtype: 64):
        tails[(1,)](x, out)
    assert out.tolist() == [1, 64, 1, 0, 1, 0]


def test_block_pointers_and_descriptors():
    @triton.jit
    def shifted(x, out, CHECKED: tl.constexpr):
        source = tl.make_block_ptr(x, (2, 3), (3, 1), (0, 0), (2, 3), (1, 0))
        block = tl.load(tl.advance(source, (1, -1)), boundary_check=CHECKED, padding_option="nan")
        tl.make_tensor_descriptor(out, [2, 3], [3, 1], [2, 3]).store([0, 0], block.to(source.dtype.element_ty))

    out = count(6)
    shifted[(1,)](count(6), out, (0, 1))
    assert out.nan_to_num(-1).tolist() == [-1, 3, 4, -1, -1, -1]
    with pytest.raises(KernelFaultError, match="load out of bounds at index 6 of `x`"):
        shifted[(1,)](count(6), out, (1,))


def test_index_select_and_the_ready_made_gather():
    from triton.language.extra.kernels import gather_2d_simd

    @triton.jit
    def select(x, index, out):
        rows = tl.extra.cann.extension.index_select_simd(
            x, 0, tl.load(index + tl.arange(0, 2)), (3, 2), (-1, 1), (-1, 2)
        )
        tl.store(out + tl.arange(0, 4), tl.ravel(rows))

    out = count(4)
    select[(1,)](count(6), torch.tensor([2, 0]).npu(), out)
    assert out.tolist() == [5, 0, 1, 0]
    gather_2d_simd[(2,)](count(6), torch.tensor([2, 0, 1, 1]).npu(), out, 2, 3, 2, 1, 1)
    assert out.tolist() == [2, 0, 4, 4]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
def test_atomic_lanes_that_share_a_cell_take_turns(dtype):
    @triton.jit
    def tally(cells, before):
        at = tl.arange(0, 5)
        tl.store(before + at, tl.atomic_add(cells + at % 2, 1, at < 4), at < 4)
        tl.atomic_max(cells + 2, 9)
        tl.atomic_cas(cells + 3 + tl.arange(0, 2), 3, 8)

    cells, before = count(5, dtype), count(4, dtype)
    tally[(1,)](cells, before)
    assert (cells.tolist(), before.tolist()) == ([2, 3, 9, 8, 4], [0, 1, 1, 2])
    with pytest.raises(KernelFaultError, match="atomic operation out of bounds at index 2 of `cells`"):
        tally[(1,)](count(2, dtype), before)


def test_accesses_that_the_compiler_refuses():
    @triton.jit
    def wrong(x, CASE: tl.constexpr):
        at = tl.arange(0, 2)
        if CASE == "other":
            tl.load(x + at, other=0)
        elif CASE == "scalar":
            tl.store(x, at)
        elif CASE == "shape":
            tl.store(x + at, at[:, None])
        elif CASE == "pointer":
            tl.load(at)
        elif CASE == "mismatch":
            tl.store(tl.make_block_ptr(x, (2,), (1,), (0,), (2,), (0,)), at)
        else:
            tl.make_block_ptr(x, (2,), (1,), (tl.program_id(0).to(tl.int64),), (2,), (0,))

    for case in ("other", "scalar", "shape", "pointer", "mismatch", "32-bit"):
        with pytest.raises((TypeError, ValueError), match=case):
            wrong[(1,)](count(2), case)


def test_a_launch_races_with_another_stream_only_on_the_bytes_that_it_touches():
    x, out = count(8), count(8)
    add[(1,)](x, x, out, 4, 8)
    with torch.npu.Stream():
        out[4:].zero_(), x.sum()
        with pytest.raises(RuntimeError, match=r"written by add on the default stream of npu:0, at .*test_memory.py"):
            out[3:].sum()
        with pytest.raises(RuntimeError, match="written by put on stream"):
            put[(1,)](x, 1, 9.0)
    torch.npu.synchronize()


@triton.jit
def fill_two_of_each_four(out):
    tl.store(out + 4 * tl.program_id(0) + tl.arange(0, 2), 9.0)


def test_the_gap_between_two_programs_races_with_no_other_stream():
    out = count(8)
    torch.npu.synchronize()
    fill_two_of_each_four[(2,)](out)
    with torch.npu.Stream():
        out[2:4].zero_()
        with pytest.raises(RuntimeError, match="written by fill_two_of_each_four"):
            out[3:5].sum()
    torch.npu.synchronize()


def test_one_driver_is_active():
    assert [name for name, each in triton.backends.backends.items() if each.driver.is_active()] == ["ascend"]
