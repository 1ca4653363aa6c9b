"""The attention operators against torch's own, with masks written out cell by cell."""

import pytest
import torch
from torch.nn import functional

from tests.operators.harness import agree_with_gradients, close, on_device, ops, same

pytestmark = pytest.mark.simulator
SCALE = 0.4
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FROM_BNSD = {
    "BNSD": lambda t: t,
    "BSND": lambda t: t.transpose(1, 2),
    "BSH": lambda t: t.transpose(1, 2).flatten(2),
    "SBH": lambda t: t.permute(2, 0, 1, 3).flatten(2),
    "TND": lambda t: t.transpose(1, 2).flatten(0, 1),
    "NTD": lambda t: t.transpose(0, 1).flatten(1, 2),
    "NBSD": lambda t: t.transpose(0, 1),
}


def operands(rows=3):
    return torch.randn(2, 4, rows, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 6)


def attention(query, key, value, mask=None):
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=SCALE, enable_gqa=True)


def scores_of(query, key):
    return query @ key.repeat_interleave(2, 1).mT * SCALE


def cells(rule):
    return torch.tensor([[[[rule(entry, row, column) for column in range(5)] for row in range(3)]] for entry in (0, 1)])


def fused(*tensors, **options):
    return ops.npu_fusion_attention(*tensors, 4, "BNSD", scale=SCALE, **options)


def infer(*tensors, **options):
    settings = {"num_heads": 4, "num_key_value_heads": 2, "scale": SCALE, "input_layout": "BNSD"}
    return ops.npu_fused_infer_attention_score(*tensors, **settings | options)


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH", "TND"])
def test_training_layouts(layout):
    arrange = FROM_BNSD[layout]
    lengths = {"actual_seq_qlen": [3, 6], "actual_seq_kvlen": [5, 10]} if layout == "TND" else {}
    agree_with_gradients(
        lambda *tensors: ops.npu_fusion_attention(*map(arrange, tensors), 4, layout, scale=SCALE, **lengths)[0],
        lambda *tensors: arrange(attention(*tensors)),
        *operands(),
    )


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"sparse_mode": 2}, lambda entry, row, column: column <= row),
        ({"sparse_mode": 3}, lambda entry, row, column: column <= row + 2),
        ({"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, lambda entry, row, column: column - row in (1, 2)),
        ({"sparse_mode": 6, "prefix": [2, 4]}, lambda entry, row, column: column <= row + 2 or column < 2 + 2 * entry),
        ({"sparse_mode": 5, "prefix": [2, 4]}, lambda entry, row, column: column <= row + 2 or column < 2 + 2 * entry),
        ({"sparse_mode": 1, "next_tockens": 0}, lambda entry, row, column: (entry + row + column) % 2 == 0),
        ({"sparse_mode": 0, "next_tockens": 1}, lambda entry, row, column: column <= row + entry),
    ],
)
def test_sparse_modes(options, visible):
    mask = TRIANGLE if options["sparse_mode"] in (2, 3, 4, 6) else ~cells(visible)
    if options["sparse_mode"] == 6:
        mask = torch.cat([mask, (torch.arange(2048) >= 1024).expand(1024, -1)])
    agree_with_gradients(
        lambda *tensors: fused(*tensors, atten_mask=mask, **options)[0],
        lambda *tensors: attention(*tensors, cells(visible)),
        *operands(),
    )


def test_without_a_mask_the_sparse_mode_has_no_effect():
    tensors = operands()
    close(fused(*tensors, sparse_mode=2, next_tockens=0)[0], attention(*tensors))


def test_a_row_that_sees_nothing_gives_zeros_and_finite_gradients():
    query, key, value = (tensor.requires_grad_() for tensor in operands(rows=7))
    output = fused(query, key, value, atten_mask=TRIANGLE, sparse_mode=3)[0]
    assert not output[:, :, :2].any() and output[:, :, 2:].all()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.sum(), (query, key, value)))


