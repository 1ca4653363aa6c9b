"""Run compare_layers on stock models: clean over several seeds, and then with 2% faults planted in random modules.

Needs transformers, and downloads the weights of the pretrained models. Each module is judged on the reference's
inputs, so several faults are planted in one run. A fault counts if it is named with its phase, and any other
divergence counts against. Exits with 1 if a clean model reports anything, or if fewer than 19 in 20 are named.

    python checks/layer_faults.py [--only llama t5] [--dtypes bfloat16] [--seeds 5] [--placements 20] [--together 10]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import random
import sys
import time
import warnings

import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download
from planting import plant
from torch import nn

import npu_testkit as nt

TARGET = 19 / 20
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A person porting a model sees a wrong loss, and needs to know which layer is the first to go wrong."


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
    return model.train(), lambda: {"input": torch.randn(2, 3, 64, 64)}


def words(name):
    """Return a function that gives a sentence's tokens, from a random start."""
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return lambda: tokens.roll(-int(torch.randint(tokens.shape[1], ())), 1)


def with_labels(draw):
    return lambda: dict.fromkeys(("input_ids", "labels"), draw())


def random_tokens():
    return torch.randint(1000, (1, 32))


def pretrained_decoder(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name).train(), with_labels(words(name))


def fused_attention(module, query, key, value, mask, scaling, **options):
    """Causal attention that is ported to `npu_fusion_attention` on an Ascend device."""
    if query.device.type != "npu":
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, mask, scaling=scaling, **options)
    future = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).triu(1)
    fused = torch.ops.npu.npu_fusion_attention
    return fused(query, key, value, query.shape[1], "BNSD", atten_mask=future, scale=scaling)[0].transpose(1, 2), None


def ported_decoder(name):
    transformers.AttentionInterface.register("fused", fused_attention)
    model, draw = pretrained_decoder(name)
    model.set_attn_implementation("fused")
    return model, draw


def llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 12, "num_attention_heads": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)), with_labels(random_tokens)


def mixture_of_experts():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=1000, **sizes))
    return model, with_labels(random_tokens)


def t5():
    name = "google-t5/t5-small"
    return transformers.T5ForConditionalGeneration.from_pretrained(name).train(), with_labels(words(name))


def whisper():
    """The pretrained weights, with the encoder's window cut from 30 seconds to 1.3."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").train()
    table = model.model.encoder.embed_positions
    model.config.max_source_positions = table.num_embeddings = 64
    table.weight.data = table.weight.data[:64].clone()
    tokens = words("openai/whisper-tiny")
    return model, lambda: {"input_features": torch.randn(1, 80, 128) / 2, "labels": tokens()}


def vit():
    """The first six layers of the pretrained model, on images of 96 by 96 pixels."""
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224", num_hidden_layers=6)
    options = {"labels": torch.tensor([7]), "interpolate_pos_encoding": True}
    return model.train(), lambda: {"pixel_values": torch.rand(1, 3, 96, 96) * 2 - 1, **options}


MODELS = {
    "llama": llama,
    "smollm2": lambda: pretrained_decoder(SMOLLM2),
    "smollm2-npu": lambda: ported_decoder(SMOLLM2),
    "experts": mixture_of_experts,
    "t5": t5,
    "whisper": whisper,
    "vit": vit,
    "distilgpt2": lambda: pretrained_decoder("distilbert/distilgpt2"),
    "resnet18": resnet18,
}


def cast(inputs, dtype):
    return {key: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for key, x in inputs.items()}


def step_seconds(model, inputs, device):
    """Return the CPU time of a forward and a backward pass, with the model in place."""
    model = copy.deepcopy(model).to(device)
    inputs = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    start = time.process_time()
    output = model(**inputs)
    (output.sum() if torch.is_tensor(output) else output.loss).backward()
    return time.process_time() - start


def check(name, dtype, options):
    silent, seconds = 0, []
    for seed in range(options.seeds):
        torch.manual_seed(seed)
        model, draw = MODELS[name]()
        model, inputs = model.to(dtype), cast(draw(), dtype)
        start = time.process_time()
        clean = nt.compare_layers(model, (), inputs)
        seconds.append(time.process_time() - start)
        silent += clean.passed and not clean.weaknesses
        for text in (*(f"{each}: {each.detail}" for each in clean.divergences[:3]), *clean.weaknesses[:3]):
            print(f"  seed {seed}: {text}")
    ratio = sum(seconds) / len(seconds) / sum(step_seconds(model, inputs, side) for side in ("cpu", nt.device()))
    places = {(row.name, "forward") for row in clean.rows if row.output}
    places |= {(row.name, "backward") for row in clean.rows if row.input_gradient or row.parameter_gradients}
    choices = random.Random(f"{name} {dtype}")
    chosen, named = choices.sample(sorted(places), options.placements), 0
    for start in range(0, len(chosen), options.together):
        planted = set(chosen[start : start + options.together])
        with contextlib.ExitStack() as hooks:
            for module, phase in sorted(planted):
                hooks.enter_context(plant(model.get_submodule(module), phase, choices.choice([0.98, 1.02])))
            found = {(each.name, each.phase) for each in nt.compare_layers(model, (), inputs).divergences}
        named += len(planted & found) - len(found - planted)
        if planted != found:
            print(f"  missed {sorted(planted - found)}; also named {sorted(found - planted)}")
    print(
        f"{name:<12}{str(dtype).removeprefix('torch.'):<9} silent: {silent}/{options.seeds}   "
        f"named: {named}/{len(chosen)}   time: {ratio:.1f} times a CPU step plus a device step",
        flush=True,
    )
    return silent == options.seeds and named >= TARGET * len(chosen)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--placements", type=int, default=20)
    parser.add_argument("--together", type=int, default=10, help="how many faults one run has")
    options = parser.parse_args()
    if nt.device().type == "cpu":
        sys.exit("The faults are planted off the CPU: choose another device.")
    warnings.simplefilter("ignore", nt.WeakCheckWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = [check(name, getattr(torch, dtype), options) for name in options.only for dtype in options.dtypes]
    print(f"device: {nt.device()}; torch {torch.__version__}; transformers {transformers.__version__}")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
