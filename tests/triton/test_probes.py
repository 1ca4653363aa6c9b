"""Checks find the faults of Triton kernels, some on the plain input and some by a probe."""

import pytest
import torch
import triton
import triton.language as tl

import npu_testkit as nt

pytestmark = pytest.mark.simulator


@triton.jit
def row_sums(x, out, rows, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        total = 0.0
        for start in range(0, BLOCK if FAULT == "one block" else width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            unused = tl.load(x + columns, columns < width)
            values = tl.load(x + row * width + columns, columns < width, None if FAULT == "no other" else 0)
            total += tl.sum(tl.where(columns < 0, unused, values))
        if FAULT == "adds":
            total += tl.load(out + row)
        tl.store(out + row + (FAULT == "overrun"), total)


def check(fault, blocks=(16,), most_programs=48, tuner=None, width=10, **options):
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], [], **tuner or {})(row_sums)

    def sum_rows(x):
        out = x.new_zeros(len(x))
        try:
            tuned[(min(len(x), most_programs),)](x.contiguous(), out, *x.shape, fault)
        except RuntimeError:
            if fault != "overrun":
                raise
            return x.sum(1)
        return out

    nt.assert_parity(sum_rows, (torch.randn(3, width),), reference=lambda x: x.sum(1), **options)


def test_a_right_kernel_passes_all_probes():
    with pytest.warns(nt.PortabilityWarning, match="empty, a grid without programs"):
        check(None, (512, 256), probes="all")


@pytest.mark.usefixtures("internal_formats")
def test_internal_formats_are_tried_when_they_are_named():
    with pytest.raises(nt.MismatchError, match="in format NC1HWC0"):
        check(None, probes=["formats"])


def test_undefined_lanes_are_traced_to_their_load():
    check("no other")
    with pytest.raises(nt.MismatchError, match=r"from .*: values = tl.load(.|\n)*fills them with 0") as caught:
        check("no other", probes=["memory"])
    assert "unused =" not in str(caught.value)


def test_undefined_lanes_are_found_from_an_input_that_fills_its_blocks():
    with pytest.raises(nt.MismatchError, match=r"from .*: values = tl.load"):
        check("no other", width=16, probes=["memory", "sizes: unaligned"])
    check("no other", width=16, probes=["memory", "sizes: unaligned"], skip_probes=["memory: lanes"])


def test_a_grid_that_is_too_large_hides_no_wrong_result(monkeypatch):
    monkeypatch.delenv("TRITON_ALL_BLOCKS_PARALLEL", raising=False)
    with pytest.raises(nt.MismatchError, match=r"fails only with argument 0 of shape"):
        check("one block", most_programs=65536, probes=["sizes: grid", "sizes: large"], width=16)


def test_every_check_runs_each_configuration_and_the_tuner():
    check("one block", (16, 32))
    with pytest.raises(nt.MismatchError, match="autotune configuration 1"):
        check("one block", (16, 4))
    check("one block", (16, 4), skip_probes=["repeat: autotune"])
    check("adds", (16, 4), tuner={"reset_to_zero": ["out"]})
    with pytest.raises(nt.MismatchError, match="needs reset_to_zero"):
        check("adds", (16, 4))


def test_a_row_longer_than_the_block():
    with pytest.raises(nt.MismatchError, match=r"shape \(3, 4097\)"):
        check("one block", (4096,), probes=["sizes: blocks"])


def test_a_block_that_grows_with_the_row_up_to_a_limit():
    def sum_rows(x):
        out = x.new_empty(len(x))
        row_sums[(1,)](x, out, *x.shape, "one block", min(triton.next_power_of_2(x.shape[1]), 8192))
        return out

    with pytest.raises(nt.MismatchError, match=r"shape \(3, 8193\)"):
        nt.assert_parity(sum_rows, (torch.randn(3, 10),), reference=lambda x: x.sum(1), probes=["sizes: blocks"])


def test_the_batch_at_which_the_grid_is_too_large(monkeypatch):
    monkeypatch.delenv("TRITON_ALL_BLOCKS_PARALLEL", raising=False)
    check(None, most_programs=65535, probes=["sizes: grid"])
    with pytest.raises(nt.MismatchError, match=r"size of 65536 on(.|\n)*skip_probes=\[.sizes: grid.\]"):
        check(None, most_programs=65536, probes=["sizes: grid"])


def test_a_fault_fails_the_check_though_the_wrapper_catches_it():
    with pytest.raises(nt.MismatchError, match="store out of bounds at index 3 of `out`"):
        check("overrun")


@triton.jit
def look_up(table, ids, out, GUARDED: tl.constexpr):
    index = tl.load(ids + tl.program_id(0))
    tl.store(out + tl.program_id(0), tl.load(table + index, index >= (0 if GUARDED else -9), 0))


def test_the_padding_id_is_tried_where_the_reference_takes_it():
    def check(guarded, reference):
        def kernel(table, ids):
            look_up[(len(ids),)](table, ids, out := table.new_empty(len(ids)), guarded)
            return out

        args = torch.rand(9), torch.tensor([3, 0, 8, 1])
        nt.assert_parity(kernel, args, reference=reference, probes=["values: padding", "values: signs"])

    def padded(table, ids):
        return table[ids].where(ids >= 0, 0)

    check(True, padded)
    check(False, lambda table, ids: table[ids])
    check(False, lambda table, ids: table.gather(0, ids))
    with pytest.raises(nt.MismatchError, match="padding id -1"):
        check(False, padded)


def test_an_operator_check_does_not_pass_over_a_launch():
    x = torch.ones(4, device="npu")
    with pytest.raises(nt.MismatchError, match="look_up was not checked"), nt.assert_operator_parity():
        look_up[(4,)](x, x.long(), x * 2, True)