def test_position_bias_is_scaled_and_a_sink_takes_a_share():
    def reference(query, key, value, pse, sink):
        scores = torch.cat([scores_of(query, key) + pse * SCALE, sink.view(4, 1, 1).expand(2, 4, 3, 1)], -1)
        return scores.softmax(-1)[..., :-1] @ value.repeat_interleave(2, 1)

    inputs = *operands(), torch.randn(1, 4, 3, 5), torch.randn(4)
    agree_with_gradients(lambda *t: fused(*t[:3], pse=t[3], sink=t[4])[0], reference, *inputs)


def test_statistics():
    query, key, value = operands()
    _, largest, total, unused, *numbers = fused(query, key, value)
    close(largest, scores_of(query, key).amax(-1, True).expand(-1, -1, -1, 8))
    close((largest + total.log())[..., 0], scores_of(query, key).logsumexp(-1))
    assert unused.numel() == 0 and numbers == [0, 0, 2 * 4 * 3 * 5]
    packed = [*map(FROM_BNSD["TND"], (query, key, value)), 4, "TND"]
    lengths = {"actual_seq_qlen": torch.tensor([3, 6]), "actual_seq_kvlen": torch.tensor([5, 10]), "scale": SCALE}
    by_head = torch.ops.npu.npu_fusion_attention_v3(*on_device(packed), **lengths)[1]
    close(by_head.cpu(), largest.reshape(6, 4, 8))
    close(ops.npu_fusion_attention_v3(*packed, **lengths, softmax_layout="TND")[1], FROM_BNSD["TND"](largest))


def test_sequences_of_unequal_length_with_an_empty_one_and_an_unused_tail():
    query, key, value = torch.randn(3, 7, 2, 8)
    ends = [2, 2, 5, 0]
    output = ops.npu_fusion_attention(
        query, key, value, 2, "TND", None, None, TRIANGLE[:3, :3], SCALE, actual_seq_qlen=ends, actual_seq_kvlen=ends
    )[0]
    sequence = torch.tensor([0, 0, 1, 1, 1])
    visible = (sequence == sequence[:, None]).tril()
    close(output[:5], attention(*(t[:5].transpose(0, 1) for t in (query, key, value)), visible).transpose(0, 1))
    assert not output[5:].any()


def test_dropout_follows_its_seed_and_offset():
    query, key, value = operands()
    torch.manual_seed(5)
    host_state = torch.get_rng_state()
    first, second = (fused(query, key, value, keep_prob=0.5) for _ in range(2))
    assert first[4:6] == (5, 0) and second[4:6] != (5, 0) and not torch.equal(first[0], second[0])
    same(torch.get_rng_state(), host_state)
    for output, *_, seed, offset, count in (first, second):
        mask = ops._npu_dropout_gen_mask(query, [count], 0.5, seed, offset)
        weights = ops.npu_dropout_do_mask(scores_of(query, key).softmax(-1), mask, 0.5)[0]
        close(output, weights @ value.repeat_interleave(2, 1))
        same(fused(query, key, value, keep_prob=0.5, dropout_mask=mask)[0], output)
        same(fused(query, key, value, keep_prob=0.5, seed=seed, offset=offset)[0], output)


def test_dropout_operators():
    x = torch.rand(50, 41) + 1
    output, mask = ops._npu_dropout(x, 0.25)
    kept = torch.tensor([byte >> bit & 1 for byte in mask.tolist() for bit in range(8)])[:2050].view_as(x)
    assert len(mask) == 272 and 0.7 < kept.float().mean() < 0.8
    close(output, x * kept / 0.75)
    assert not ops._npu_dropout(x, 1.0)[0].any()
    mask, shares, dropped = ops.npu_dropout_with_add_softmax(x, x.flip(0), 2, 0.5, 0)
    close((shares, dropped), ((2 * x + x.flip(0)).softmax(0), ops.npu_dropout_do_mask(shares, mask, 0.5)[0]))
    assert (ops.dropout_with_byte_mask(x, 0.5, True) / x).unique().tolist() == [0, 2]


