"""Run Hugging Face models on the simulator. A warning of a refusal or a fall-back is an error: all run on cards.

Six architectures with small random weights each take a training step and generate. Then a pretrained model, which is
downloaded, must give the CPU's text and loss. Usage: python checks/language_model.py [--offline]
"""

import copy
import os
import sys
import warnings

os.environ["NPU_TESTKIT_DEVICE"] = "sim"

import torch

import npu_testkit as nt

MODEL = "distilbert/distilgpt2"
_SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_SIZE, "num_key_value_heads": 2, "vocab_size": 100}
_TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
ARCHITECTURES = {
    "LlamaForCausalLM": _DECODER,
    "MixtralForCausalLM": {**_DECODER, "num_local_experts": 4, "output_router_logits": True},
    "Qwen3MoeForCausalLM": {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "T5ForConditionalGeneration": {**_TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    "WhisperForConditionalGeneration": {
        **_TOKENS,
        "d_model": 24,
        "max_source_positions": 16,
        "begin_suppress_tokens": None,
        **{
            f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 64))
        },
    },
    "ViTForImageClassification": {**_SIZE, "image_size": 16, "patch_size": 4},
}


def batch_for(model, dtype):
    tokens = torch.randint(3, 100, (2, 8))
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16, dtype=dtype), "labels": torch.tensor([0, 1])}
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(2, 80, 32, dtype=dtype), "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


def train_and_generate(name, dtype):
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**ARCHITECTURES[name])).to(nt.device(), dtype).train()
    batch = {key: tensor.to(nt.device()) for key, tensor in batch_for(model, dtype).items()}
    optimizer, before = torch.optim.AdamW(model.parameters(), lr=1e-2), copy.deepcopy(model.state_dict())
    loss = model(**batch).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert loss.isfinite() and 0 < norm < torch.inf
    assert not all(torch.equal(tensor, before[key]) for key, tensor in model.state_dict().items())
    del batch["labels"]
    model.eval().config.output_router_logits = False
    ways = [{}, {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}, {"num_beams": 2}]
    for options in ways if model.can_generate() else []:
        assert len(model.generate(**batch, max_new_tokens=4, **options)) == 2
    print(f"{name} in {dtype}: trained one step{', and generated in three ways' * model.can_generate()}")


def run_pretrained():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, host = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    model = copy.deepcopy(host).to(nt.device())
    prompt = tokenizer("A test is only as good as", return_tensors="pt")
    options = {"max_new_tokens": 20, "pad_token_id": tokenizer.eos_token_id}
    expected = host.generate(**prompt, do_sample=False, **options)
    prompt = prompt.to(nt.device())
    tokens = model.generate(**prompt, do_sample=False, **options)
    nt.assert_close(tokens, expected)
    print("greedy, equal to the CPU's:", repr(tokenizer.decode(tokens[0])))
    print("sampled:", repr(tokenizer.decode(model.generate(**prompt, do_sample=True, **options)[0])))

    optimizer, scaler = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.npu.amp.GradScaler(init_scale=256)
    with torch.autocast("npu", torch.float16):
        output = model(tokens, labels=tokens)
    scaler.scale(output.loss).backward()
    scaler.step(optimizer)
    scaler.update()
    with torch.no_grad():
        before, after = host(expected, labels=expected).loss, model(tokens, labels=tokens).loss
    print(f"loss: {before:.4f} on the CPU, {output.loss:.4f} under autocast, {after:.4f} after one step")
    assert output.logits.dtype == torch.float16
    nt.assert_close(output.loss, before, rtol=0.02, atol=0)
    assert after < before


if __name__ == "__main__":
    nt.compat.install()  # before transformers, which then takes its torch_npu paths
    warnings.simplefilter("error", nt.PortabilityWarning)
    warnings.filterwarnings("once", r"aten::gelu\w* has a known defect")  # true of the 910B, and the call still runs
    torch.manual_seed(0)
    for architecture in ARCHITECTURES:
        for precision in (torch.float32, torch.bfloat16):
            train_and_generate(architecture, precision)
    if "--offline" not in sys.argv:
        run_pretrained()
