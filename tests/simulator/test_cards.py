import copy
import gc
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from npu_testkit._sim import machine

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("three_cards")]


@pytest.mark.parametrize(
    ("size", "visible", "count"),
    [("", "", 1), (" 8", "", 8), ("8", "2, 5,7", 3), ("", "4,5", 2), ("", "3", 1), ("4", "1,9,2", 1)],
)
def test_how_many_are_visible(monkeypatch, size, visible, count):
    monkeypatch.setenv("NPU_TESTKIT_DEVICE_COUNT", size)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert machine.count_from_environment() == count


@pytest.mark.parametrize(
    ("size", "visible", "message"),
    [
        ("0", "", "DEVICE_COUNT is '0'; valid values are whole numbers from 1"),
        ("two", "", "DEVICE_COUNT is 'two'"),
        ("65", "", "DEVICE_COUNT is '65'"),
        ("2", "0;1", "VISIBLE_DEVICES is '0;1'"),
        ("2", "1,1", "VISIBLE_DEVICES is '1,1'"),
        ("2", "2,3", "No simulated card is visible"),
    ],
)
def test_bad_counts_are_named(monkeypatch, size, visible, message):
    monkeypatch.setenv("NPU_TESTKIT_DEVICE_COUNT", size)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    with pytest.raises((ValueError, nt.DeviceError), match=message):
        machine.count_from_environment()


WITHOUT_AN_INDEX = {
    "factory": lambda: torch.ones(2, device="npu"),
    "like": lambda: torch.ones_like(torch.ones(2), device="npu"),
    "to": lambda: torch.ones(2).to("npu"),
    "to with a dtype": lambda: torch.ones(2).to("npu", torch.half),
    "to from another card": lambda: torch.ones(2, device="npu:0").to("npu"),
    "method": lambda: torch.ones(2).npu(),
    "data": lambda: torch.tensor([1.0, 1.0], device="npu"),
    "as_tensor": lambda: torch.as_tensor(torch.ones(2), device="npu"),
    "sparse": lambda: torch.ones(2).to_sparse().to("npu").to_dense(),
    "module": lambda: nn.LayerNorm(2).to("npu").weight,
    "legacy": lambda: torch.npu.FloatTensor([1, 1]),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", WITHOUT_AN_INDEX)
def test_npu_without_an_index_is_the_current_card(name, inference):
    with torch.npu.device(2), torch.inference_mode(inference):
        tensor = WITHOUT_AN_INDEX[name]()
    assert (str(tensor.device), tensor.tolist(), torch.npu.current_device()) == ("npu:2", [1, 1], 0)


def test_the_current_card_belongs_to_a_thread_and_queries_leave_it():
    torch.npu.set_device("npu:1")
    torch.npu.synchronize(2), torch.npu.memory_allocated(2), torch.npu.get_rng_state(2), torch.npu.Stream(2)
    with torch.accelerator.device_index(2):
        assert torch.accelerator.current_device_index() == 2
    with ThreadPoolExecutor() as pool:
        assert (torch.npu.current_device(), pool.submit(torch.npu.current_device).result()) == (1, 0)
    assert (torch.accelerator.device_count(), torch.npu.can_device_access_peer(0, 1)) == (3, True)
    with pytest.raises(RuntimeError, match=r"invalid device npu:3: the simulator has 3 cards"):
        torch.npu.set_device(3)


def test_results_stay_on_their_operands_card(torch_npu):
    torch.npu.config.allow_internal_format = True
    x = torch.randn(16, 16, device="npu:1")
    blocked, file = torch_npu.npu_format_cast(x, 29), io.BytesIO()
    torch.save(x, file)
    results = [x + 1, x.half() * 2, x @ x, x.t()[1:], x.max(0)[1], x[torch.tensor([0])], x.to_sparse().to_dense()]
    results += [blocked, blocked + 1, copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.rand_like(x), x > 0]
    results += [torch.load(io.BytesIO(file.getvalue())), x.new_zeros(2), torch.add(x, x, out=x.new_empty(0))]
    results += [torch_npu.npu_rms_norm(x, x[0])[0], x.to(torch.complex64), x.new_empty(2, dtype=torch.bits8)]
    assert {str(result.device) for result in results} == {"npu:1"}


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.mm,
        torch.Tensor.mul_,
        lambda a, b: a.half() + b.half(),
        lambda a, b: a + b.sum(),
        lambda a, b: torch.cat([a, b]),
        lambda a, b: a[b.long()],
        lambda a, b: torch.neg(a, out=b),
    ],
)
def test_mixing_two_cards_raises(mix):
    with pytest.raises(RuntimeError, match=r"two devices, npu:1 and npu:0|same device as the indexed"):
        mix(torch.ones(2, 2, device="npu:1"), torch.ones(2, 2, device="npu:0"))


def test_gradients_cross_cards():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)

    def gradient(a, b):
        hidden = checkpoint(first.to(a), torch.ones(2, 4, device=a), use_reentrant=False).to(b)
        first.zero_grad()
        (second.to(b)(hidden) * hidden).sum().backward()
        return first.weight.grad.clone()

    expected, actual = gradient("cpu", "cpu"), gradient("npu:1", "npu:2")
    assert str(actual.device) == "npu:1"
    nt.assert_close(actual, expected)


def test_data_parallel_spreads_a_batch():
    model, batch = nn.Linear(4, 2), torch.randn(6, 4)
    expected = model(batch)
    wanted = torch.autograd.grad(expected.sum(), model.weight)
    actual = nn.DataParallel(model.npu())(batch.npu())
    nt.assert_close((actual, torch.autograd.grad(actual.sum(), model.weight)), (expected, wanted))


def test_each_card_counts_its_own_memory():
    gc.collect()
    before = [torch.npu.memory_allocated(card) for card in range(3)]
    tensor = torch.empty(1000, device="npu:2")
    assert [torch.npu.memory_allocated(card) - before[card] for card in range(3)] == [0, 0, 4096]
    del tensor
    assert torch.npu.memory_allocated(2) == before[2]


def test_each_card_has_its_own_random_stream():
    torch.manual_seed(1)
    first = torch.rand(4, device="npu:0").tolist()
    assert torch.rand(4, device="npu:1").tolist() == first
    with torch.npu.device(1):
        torch.npu.manual_seed(2)
        assert torch.npu.initial_seed() == 2
    assert (torch.npu.initial_seed(), len(torch.npu.get_rng_state_all())) == (1, 3)
    assert torch.rand(4, device="npu:2").tolist() == first != torch.rand(4, device="npu:1").tolist()


def test_each_card_has_its_own_streams():
    side = torch.npu.Stream(1)
    with torch.npu.stream(side):
        assert (torch.npu.current_device(), torch.npu.current_stream()) == (1, side)
        assert torch.npu.current_stream(0) == torch.npu.default_stream(0) != torch.npu.default_stream(1)
    assert (torch.npu.current_device(), torch.npu.current_stream(1)) == (0, torch.npu.default_stream(1))


def test_an_event_stays_with_its_first_card():
    event = torch.npu.current_stream(1).record_event()
    torch.npu.current_stream(0).wait_event(event)
    with pytest.raises(RuntimeError, match="event of npu:1 cannot be recorded on a stream of npu:0"):
        event.record()
