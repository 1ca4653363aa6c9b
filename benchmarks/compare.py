"""Time and memory of the comparators, beside torch_npu.testing, torch, numpy and one plain read of both inputs.

The method of torch_npu.testing is read from its wheel, which pip downloads into a cache folder and never installs.
Times are the median of interleaved runs, by the wall clock, so the machine must be quiet. On a busy one, pass
--cpu-time --threads 1. Memory is the rise of the peak resident size, and is measured on Linux only.
"""

import argparse
import ast
import contextlib
import ctypes
import functools
import os
import re
import statistics
import subprocess
import sys
import time
import unittest
import zipfile
from collections.abc import Sequence
from numbers import Number
from pathlib import Path

import numpy as np
import torch

import npu_testkit as nt

RELEASE = "2.13.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "npu-testkit", f"torch-npu-{RELEASE}")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 1e-2}
LARGE = 16 * 2**20
MIB = 2**20
STATUS = Path("/proc/self/status")


def replaced_case():
    """Return a TestCase that has the assertRtolEqual of torch_npu.testing, and nothing else of that package."""
    if not any(CACHE.glob("*.whl")):
        platform = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]
        download = ["download", "--quiet", "--no-deps", *platform, "--dest", str(CACHE), f"torch-npu=={RELEASE}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(CACHE.glob("*.whl"))) as wheel:
        source = ast.parse(wheel.read("torch_npu/testing/testcase.py"))
    method = next(node for node in ast.walk(source) if getattr(node, "name", "") == "assertRtolEqual")
    names = {"np": np, "torch": torch, "Sequence": Sequence, "Number": Number}
    exec(compile(ast.Module([method], []), "torch_npu/testing/testcase.py", "exec"), names)
    return type("Replaced", (unittest.TestCase,), {"assertRtolEqual": names["assertRtolEqual"]})()


def one_step_apart(size, dtype):
    """Return normal data, and a copy in which every other element is one rounding step further from zero."""
    first = torch.randn(min(size, LARGE), generator=torch.Generator().manual_seed(0)).to(dtype)
    first = first.repeat(max(size // LARGE, 1))
    second = first.clone()
    second.view({2: torch.int16, 4: torch.int32}[dtype.itemsize])[::2] += 1
    return first, second


def contenders(first, second, p, replaced):
    ours = nt.TestCase()
    tensors = [torch.as_tensor(side) for side in (first, second)]
    arrays = [side.float().numpy() if side.dtype == torch.bfloat16 else side.numpy() for side in tensors]
    words = [side.flatten().view(torch.int32).numpy() for side in tensors if side.is_contiguous()]
    calls = {
        "replaced": lambda: replaced.assertRtolEqual(first, second, p, p),
        "assertRtolEqual": lambda: ours.assertRtolEqual(first, second, p, p),
        "assert_close": lambda: nt.assert_close(first, second),
        "torch": lambda: torch.testing.assert_close(first, second, rtol=p, atol=p),
        "numpy": lambda: np.testing.assert_allclose(*arrays, rtol=p, atol=p),
    }
    return {**calls, "read": lambda: [side.max() for side in words]} if words else calls


def attempt(call, fails):
    with unittest.TestCase().assertRaises(AssertionError) if fails else contextlib.nullcontext():
        call()


def median_times(calls, size, fails, clock):
    """Time each call in turns. One that has taken half a second in all, on a large input, is not run again."""
    rounds, repeats = (7, 1) if size >= LARGE else (15, max(1, 20_000 // size))
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if size >= LARGE and sum(times[name]) > 0.5:
                continue
            run = (lambda call=call: attempt(call, True)) if fails and name != "read" else call
            start = clock()
            for _ in range(repeats):
                run()
            times[name].append((clock() - start) / repeats)
    return {name: statistics.median(found) for name, found in times.items()}


def two_products(rows, columns, dtype):
    """Return one matrix product, summed in two orders: the errors of real results do not follow each element."""
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(rows, 64, generator=generator), torch.randn(64, columns, generator=generator) / 8
    return (left @ right).to(dtype), (left[:, :32] @ right[:32] + left[:, 32:] @ right[32:]).to(dtype)


def speed_cases():
    for dtype in TOLERANCES:
        yield dtype, "14x32 product", *two_products(14, 32, dtype), False
        yield dtype, "1M product", *two_products(1024, 1024, dtype), False
        for size in (448, 65536, LARGE):
            first, second = one_step_apart(size, dtype)
            yield dtype, "16M" if size == LARGE else f"{size}", first, second, False
            if size == 448 and dtype != torch.bfloat16:
                yield dtype, "448 ndarray", first.numpy(), second.numpy(), False
        yield dtype, "16M transposed", first.view(4096, -1).T, second.view(4096, -1).T, False
        second[-LARGE // 50 :] += 1  # more than the share of outliers that any of the tolerances allows
        yield dtype, "16M failing, 2%", first, second, True
        yield dtype, "16M failing, all", first.view(4096, -1), first.flip(0).view(4096, -1), True


def print_speed(clock):
    replaced = replaced_case()
    print("assertRtolEqual and assert_close: their time, and how many times faster they are than each peer")
    print(
        f"{'case':<26}{'RtolEqual':>12}{'replaced':>10}{'torch':>8}{'numpy':>8}{'x read':>8}"
        f"{'assert_close':>16}{'torch':>8}{'x read':>8}"
    )
    for dtype, label, first, second, fails in speed_cases():
        calls = contenders(first, second, TOLERANCES[dtype], replaced)
        times = median_times(calls, torch.as_tensor(first).numel(), fails, clock)
        tuned, strict, read = times["assertRtolEqual"], times["assert_close"], times.get("read", float("nan"))
        print(
            f"{str(dtype)[6:] + ' ' + label:<26}{tuned * 1e3:>9.3f} ms{times['replaced'] / tuned:>10.2f}"
            f"{times['torch'] / tuned:>8.1f}{times['numpy'] / tuned:>8.1f}{tuned / read:>8.2f}"
            f"{strict * 1e3:>13.3f} ms{times['torch'] / strict:>8.2f}{strict / read:>8.2f}",
            flush=True,
        )


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", STATUS.read_text())[1]) * 1024


def extra_memory(call, fails):
    """Return by how much a call raises the peak resident size, which counts what torch allocates too."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory that is still resident
    STATUS.with_name("clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    attempt(call, fails)
    return (resident("VmHWM") - before) / MIB


def print_memory(sizes):
    print(f"{'extra resident memory, MiB':<34}{'assertRtolEqual':>16}{'assert_close':>14}{'torch':>10}")
    for size in sizes:
        for dtype, p in TOLERANCES.items():
            first, second = one_step_apart(size, dtype)
            for label in ("passing", "strided", "failing"):
                if label == "failing":
                    second[-size // 50 :] += 1
                sides = [side.view(4096, -1)[:, 1:].T if label == "strided" else side for side in (first, second)]
                checks = [functools.partial(nt.TestCase().assertRtolEqual, prec=p, prec16=p), nt.assert_close]
                checks += [functools.partial(torch.testing.assert_close, rtol=p, atol=p)] * (size == LARGE)
                found = [extra_memory(functools.partial(check, *sides), label == "failing") for check in checks]
                figures = "".join(f"{value:>{width}.1f}" for value, width in zip(found, (16, 14, 10), strict=False))
                print(f"{f'{str(dtype)[6:]} {size // MIB}M {label}':<34}{figures}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the 160M-element memory rows")
    parser.add_argument("--cpu-time", action="store_true", help="time by the CPU time of the process")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2], help="none leaves out the timings")
    options = parser.parse_args()
    for threads in options.threads:
        torch.set_num_threads(threads)
        print(f"torch {torch.__version__} with {threads} threads, numpy {np.__version__}")
        print_speed(time.process_time if options.cpu_time else time.perf_counter)
        print()
    if STATUS.exists():
        print_memory([LARGE] if options.quick else [LARGE, 10 * LARGE])
