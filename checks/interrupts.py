"""Interrupt a training loop on the simulator at random moments. Every interrupt must arrive, as itself.

An abort ends this process with a signal. Usage: python checks/interrupts.py [COUNT]
"""

import collections
import os
import random
import signal
import sys
import time

os.environ["NPU_TESTKIT_DEVICE"] = "sim"

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt

PATIENCE_SECONDS = 5


class Timeout(BaseException):
    """What pytest-timeout's handler raises is no Exception either."""


def time_out(number, frame):
    raise Timeout


def make_step(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.1)).to(device)
    model[0].weight.register_hook(lambda gradient: gradient * 0.5)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 8, device=device)

    def step():
        optimizer.zero_grad()
        checkpoint(model, model(batch), use_reentrant=True).square().mean().backward()
        optimizer.step()

    return step


def interrupt(step, handler, expected):
    """Return what became of one interrupt."""
    signal.signal(signal.SIGALRM, handler)
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.01))
        while time.monotonic() < deadline:
            step()
    except expected:
        return "arrived"
    except Exception as error:
        return f"became {error!r}"[:200]
    return "was lost"


def main(count):
    step = make_step(nt.device())
    step()
    kinds = [(signal.default_int_handler, KeyboardInterrupt), (time_out, Timeout)]
    outcomes = collections.Counter()
    for index in range(count):
        outcomes[interrupt(step, *kinds[index % 2])] += 1
        torch.set_grad_enabled(True)  # as on the CPU, an interrupt can land inside torch's own context managers
    step()
    for outcome, times in outcomes.most_common():
        print(f"{times} of {count}: {outcome}")
    return int(outcomes["arrived"] != count)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 500))
