"""Record pretrained SmolLM2-135M in bf16 in one process, and find faults of 2% against that recording in another.

Needs transformers, and downloads the weights. The recording is made on the CPU with eager attention and the
comparison uses SDPA, so that the two sides round differently. Exits with 1 if the clean model reports anything, or if
fewer than 19 in 20 placements are named.
"""

from __future__ import annotations

import argparse
import random
import subprocess
import sys
import tempfile

import torch
import transformers
from planting import named_faults

import npu_testkit as nt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A person porting a model sees a wrong loss, and needs to know the layer."


def load(attention):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16, attn_implementation=attention
    )
    return model.train(), transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", metavar="FOLDER", help="only record")
    parser.add_argument("--reference", metavar="FOLDER", help="only compare, with this recording")
    parser.add_argument("--device", default="cpu", help="where to record")
    parser.add_argument("--placements", type=int, default=20)
    parser.add_argument("--together", type=int, default=1, choices=range(1, 6), help="faults in one run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.record:
        model, tokens = load("eager")
        nt.record_layers(model.to(options.device), tokens.to(options.device), path=options.record)
        return
    with tempfile.TemporaryDirectory() as folder:
        if not options.reference:
            subprocess.run([sys.executable, __file__, "--record", folder, "--device", options.device], check=True)
        choices, reference = random.Random(options.seed), options.reference or folder
        named = named_faults(
            "SmolLM2-135M", *load("sdpa"), options.placements, choices, together=options.together, reference=reference
        )
        sys.exit(0 if named else 1)


if __name__ == "__main__":
    main()
