"""A Triton softmax with two faults, a wrong tail and a block that is too large, found and fixed without a card."""

import functools

import torch

import npu_testkit as nt

nt.compat.install()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def whole_row(x, out, width, BLOCK: tl.constexpr):
    """Holds a row in one block. The lanes after its end are undefined, and get into the maximum and the sum."""
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, inside)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), inside)


@triton.jit
def fixed(x, out, width, BLOCK: tl.constexpr):
    """Loops over a row in blocks, and fills the lanes after its end with a value that counts for nothing."""
    first = tl.program_id(0).to(tl.int64) * width
    largest, total = -float("inf"), 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(x + first + columns, columns < width, other=-float("inf"))
        so_far = tl.maximum(largest, tl.max(block, 0))
        total = total * tl.exp(largest - so_far) + tl.sum(tl.exp(block - so_far), 0)
        largest = so_far
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(x + first + columns, columns < width, other=-float("inf"))
        tl.store(out + first + columns, tl.exp(block - largest) / total, columns < width)


def softmax(x, kernel, largest_block):
    x = x.contiguous()
    out = torch.empty_like(x)
    if x.numel():
        kernel[(len(x),)](x, out, x.shape[1], BLOCK=min(triton.next_power_of_2(x.shape[1]), largest_block))
    return out


def check(function, width, **options):
    nt.assert_parity(function, (torch.randn(4, width),), reference=lambda x: x.softmax(-1), **options)


faulty = functools.partial(softmax, kernel=whole_row, largest_block=2**20)
torch.manual_seed(0)
check(faulty, 128)
print("The first kernel passes on rows of 128, which fill its block.\n")

try:
    check(faulty, 128, probes=["sizes"])
except nt.MismatchError as error:
    print(f"Other sizes show the fault in the tail:\n\n{error}\n")
else:
    raise SystemExit("the fault in the tail was not found")

try:
    faulty(torch.randn(4, 65_536, device=nt.device()))
except nt.UnsupportedError as error:
    print(f"A long row does not fit the chip:\n\n{error}\n")
else:
    print("A row of 65,536 ran. With the extra [triton-ascend], Huawei's compiler says that it does not fit.\n")

right = functools.partial(softmax, kernel=fixed, largest_block=4096)
check(right, 100, probes=["memory", "repeat"])
check(right, 65_536)
print("The fixed kernel passes, with a tail and on long rows.")
