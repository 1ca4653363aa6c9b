"""Time and peak memory of compare_layers, beside one CPU training step plus one device step, at 12 and 120 layers.

Each figure comes from a process of its own. Time is CPU time, the best of three. Memory is the growth of the peak
resident size from before the model is built, so it is meaningful where the device's memory is the host's: on the
simulator, under Linux.
"""

from __future__ import annotations

import argparse
import copy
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


def two_steps(model, x):
    """Return the work of a forward and a backward pass on each side. There is no optimizer, which favours the peer."""
    sides = [(model, x), (copy.deepcopy(model).to(nt.device()), x.to(nt.device()))]

    def run():
        for module, inputs in sides:
            module.zero_grad()
            output = module(inputs)
            output.backward(torch.randn_like(output))

    return run


def layer_comparison(model, x):
    return lambda: nt.compare_layers(model, (x,)).assert_passed()


def resident_bytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def measure(model, depth, work, quantity):
    prepare = {"steps": two_steps, "compare": layer_comparison}[work]
    torch.manual_seed(0)
    prepare(*MODELS[model](1))()  # loads what is loaded once
    before = resident_bytes("VmRSS")
    run = prepare(*MODELS[model](int(depth)))
    seconds = []
    for _ in range(3 if quantity == "time" else 1):
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
    return min(seconds) if quantity == "time" else (resident_bytes("VmHWM") - before) / 2**20


def in_new_process(*arguments):
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--depths", nargs="+", type=int, default=DEPTHS)
    parser.add_argument("--measure", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(measure(*options.measure))
        return
    print(f"device: {nt.device()}; targets: time at most 5x, memory at most 3x")
    print("model          layers  steps s   ours s  ratio  steps MiB  ours MiB  ratio")
    for model in options.only:
        for depth in options.depths:
            steps, ours, steps_memory, our_memory = (
                in_new_process(model, depth, work, quantity)
                for quantity in ("time", "memory")
                for work in ("steps", "compare")
            )
            times = f"{steps:>9.3f}{ours:>9.3f}{ours / steps:>7.1f}"
            memory = f"{steps_memory:>11.0f}{our_memory:>10.0f}{our_memory / steps_memory:>7.1f}"
            print(f"{model:<14}{depth:>7}{times}{memory}", flush=True)


if __name__ == "__main__":
    main()
