"""A program written for CUDA. `test_children.py` runs it with nothing but the environment of a parent."""

import sys

assert "torch" not in sys.modules, "a child that does not use torch must not load it"
sys.modules.update(transformers=None, accelerate=None)  # transfer_to_npu would import them, which is slow

import torch  # noqa: E402

assert torch.ones(1).npu().is_npu, "importing torch is enough, as with the real torch_npu"

import pytest  # noqa: E402
from torch_npu.contrib import transfer_to_npu  # noqa: E402, F401

import npu_testkit as nt  # noqa: E402

assert torch.cuda.is_available()
torch.cuda.set_device("cuda:1")
model = torch.nn.Linear(2, 2).cuda()
x = torch.randn(3, 2, device="cuda", generator=torch.Generator("cuda"))
with torch.autocast("cuda"):
    y = model(x)
assert (y.device, y.dtype, y.is_cuda) == (torch.device("npu:1"), torch.float16, True)
assert x.to(0).device == torch.nn.LazyLinear(2).to("cuda:0").weight.device == torch.device("npu:0")
assert not x.cpu().is_cuda
assert isinstance(torch.default_generator, torch.Generator)
with torch.device("cuda"):
    assert torch.zeros(1).is_npu
assert torch.compile(lambda t: t.to("cuda") + torch.ones(2, device="cuda"))(torch.ones(2)).tolist() == [2, 2]
with pytest.raises((AssertionError, RuntimeError), match=r"(?i)cuda"):
    torch.asarray([1], device="cuda")  # a card does not redirect this one either

torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
assert torch.distributed.get_backend() == "hccl"
torch.nn.parallel.DistributedDataParallel(model, device_ids=[1])(x).sum().backward()
torch.distributed.destroy_process_group()

torch.cuda.set_device(0)
sides = set()


def noting_its_side(t):
    sides.add(t.device.type)
    return t * 2


nt.assert_parity(noting_its_side, (torch.randn(8),))
assert sides == {"cpu", "npu"}
with pytest.raises(nt.MismatchError):
    nt.assert_parity(lambda t: t * (3 if t.is_cuda else 2), (torch.randn(8),))
with pytest.raises(ValueError, match="CPU side"):
    nt.assert_parity(lambda t: t.cuda() * 2, (torch.randn(8),))
with pytest.raises(nt.MismatchError, match="on the CPU side too"):
    nt.assert_parity(lambda t: (t.cuda() * 2).to(t.device), (torch.randn(8),))
