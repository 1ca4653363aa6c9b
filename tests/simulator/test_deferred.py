import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from npu_testkit._device.selection import backend

pytestmark = pytest.mark.simulator


def values():
    return torch.arange(4.0).npu()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_graph_takes_effect_only_when_replayed(mode):
    x, total, graph = values(), torch.zeros(4).npu(), torch.npu.NPUGraph()
    with mode(), torch.npu.graph(graph):
        assert torch.npu.is_current_stream_capturing()
        y = (x * 2).view(2, 2).t() + torch.ones(2, device="npu")
        total[1:] += x[1:]
    assert (total.tolist(), bool(y.isnan().all()), torch.npu.is_current_stream_capturing()) == ([0] * 4, True, False)
    graph.replay()
    x.fill_(1)
    graph.replay()
    assert (y.tolist(), total.tolist()) == ([[3, 3], [3, 3]], [0, 2, 3, 4])


def test_a_graph_keeps_addresses_and_the_values_of_scalars():
    x, scale, graph = values(), torch.tensor(2.0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x * scale
        noise = torch.rand(4, device="npu")
    x.data = torch.ones(4).npu()
    scale.fill_(5)
    graph.replay()
    first = noise.tolist()
    graph.replay()
    assert y.tolist() == [0, 2, 4, 6]
    assert noise.tolist() != first


def test_a_whole_training_step_replays():
    eager = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)).npu()
    captured, x, graph = copy.deepcopy(eager), torch.randn(6, 4).npu(), torch.npu.NPUGraph()

    def step(model):
        model.zero_grad()
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    with torch.npu.graph(graph):
        step(captured)
    for _ in range(3):
        x.normal_()
        graph.replay()
        step(eager)
    nt.assert_close(captured.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_replays_draw_what_eager_calls_would(torch_npu):
    x, graph = torch.ones(2, 32).npu().requires_grad_(), torch.npu.NPUGraph()

    def step():
        scaled = torch_npu.npu_rms_norm(x.detach(), x.detach()[0])[0]
        y = checkpoint(lambda t: nn.functional.dropout(nn.functional.dropout(t)), x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), x), torch.rand_like(scaled) + scaled

    torch.manual_seed(0)
    expected = [step(), step()]
    torch.manual_seed(0)
    with torch.npu.graph(graph):
        captured = step()
    for results in expected:
        graph.replay()
        nt.assert_close(captured, results, rtol=0, atol=0)


def test_pinned_buffers_are_copied_at_each_replay():
    source, target, graph = torch.ones(2, pin_memory=True), torch.zeros(2, pin_memory=True), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        target.copy_(source.to("npu", non_blocking=True) + 1, non_blocking=True)
    assert target.tolist() == [0, 0]
    source.fill_(4)
    graph.replay()
    assert target.tolist() == [5, 5]


WAITS = {
    "item": lambda x: x[0].item(),
    "cpu": lambda x: x.cpu(),
    "to the device": lambda x: torch.tensor([1.0], device="npu"),
    "to pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "nonzero": torch.nonzero,
    "mask": lambda x: x[x > 1],
    "equal": lambda x: torch.equal(x, x),
    "device": lambda x: torch.npu.synchronize(),
    "accelerator": lambda x: torch.accelerator.synchronize(),
    "stream": lambda x: torch.npu.current_stream().synchronize(),
    "event": lambda x: torch.npu.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_the_host_may_not_wait_during_a_capture(name):
    x, graph = values(), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="not allowed while an NPU graph is captured"), torch.npu.graph(graph):
        WAITS[name](x.add_(1))
    assert (x.tolist(), torch.npu.current_stream()) == ([0, 1, 2, 3], torch.npu.default_stream())


def test_a_misused_graph_says_how():
    graph = torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with pytest.raises(RuntimeError, match="before capture_begin"):
        graph.capture_end()
    with (
        torch.npu.graph(graph, pool=(pool := torch.npu.graph_pool_handle())),
        pytest.raises(RuntimeError, match="cannot be nested"),
    ):
        torch.npu.NPUGraph().capture_begin()
    with pytest.raises(RuntimeError, match="already owns"), torch.npu.graph(graph):
        pass
    assert (graph.pool(), torch.npu.current_stream()) == (pool, torch.npu.default_stream())


@pytest.mark.parametrize("name", WAITS)
def test_a_non_blocking_copy_arrives_when_the_host_waits(name):
    x = values()
    with backend().delayed_host_copies():
        moved = x.to("cpu", non_blocking=True)
        counts = torch.zeros(4, dtype=torch.int64, pin_memory=True).copy_(x.long(), non_blocking=True)
        x.add_(1)
        assert moved.isnan().all()
        assert (counts != torch.arange(4)).all()
        WAITS[name](x)
        assert moved.tolist() == counts.tolist() == [0, 1, 2, 3]


def test_an_event_waits_only_for_earlier_copies():
    x = values()
    with backend().delayed_host_copies():
        early = x.to("cpu", non_blocking=True)
        event = torch.npu.current_stream().record_event()
        late = x.to("cpu", non_blocking=True)
        event.synchronize()
        assert (early.tolist(), bool(late.isnan().all())) == ([0, 1, 2, 3], True)
    assert late.tolist() == x.to("cpu", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_the_card_itself_reads_a_copy_in_order():
    with backend().delayed_host_copies():
        assert values().to("cpu", non_blocking=True).to("npu", non_blocking=True).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: torch.empty(3, **options),
        lambda **options: torch.empty_strided((3,), (1,), **options),
        lambda **options: torch.zeros(3, dtype=torch.int32, device="cpu", **options),
        lambda **options: torch.full((3,), 2.0, **options),
        lambda **options: torch.tensor([1, 2, 3], **options),
        lambda **options: torch.arange(3, **options),
        lambda **options: torch.randn(3, **options),
        lambda **options: torch.randperm(3, **options),
        lambda **options: torch.ones_like(torch.ones(3), **options),
        lambda **options: torch.empty_like(torch.ones(3).npu(), device="cpu", **options),
        lambda **options: torch.ones(1).new_zeros(3, **options),
    ],
)
def test_factories_pin_memory(make):
    pinned = make(pin_memory=True)
    assert (pinned.is_cpu, pinned.shape, pinned[1:].is_pinned(), make().is_pinned()) == (True, (3,), True, False)


def test_device_memory_cannot_be_pinned():
    with pytest.raises(RuntimeError, match="Only dense CPU tensors can be pinned"):
        torch.empty(3, device="npu", pin_memory=True)
