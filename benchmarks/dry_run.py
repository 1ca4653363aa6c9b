"""Time and memory of a dry run of one transformer layer's Triton kernels, at the sizes of an 8B model."""

import os
import resource
import time

os.environ |= {"NPU_TESTKIT_DEVICE": "sim", "NPU_TESTKIT_TRITON_COMPILE": "0"}

import torch

import npu_testkit as nt
import npu_testkit.compat

npu_testkit.compat.install()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

HIDDEN, INNER, HEADS, HEAD, CORES = 4096, 14336, 32, 128, 48


@triton.jit
def rms_norm(x, weight, out, rows, N: tl.constexpr):
    columns = tl.arange(0, N)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * N + columns
        values = tl.load(x + at).to(tl.float32)
        tl.store(out + at, values * tl.rsqrt(tl.sum(values * values, 0) / N + 1e-6) * tl.load(weight + columns))


@triton.jit
def matmul(a, b, out, n, k, BLOCK: tl.constexpr):
    steps = tl.arange(0, BLOCK)
    rows = tl.program_id(0).to(tl.int64) * BLOCK + steps[:, None]
    for start in range(0, n, BLOCK):
        columns, total = start + steps[None, :], tl.zeros((BLOCK, BLOCK), tl.float32)
        for inner in range(0, k, BLOCK):
            left = tl.load(a + rows * k + inner + steps[None, :])
            total += tl.dot(left, tl.load(b + (inner + steps[:, None]) * n + columns))
        tl.store(out + rows * n + columns, total)


@triton.jit
def rotate(x, angles, rows, HEADS: tl.constexpr, HALF: tl.constexpr):
    steps = tl.arange(0, HALF)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = x + (tl.cast(row, tl.int64) * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * HALF + steps
        angle, first, second = tl.load(angles + row * HALF + steps), tl.load(at), tl.load(at + HALF)
        tl.store(at, first * tl.cos(angle) - second * tl.sin(angle))
        tl.store(at + HALF, second * tl.cos(angle) + first * tl.sin(angle))


@triton.jit
def attention(q, k, v, out, tokens, WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.arange(0, BLOCK)[:, None].to(tl.int64) * WIDTH + tl.program_id(1) * HEAD + tl.arange(0, HEAD)[None, :]
    at = tl.program_id(0).to(tl.int64) * BLOCK * WIDTH + tile
    queries, total = tl.load(q + at), tl.zeros((BLOCK, HEAD), tl.float32)
    peak, weight = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tokens, BLOCK):
        other = tl.cast(start, tl.int64) * WIDTH + tile
        scores = tl.dot(queries, tl.trans(tl.load(k + other))) / HEAD**0.5
        higher = tl.maximum(peak, tl.max(scores, 1))
        powers, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink[:, None] + tl.dot(powers.to(queries.dtype), tl.load(v + other))
        peak, weight = higher, weight * shrink + tl.sum(powers, 1)
    tl.store(out + at, total / weight[:, None])


@triton.jit
def swiglu(gate, up, out, n, BLOCK: tl.constexpr):
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(gate + at, at < n, other=0).to(tl.float32)
        tl.store(out + at, values * tl.sigmoid(values) * tl.load(up + at, at < n, other=0), at < n)


def layer(tokens):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="npu")

    def norm(x):
        rms_norm[(CORES,)](x, empty(HIDDEN), out := torch.empty_like(x), tokens, HIDDEN)
        return out

    def project(x, width):
        matmul[(tokens // 128,)](x, empty(x.shape[1], width), out := empty(tokens, width), width, x.shape[1], 128)
        return out

    x = empty(tokens, HIDDEN)
    normed = norm(x)
    q, k, v = (project(normed, HIDDEN) for _ in range(3))
    for each in (q, k):
        rotate[(CORES,)](each, empty(tokens, HEAD // 2, dtype=torch.float32), tokens, HEADS, HEAD // 2)
    attention[tokens // 128, HEADS](q, k, v, mixed := torch.empty_like(q), tokens, HIDDEN, HEAD, 128)
    x = x + project(mixed, HIDDEN)
    normed = norm(x)
    gate, up = project(normed, INNER), project(normed, INNER)
    swiglu[(CORES,)](gate, up, gate, gate.numel(), 4096)
    return x + project(gate, HIDDEN)


def main():
    for tokens in (2**17, 2**17 // 8):
        start = time.process_time()
        with nt.sim.dry_run():
            layer(tokens)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{tokens} tokens: {time.process_time() - start:.2f} s; the process has peaked at {peak:.0f} MiB")


if __name__ == "__main__":
    main()
