"""The probes find faults in kernels that pass on the plain input."""

import pytest
import torch
import triton
import triton.language as tl

import npu_testkit as nt

pytestmark = pytest.mark.simulator


@triton.jit
def row_sums(x, out, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, total = tl.program_id(0), 0.0
    for start in range(0, BLOCK if FAULT == "one block" else width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total += tl.sum(tl.load(x + row * width + columns, columns < width, None if FAULT == "no other" else 0))
    if FAULT == "race":
        tl.store(out + row + 1, 0, row + 1 < tl.num_programs(0))  # right only if the next program comes later
    tl.store(out + row + (FAULT == "overrun"), total)


def check(fault, **options):
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 4)], [])(row_sums)

    def sum_rows(x):
        out = x.new_empty(len(x))
        tuned[(len(x),)](x, out, x.shape[1], fault)
        return out

    nt.assert_parity(sum_rows, (torch.randn(3, 10),), reference=lambda x: x.sum(1), **options)


def test_a_right_kernel_passes():
    check(None, probes=["memory", "repeat"])


@pytest.mark.parametrize(
    ("fault", "probe", "message"),
    [("no other", "memory", "masked-off"), ("race", "repeat", "reverse order"), ("one block", "repeat", "autotune")],
)
def test_a_probe_finds(fault, probe, message):
    check(fault, probes=())
    with pytest.raises(nt.MismatchError, match=message):
        check(fault, probes=[probe])


def test_an_overrun_fails_the_check():
    with pytest.raises(nt.MismatchError, match="store out of bounds at index 3 of `out`"):
        check("overrun")
