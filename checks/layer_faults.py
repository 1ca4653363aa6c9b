"""Plant a fault of a few percent in one module of a real model, and see whether compare_layers names it.

Needs transformers, and downloads the weights of distilgpt2 and ResNet-18. Exits with 1 if a clean model reports
anything, or if fewer than 19 in 20 placements are named correctly in any configuration.
"""

from __future__ import annotations

import argparse
import random
import sys

import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

import npu_testkit as nt

TARGET = 19 / 20
TEXT = "A person porting a model sees a wrong loss, and needs to know the layer."


class BasicBlock(nn.Module):
    def __init__(self, channels_in, channels):
        super().__init__()
        stride = channels // channels_in
        self.conv1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        shortcut = [nn.Conv2d(channels_in, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else None

    def forward(self, x):
        result = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        result += x if self.downsample is None else self.downsample(x)
        return self.relu(result)


def resnet18():
    """Return the model in training mode with a batch of images. Its names are those of the published weights."""
    model = nn.Sequential()
    model.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    model.bn1, model.relu, model.maxpool = nn.BatchNorm2d(64), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for number, (channels_in, channels) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        blocks = nn.Sequential(BasicBlock(channels_in, channels), BasicBlock(channels, channels))
        model.add_module(f"layer{number}", blocks)
    model.avgpool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.train(), torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def distilgpt2():
    """Return the model in training mode, so with dropout, and a sentence."""
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(name).train(), tokens


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, forward_factor, backward_factor):
        ctx.factor = backward_factor
        return values * forward_factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


def plant(module, phase, factor):
    """Scale the module's main output, or only the gradient that enters it, on the device alone."""
    factors = (factor, 1.0) if phase == "forward" else (1.0, factor)

    def spoil(_module, _args, output):
        if isinstance(output, torch.Tensor):
            return output if output.is_cpu else Scale.apply(output, *factors)
        if isinstance(output, tuple):
            return (spoil(_module, _args, output[0]), *output[1:])
        key = next(iter(output))
        output[key] = spoil(_module, _args, output[key])
        return output

    return module.register_forward_hook(spoil)


def check(build, dtype, placements, seed):
    model, inputs = build()
    model, inputs = model.to(dtype), inputs.to(dtype) if inputs.is_floating_point() else inputs
    label = f"{build.__name__} {str(dtype).removeprefix('torch.')}"
    clean = nt.compare_layers(model, (inputs,))
    if not clean.passed:
        print(clean)
    names = list(dict.fromkeys(row.name for row in clean.rows))
    choices = random.Random(f"{seed} {label}")
    right = 0
    for _ in range(placements):
        name, phase = choices.choice(names), choices.choice(["forward", "backward"])
        factor = 1 + choices.choice([-1, 1]) * choices.uniform(0.02, 0.05)
        with plant(model.get_submodule(name), phase, factor):
            found = nt.compare_layers(model, (inputs,)).first_divergence
        if found is not None and (found.name, found.phase) == (name, phase):
            right += 1
        else:
            print(f"  planted {factor:.3f} in {name!r}, {phase}; found {found}")
    print(f"{label:<22} clean: {'passes' if clean.passed else 'FALSE ALARM'}   named: {right}/{placements}", flush=True)
    return clean.passed and right >= TARGET * placements


CONFIGURATIONS = {
    "distilgpt2-fp32": (distilgpt2, torch.float32),
    "distilgpt2-bf16": (distilgpt2, torch.bfloat16),
    "resnet18-fp32": (resnet18, torch.float32),
    "resnet18-fp16": (resnet18, torch.float16),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONFIGURATIONS, default=list(CONFIGURATIONS))
    parser.add_argument("--placements", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if nt.device().type == "cpu":
        sys.exit("The faults are planted off the CPU: choose another device.")
    torch.manual_seed(options.seed)
    results = [check(*CONFIGURATIONS[name], options.placements, options.seed) for name in options.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
