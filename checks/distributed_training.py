"""Train on two simulated ranks with torch's parallel wrappers and Hugging Face's Trainer, and compare with one rank.

Run it as `python checks/distributed_training.py`. It needs transformers and accelerate. The ranks are started by
torchrun and by mp.spawn, and get the simulator only by being children of this process.
"""

from __future__ import annotations

import copy
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, BATCH = 8, 8
TOLERANCE = 1e-4


def train_llama(folder: Path, mode: str) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    # One batch is the whole set, so every step sees the same rows however they are dealt out.
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (BATCH, 16))]
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}} if mode == "fsdp2" else {}
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        per_device_train_batch_size=BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=STEPS,
        learning_rate=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **sharding,
    )
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=rows)
    trainer.train()
    weight = next(model.parameters())
    assert weight.device == torch.device("npu", int(os.environ.get("RANK", 0)))
    assert (type(weight).__name__ == "DTensor") == (mode == "fsdp2")
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (mode == "ddp")
    if mode != "one":
        assert torch.distributed.get_backend() in ("hccl", "npu:hccl")
    if trainer.is_world_process_zero():
        (folder / mode).write_text(json.dumps([entry["loss"] for entry in trainer.state.log_history[:STEPS]]))
    if mode != "one":
        torch.distributed.destroy_process_group()


def shard_and_checkpoint(rank: int, folder: Path, port: int) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoints
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import init_device_mesh, parallel

    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    mesh = init_device_mesh("npu", (2,))
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    batch = torch.randn(8, 6)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    sharded = fully_shard(copy.deepcopy(whole).npu(), mesh=mesh)
    split = parallel.parallelize_module(copy.deepcopy(whole).npu(), mesh, plan)
    flat = FullyShardedDataParallel(copy.deepcopy(whole).npu(), device_id=rank)
    own = batch.chunk(2)[rank].npu()
    for model, inputs in ((whole, batch), (sharded, own), (flat, own), (split, batch.npu())):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(model(batch.to(inputs.device)).cpu(), whole(batch))
    sharded.reshard()

    checkpoints.save(sharded.state_dict(), checkpoint_id=folder / "checkpoint")
    restored = {name: torch.zeros_like(value) for name, value in split.state_dict().items()}
    checkpoints.load(restored, checkpoint_id=folder / "checkpoint")
    torch.testing.assert_close(
        {name: value.full_tensor().cpu() for name, value in restored.items()}, whole.state_dict()
    )
    dist.destroy_process_group()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main(parts: list[str]) -> int:
    os.environ.update(NPU_TESTKIT_DEVICE="sim", NPU_TESTKIT_DEVICE_COUNT="2", GLOO_SOCKET_IFNAME="lo")
    import npu_testkit as nt

    nt.compat.install()
    import torch

    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        if "torch" in parts:
            torch.multiprocessing.spawn(shard_and_checkpoint, (Path(name), free_port()), nprocs=2)
            print("FSDP, FSDP2, tensor parallelism and a resharded checkpoint match the CPU")
        if "llama" in parts:
            one_card = os.environ | {"NPU_TESTKIT_DEVICE_COUNT": "1"}
            subprocess.run([sys.executable, __file__, "train", name, "one"], env=one_card, check=True)
            expected = json.loads(Path(name, "one").read_text())
            assert expected[-1] < 0.9 * expected[0], f"the model did not learn: {expected}"
            for mode in ("ddp", "fsdp2"):
                options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
                torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
                subprocess.run([*torchrun, __file__, "train", name, mode], check=True)
                losses = json.loads(Path(name, mode).read_text())
                error = max(abs(loss / one - 1) for loss, one in zip(losses, expected, strict=True))
                print(f"{mode}: loss {losses[0]:.4f} to {losses[-1]:.4f}, at most {error:.1e} from one rank's")
                worst = max(worst, error)
    return int(not worst <= TOLERANCE)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train_llama(Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit(main(sys.argv[1:] or ["torch", "llama"]))