@pytest.mark.parametrize(("layout", "keep_prob"), [("BSH", 1.0), ("TND", 0.5)])
def test_the_backward_operator_matches_autograd(layout, keep_prob):
    tensors = [FROM_BNSD[layout](tensor).requires_grad_() for tensor in operands()]
    options = {"actual_seq_qlen": [2, 6], "actual_seq_kvlen": [7, 10]} if layout == "TND" else {}
    options["keep_prob"] = keep_prob
    output, largest, total, _, seed, offset, _ = ops.npu_fusion_attention(*tensors, 4, layout, scale=SCALE, **options)
    upstream = torch.randn_like(output)
    options |= {"softmax_max": largest, "softmax_sum": total, "attention_in": output, "seed": seed, "offset": offset}
    actual = ops.npu_fusion_attention_grad(*tensors, upstream, 4, layout, scale_value=SCALE, **options)
    close(actual[:3], torch.autograd.grad(output, tensors, upstream))
    options |= {name: torch.tensor(value) for name, value in options.items() if isinstance(value, int | list)}
    same(ops.npu_fusion_attention_grad_v3(*tensors, upstream, 4, layout, scale_value=SCALE, **options), actual)


def test_the_backward_operator_serves_one_block_of_ring_attention():
    query, key, value = (tensor.requires_grad_() for tensor in operands())
    output, largest, total, *_ = fused(query, key, value)
    options = {"softmax_max": largest, "softmax_sum": total, "attention_in": output, "scale_value": SCALE}
    block = ops.npu_fusion_attention_grad(query, key[:, :, :2], value[:, :, :2], output, 4, "BNSD", **options)
    close(block[1:3], [whole[:, :, :2] for whole in torch.autograd.grad(output, (key, value), output)])


@pytest.mark.parametrize("layout", ["BSH", "BNSD_BSND", "BSND_NBSD", "TND_NTD", "NTD_TND"])
def test_inference_layouts(layout):
    tensors, source, target = operands(), layout.split("_")[0], layout.split("_")[-1]
    lengths = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [5, 10]} if "T" in layout else {}
    output, lse = infer(*map(FROM_BNSD[source], tensors), input_layout=layout, softmax_lse_flag=True, **lengths)
    close(output, FROM_BNSD[target](attention(*tensors)))
    close(lse, FROM_BNSD["TND" if "T" in layout else "BNSD"](scores_of(*tensors[:2]).logsumexp(-1, True)))


def test_padded_sequences_are_causal_from_their_own_ends():
    tensors = operands()
    output = infer(
        *tensors, atten_mask=TRIANGLE, sparse_mode=3, actual_seq_lengths=[2], actual_seq_lengths_kv=[5, 3, 1]
    )
    expected = attention(*tensors, cells(lambda entry, row, column: column <= row + (1 if entry else 3)))
    close(output[0], expected * torch.tensor([[1], [1], [0]]))


def test_inference_bias_rope_and_the_other_names():
    (query, key, value), bias = operands(), torch.randn(2, 4, 3, 5)
    expected = attention(query, key, value, bias)
    ropes = {"query_rope": query[..., 6:], "key_rope": key[..., 6:], "pse_shift": bias}
    close(infer(query[..., :6], key[..., :6], value, **ropes)[0], expected)
    shared = {"num_key_value_heads": 2, "input_layout": "BNSD"}
    second = ops.npu_fused_infer_attention_score_v2
    close(second(query, key, value, pse_shift=bias, num_query_heads=4, softmax_scale=SCALE, **shared)[0], expected)
    shared |= {"num_heads": 4, "scale_value": SCALE}
    prompt = ops.npu_prompt_flash_attention(query, key, value, atten_mask=torch.zeros(2, 3, 5).bool(), **shared)
    close(prompt, attention(query, key, value, ~TRIANGLE[:3, :5]))
    mask = TRIANGLE[1:3, :5]
    step = ops.npu_incre_flash_attention(query[:, :, :1], key, value, atten_mask=mask, **shared)
    close(step, attention(query[:, :, :1], key, value, ~mask[:, None, None]))


