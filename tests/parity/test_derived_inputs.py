"""Without a contract, probes make only inputs that a user might pass, and none of them harms the process."""

import ctypes
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_testkit as nt
from npu_testkit._device.selection import backend
from tests.allowed import accepted


def double(x):
    return x * 2


def failure(*args, **options):
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(*args, **options)
    return str(caught.value)


def arguments_seen(reference, *args):
    seen = []

    def kernel(*args):
        seen.append([arg.cpu() for arg in args])
        return reference(*args)

    nt.assert_parity(kernel, args, reference=reference, probes="sizes", skip_probes="sizes: large")
    return seen


def test_only_a_batch_is_empty_and_indices_stay_in_range():
    seen = arguments_seen(lambda table, ids: table[ids], torch.randn(40, 8), torch.tensor([39, 0, 20, 5]))
    assert all(table.numel() and (ids < len(table)).all() for table, ids in seen)
    assert {1, 17, 33} < {len(table) for table, _ in seen} and 0 in {len(ids) for _, ids in seen}


def test_offsets_stay_sorted_and_end_at_the_last_row():
    def by_segment(x, ends):
        return torch.cat([part.softmax(0) for part in x.tensor_split(ends[1:-1].tolist())])

    seen = arguments_seen(by_segment, torch.randn(40, 8), torch.tensor([0, 7, 30, 40]))
    assert all(ends[0] == 0 and ends[-1] == len(x) and (ends.diff() > 0).all() for x, ends in seen)
    assert {(17, 4), (40, 17)} < {(len(x), len(ends)) for x, ends in seen}


def test_counts_keep_their_sum_and_distinct_indices_stay_distinct():
    seen = arguments_seen(lambda x, n: torch.cat(x.split(n.tolist())[::-1]), torch.randn(12, 2), torch.tensor([5, 7]))
    assert 17 in {len(x) for x, _ in seen}
    args = torch.zeros(40, 2), torch.tensor([3, 30, 11]), torch.randn(3, 2)
    seen = arguments_seen(lambda cache, slots, rows: cache.index_copy(0, slots, rows), *args)
    assert all(len(slots.unique()) == len(slots) for _, slots, _ in seen) and 17 in {len(each[1]) for each in seen}


def test_axes_in_a_fixed_ratio_move_together():
    def rotate(x, table):
        first, second = x.chunk(2, -1)
        return torch.cat([first * table, second * table], -1)

    seen = arguments_seen(rotate, torch.randn(3, 24), torch.randn(3, 12))
    assert all(x.shape[-1] == 2 * table.shape[-1] for x, table in seen) and 34 in {x.shape[-1] for x, _ in seen}
    widths = {x.shape[-1] for (x,) in arguments_seen(F.glu, torch.randn(3, 24))}
    assert {2, 34, 66} < widths


def test_a_tensor_that_is_written_is_not_expanded_even_if_its_values_stay():
    def kernel(x):
        assert 0 not in x.stride()
        return x.clamp_(min=0)

    nt.assert_parity(kernel, (torch.rand(4, 8),), reference=torch.relu_, probes="layouts")


def test_values_stay_in_the_reference_s_domain(capsys):
    nt.assert_parity(
        lambda x: x.abs().sqrt(), (torch.rand(8) + 1,), reference=torch.sqrt, probes="values", skip_probes="values: inf"
    )
    assert "outside the domain of the reference: signs flipped" in capsys.readouterr().err


@pytest.mark.simulator
def test_operators_that_trust_their_caller_get_valid_inputs():
    bags = torch.tensor([0, 1, 2, 1]), torch.randn(3, 4), torch.tensor([0, 2])
    nt.assert_parity(F.embedding_bag, bags, probes="sizes", skip_probes="sizes: large")
    nt.assert_parity(nn.LSTM(2, 3), (torch.randn(1, 2, 2, requires_grad=True),), probes="sizes: one")


def test_an_operator_that_would_read_past_a_short_weight_gets_none():
    def normalise(x, weight):
        assert len(weight) >= x.shape[1] or x.is_cpu
        return torch.native_batch_norm(x, weight, None, None, None, True, 0.1, 1e-5)[0]

    seen = arguments_seen(normalise, torch.randn(8, 6), torch.randn(6))
    assert (33, 33) in {(x.shape[1], len(weight)) for x, weight in seen}


def test_a_result_that_grows_as_a_square_is_never_allocated(capsys):
    for outer in (lambda x: (x[:, None] * x).sum(0), lambda x: (x[:, None] @ x[None]).sum(0)):
        nt.assert_parity(outer, (torch.rand(8),), probes="sizes: large")
        assert "too much time or memory" in capsys.readouterr().err


CRASHING = """
import ctypes, torch, npu_testkit as nt
nt.assert_parity(
    lambda x: ctypes.string_at(0) if len(x) == 31 else 2 * x, torch.randn(8), reference=lambda x: 2 * x, probes="sizes"
)
"""


def test_a_crash_leaves_the_variant_on_stderr():
    crashed = subprocess.run([sys.executable, "-c", CRASHING], capture_output=True, text=True, check=False)
    assert crashed.returncode and "probe 'sizes: argument 0 of shape (31,)'" in crashed.stderr


@pytest.mark.simulator
@pytest.mark.parametrize(("start", "side"), [(60, "past the end"), (-4, "before the start")])
def test_a_raw_write_outside_an_allocation_stops_the_check(start, side):
    def kernel(x):
        y = 2 * x
        ctypes.memset(y.data_ptr() + start, 1, 4)
        return y

    assert f"wrote {side} of a tensor of shape (15,)" in failure(
        kernel, (torch.randn(15),), reference=double, probes="all"
    )


