"""Block quantisation, and the fused operators of sparse attention and quantised experts."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from tests.operators.harness import close, integers, ops, same

pytestmark = pytest.mark.simulator


@pytest.fixture
def _fp8(monkeypatch):
    from npu_testkit._sim import state

    family = dataclasses.replace(state.chip.family, fp8=True)
    monkeypatch.setattr(state, "chip", dataclasses.replace(state.chip, family=family))


def test_each_block_has_its_own_scale():
    x = torch.randn(2, 3, 200).half()
    x[0, 0, :128] = 0
    values, scale = ops.npu_dynamic_block_quant(x)
    same(scale, torch.stack([part.float().abs().amax(-1) / 127 for part in x.split(128, -1)], -1))
    steps = scale.repeat_interleave(128, -1)[..., :200]
    assert values.dtype == torch.int8 and ((values * steps - x).abs() <= steps * 0.5001).all()
    assert ops.npu_dynamic_block_quant(x, row_block_size=2)[1][1, 0, 1] == x[1, :2, 128:].float().abs().max() / 127


def test_mx_fp4_rounds_to_even_and_packs_two_to_a_byte():
    x = torch.zeros(1, 96)
    x[0, :6] = torch.tensor([7, -0.5, 2.5, 3.5, 0.25, -1.25]) * 4
    x[0, 64] = torch.inf
    values, scale = ops.npu_dynamic_mx_quant(x.half())
    assert values.shape == (1, 48) and values[0, :3].tolist() == [0x97, 0x64, 0xA0]
    assert scale.tolist() == [[[129, 0], [255, 0]]]
    assert ops.npu_dynamic_mx_quant(x.half(), round_mode="round")[0][0, 1:3].tolist() == [0x65, 0xB1]
    with pytest.raises(RuntimeError, match="block_size"):
        ops.npu_dynamic_mx_quant(x.half(), block_size=16)


@pytest.mark.usefixtures("_fp8")
def test_mx_fp8_along_another_axis():
    x = (torch.randn(128, 3) * torch.tensor([1e-3, 1, 1e3])).bfloat16()
    values, scale = ops.npu_dynamic_mx_quant(x, axis=0, dst_type=torch.float8_e4m3fn)
    powers = (scale.transpose(1, 2).flatten(0, 1).float() - 127).exp2()
    same(powers, x.float().view(4, 32, 3).abs().amax(1).log2().floor().exp2() / 256)
    same(values.float(), (x / powers.repeat_interleave(32, 0)).clamp(-448, 448).to(values.dtype).float())


@pytest.mark.parametrize(("group_list", "kind"), [([2, 2, 5], 0), ([2, 0, 3], 1)])
def test_grouped_swiglu(group_list, kind):
    x, weight = integers(-9, 9, 6, 32), integers(-9, 9, 3, 32, 64)
    weight_scale, x_scale = torch.rand(3, 64) / 50, torch.rand(6)
    rest = [weight_scale], x_scale, torch.tensor(group_list)
    values, scale = ops.npu_grouped_matmul_swiglu_quant_v2(x, [weight], *rest, group_list_type=kind)
    for row, expert in enumerate([0, 0, 2, 2, 2]):
        gate, up = (x[row].float() @ weight[expert].float() * weight_scale[expert] * x_scale[row]).chunk(2)
        expected = functional.silu(gate) * up
        close(scale[row], expected.abs().max() / 127)
        assert (values[row] - expected / scale[row]).abs().max() <= 0.501
    blocked = weight.view(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    same(ops.npu_grouped_matmul_swiglu_quant_v2(x, [blocked], *rest, group_list_type=kind)[0], values)


def test_the_indexer_picks_the_best_visible_keys_in_every_layout():
    query, key = integers(-9, 9, 2, 3, 4, 8), integers(-9, 9, 2, 4, 1, 8)
    weights, query_scale, key_scale = torch.rand(2, 3, 4), torch.rand(2, 3, 4), torch.rand(2, 4, 1)
    chosen = ops.npu_quant_lightning_indexer(query, key, weights, query_scale, key_scale, 0, 0, sparse_count=3)
    for entry in range(2):
        for token in range(3):
            products = query[entry, token].float() @ key[entry, : token + 2, 0].float().T
            scores = (weights * query_scale)[entry, token] @ products.relu() * key_scale[entry, : token + 2, 0]
            best = scores.argsort(descending=True, stable=True).tolist()
            assert chosen[entry, token, 0].tolist() == [*best, -1][:3]
    pages = [tensor.reshape(4, 2, *tensor.shape[2:]).flip(0) for tensor in (key, key_scale)]
    packed = ops.npu_quant_lightning_indexer(
        query.flatten(0, 1), pages[0], weights.flatten(0, 1), query_scale.flatten(0, 1), pages[1], 0, 0,
        actual_seq_lengths_query=torch.tensor([3, 6]), actual_seq_lengths_key=torch.tensor([4, 4]),
        block_table=torch.tensor([[3, 2], [1, 0]]), layout_query="TND", layout_key="PA_BSND", sparse_count=3,
    )  # fmt: skip
    same(packed, chosen.flatten(0, 1))
