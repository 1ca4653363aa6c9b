"""Record stock torch.nn models on one device, and compare another device with those recordings.

    python checks/gpu_recording.py record FOLDER     # on a machine with a GPU; writes about 35 MB
    python checks/gpu_recording.py compare FOLDER    # anywhere; NPU_TESTKIT_DEVICE chooses the device

Comparing exits with 1 if a clean model reports anything, or if fewer than 19 in 20 planted faults of 2% are named.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import sys
from pathlib import Path

import torch
from planting import named_faults
from torch import nn

import npu_testkit as nt


class LanguageModel(nn.Module):
    def __init__(self, width, depth, words):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        layer = {"nhead": 4, "dim_feedforward": 2 * width, "activation": "gelu", "batch_first": True}
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, **layer, norm_first=True) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)

    def forward(self, tokens):
        length, x = tokens.shape[1], self.embedding(tokens)
        mask = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits = self.head(self.norm(x))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()), logits


def values(*shape):
    """Return numbers from -1 to 1 that are the same on every machine, as those of `randn` are not."""
    return torch.randint(-(2**20), 2**20, shape) / 2**20


def filled(model, dtype):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        scale = 1 if "embedding" in name else (3 / parameter[0].numel()) ** 0.5 if parameter.dim() > 1 else 0.1
        parameter.data = scale * values(*parameter.shape) + (parameter.dim() == 1 and name.endswith("weight"))
    return model.to(dtype)


def language_model(dtype, width=128, depth=2, words=256, length=32):
    return filled(LanguageModel(width, depth, words), dtype), torch.randint(words, (2, length))


def convolutions():
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(True)) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2048, 10))
    return filled(model, torch.float32), values(4, 32, 16, 16)


MODELS = {
    "bf16": lambda: language_model(torch.bfloat16, width=256, depth=4, length=64),
    "fp16": lambda: language_model(torch.float16),
    "autocast": lambda: language_model(torch.float32),
    "tf32": lambda: language_model(torch.float32),
    "convolutions": convolutions,
    "tiny": lambda: language_model(torch.bfloat16, width=32, depth=1, words=16, length=8),
}


def precision(name, device):
    return torch.autocast(device.type, torch.bfloat16) if name == "autocast" else contextlib.nullcontext()


def record(name, folder, device):
    model, inputs = MODELS[name]()
    torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
    with precision(name, device):
        nt.record_layers(model.to(device), inputs.to(device), path=folder / name)


def compare(name, folder, placements):
    model, inputs = MODELS[name]()
    with precision(name, nt.device()):
        return named_faults(name, model, inputs, placements, random.Random(name), reference=folder / name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda", help="where to record")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--placements", type=int, default=20)
    options = parser.parse_args()
    if options.action == "record":
        for name in options.only:
            record(name, options.folder, options.device)
    else:
        results = [compare(name, options.folder, options.placements) for name in options.only]
        sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
