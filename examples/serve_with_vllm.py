"""Generate with vllm-ascend on the device, and hold each token to transformers on the CPU. See docs/streams.md.

python -m npu_testkit examples/serve_with_vllm.py MODEL [--graphs] [--cards 2]
MODEL is a folder or a downloaded model, or a kind of architecture such as qwen3_moe, made tiny with random weights.
"""

import argparse
import os
import sys
import tempfile
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
import torch_npu
import transformers

# Step 1: vLLM's cache of compiled graphs fails with torch 2.13.
os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"


class NoTorchvision:
    """Step 2: vLLM imports torchvision even for text, and PyPI's does not load beside a torch for the CPU."""

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "torchvision" else None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


# transformers keeps these answers.
transformers.utils.is_torchvision_available(), transformers.utils.is_torchvision_v2_available()
sys.meta_path.append(NoTorchvision())

from vllm import LLM, SamplingParams  # noqa: E402
from vllm_ascend.utils import AscendDeviceType, enable_custom_op, get_ascend_device_type  # noqa: E402

# Step 3: this finds that vllm-ascend's C++ operators cannot load. Inside a trace, that would be an error.
has_own_kernels = enable_custom_op()


def choose_experts(x, *, renorm, bias_opt, routed_scaling_factor, **options):
    weights, experts, shares = torch_npu.npu_moe_gating_top_k(x, bias=bias_opt, **options)
    weights = weights / weights.sum(-1, keepdim=True) if renorm else weights
    return weights * routed_scaling_factor, experts, shares


# Built for the 950, it needs no more. For other chips, Gemma and a mixture of experts call three of those operators.
if not has_own_kernels and get_ascend_device_type() != AscendDeviceType.A5:
    torch.ops._C_ascend.npu_gemma_rms_norm = torch.ops.npu.npu_gemma_rms_norm
    torch.ops._C_ascend.moe_gating_top_k = choose_experts
    torch.ops._C_ascend.npu_moe_init_routing_custom = torch_npu.npu_moe_init_routing_v2

TINY = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "shared_expert_intermediate_size"), 256),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "moe_intermediate_size"), 128),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
    "initializer_range": 0.06,
}
TEXTS = "The capital of France is", "def fibonacci(n):"


def tiny(kind, folder):
    known = transformers.AutoConfig.for_model(kind).to_dict()
    if "kv_lora_rank" in known:  # latent attention has sizes of its own
        known.pop("head_dim", None)
    config = transformers.AutoConfig.for_model(kind, **{name: size for name, size in TINY.items() if name in known})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder, [[11, 42, 7, 99], [5, 200, 31, 8, 64, 77, 3]]


def generate(model, prompts, options):
    llm = LLM(
        model,
        enforce_eager=not options.graphs,
        tensor_parallel_size=options.cards,
        skip_tokenizer_init=True,
        additional_config={"enable_cpu_binding": False},
        # Without these, vLLM fills the card with its cache, and profiles a batch of thousands of tokens.
        num_gpu_blocks_override=16,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=len(prompts),
    )
    greedy = SamplingParams(temperature=0, max_tokens=options.tokens, logprobs=1, ignore_eos=True)
    return [each.outputs[0] for each in llm.generate([{"prompt_token_ids": each} for each in prompts], greedy)]


@torch.no_grad()
def agrees(model, prompt, answer):
    """Each log-probability may be off by three times as much as transformers' own are in bf16."""
    tokens = torch.tensor(answer.token_ids)
    sequence, given = torch.tensor([[*prompt, *tokens[:-1]]]), len(prompt) - 1
    load = transformers.AutoModelForCausalLM.from_pretrained
    exact, rounded = (
        load(model, dtype=dtype)(sequence).logits[0, given:].float().log_softmax(-1)
        for dtype in (torch.float32, torch.bfloat16)
    )
    reported = torch.tensor(
        [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
    )
    best = exact.topk(5).indices
    rounding = (rounded - exact).gather(1, best).abs().max()
    gap = max((each - reported).abs().max() for each in (exact.amax(1), exact.gather(1, tokens[:, None])[:, 0]))
    same = int((best[:, 0] == tokens).sum())
    print(f"{same} of {len(tokens)} tokens are the CPU's. Log-probabilities: {gap:.3f} off; bf16 gives {rounding:.3f}")
    return gap <= 3 * rounding


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--graphs", action="store_true")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.model in transformers.CONFIG_MAPPING:
            model, prompts = tiny(options.model, folder)
        else:
            model, prompts = options.model, transformers.AutoTokenizer.from_pretrained(options.model)(TEXTS).input_ids
        answers = generate(model, prompts, options)
        return not all([agrees(model, *pair) for pair in zip(prompts, answers, strict=True)])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