def test_paged_caches():
    query, key, _ = operands(rows=1)
    value, table, lengths = torch.randn_like(key), torch.tensor([[3, 0], [2, -1]], dtype=torch.int32), [5, 2]
    slots = torch.tensor([12, 13, 14, 15, 0, 8, 9, -1, -1, -1], dtype=torch.int32)
    expected = attention(query, key, value, (torch.arange(5) < torch.tensor(lengths)[:, None])[:, None, None])
    tokens = on_device([FROM_BNSD["TND"](tensor) for tensor in (key, value)])
    plain = [torch.full((4, 4, 2, 8), torch.nan, device="npu") for _ in range(2)]
    blocked = [torch.full((4, 4, 4, 4), torch.nan, device="npu") for _ in range(2)]
    torch.ops.atb._npu_reshape_and_cache(*tokens, *plain, slots.npu())
    torch.ops.npu.npu_scatter_pa_kv_cache(*tokens, *blocked, slots.npu())
    assert plain[0].isfinite().sum() == 7 * 16
    for caches in (
        [c.flatten(2) for c in plain],
        [c.transpose(1, 2) for c in plain],
        [c.view(4, 2, 2, 4, 4) for c in blocked],
    ):
        close(infer(query, *caches, block_table=table, block_size=4, actual_seq_lengths_kv=lengths)[0], expected)
    close(infer(query, key, value, actual_seq_lengths_kv=torch.tensor(lengths))[0], expected)
    out = torch.empty(2, 4, 8, device="npu")
    torch.ops.atb._npu_paged_attention(
        query[:, :, 0].npu(), *plain, 2, 4, SCALE, table.npu(), torch.tensor(lengths), out
    )
    close(out.cpu(), expected[:, :, 0])


def test_reading_a_paged_cache():
    cache, table = torch.randn(4, 2, 1, 3), torch.tensor([[3, 0], [2, 1]])
    key, value = (torch.zeros(5, 1, 3, device="npu") for _ in range(2))
    gather, caches = torch.ops.npu.npu_gather_pa_kv_cache, on_device((cache, -cache, table))
    gather(*caches, torch.tensor([3, 1]).npu(), key, value)
    same(-value.cpu()[:4], cache.flatten(0, 1)[[6, 7, 0, 4]])
    ends, offsets = on_device((torch.tensor([0, 3, 5]), torch.tensor([0, 2])))
    gather(*caches, ends, key, value, seq_offset=offsets, is_seq_lens_cumsum=True)
    same(key.cpu(), cache.flatten(0, 1)[[6, 7, 0, 2, 3]])


@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_NZ"])
def test_caching_a_normalised_and_a_rotated_part(mode):
    kv, gamma, cos = torch.randn(2, 1, 1, 64), torch.randn(32), torch.ones(2, 1, 1, 32)
    cache, index = torch.zeros(2, 3, 1, 32), torch.tensor([2, 4])
    if mode == "Norm":
        cache, index = cache.transpose(1, 2), torch.tensor([[2], [1]])
    results = ops.npu_kv_rmsnorm_rope_cache(
        kv, gamma, cos, 0 * cos, index, cache, cache, cache_mode=mode, is_output_kv=True
    )
    parts = torch.cat([kv[..., 32::2], kv[..., 33::2]], -1), functional.rms_norm(kv[..., :32], [32], gamma, 1e-5)
    for stored, returned, part in zip(results[:2], results[2:], parts, strict=True):
        rows = (stored.view(2, 2, 3, 16).transpose(1, 2) if mode == "PA_NZ" else stored).reshape(6, 32)
        close(rows, torch.zeros(6, 32).index_copy(0, torch.tensor([2, 4]), part.view(2, 32)))
        close(returned, part * (torch.nan if mode == "Norm" else 1))


