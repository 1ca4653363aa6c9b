"""What wrote the files beside it. Run it with a release on the path, and that release's version as the argument.

Never edit the references or the model: the stored files depend on their source.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import npu_testkit as nt

HERE = Path(__file__).parent
X = torch.linspace(-2, 2, 8).view(2, 4)


class Settings:
    scale = 3


def plain(x):
    return (x * Settings.scale).relu()


def with_a_file(x):
    return x * float((HERE / "factor.txt").read_text(encoding="utf-8"))


def model(slope=1.0):
    layers = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ELU(slope))
    layers[0].weight.data = torch.linspace(-1, 1, 16).view(4, 4)
    return layers


def write(folder):
    for reference in (plain, with_a_file):
        nt.golden(folder / "goldens", mode="record")(reference)(X.clone().requires_grad_()).sum().backward()
    report = nt.compare_layers(model(2.0), X, reference=model())
    report.save_json(folder / "report.json")
    report.save_inputs(folder / "inputs.safetensors")
    if hasattr(nt, "record_layers"):
        nt.record_layers(model(), X, path=folder / "recording")


if __name__ == "__main__":
    write(HERE / sys.argv[1])