@pytest.mark.simulator
def test_a_whole_tile_stored_at_a_tail_lands_in_a_guard_band():
    def kernel(x):
        y = torch.empty_like(x)
        ctypes.memset(y.data_ptr(), 0, -(-len(x) // 256) * 1024)
        return y.copy_(2 * x)

    assert "wrote past the end" in failure(kernel, (torch.randn(256),), reference=double, probes="sizes: one")


def test_a_guarded_allocation_may_be_resized_and_written_in_parts():
    def kernel(x):
        y = x.new_empty(1).resize_(x.shape).copy_(2 * x)
        z = torch.empty_like(x)
        torch.add(y[:9], 0, out=z[:9])
        torch.add(y[9:], 0, out=z[9:])
        return z

    nt.assert_parity(kernel, (torch.randn(64, 64),), reference=double, probes="memory")


@pytest.mark.simulator
def test_a_non_blocking_copy_that_is_read_too_early_is_found():
    def kernel(x, waits):
        total = x.sum().to("cpu", non_blocking=True)
        if waits:
            torch.npu.synchronize()
        return x * total.item()

    options = {"reference": lambda x, waits: x * x.sum()}
    nt.assert_parity(kernel, (torch.rand(8), True), **options)
    assert "The host has not waited" in failure(kernel, (torch.rand(8), False), **options)


@pytest.mark.simulator
def test_a_variant_that_a_card_would_refuse_is_skipped(capsys):
    if not backend().has_internal_formats():
        pytest.skip("internal formats are off")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nt.assert_parity(F.linear, (torch.randn(4, 16).half(), torch.randn(1, 16).half()), probes="formats")
    assert "because a card refuses" in capsys.readouterr().err


@pytest.mark.ascend
def test_plain_formats_do_not_count_as_tried(monkeypatch):
    monkeypatch.setattr(backend(), "has_internal_formats", lambda: False)
    with accepted("unchecked", "formats tried nothing.*switched off"):
        nt.assert_parity(double, (torch.randn(2, 2, 2, 2),), probes="formats")


def test_probing_stops_when_the_device_does(monkeypatch, capsys):
    def kernel(x):
        if not x.is_contiguous():
            monkeypatch.setattr(backend(), "computes", lambda: False)
            raise RuntimeError("the AI core stopped")
        return x * 2

    monkeypatch.setattr(backend(), "fatal_error", None)
    with pytest.raises(nt.DeviceError, match="the AI core stopped"):
        nt.assert_parity(kernel, (torch.randn(4, 8),), reference=double, probes="layouts", may_refuse="all")
    monkeypatch.undo()  # before the plugin looks at the device
    assert "argument 0 transposed" in capsys.readouterr().err


def test_a_layout_that_the_reference_misreads_too_is_skipped(capsys):
    def reference(x):
        return 2 * x if x.is_contiguous() else 3 * x

    nt.assert_parity(lambda x: 2 * x * x.is_contiguous(), (torch.randn(4, 8),), reference=reference, probes="layouts")
    assert "the reference itself gives other values in this layout" in capsys.readouterr().err


@pytest.mark.parametrize("by_function", [False, True])
def test_a_tensor_with_tied_axes_does_not_grow_without_bound(by_function, capsys):
    def inputs(size=2):
        return torch.randn(size, 40), torch.randn(size, size, size, size)

    def mixed(x, table):
        return torch.einsum("ab,aaaa->ab", x, table)

    given = {"inputs": inputs} if by_function else {"args": inputs()}
    nt.assert_parity(mixed, **given, probes=["sizes: one", "sizes: aligned", "sizes: large"])
    assert "argument 1 would be too large" in capsys.readouterr().err


@pytest.mark.simulator
@pytest.mark.usefixtures("internal_formats")
def test_a_weight_keeps_the_probes_layout_where_the_device_recasts_weights():
    strides = set()
    layer = nn.Conv3d(2, 3, 2)
    layer.register_forward_pre_hook(lambda own, _: None if own.weight.is_cpu else strides.add(own.weight.stride()))
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        nt.assert_parity(layer, (torch.randn(1, 2, 3, 3, 3),), probes=["layouts: transposed", "memory: inputs"])
    finally:
        torch.npu.set_compile_mode(jit_compile=False)
    assert len(strides) == 2


@pytest.mark.simulator
@pytest.mark.parametrize("writes_to", ["a new tensor", "its input"])
def test_an_unmasked_tail_is_seen_though_it_copies_one_guard_band_into_another(writes_to):
    def kernel(x):
        source = x.clone() if writes_to == "a new tensor" else x
        result = torch.empty_like(x) if writes_to == "a new tensor" else x
        count = -(-len(x) // 8) * 8
        read, written = ((ctypes.c_float * count).from_address(each.data_ptr()) for each in (source, result))
        written[:] = [2 * value for value in read]
        return result

    reference = double if writes_to == "a new tensor" else lambda x: x.mul_(2)
    assert "the device wrote" in failure(kernel, (torch.randn(16),), reference=reference, probes="sizes: unaligned")


@pytest.mark.parametrize("x", [torch.arange(-8.0, 8).relu().view(1, 16), torch.arange(-8, 8).view(1, 16)])
def test_only_negative_values_has_no_zeros(x):
    def from_zero(x):
        return x.amax(-1).clamp(min=0)

    assert "only negative" in failure(from_zero, (x,), reference=lambda x: x.amax(-1), probes="values: signs")


def test_an_operator_whose_time_grows_as_a_square_gets_no_long_row(capsys):
    args = torch.randn(10), torch.zeros(10, dtype=torch.int64)
    nt.assert_parity(F.multilabel_margin_loss, args, probes="sizes: large", allow_cpu_fallback=True)
    assert "too much time or memory" in capsys.readouterr().err
