"""CPU time of Triton launches on the simulator, against Triton's own interpreter, and the cost of a cached compile."""

import json
import os
import subprocess
import sys
import time

SIDE = sys.argv[1] if sys.argv[1:] else None


def best(run, repeats=9):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def measure():
    import torch

    if SIDE != "bare":
        import npu_testkit.compat

        npu_testkit.compat.install()
    import triton
    import triton.language as tl

    @triton.jit
    def add(x, y, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)

    @triton.jit
    def softmax(x, out, n, BLOCK: tl.constexpr):
        columns = tl.arange(0, BLOCK)
        at = tl.program_id(0) * n + columns
        row = tl.load(x + at, columns < n, other=-float("inf"))
        powers = tl.exp(row - tl.max(row, 0))
        tl.store(out + at, powers / tl.sum(powers, 0), columns < n)

    @triton.jit
    def matmul(a, b, out, N: tl.constexpr, BLOCK: tl.constexpr):
        steps = tl.arange(0, BLOCK)
        rows, columns = tl.program_id(0) * BLOCK + steps[:, None], tl.program_id(1) * BLOCK + steps[None, :]
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        for k in range(0, N, BLOCK):
            total += tl.dot(tl.load(a + rows * N + k + steps[None, :]), tl.load(b + (k + steps[:, None]) * N + columns))
        tl.store(out + rows * N + columns, total)

    x, y, out = (torch.randn(512, 512, device="cpu" if SIDE == "bare" else "npu") for _ in range(3))
    launches = {
        "add, 1 program of 128": lambda: add[(1,)](x, y, out, 100, 128),
        "add, 256 programs of 1,024": lambda: add[(256,)](x, y, out, x.numel() - 5, 1024),
        "add, 16 programs of 16,384": lambda: add[(16,)](x, y, out, x.numel() - 5, 16384),
        "softmax, 200 rows of 500": lambda: softmax[(200,)](x, out, 500, 512),
        "matmul, 256 in blocks of 64": lambda: matmul[4, 4](x, y, out, 256, 64),
    }
    print(json.dumps({name: best(launch) for name, launch in launches.items()}))


def side(name, **variables):
    environment = {**os.environ, "NPU_TESTKIT_DEVICE": "sim", "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run([sys.executable, __file__, name], env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{name}: not measured: {done.stderr.strip().splitlines()[-1]}")
    return {} if done.returncode else json.loads(done.stdout)


def main():
    ours = side("checked", NPU_TESTKIT_TRITON_COMPILE="0")
    bare = side("bare", TRITON_INTERPRET="1")
    compiled = side("compiled", NPU_TESTKIT_TRITON_COMPILE="1")
    for name, seconds in ours.items():
        ratio = f", {seconds / bare[name]:.2f} of the bare interpreter's" if bare else ""
        extra = f", {1000 * (compiled[name] - seconds):+.2f} ms with a cached compile" if compiled else ""
        print(f"{name}: {1000 * seconds:.2f} ms{ratio}{extra}")


if __name__ == "__main__":
    measure() if SIDE else main()
