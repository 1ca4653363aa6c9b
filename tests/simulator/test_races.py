import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import current_run
from npu_testkit._sim.ordering import timelines

pytestmark = pytest.mark.simulator


def made(*shape):
    """Return a tensor that the default stream has yet to write."""
    return torch.ones(*shape or [4]).npu() * 2


def racing(is_race=True, match="A race"):
    return pytest.raises(RuntimeError, match=match) if is_race else contextlib.nullcontext()


def test_the_error_names_both_places_and_the_missing_call():
    x = torch.ones(4).npu() + 1
    with pytest.raises(RuntimeError) as caught, torch.npu.Stream():
        x.sum()
    what, first, second, cure, advice = str(caught.value).splitlines()
    line = test_the_error_names_both_places_and_the_missing_call.__code__.co_firstlineno
    assert what == "A race on a tensor of shape [4] (float32):"
    assert first == f"  written by add on the default stream of npu:0, at {__file__}:{line + 1}"
    assert second.startswith("  read by sum on stream ") and second.endswith(f"{__file__}:{line + 3}")
    assert "wait_stream" in cure and 'allow("races")' in advice


def through_a_third(main, side):
    (third := torch.npu.Stream()).wait_stream(main)
    side.wait_stream(third)


ORDERS = {
    "stream": (True, lambda main, side: side.wait_stream(main)),
    "event": (True, lambda main, side: main.record_event().wait(side)),
    "torch.Event": (True, lambda main, side: (event := torch.Event()).record(main) or event.wait(side)),
    "a third stream": (True, through_a_third),
    "synchronize": (True, lambda main, side: torch.npu.synchronize()),
    "the host, for the stream": (True, lambda main, side: main.synchronize()),
    "a query": (True, lambda main, side: main.record_event().query()),
    "item": (True, lambda main, side: made().sum().item()),
    "a copy to the host": (True, lambda main, side: made().cpu()),
    "a copy to the card": (True, lambda main, side: torch.ones(4).npu()),
    "a copy into a host tensor": (True, lambda main, side: torch.ones(4).copy_(made())),
    "nonzero": (True, lambda main, side: made().nonzero()),
    "a copy that does not block": (False, lambda main, side: torch.ones(4, device="npu").to("cpu", non_blocking=True)),
    "a copy within the card": (
        False,
        lambda main, side: torch.empty(4, device="npu").copy_(torch.ones(4, device="npu")),
    ),
    "nothing": (False, lambda main, side: None),
    "the wrong way": (False, lambda main, side: main.wait_stream(side)),
    "an event never recorded": (False, lambda main, side: side.wait_event(torch.npu.Event())),
    "the host, for the other stream": (False, lambda main, side: side.synchronize()),
}
USES = {
    "read after write": (torch.Tensor.neg_, torch.neg),
    "write after read": (torch.neg, torch.Tensor.zero_),
    "a cast after write": (torch.Tensor.neg_, torch.Tensor.half),
    "write after a cast": (torch.Tensor.half, torch.Tensor.zero_),
    "read after a draw": (torch.Tensor.normal_, torch.neg),
    "write after a copy": (lambda x: torch.empty_like(x).copy_(x), torch.Tensor.neg_),
    "write after write": (torch.Tensor.zero_, lambda x: torch.ones(4, out=x)),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("use", USES)
def test_two_uses_race_unless_something_orders_them(use, order):
    x, (first, second), (is_ordered, between) = torch.ones(4).npu(), USES[use], ORDERS[order]
    first(x)
    between(torch.npu.current_stream(), side := torch.Stream("npu"))
    with racing(not is_ordered), side:
        second(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.zeros(4, device="npu"),
        lambda x: torch.rand(4, device="npu"),
        lambda x: x.topk(2).indices,
        lambda x: torch.layer_norm(x, (4,)),
        lambda x: torch.empty_like(x).copy_(x),
        lambda x: torch.conv1d(x[None], x[None, None]),
    ],
)
def test_every_kind_of_result_is_written_by_its_stream(make):
    result = make(torch.ones(4).npu())
    with racing(match="written by"), torch.npu.Stream():
        result.clone()


def test_an_event_covers_only_the_work_before_it():
    early, event, late = made(), torch.npu.current_stream().record_event(), made()
    with torch.npu.Stream():
        event.wait()
        early.sum(), torch.zeros_like(late), late.view(2, 2)
        with racing():
            late.sum()


@pytest.mark.parametrize(
    ("first", "second", "is_race"),
    [
        (lambda x, rows: x[:2].zero_(), lambda x, rows: x[2:].zero_(), False),
        (lambda x, rows: x[:, ::2].zero_(), lambda x, rows: x[:, 1::2].sum(), False),
        (lambda x, rows: x[:, 0].zero_(), lambda x, rows: x[3].sum(), True),
        (lambda x, rows: x.index_fill_(0, rows, 0), lambda x, rows: x[1].zero_(), False),
        (lambda x, rows: x.index_put_((rows,), rows.float()[0]), lambda x, rows: x.index_select(0, rows + 1), False),
        (lambda x, rows: x.index_put_((rows,), rows.float()[0]), lambda x, rows: x[rows - 2], True),
        (lambda x, rows: x.sum(), lambda x, rows: x.sum(), False),
    ],
)
def test_only_the_same_bytes_race(first, second, is_race):
    x, rows, side = torch.ones(4, 4).npu(), torch.tensor([0, 2]).npu(), torch.npu.Stream()
    with side:
        pass
    first(x, rows)
    with racing(is_race), side:
        second(x, rows)


