"""Time and peak memory of compare_layers, beside one CPU training step plus one device step, at 12 and 120 layers.

Each of the three is measured in a process of its own, and "steps" is the sum of the two steps. Time is CPU time,
the best of at least two runs and two seconds. Memory is the growth of the peak resident size from before the model is
built to the end of the first run. So it is meaningful where the device's memory is the host's: on the simulator, under
Linux.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import npu_testkit as nt

DEPTHS = (12, 120)


def transformer(depth):
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*layers), torch.randn(4, 64, 256)


def convolutions(depth):
    layers = [nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True)) for _ in range(depth)]
    return nn.Sequential(*layers), torch.randn(4, 64, 32, 32)


def small_layers(depth):
    layers = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*layers), torch.randn(64, 256)


MODELS = {build.__name__: build for build in (transformer, convolutions, small_layers)}


def training_step(model, x, device):
    """Return the work of a forward and a backward pass. There is no optimizer, which would flatter the ratios."""
    model, x = model.to(device), x.to(device)

    def run():
        model.zero_grad()
        output = model(x)
        output.backward(torch.randn_like(output))

    return run


def layer_comparison(model, x):
    return lambda: nt.compare_layers(model, (x,)).assert_passed()


def resident_bytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def measure(model, depth, work):
    device = "cpu" if work == "cpu" else nt.device()
    prepare = layer_comparison if work == "compare" else functools.partial(training_step, device=device)
    torch.manual_seed(0)
    prepare(*MODELS[model](1))()  # loads what is loaded once
    before = resident_bytes("VmRSS")
    run = prepare(*MODELS[model](int(depth)))
    seconds, peaks = [], []
    while len(seconds) < 2 or sum(seconds) < 2:
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
        peaks.append((resident_bytes("VmHWM") - before) / 2**20)
    return [min(seconds), peaks[0]]


def in_new_process(*arguments):
    command = [sys.executable, sys.argv[0], "--measure", *map(str, arguments)]
    done = subprocess.run(command, env={"OMP_NUM_THREADS": "1", **os.environ}, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else sys.exit(done.stderr)


def parse_options(description, measure):
    """In a process from `in_new_process`, take the one measurement and exit."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--depths", nargs="+", type=int, default=DEPTHS)
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(measure(*options.measure))
        sys.exit()
    return options


def main():
    options = parse_options(__doc__, measure)
    print(f"device: {nt.device()}")
    print("model          layers  steps s   ours s  ratio  steps MiB  ours MiB  ratio  to larger step")
    for model in options.only:
        for depth in options.depths:
            cpu, cpu_memory = in_new_process(model, depth, "cpu")
            device, device_memory = in_new_process(model, depth, "device")
            steps, steps_memory = cpu + device, cpu_memory + device_memory
            ours, our_memory = in_new_process(model, depth, "compare")
            times = f"{steps:>9.3f}{ours:>9.3f}{ours / steps:>7.1f}"
            memory = f"{steps_memory:>11.0f}{our_memory:>10.0f}{our_memory / steps_memory:>7.1f}"
            print(
                f"{model:<14}{depth:>7}{times}{memory}{our_memory / max(cpu_memory, device_memory):>16.1f}", flush=True
            )


if __name__ == "__main__":
    main()
