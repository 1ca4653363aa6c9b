"""What the simulated device costs, as ratios to the CPU in the same run."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ["NPU_TESTKIT_DEVICE"] = "sim"

import torch

import npu_testkit as nt

START = """
import time
began = time.perf_counter()
import torch
imported = time.perf_counter()
import npu_testkit
torch.ones(1, device=npu_testkit.device())
print((time.perf_counter() - imported) / (imported - began))
"""


def ratio(make, calls, rounds=15):
    """Run the same work on both devices in turn. Return the median ratio of the calling thread's CPU time."""
    works = [make(nt.device()), make(torch.device("cpu"))]
    ratios = []
    for _ in range(rounds + 1):
        seconds = []
        for work in works:
            began = time.thread_time()
            for _ in range(calls):
                work()
            seconds.append(time.thread_time() - began)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios[1:])


def small(operator, dtype=torch.float32):
    def make(device):
        a, b = (torch.randn(4, 4).to(device, dtype) for _ in range(2))
        return lambda: operator(a, b)

    return make


SMALL = {
    "add": small(torch.add),
    "add in place": small(torch.Tensor.add_),
    "sum": small(lambda a, b: a.sum()),
    "view": small(lambda a, b: a.view(16)),
    "matrix product": small(torch.mm),
    "add in fp16": small(torch.add, torch.float16),
    "cat": small(lambda a, b: torch.cat([a, b])),
    # It is widened to fp32 and rounded again, as most 16-bit operators are.
    "exp in fp16": small(lambda a, b: a.exp(), torch.float16),
    "cast": small(lambda a, b: a.half()),
    "layer_norm": small(lambda a, b: torch.layer_norm(a, (4,))),
    "copy to the host": small(lambda a, b: a.to("cpu", copy=True)),
    # These take slower paths: a composite operator, and two of the general kernel's.
    "matmul": small(torch.matmul),
    "zeros": small(lambda a, b: torch.zeros(4, 4, device=a.device)),
    "rand": small(lambda a, b: torch.rand(4, 4, device=a.device)),
}


def training_step(device):
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randn(8, 64, 256).to(device)

    def step():
        optimizer.zero_grad()
        model(tokens).square().mean().backward()
        optimizer.step()

    return step


def start_ratio():
    runs = (subprocess.run([sys.executable, "-c", START], capture_output=True, check=True) for _ in range(5))
    return statistics.median(float(run.stdout) for run in runs)


def resident_kib():
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024 if status.exists() else 0


def growth_kib(operators=100_000):
    """Return how much the process grows over many operators, after a warm-up."""
    x = torch.randn(8, 8).to(nt.device())

    def run(count):
        for _ in range(count // 4):
            (x.t() @ x).half().relu()

    run(4000)
    resident = resident_kib()
    run(operators)
    return resident_kib() - resident


def main():
    print(f"simulated npu, torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'':48}{'ratio':>8}")
    for name, make in SMALL.items():
        print(f"{f'16-element {name} / CPU':48}{ratio(make, 300, rounds=41):8.2f}")
    print(f"{'transformer training step / CPU':48}{ratio(training_step, 3):8.2f}")
    print(f"{'starting the device / import torch':48}{start_ratio():8.2f}")
    print(f"growth over 100,000 operators: {growth_kib()} KiB resident")


if __name__ == "__main__":
    main()