def test_a_paged_cache_is_followed_by_block(torch_npu):
    cache, token = torch.zeros(2, 3, 4, 1, 8).half().npu(), torch.ones(1, 1, 8).half().npu()
    slots, side = torch.tensor([5], dtype=torch.int32).npu(), torch.npu.Stream()
    with side:
        torch_npu._npu_reshape_and_cache(token, token, *cache, slots)
    cache[:, ::2].zero_()
    with racing(match="written by _npu_reshape_and_cache"):
        cache[0, 1].sum()


def test_a_stand_in_is_no_wait_for_the_host(torch_npu):
    x, weight = torch.ones(2, 8).npu().requires_grad_(), torch.ones(8).npu()
    torch_npu.npu_rms_norm(x, weight)[0].sum().backward()
    with racing(match="read by npu_swiglu"), torch.npu.Stream():
        torch_npu.npu_swiglu(x.grad)


@pytest.mark.parametrize("cure", ["none", "record_stream", "wait", "keep"])
def test_a_block_that_another_stream_still_uses_may_not_be_reused(cure):
    x, main, side = made(), torch.npu.current_stream(), torch.npu.Stream()
    side.wait_stream(main)
    with side:
        x.sum()
    if cure == "record_stream":
        x.record_stream(side)
    if cure == "wait":
        main.wait_stream(side)
    if cure != "keep":
        del x
    with racing(cure == "none", r"(?s)was freed.*used by sum.*written by ones.*Call record_stream"):
        torch.ones(4, device="npu")


@pytest.mark.parametrize("keeps", [True, False])
def test_a_freed_block_matters_to_a_copy_only_if_its_target_is_kept(keeps):
    x = torch.ones(4).npu()
    with torch.npu.Stream():
        targets = [x.to("cpu", non_blocking=True)][:keeps]
    del x
    with racing(bool(targets), "was freed"):
        torch.ones(4, device="npu")


@pytest.mark.parametrize("frees", [True, False])
def test_an_empty_tensor_may_have_a_block_that_is_still_in_use(frees):
    x = torch.ones(4).npu()
    kept = [x + 1 + 1 if frees else x + 1, torch.empty(4, device="npu")]
    with racing(frees, "whose freed block it may have"), torch.npu.Stream():
        kept[1].zero_()


def test_backward_runs_behind_its_forward_pass():
    x, side = torch.ones(4).npu().requires_grad_(), torch.npu.Stream()
    with side:
        loss = x.exp().sum()
    loss.backward()
    with side:
        torch.ones(4, device="npu")
    assert x.grad.tolist() == pytest.approx([torch.e] * 4)


def test_each_thread_has_its_own_current_stream():
    with torch.npu.Stream(), ThreadPoolExecutor(1) as pool, racing(match="read by sum on the default stream"):
        pool.submit(torch.ones(4, device="npu").sum).result()


def test_a_copy_between_cards_waits_for_both(three_cards):
    assert (made().to("npu:1", non_blocking=True) + 1).to("npu:2").tolist() == [3] * 4


@pytest.mark.parametrize(("forks", "joins", "cause"), [(1, 1, None), (0, 1, "as an input"), (1, 0, "as a result")])
def test_a_checked_function_must_wait_for_its_caller_and_be_waited_for(forks, joins, cause):
    def doubled(x):
        main, side = torch.npu.current_stream(), torch.npu.Stream()
        forks and side.wait_stream(main)
        with side:
            result = x * 2
        joins and main.wait_stream(side)
        return result

    with pytest.raises((AssertionError, RuntimeError), match=cause) if cause else contextlib.nullcontext():
        nt.assert_parity(doubled, (torch.randn(8),), reference=lambda x: x * 2, probes="all")


def test_an_allowed_race_warns_and_is_listed(monkeypatch):
    monkeypatch.setattr(current_run, "findings", [])
    x = made()
    with nt.allow("races"), pytest.warns(nt.WeakCheckWarning, match="allowed: races"), torch.npu.Stream():
        assert x.sum().item() == 8
    assert [each.outcome for each in current_run.findings] == ['a race, which allow("races") accepts']


def test_one_stream_takes_the_fast_path_again_after_a_wait():
    with torch.npu.Stream():
        made()
    assert timelines.crowded
    torch.npu.synchronize()
    assert not timelines.crowded


@pytest.mark.parametrize("waits", ["not", "on this stream", "on another stream"])
def test_an_asynchronous_collective_needs_its_wait(waits):
    torch.distributed.init_process_group("hccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        work = torch.distributed.all_reduce(x := made(), async_op=True)
        with torch.npu.stream(torch.npu.Stream() if "another" in waits else None):
            waits == "not" or work.wait()
        with racing(waits != "on this stream", r"(?s)written by all_reduce.*test_races.py.*Call wait\(\)"):
            x.sum()
        torch.npu.synchronize()
    finally:
        torch.distributed.destroy_process_group()