def test_attention_without_padding():
    tensors, out = torch.randn(3, 2, 4, 3, 8), torch.empty(6, 4, 8, device="npu")
    packed = on_device([FROM_BNSD["TND"](tensor) for tensor in tensors])
    torch.ops.atb._npu_flash_attention_unpad(*packed, torch.tensor([3, 3]), SCALE, 4, 4, out)
    close(out.cpu(), FROM_BNSD["TND"](attention(*tensors)))


@pytest.mark.parametrize(
    ("error", "text", "operator", "options"),
    [
        (RuntimeError, "not the mask of sparse_mode=3", fused, {"atten_mask": ~TRIANGLE, "sparse_mode": 3}),
        (RuntimeError, "outside the band", fused, {"atten_mask": TRIANGLE[2:5, :5], "next_tockens": 0}),
        (RuntimeError, "atten_mask's dtype", fused, {"atten_mask": torch.zeros(3, 5)}),
        (RuntimeError, "does not cover", infer, {"atten_mask": TRIANGLE[:2, :5]}),
        (RuntimeError, r"must be \[3, 5\]", fused, {"atten_mask": TRIANGLE}),
        (RuntimeError, "keep_prob", fused, {"keep_prob": 0.0}),
        (RuntimeError, "prefix is required", fused, {"atten_mask": TRIANGLE[:3, :5], "sparse_mode": 5}),
        (RuntimeError, "4 heads in layout BNSD, but 2", infer, {"num_heads": 2}),
        (RuntimeError, "lengths of at most 5", infer, {"actual_seq_lengths_kv": [5, 6]}),
        (NotImplementedError, "sparse_mode=7", fused, {"sparse_mode": 7}),
        (NotImplementedError, "pse", fused, {"pse": torch.ones(4)}),
        (NotImplementedError, "padding_mask", fused, {"padding_mask": torch.ones(4)}),
        (NotImplementedError, "antiquant_scale", infer, {"antiquant_scale": torch.ones(1)}),
    ],
)
def test_refusals(error, text, operator, options):
    with pytest.raises(error, match=text):
        operator(*operands(), **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("npu_fused_infer_attention_score", {"num_heads": 2, "softmax_lse_flag": True}),
        ("npu_fused_infer_attention_score_v2", {"num_query_heads": 2}),
    ],
)
def test_inference_results_may_go_to_out(name, options):
    operator, x = getattr(torch.ops.npu, name), torch.randn(1, 3, 16).half().npu()
    output, log_sum = operator(x, x, x, **options)
    assert log_sum.shape == ((1, 2, 3, 1) if "softmax_lse_flag" in options else (0,))
    out = [torch.zeros_like(output), torch.zeros_like(log_sum)]
    returned = operator.out(x, x, x, **options, workspace=x.new_empty(4), out=out)
    assert returned[0] is out[0]
    same([tensor.cpu() for tensor in out], [output.cpu(), log_sum.cpu()])


def test_sequence_lengths_must_be_on_the_host():
    x, lengths = torch.randn(4, 2, 16).half().npu(), torch.tensor([4])
    with pytest.raises(RuntimeError, match=r"actual_seq_qlen .* must be on the CPU"):
        torch.ops.npu.npu_fusion_attention_v3(
            x, x, x, 2, "TND", actual_seq_qlen=lengths.npu(), actual_seq_kvlen=lengths
        )
    with pytest.raises(RuntimeError, match=r"seq_len .* must be on the CPU"):
        torch.ops.atb._npu_flash_attention_unpad(x, x, x, lengths.npu(), 1.0, 2, 2, x.clone())
