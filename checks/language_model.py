"""Run a real Hugging Face model on the simulator: generate text, then take an autocast training step."""

import copy
import os

os.environ["NPU_TESTKIT_DEVICE"] = "sim"

import torch

import npu_testkit as nt

MODEL = "distilbert/distilgpt2"


def main():
    nt.compat.install()  # before transformers, which then takes its torch_npu paths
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
    main()
