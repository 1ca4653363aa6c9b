import pytest
import torch

import npu_testkit as nt
from tests.simulator.test_graphs import WAITS, values

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize("name", WAITS)
def test_a_copy_arrives_when_the_host_waits(name):
    x, counts = values(), torch.zeros(4, dtype=torch.int64, pin_memory=True)
    unwatched = counts.numpy()
    moved = x.to("cpu", non_blocking=True)
    counts.copy_(x.long(), non_blocking=True)
    assert (moved.shape, moved[1:].is_pinned(), bool((unwatched != range(4)).all())) == ((4,), True, True)
    WAITS[name](x)
    assert moved.tolist() == counts.tolist() == [0, 1, 2, 3] and type(moved) is type(counts) is torch.Tensor


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.sum, repr, lambda t: t[1:][0].item()])
def test_a_copy_that_is_read_too_early_raises(read):
    moved = values().to("cpu", non_blocking=True)
    with pytest.raises(RuntimeError, match=r"(?s)written by _to_copy.*copies.py:\d+.*the host.*Call synchronize"):
        read(moved)


def test_an_event_waits_only_for_earlier_copies():
    x, halves = values(), torch.zeros(2, 4, pin_memory=True)
    halves[0].copy_(x, non_blocking=True)
    event = torch.npu.current_stream().record_event()
    halves[1].copy_(x, non_blocking=True)
    event.synchronize()
    assert halves[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="pinned memory"):
        halves.sum()


def test_the_card_reads_a_copy_in_order_only_on_the_same_stream():
    assert values().to("cpu", non_blocking=True).to("npu", non_blocking=True).tolist() == [0, 1, 2, 3]
    offloaded = values().to("cpu", non_blocking=True)
    with pytest.raises(RuntimeError, match="wait_stream"), torch.npu.Stream():
        offloaded.to("npu", non_blocking=True)


def test_a_source_may_be_read_or_given_the_same_values_but_no_others():
    source = torch.ones(4, pin_memory=True)
    source[:2].to("npu", non_blocking=True)
    assert source.fill_(1).sum() == 4
    source[2:] = 7
    with pytest.raises(RuntimeError, match=r"(?s)read by _to_copy.*written by add_ on the host"):
        source.add_(1)


def test_a_source_that_is_refilled_through_numpy_raises_at_the_wait():
    source = torch.ones(4, pin_memory=True)
    array = source.numpy()
    moved = source.to("npu", non_blocking=True)
    array[0] = 2
    with pytest.raises(RuntimeError, match="written by the host after that"):
        moved.cpu()


def test_an_allowed_early_read_gives_the_values():
    with nt.allow("races"), pytest.warns(nt.WeakCheckWarning, match="allowed: races"):
        assert values().to("cpu", non_blocking=True).tolist() == [0, 1, 2, 3]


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
