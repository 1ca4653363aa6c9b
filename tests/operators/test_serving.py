"""The operators and names that inference servers use."""

import importlib

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from tests.operators.harness import close, integers, on_device, ops, packed_int4, same

pytestmark = pytest.mark.simulator


def attention(query, key, value, **options):
    """For tensors of [token, head, size]."""
    parts = (each.transpose(0, 1) for each in (query, key, value))
    return functional.scaled_dot_product_attention(*parts, **options).transpose(0, 1)


def test_the_delta_rule_stores_each_value_under_its_key():
    keys, values, first = torch.eye(3)[[0, 1, 0, 2], None], torch.randn(4, 2, 5), torch.randn(2, 2, 5, 3)
    options = {"beta": torch.ones(4, 2), "initial_state": first, "actual_seq_lengths": torch.tensor([3, 1])}
    decay = torch.zeros(4, 2).index_fill(0, torch.tensor(2), -1)
    output, last = ops.npu_chunk_gated_delta_rule(keys, keys, values, scale=2.0, g=decay, **options)
    close(output, 2 * values)
    close(last[0], torch.stack([values[2], values[1] / torch.e, first[0, ..., 2] / torch.e], -1))
    close(last[1], torch.stack([first[1, ..., 0], first[1, ..., 1], values[3]], -1))


def test_sparse_attention_sees_the_keys_that_the_indexer_chose():
    query, key, value, weights = torch.randn(3, 2, 8), *torch.randn(2, 6, 1, 8), torch.rand(3, 2)
    causal = torch.ones(3, 6, dtype=torch.bool).tril(3)
    scores = ((query @ key[:, 0].T).relu() * weights[..., None]).sum(1).where(causal, -torch.inf)
    best = scores.sort(descending=True, stable=True)
    chosen, found = ops.npu_lightning_indexer(query[None], key[None], weights[None], sparse_count=5, return_value=True)
    same(chosen[0, :, 0], best.indices[:, :5].where(best.values[:, :5].isfinite(), -1).int())
    close(found[0, :, 0], best.values[:, :5])
    seen = torch.zeros_like(causal).scatter(1, best.indices[:, :5], True) & causal
    result = ops.npu_sparse_flash_attention(query[None], key[None], value[None], chosen, 0.5)[0]
    close(result[0], attention(query, key, value, attn_mask=seen, scale=0.5))
    blocks, visible = torch.tensor([2, 0, -1]).expand(1, 3, 1, 3), [0, 1, 4, 5]
    result = ops.npu_sparse_flash_attention(
        query[None], key[None], value[None], blocks, 0.5, sparse_block_size=2, sparse_mode=0
    )
    close(result[0][0], attention(query, key[visible], value[visible], scale=0.5))


def test_attention_over_two_halves_merges_into_the_whole():
    query, key, value = torch.randn(1, 3, 8), *torch.randn(2, 6, 3, 8)
    halves = slice(0, 2), slice(2, 6)
    logs = [torch.einsum("hd,khd->hk", query[0], key[half]).logsumexp(1) for half in halves]
    merged, total = ops.npu_attention_update(logs, [attention(query, key[x], value[x], scale=1)[0] for x in halves], 1)
    close((merged, total), (attention(query, key, value, scale=1)[0], torch.logaddexp(*logs)))


def test_attention_with_a_sink_and_with_an_int8_cache():
    query, cache, scale = torch.randn(1, 2, 3, 8), integers(-99, 99, 1, 2, 5, 8), torch.rand(2, 1, 8) / 50
    key, sink, options = cache * scale, torch.randn(2), {"input_layout": "BNSD"}
    scales = {"key_antiquant_scale": scale, "value_antiquant_scale": scale}
    quantised = ops.npu_fused_infer_attention_score(query, cache, cache, num_heads=2, **scales, **options)[0]
    close(quantised, (query @ key.mT).softmax(-1) @ key)
    shares = torch.cat([query @ key.mT, sink.view(2, 1, 1).expand(1, 2, 3, 1)], -1).softmax(-1)[..., :-1]
    sunk = ops.npu_fused_infer_attention_score_v2(query, key, key, learnable_sink=sink, num_query_heads=2, **options)
    close(sunk[0], shares @ key)


