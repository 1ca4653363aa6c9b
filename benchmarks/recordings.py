"""Time and peak memory of record_layers and of compare_layers with a recording, beside one training step.

Each is measured in a process of its own, as in layers.py. Recording is on the CPU, beside a CPU step. Comparing is on
the device, beside a device step. A step has no optimizer. In "same" the weights are the recorded ones, so most
values have the recording's bits. In "other" each weight is one step off, so none has, as on another machine.
"""

from __future__ import annotations

import tempfile
import time

import torch
from layers import MODELS, in_new_process, parse_options, resident_bytes, training_step

import npu_testkit as nt


def with_other_bits(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + torch.randint_like(parameter, -1, 2) * 2.0**-23)
    return model


def prepare(work, model, x, path):
    if work in ("cpu", "device"):
        return training_step(model, x, "cpu" if work == "cpu" else nt.device())
    if work == "record":
        return lambda: nt.record_layers(model, x, path=path)
    model, x = (with_other_bits(model) if work == "other" else model).to(nt.device()), x.to(nt.device())
    return lambda: nt.compare_layers(model, x, reference=path).assert_passed()


def measure(name, depth, work, folder):
    def prepared(depth):
        torch.manual_seed(0)
        return prepare(work, *MODELS[name](depth), f"{folder}/{depth}")

    prepared(1)()  # loads what is loaded once
    before = resident_bytes("VmRSS")
    run, seconds, peaks = prepared(int(depth)), [], []
    for _ in range(2):
        start = time.process_time()
        run()
        seconds.append(time.process_time() - start)
        peaks.append((resident_bytes("VmHWM") - before) / 2**20)
    return [min(seconds), peaks[0]]


def main():
    options = parse_options(__doc__, measure)
    print(f"device: {nt.device()}")
    print("model          layers  work     step s   ours s  ratio   step MiB  ours MiB  ratio")
    for name in options.only:
        for depth in options.depths:
            with tempfile.TemporaryDirectory() as folder:
                steps = {side: in_new_process(name, depth, side, folder) for side in ("cpu", "device")}
                for work, side in (("record", "cpu"), ("same", "device"), ("other", "device")):
                    (step, step_memory), (ours, memory) = steps[side], in_new_process(name, depth, work, folder)
                    times = f"{step:>9.3f}{ours:>9.3f}{ours / step:>7.1f}"
                    sizes = f"{step_memory:>11.0f}{memory:>10.0f}{memory / step_memory:>7.2f}"
                    print(f"{name:<14}{depth:>7}  {work:<6}{times}{sizes}", flush=True)


if __name__ == "__main__":
    main()
