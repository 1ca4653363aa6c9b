"""Races between the programs of one launch, and the patterns that are none."""

import pytest
import torch
import triton
import triton.language as tl

import npu_testkit as nt

pytestmark = pytest.mark.simulator


@triton.jit
def shared(data, sync, CASE: tl.constexpr):
    me, last = tl.program_id(0), tl.num_programs(0) - 1
    if CASE == "atomic sum":
        tl.atomic_add(data, 1)
    elif CASE == "plain sum":
        tl.store(data, tl.load(data) + 1)
    elif CASE == "same value":
        tl.store(data, 7)
        tl.store(data + 1 + me, 0)
    elif CASE == "the first stores what is there":
        tl.store(data, me)
    elif CASE == "same value, then another":
        tl.store(data, 7)
        if me == last:
            tl.store(data, 8)
    elif CASE == "in place":
        tl.store(data + me, tl.load(data + me) + 1)
    elif CASE == "reads the next":
        tl.store(data + me, tl.load(data + me + 1) + 1)
    elif CASE == "reads the previous":
        tl.store(data + me + 1, tl.load(data + me) + 1)
    elif CASE == "clears among atomics":
        if me == 0:
            tl.store(data, 0)
        tl.atomic_add(data, 1)
    elif CASE == "reads an unfinished sum":
        tl.atomic_add(data, 1)
        tl.store(sync + me, tl.load(data))
    elif CASE == "compare and swap":
        old = tl.load(data)
        while tl.atomic_cas(data, old, old + 2) != old:
            old = tl.load(data)
    elif "lock" in CASE:
        lock = sync + (me if CASE == "a lock each" else 0)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        if CASE == "lock given back early":
            tl.atomic_xchg(lock, 0)
        tl.store(data, tl.load(data) + 1)
        if CASE == "lock given back by a store":
            tl.store(lock, 0)
        elif CASE != "lock given back early":
            tl.atomic_xchg(lock, 0)
    elif CASE == "last one done":
        tl.store(data + me, me + 1)
        if tl.atomic_add(sync, 1) == last:
            tl.store(data, tl.sum(tl.load(data + tl.arange(0, 4))))
    elif CASE == "last by number":
        tl.store(data + me, me + 1)
        tl.atomic_add(sync, 1)
        if me == last:
            tl.store(data, tl.sum(tl.load(data + tl.arange(0, 4))))
    elif CASE == "polled flag":
        if me > 0:
            while tl.load(sync + me - 1, volatile=True) == 0:
                pass
        tl.store(data + me + 1, tl.load(data + me) + 1)
        tl.store(sync + me, 1)
    elif CASE == "own bytes":
        tl.store(data.to(tl.pointer_type(tl.int8)) + me, 1)
    elif CASE == "a byte of another's word":
        tl.store(data + me + 1, 257)
        tl.store(data.to(tl.pointer_type(tl.int8)) + 4 * me + 1, 5)


def launch(case):
    data, sync = (torch.zeros(8, dtype=torch.int32, device="npu") for _ in range(2))
    shared[(4,)](data, sync, case)
    return data


@pytest.mark.parametrize(
    "case",
    [
        "atomic sum",
        "same value",
        "in place",
        "compare and swap",
        "lock",
        "lock given back by a store",
        "last one done",
        "polled flag",
        "own bytes",
    ],
)
def test_no_race(case):
    assert launch(case).any()


@pytest.mark.parametrize(
    "case",
    [
        "plain sum",
        "the first stores what is there",
        "same value, then another",
        "reads the next",
        "reads the previous",
        "clears among atomics",
        "reads an unfinished sum",
        "a lock each",
        "lock given back early",
        "last by number",
        "a byte of another's word",
    ],
)
def test_a_race(case):
    with pytest.raises(RuntimeError, match="two programs of the Triton kernel shared"):
        launch(case)
    with nt.allow("races"), pytest.warns(nt.WeakCheckWarning, match="two programs"):
        launch(case)


def test_the_error_names_both_programs_both_lines_and_the_element_through_any_argument():
    @triton.jit
    def transpose(x, out):
        at = tl.arange(0, 3)
        row = tl.load(x + 3 * tl.program_id(0) + at)
        tl.store(out + tl.program_id(0) + 3 * at, row)

    x = torch.arange(9.0, device="npu").view(3, 3)
    with pytest.raises(RuntimeError) as caught:
        transpose[(3,)](x, x.view(9))
    first, earlier, later = str(caught.value).splitlines()[:3]
    assert first.endswith("on element [1, 0] of `x`:")
    assert "store by program (0, 0, 0)" in earlier and earlier.endswith("3 * at, row)")
    assert "load by program (1, 0, 0)" in later and later.endswith("tl.program_id(0) + at)")