def test_quantising_operators():
    x, other, gamma, smoothing = *torch.randn(2, 3, 8), *torch.rand(2, 8)
    y1, y2, total, scale, unused = ops.npu_add_rms_norm_dynamic_quant(x, other, gamma, smooth_scale1=smoothing)
    same((y1, scale), ops.npu_dynamic_quant(ops.npu_add_rms_norm(x, other, gamma)[0], smooth_scales=smoothing))
    assert (y2.shape, bool(unused.isnan()), torch.equal(total, x + other)) == ((), True, True)
    values, left = torch.arange(-7.0, 9).clamp(max=7).view(1, 2, 8), torch.tensor([[0.0, 1], [1, 0]])
    same(ops.npu_kronecker_quant(values, left, 2 * torch.eye(8)), (packed_int4(values.flip(1)), torch.tensor([2.0])))


def test_the_operators_of_atb(restored_imports):
    nt.compat.install()
    importlib.import_module("torch_npu.op_plugin.atb._atb_ops")._register_atb_extensions()
    torch_npu = importlib.import_module("torch_npu")
    x, weight, total = on_device((torch.randn(2, 4).half(), torch.randn(2, 3).half(), torch.ones(4, 3)))
    torch_npu._npu_matmul_add_fp32(x, weight, total)
    close(total.cpu(), 1 + x.cpu().float().T @ weight.cpu().float())
    cache, table, lengths = on_device((torch.randn(3, 2, 1, 4), torch.tensor([[2, 0]]), torch.tensor([3])))
    key, value = torch.zeros(2, 3, 1, 4, device=nt.device())
    torch_npu.atb.npu_paged_cache_load(cache, -cache, table, lengths, key=key, value=value)
    same((key.cpu(), -value.cpu()), [cache.cpu()[[2, 0]].flatten(0, 1)[:3]] * 2)
    same(torch_npu.atb.npu_paged_cache_load(cache, cache, table, lengths)[0].cpu(), key.cpu())
    assert not hasattr(torch_npu, "npu_paged_cache_load")
    workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace
    assert workspace(*[x[None]] * 3, num_heads=2).is_npu
    with pytest.raises(RuntimeError, match="query must"):
        workspace(x, x, x, num_heads=2)


def test_an_out_that_torch_npu_does_not_resize_must_fit():
    x = on_device(torch.arange(6.0).view(2, 3))
    assert torch.ops.npu.npu_transpose(x, [1, 0], out=x.new_empty(6)).tolist() == [0, 3, 1, 4, 2, 5]
    with pytest.raises(RuntimeError, match="out is not resized"):
        torch.ops.npu.npu_transpose(x, [1, 0], out=x.new_empty(0))


@pytest.mark.parametrize(("module", "name"), [("acl.rt", "memcpy"), ("torch_npu.profiler.dynamic_profile", "step")])
def test_what_needs_a_card_can_be_imported_but_not_called(module, name, restored_imports):
    nt.compat.install()
    with pytest.raises(NotImplementedError, match=f"{module}.{name}, which needs a card"):
        getattr(importlib.import_module(module), name)()


def test_a_registered_replacement_is_applied(restored_imports):
    nt.compat.install()
    torchair, x = importlib.import_module("torchair"), torch.ones(4, device=nt.device())
    try:
        torchair.register_replacement(lambda a: a.sinh().cosh(), lambda a: a.neg(), [x])
        assert torch.compile(lambda a: a.sinh().cosh() + 3, backend=torchair.get_npu_backend())(x).tolist() == [2] * 4
    finally:
        importlib.import_module("npu_testkit._sim.package.torchair")._patterns.cache_clear()


def test_flex_attention_runs_with_its_gradient_and_under_autocast():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    on_cpu = torch.randn(1, 2, 16, 16, requires_grad=True)
    x = on_cpu.detach().to(nt.device()).requires_grad_()
    mask = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 16, 16, device=x.device)
    result, expected = (
        flex_attention(x, x, x, block_mask=mask),
        functional.scaled_dot_product_attention(*[on_cpu] * 3, is_causal=True),
    )
    close(result.cpu(), expected)
    close(torch.autograd.grad(result.sum(), x)[0].cpu(), torch.autograd.grad(expected.sum(), on_cpu)[0])
    with torch.autocast("npu", torch.bfloat16), torch.no_grad():
        assert flex_attention(x, x, x).dtype == torch.bfloat16
