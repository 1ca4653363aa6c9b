import contextlib
import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from npu_testkit._sim.ordering import timelines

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
    held, x.data = x.data, torch.ones(4).npu()
    scale.fill_(5)
    graph.replay()
    first = noise.tolist()
    graph.replay()
    assert y.tolist() == [0, 2, 4, 6]
    assert noise.tolist() != first
    del held
    with pytest.raises(RuntimeError, match=r"touches freed memory. mul, captured at .*test_graphs.py:\d+"):
        graph.replay()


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
    with pytest.raises(RuntimeError, match="copy_ in a replay"):
        target.tolist()
    torch.npu.synchronize()
    assert target.tolist() == [5, 5]


WAITS = {
    "item": lambda x: x[0].item(),
    "cpu": lambda x: x.cpu(),
    "to the device": lambda x: torch.tensor([1.0], device="npu"),
    "to pageable memory": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "from pageable memory": lambda x: x.copy_(torch.empty(4).copy_(torch.arange(1, 5)), non_blocking=True),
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


def test_a_capture_keeps_its_seed():
    torch.manual_seed(1)
    with pytest.raises(RuntimeError, match="another seed"), torch.npu.graph(torch.npu.NPUGraph()):
        torch.npu.manual_seed(1)
        torch.npu.manual_seed(2)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot resize a storage")
def test_a_resized_storage_counts_as_freed():
    x, graph = values(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x.add_(1)
    x.untyped_storage().resize_(0).resize_(16)
    with pytest.raises(RuntimeError, match="freed or moved"):
        graph.replay()


def test_a_replay_computes_a_stand_ins_gradient_from_its_own_inputs(torch_npu):
    x, weight, graph = torch.randn(2, 8).npu().requires_grad_(), torch.randn(8).npu(), torch.npu.NPUGraph()

    def gradient():
        return torch.autograd.grad(torch_npu.npu_rms_norm(x, weight)[0].sum(), x)[0]

    with torch.npu.graph(graph):
        captured = gradient()
    x.detach().normal_()
    graph.replay()
    nt.assert_close(captured, gradient(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("forks", "joins", "cause"),
    [(True, True, None), (True, False, "had not joined it again"), (False, True, "whose work was not captured")],
)
def test_a_second_stream_must_fork_and_join(forks, joins, cause):
    x, side, graph = values(), torch.npu.Stream(), torch.npu.NPUGraph()
    with pytest.raises(RuntimeError, match=cause) if cause else contextlib.nullcontext(), torch.npu.graph(graph):
        main = torch.npu.current_stream()
        if forks:
            side.wait_stream(main)
        with side:
            assert torch.npu.is_current_stream_capturing() == forks
            doubled = x * 2
        if joins:
            main.wait_stream(side)
    if not cause:
        x.fill_(3)
        graph.replay()
        assert doubled.tolist() == [6] * 4


def test_a_race_inside_a_capture_raises_there():
    x, side = values(), torch.npu.Stream()
    with pytest.raises(RuntimeError, match="A race on a tensor"), torch.npu.graph(torch.npu.NPUGraph()):
        side.wait_stream(torch.npu.current_stream())
        doubled = x * 2
        with side:
            doubled.add_(1)


class Scaler:
    """A graph that multiplies by a number which only an update can change."""

    def __init__(self, *, waits=True):
        self.x, self.out, self.graph = values(), torch.zeros(4).npu(), torch.npu.NPUGraph()
        self.event, self.side = torch.npu.ExternalEvent(), torch.npu.Stream()
        with torch.npu.graph(self.graph):
            stream = torch.npu.current_stream()
            if waits:
                self.event.wait(stream)
                self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            torch.mul(self.x, 1, out=self.out)
            self.handle = torch.npu.graph_task_group_end(stream)

    def update(self, factor, operator=torch.mul):
        with self.side:
            torch.npu.graph_task_update_begin(self.side, self.handle)
            operator(self.x, factor, out=self.out)
            torch.npu.graph_task_update_end(self.side)
            self.event.record()


def test_later_work_queues_behind_a_replay_that_waits_for_its_update():
    scaler, other = Scaler(), torch.npu.Stream()
    for factor in (2, 3):
        scaler.graph.replay()
        later = scaler.out + 1
        other.wait_stream(main := torch.npu.current_stream())
        with other:
            last = later * 2
        assert not (main.query() or other.query() or main.record_event().query())
        scaler.update(factor)
        torch.npu.synchronize()
        assert last.tolist() == [2 * (factor * n + 1) for n in range(4)]


def test_another_thread_may_bring_the_update():
    scaler = Scaler()
    scaler.graph.replay()
    threading.Timer(0.05, scaler.update, [2]).start()
    assert scaler.out.tolist() == [0, 2, 4, 6]


def test_what_would_hang_a_card_raises(monkeypatch):
    monkeypatch.setattr(timelines, "_SECONDS_FOR_OTHER_THREADS", 0)
    scaler = Scaler()
    scaler.update(2)
    scaler.graph.replay()
    scaler.graph.replay()
    with pytest.raises(RuntimeError, match=r"would hang a card.*ExternalEvent from .*test_graphs.py:\d+"):
        scaler.out.cpu()
    with pytest.raises(RuntimeError, match="cannot serve several waits"):
        scaler.event.wait(scaler.side), scaler.event.wait(scaler.side)
    with pytest.raises(RuntimeError, match="would hang a card"):
        torch.npu.synchronize()


@pytest.mark.parametrize("waits", [True, False])
def test_an_update_may_not_overtake_a_replay(waits):
    scaler = Scaler(waits=waits)
    if waits:
        scaler.update(2)
    scaler.graph.replay()
    with pytest.raises(RuntimeError, match="A race on a task group"):
        scaler.update(3)


def test_a_misused_task_group_says_how():
    scaler, stream = Scaler(), torch.npu.current_stream()
    with pytest.raises(RuntimeError, match=r"operators of its task group, \['mul'\], but has \['add'\]"):
        scaler.update(2, torch.add)
    with pytest.raises(RuntimeError, match="needs a stream that is being captured"):
        torch.npu.graph_task_group_begin(stream)
    with pytest.raises(RuntimeError, match="before graph_task_update_begin"):
        torch.npu.graph_task_update_end(stream)
    with pytest.raises(RuntimeError, match="ended inside a task group"), torch.npu.graph(torch.npu.NPUGraph()):
        torch.npu.graph_task_group_begin(torch.npu.current_stream())
    with pytest.raises(RuntimeError, match="replayed during a capture"), torch.npu.graph(torch.npu.NPUGraph()):
        scaler.graph.replay()


def test_update_gives_captured_attention_other_lengths(torch_npu):
    query, key = torch.randn(1, 1, 1, 16).half().npu(), torch.randn(1, 1, 8, 16).half().npu()

    def attend(length):
        options = {"input_layout": "BNSD", "actual_seq_lengths_kv": [length]}
        return torch_npu.npu_fused_infer_attention_score(query, key, key, **options)[0]

    with torch.npu.graph(graph := torch.npu.NPUGraph(), auto_dispatch_capture=True):
        result = attend(2)
    for length in (5, 8):
        graph.replay()
        graph.update([{"actual_seq_lengths_kv": [length]}])
        nt.assert_close(result, attend(length), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="1 operators to update, but cpu_update_input has 2"):
        graph.update([{}, {}])


def test_graphs_that_share_a_pool_share_their_temporaries():
    x, first, second, side = values(), torch.npu.NPUGraph(), torch.npu.NPUGraph(), torch.npu.Stream()
    with torch.npu.graph(first):
        early = x * 2 + 1
    with torch.npu.graph(second, pool=first.pool()):
        late = x * 3 + 1
    first.replay()
    second.replay()
    assert (early.tolist(), late.tolist()) == ([1, 3, 5, 7], [1, 4, 7, 10])
    first.replay()
    assert late.isnan().all()
    first.replay()
    with pytest.raises(RuntimeError, match="A race on the memory pool"), side:
        second.replay()
