import pytest
import torch

from tests.operators.harness import agree_with_gradients, close, ops, same

pytestmark = pytest.mark.simulator
CHOICES = torch.tensor([[2, 0], [1, 2], [2, 3]], dtype=torch.int32)


def test_gating_by_softmax():
    x, finished = torch.randn(3, 5), torch.tensor([False, True, False])
    shares, experts = x.softmax(1).topk(2)
    experts[1] = 5
    rows = torch.tensor([[0, 3], [1, 4], [2, 5]], dtype=torch.int32)
    close(ops.npu_moe_gating_top_k_softmax(x, finished, 2), (shares, experts.int(), rows))
    second = ops.npu_moe_gating_top_k_softmax_v2
    close(second(x, k=2, finished=finished, output_softmax=True), (shares, experts.int(), x.softmax(1)))
    close(second(x, k=2, renorm=1)[0], shares / shares.sum(1, True))
    assert ops.npu_moe_gating_top_k_softmax(torch.zeros(1, 1, 40), k=3)[1].tolist() == [[[0, 1, 2]]]
    with pytest.raises(RuntimeError, match="k must be from 1 to 5"):
        ops.npu_moe_gating_top_k_softmax(x, k=6)


@pytest.mark.parametrize(("mode", "experts"), [(0, [0, 1]), (1, [3, 2])])
def test_gating_by_groups_chooses_with_the_bias_and_weighs_without(mode, experts):
    bias, x = torch.tensor([30.0, 0, 19, 21]), torch.randn(1, 4)
    options = {"bias": bias, "group_count": 2, "group_select_mode": mode, "routed_scaling_factor": 2.0}
    agree_with_gradients(
        lambda x: ops.npu_moe_gating_top_k(x, 2, norm_type=1, **options)[0],
        lambda x: 2 * torch.nn.functional.normalize(x[:, experts].sigmoid(), 1),
        x,
    )
    results = ops.npu_moe_gating_top_k(x, 2, out_flag=True, **options)
    close(results, (2 * x.softmax(1)[:, experts], torch.tensor([experts], dtype=torch.int32), x.softmax(1)))


def test_a_whole_layer_of_experts():
    x, weights, bias, skip = torch.randn(6, 4), torch.randn(5, 4, 4), torch.randn(5, 4), torch.randn(6, 4)
    shares, experts, rows = ops.npu_moe_gating_top_k_softmax(torch.randn(6, 5), k=2)
    every_output = torch.einsum("tk,ekn->ten", x, weights) + bias
    expected = (every_output[torch.arange(6)[:, None], experts] * shares[..., None]).sum(1) + 2 * skip

    def finish(copies, ends, positions, mode):
        (outputs,) = ops.npu_grouped_matmul([copies], [weights], group_list=ends.long(), group_type=0, split_item=2)
        return ops.npu_moe_finalize_routing(outputs, skip, skip, bias, shares, positions, experts, mode)

    copies, positions, in_order = ops.npu_moe_init_routing(x, rows, experts, 6)
    close(finish(copies, ops.npu_moe_compute_expert_tokens(in_order, 5), positions, 0), expected)
    copies, positions, ends, _ = ops.npu_moe_init_routing_v2(x, experts, expert_num=5, expert_tokens_num_flag=True)
    close(finish(copies, ends, positions, 2), expected)


def route(x, **options):
    return ops.npu_moe_init_routing_v2(x, CHOICES, expert_num=4, expert_tokens_num_flag=True, **options)


def test_routing_to_a_range_of_experts():
    x, scale = torch.randn(3, 4), torch.rand(3)
    copies, positions, counts, scales = route(x, scale=scale, active_expert_range=[1, 3], expert_tokens_num_type=2)
    same((copies[:4], scales[:4]), (x[[1, 0, 1, 2]], scale[[1, 0, 1, 2]]))
    assert len(copies) == 6 and positions.tolist() == [1, -1, 0, 2, 3, -1]
    assert counts.tolist() == [[1, 1], [2, 3], [0, 0], [0, 0]]
    copies, sources, *_ = route(x, row_idx_type=1, active_num=2)
    assert sources.tolist() == [1, 2, 0, 3, 4, 5]
    same(copies, x[:2])


def test_routing_with_a_capacity_drops_and_pads():
    x = torch.randn(3, 4)
    copies, positions, counts, _ = route(x, drop_pad_mode=1, expert_capacity=2, expert_tokens_num_type=1)
    same(copies, torch.cat([x, torch.zeros(1, 4)])[torch.tensor([[0, 3], [1, 3], [0, 1], [2, 3]])])
    assert positions.tolist() == [4, 0, 2, 5, -1, 6] and counts.tolist() == [1, 1, 3, 1]
    merged = ops.npu_moe_finalize_routing(copies, None, None, None, torch.ones(3, 2), positions, None, 3)
    same(merged, x * torch.tensor([[2], [2], [1]]))


def test_routing_that_quantises():
    x, smooth, tokens = torch.randn(3, 4), torch.rand(4, 4), [0, 1, 0, 1, 2, 2]
    static = route(x, quant_mode=0, scale=torch.tensor([8.0]), offset=torch.tensor([2.0]))[0]
    same(static, (x[tokens] * 8 + 2).round().char())
    close(route(x, quant_mode=1)[::3], ops.npu_dynamic_quant(x[tokens]))
    close(route(x, quant_mode=1, scale=smooth)[::3], ops.npu_dynamic_quant(x[tokens] * smooth[[0, 1, 2, 2, 2, 3]]))
    with pytest.raises(NotImplementedError, match="quant_mode=2"):
        route(x, quant_mode=2)


@pytest.mark.parametrize(("kept", "survives"), [(None, [[1, 1], [1, 1], [1, 1]]), (4, [[1, 1], [1, 1], [0, 0]])])
def test_permuting_and_back(kept, survives):
    def there_and_back(x, shares):
        return ops.npu_moe_token_unpermute(*ops.npu_moe_token_permute(x, CHOICES, kept), shares)

    x = torch.randn(3, 4)
    agree_with_gradients(
        there_and_back, lambda x, shares: x * (shares * torch.tensor(survives)).sum(1, True), x, torch.rand(3, 2)
    )
    same(ops.npu_moe_token_permute(x, CHOICES, kept)[0], x[[0, 1, 0, 1, 2, 2]][:kept])
    same(ops.npu_moe_token_unpermute(*ops.npu_moe_token_permute(x, CHOICES[:, 0])), x)


def test_feed_forward_layers():
    x, first, second, bias = torch.randn(3, 4), torch.randn(2, 4, 5), torch.randn(2, 5, 4), torch.randn(2, 5)
    every_output = torch.relu(x @ first + bias[:, None]) @ second
    close(ops.npu_ffn(x[None], first[0], second[0], "relu", bias1=bias[0]), every_output[:1])
    for groups in ({"expert_tokens": [1, 2]}, {"expert_tokens_index": [1, 3]}):
        close(ops.npu_ffn(x, first, second, "relu", bias1=bias, **groups), every_output[[0, 1, 1], [0, 1, 2]])
