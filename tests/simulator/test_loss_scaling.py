"""What torch.npu.amp.GradScaler computes. tests/compat/calls.txt has what it refuses."""

import pytest
import torch
import torch.distributed as dist

import npu_testkit as nt

pytestmark = pytest.mark.simulator


def step(scaler, optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def test_a_fused_optimizer_s_fp16_gradients_are_unscaled(torch_npu):
    weight = torch.ones(2).half().npu().requires_grad_()
    step(torch.npu.amp.GradScaler(8.0), torch_npu.optim.NpuFusedSGD([weight], lr=0.25), weight.float().sum())
    assert weight.tolist() == [0.75, 0.75]


@pytest.mark.parametrize(("dynamic", "scale"), [(True, 16), (False, 8)])
def test_a_checkpoint_says_whether_the_scale_moves(dynamic, scale):
    scaler, weight = torch.npu.amp.GradScaler(dynamic=not dynamic), torch.ones(1).npu().requires_grad_()
    scaler.load_state_dict(torch.npu.amp.GradScaler(8.0, growth_interval=1, dynamic=dynamic).state_dict())
    step(scaler, torch.optim.SGD([weight], lr=0.25), weight.sum())
    assert (weight.item(), scaler.get_scale()) == (0.75, scale)


def test_a_saturating_chip_forgets_an_overflow_from_before_the_loss_was_scaled(use_chip):
    use_chip("910A")
    scaler, weight = torch.npu.amp.GradScaler(8.0), torch.ones(1).npu().requires_grad_()
    (weight.half() * 1000).square()
    assert scaler.get_npu_overflow_flag()
    step(scaler, torch.optim.SGD([weight], lr=0.25), weight.sum())
    assert (weight.item(), scaler.get_scale()) == (0.75, 8)


@pytest.fixture
def saturating_ranks(monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_CHIP", "310P")


@pytest.mark.usefixtures("saturating_ranks")
@nt.distributed_test(world_size=2)
def test_saturating_ranks_skip_a_step_together():
    scaler, weight = torch.npu.amp.GradScaler(256.0), torch.ones(1).npu().requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for factor in (1, 512 if dist.get_rank() == 0 else 1):
        step(scaler, optimizer, (weight.half() * factor).float().sum())
    assert (weight.item(), scaler.get_scale()) == (0.75, 128)
