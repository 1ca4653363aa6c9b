"""The aten operators that Ascend has and the CPU lacks, against the CPU operators that they add up to."""

import copy

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from tests.operators.harness import close, on_cpu, on_device, same

pytestmark = pytest.mark.ascend


def run(operator, *args, **kwargs):
    return on_cpu(operator(*on_device(args), **on_device(kwargs)))


@pytest.mark.parametrize("shape", [(6, 3), (6, 3, 4, 5)])
@pytest.mark.parametrize("affine", [True, False])
def test_the_pieces_of_batch_norm_add_up_to_batch_norm(shape, affine):
    x, upstream = torch.randn(shape) * 2 + 1, torch.randn(shape)
    weight, bias = (torch.randn(3), torch.randn(3)) if affine else (torch.ones(3), torch.zeros(3))
    running = [torch.randn(3), torch.rand(3)]
    device_running = on_device(running)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    expected = functional.batch_norm(leaves[0], *running, *leaves[1:], training=True, momentum=0.3)
    gradients = torch.autograd.grad(expected, leaves, upstream)
    weight, bias = (weight, bias) if affine else (None, None)

    replicas = x.split([4, 2])
    means, invstds = map(torch.stack, zip(*(run(torch.batch_norm_stats, part, 1e-5) for part in replicas), strict=True))
    counts = torch.tensor([part.numel() / 3 for part in replicas])
    mean, invstd = on_cpu(
        torch.batch_norm_gather_stats_with_counts(
            *on_device((x, means, invstds)), *device_running, 0.3, 1e-5, on_device(counts)
        )
    )
    close(on_cpu(device_running), running)
    close(run(torch.batch_norm_elemt, x, weight, bias, mean, invstd, 1e-5), expected)
    sums = run(torch.batch_norm_backward_reduce, upstream, x, mean, invstd, weight, True, True, True)
    close(sums[2:], gradients[1:])
    grad_input = run(torch.batch_norm_backward_elemt, upstream, x, mean, invstd, weight, *sums[:2], counts.int())
    close(grad_input, gradients[0])


def test_an_empty_replica_adds_nothing():
    means, invstds = torch.tensor([[1.0], [0.0]]), torch.tensor([[2.0], [0.0]])
    gather = torch.batch_norm_gather_stats_with_counts
    close(run(gather, means, means, invstds, None, None, 0.1, 1e-5, torch.tensor([5.0, 0.0])), (means[0], invstds[0]))


@pytest.mark.parametrize("statistics", [torch.float16, torch.float32])
def test_backward_reduce_returns_what_is_asked_for_in_the_dtype_of_the_statistics(statistics):
    x, ones = torch.randn(4, 3).half(), torch.ones(3, dtype=statistics)
    results = run(torch.batch_norm_backward_reduce, x, x, ones, ones, None, False, False, True)
    assert results[:3] == (None, None, None)
    close(results[3], x.float().sum(0).to(statistics))


def test_batch_norm_elemt_fills_out():
    x, ones, out = torch.randn(4, 3), torch.ones(3), torch.empty(0, device=nt.device())
    assert torch.batch_norm_elemt(*on_device((x, ones, ones, ones, 2 * ones)), 1e-5, out=out) is out
    close(out.cpu(), 2 * x - 1)


def test_statistics_of_the_wrong_length_are_refused():
    with pytest.raises(RuntimeError):
        run(torch.batch_norm_elemt, torch.ones(4, 3), None, None, torch.ones(1), torch.ones(3), 1e-5)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layers_match_the_cpu(kind, bias):
    layer, x, upstream = kind(3, 4, bias=bias), torch.randn(3, 2, 3), torch.randn(3, 2, 4)

    def step(layer, x, upstream):
        output = layer(x.requires_grad_())[0]
        return output, torch.autograd.grad(output, [x, *layer.parameters()], upstream)

    close(on_cpu(step(copy.deepcopy(layer).to(nt.device()), *on_device((x, upstream)))), step(layer, x, upstream))


def test_lstm_cell_with_a_gradient_for_the_cell_state_alone():
    cell, x = torch.nn.LSTMCell(3, 4), torch.randn(2, 3)

    def gradients(cell, x):
        return torch.autograd.grad(cell(x)[1].square().sum(), list(cell.parameters()))

    close(on_cpu(gradients(copy.deepcopy(cell).to(nt.device()), on_device(x))), gradients(cell, x))
    backward = torch.ops.aten._thnn_fused_lstm_cell_backward_impl
    assert run(backward, None, None, x, x, x.repeat(1, 4), True) == (None, None, None)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm"])
def test_a_product_of_halves_keeps_its_fp32_accumulator(name):
    batch = (2,) if name.startswith("b") else ()
    operands = [torch.randn(*batch, 4, 4).half() for _ in range(3 if "add" in name else 2)]
    factors = {"beta": 2, "alpha": 3} if "add" in name else {}
    expected = getattr(torch, name)(*(operand.double() for operand in operands), **factors).float()
    packet = getattr(torch.ops.aten, name)
    close(run(packet.dtype, *operands, torch.float32, **factors), expected)
    close(run(packet.dtype_out, *operands, torch.float32, **factors, out=torch.empty_like(expected)), expected)


@pytest.mark.simulator
def test_a_product_of_halves_gives_no_other_16_bit_dtype():
    with pytest.raises(RuntimeError, match="out_dtype"):
        run(torch.ops.aten.mm.dtype, torch.ones(4, 4).half(), torch.ones(4, 4).half(), torch.bfloat16)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3,), (3,), (1, 3), (3,)],
        [(2, 4, 3), (3,), (2, 4, 3), (3,)],
        [(3,), (2, 3, 4), (3,), (2, 3, 4)],
        [(1, 4, 3), (5, 3, 2), (1, 4, 3), (5, 3, 2)],
        [(2, 1, 4, 3), (5, 3, 2), (2, 5, 4, 3), (2, 5, 3, 2)],
    ],
)
def test_matmul_backward(shapes):
    left, right = (torch.randn(shape, requires_grad=True) for shape in shapes[:2])
    upstream = torch.randn_like(left @ right)
    actual = run(torch.ops.aten.matmul_backward, upstream, left.detach(), right.detach(), [True, True])
    assert [each.shape for each in actual] == shapes[2:]
    actual = tuple(each.sum_to_size(shape) for each, shape in zip(actual, shapes, strict=False))
    close(actual, torch.autograd.grad(left @ right, (left, right), upstream))


def test_depthwise_convolution():
    x, weight, bias = (torch.randint(-4, 5, shape).float() for shape in [(1, 2, 5, 5), (4, 1, 3, 3), (4,)])
    expected = torch.cat([functional.conv2d(x[:, [n // 2]], weight[[n]], bias[[n]], 2, 1) for n in range(4)], 1)
    same(run(torch.ops.aten._conv_depthwise2d, x, weight, [3, 3], bias, [2, 2], [1, 1], [1, 1]), expected)


def test_masked_scale():
    mask = torch.tensor([1, 0], dtype=torch.uint8)
    same(run(torch._masked_scale, torch.tensor([2.0, 3.0]), mask, 1.5), torch.tensor([3.0, 0.0]))
