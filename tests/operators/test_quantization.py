import functools
import itertools
import struct

import pytest
import torch
from torch.nn import functional

from tests.operators.harness import close, integers, on_device, ops, packed_int4, same

pytestmark = pytest.mark.simulator


def to_int8(values):
    return values.round().clamp(-128, 127).to(torch.int8)


def by_row(values, largest=127):
    scale = torch.linalg.vector_norm(values, torch.inf, -1) / largest
    return to_int8(values / scale[..., None]), scale


@pytest.mark.parametrize(
    ("dtype", "stored", "expected"),
    [
        (torch.qint8, torch.int8, [0, 2, 127, -128]),
        (torch.quint8, torch.uint8, [0, 2, 255, 0]),
        (torch.qint32, torch.int32, [0, 2, 2**31 - 1, -300]),
    ],
)
def test_quantize_rounds_ties_to_even_and_saturates(dtype, stored, expected):
    x = torch.tensor([1.0, 3.0, 1e12, -600.0])
    same(ops.npu_quantize(x, torch.tensor([2.0]), None, dtype, 0), torch.tensor(expected, dtype=stored))


def test_quantize_along_an_axis():
    x, scales, zeros = torch.randn(2, 8, 8) * 9, torch.rand(8) + 0.5, integers(-5, 5, 8)
    same(ops.npu_quantize(x, scales, zeros, torch.qint8), to_int8(x / scales[:, None] + zeros[:, None]))
    same(ops.npu_quantize(x, scales, None, torch.qint8, 1, False), to_int8(x * scales))
    same(ops.npu_quantize(x, scales, None, torch.qint8, -2, False), to_int8(x * scales[:, None]))
    for dtype in (torch.quint4x2, torch.int32):
        same(ops.npu_quantize(x, scales, None, dtype, -1, False), packed_int4((x * scales).round().clamp(-8, 7)))


def test_quantising_into_a_cache():
    cache, updates = torch.zeros(2, 2, 1, dtype=torch.int8), torch.tensor([[[1.0]], [[2.0]]])
    result = ops.npu_quant_scatter(cache, torch.tensor([1, 0]), updates, torch.tensor([0.25]), torch.ones(1))
    assert result.flatten().tolist() == [0, 5, 9, 0]


def test_int4_survives_packing():
    values, scale, offset = integers(-8, 8, 3, 16, dtype=torch.int32), torch.rand(16), torch.randn(16)
    packed = ops.npu_convert_weight_to_int4pack(values)
    same(packed, packed_int4(values))
    same(ops.npu_anti_quant(packed, scale, offset=offset), ((values + offset) * scale).half())
    same(ops.npu_anti_quant(values.char(), scale, dst_dtype=torch.bfloat16), (values * scale).bfloat16())


def test_packed_scales():
    scale = 1 + 2**-10 + 2**-11 + 2**-12
    for mode, kept in enumerate([1 + 2**-10, 1 + 2**-9]):
        word = struct.unpack("<I", struct.pack("<f", -kept))[0] + 2**46 + (512 - 3) * 2**37
        assert ops.npu_trans_quant_param(torch.tensor([-scale]), torch.tensor([-3.2]), mode).item() == word


def test_sign_bits():
    packed = ops.npu_sign_bits_pack(torch.tensor([1.0, -1, 0, -2, -3, -4, -5, 6, 7]), 2)
    assert packed.tolist() == [[0b10000101], [1]]
    signs = ops.npu_sign_bits_unpack(packed[0], 2, torch.float16)
    same(signs, torch.tensor([[1, -1, 1, -1], [-1, -1, -1, 1]]).half())


def test_dynamic_quantisation():
    x, smooth, ends = torch.randn(2, 2, 8), torch.randn(3, 8), torch.tensor([1, 1, 4], dtype=torch.int32)
    smoothed = x * smooth[[0, 2, 2, 2]].view_as(x)
    close(ops.npu_dynamic_quant(x), by_row(x))
    close(ops.npu_dynamic_quant(x, smooth_scales=smooth[0]), by_row(x * smooth[0]))
    close(ops.npu_dynamic_quant(x, smooth_scales=smooth, group_index=ends), by_row(smoothed))
    same(ops.npu_dynamic_quant(x, dst_type=torch.quint4x2)[0], packed_int4(by_row(x, 7)[0]))
    same(ops.npu_group_quant(x * 32, smooth, ends, offset=torch.ones(1)), to_int8(smoothed * 32 + 1))
    assert not any(result.any() for result in ops.npu_dynamic_quant(x * 0))


def test_asymmetric_quantisation_uses_the_whole_range():
    x = torch.randn(3, 8) + 4
    y, scale, offset = ops.npu_dynamic_quant_asymmetric(x)
    assert y.amin(1).tolist() == [-128] * 3 and y.amax(1).tolist() == [127] * 3
    assert ((y - offset[:, None]) - x / scale[:, None]).abs().max() <= 0.501


@pytest.mark.parametrize(("with_offset", "low", "offset"), [(True, -55, -73), (False, -127, 0)])
def test_the_scale_search_finds_the_grid_that_the_data_lies_on(with_offset, low, offset):
    data = torch.arange(low, low + (256 if with_offset else 255)) / 4
    cumsum = data.histc(2**16).cumsum(0).int()
    scale, found = ops.npu_ifmr(data, data[:1], data[-1:], cumsum, 1.0, 1.0, 0.5, 1.5, 0.125, with_offset)
    assert (scale.item(), found.item()) == (pytest.approx(0.25, rel=1e-3), offset)


def test_norms_that_quantise():
    x, other, gamma, beta = torch.randn(3, 8), torch.randn(3, 8), torch.randn(8), torch.randn(8)
    scale, zero = torch.tensor([0.0625]), torch.tensor([3], dtype=torch.int8)
    expected = to_int8((functional.rms_norm(x + other, [8], gamma, 1e-6) + beta) * 16 + 3)
    same(ops.npu_rms_norm_quant(x + other, gamma[None], beta[None], scale, zero), expected)
    same(ops.npu_add_rms_norm_quant(x, other, gamma, scale, zero, beta)[::2], (expected, x + other))
    same(ops.npu_add_rms_norm_quant(x, other, gamma, 1 / scale, zero, beta, div_mode=False)[0], expected)
    same(ops.npu_add_rms_norm_quant(x, other, gamma, gamma, None, beta, scale, zero)[1], expected)
    out = torch.empty(3, 8, dtype=torch.int8, device="npu")
    torch.ops.atb._npu_quant_rms_norm(*on_device((x + other, gamma, beta, scale, zero)), out, 1e-6)
    same(out.cpu(), expected)


def test_gates_that_quantise():
    x, bias = integers(-9, 9, 3, 8, dtype=torch.int32), integers(-9, 9, 2, 8, dtype=torch.int32)
    weights, tokens, smooth, counts = torch.rand(2, 8), torch.rand(3), torch.rand(2, 4), torch.tensor([1, 2])
    values = (x + bias[[0, 1, 1]]) * weights[[0, 1, 1]] * tokens[:, None]
    gated = values[:, :4] * functional.silu(values[:, 4:]) * smooth[[0, 1, 1]]
    options = {"weight_scale": weights, "activation_scale": tokens, "bias": bias, "quant_scale": smooth}
    close(ops.npu_dequant_swiglu_quant(x, **options, group_index=counts, quant_mode=1), by_row(gated))
    static = options | {"quant_scale": 1 / smooth, "quant_offset": torch.ones(2)}
    same(ops.npu_dequant_swiglu_quant(x, **static, group_index=counts)[0], to_int8(gated + 1))
    close(ops.npu_dequant_swiglu_quant(values, quant_mode=1, swiglu_mode=1), by_row(ops.npu_clipped_swiglu(values)))
    options = {"smooth_scales": smooth, "group_index": counts, "group_list_type": 1}
    close(ops.npu_swiglu_quant(values, **options, quant_mode=1), (by_row(gated)[0], 1 / by_row(gated)[1]))
    same(ops.npu_swiglu_quant(values, **options, offsets=torch.ones(2))[0], to_int8(gated + 1))


def test_quant_matmul():
    x, weight, bias = integers(-128, 128, 2, 3, 16), integers(-128, 128, 16, 8), integers(-99, 99, 8, dtype=torch.int32)
    scale, offset, tokens = 2.0 ** -integers(7, 11, 8).float(), integers(-9, 9, 8).float(), torch.rand(3)
    sums = x.int() @ weight.int()
    same(ops.npu_quant_matmul(x, weight, scale, bias=bias, output_dtype=torch.int32), sums + bias)
    expected = to_int8((sums + bias) * scale + offset)
    same(ops.npu_quant_matmul(x, weight, scale, bias=bias, offset=offset), expected)
    same(ops.npu_quant_matmul(x, weight, ops.npu_trans_quant_param(scale, offset), bias=bias), expected)
    actual = ops.npu_quant_matmul(x, weight, scale, pertoken_scale=tokens, bias=offset, output_dtype=torch.bfloat16)
    same(actual, (sums * scale * tokens[:, None] + offset).bfloat16())


def test_quant_matmul_in_int4():
    x, weight, scale, zeros = integers(-8, 8, 3, 16), integers(-8, 8, 16, 8), torch.rand(2, 8), integers(-2, 2, 2, 8)
    half, scale = {"output_dtype": torch.float16}, scale.half().float()  # a card keeps as many bits as fp16 has
    for packed in (packed_int4(weight), packed_int4(weight.T).T):
        same(ops.npu_quant_matmul(packed_int4(x), packed, scale[0], **half), (x.int() @ weight.int() * scale[0]).half())
    groups, half["group_sizes"] = torch.arange(16) // 8, [0, 0, 8]
    expected = x.float() @ ((weight - zeros[groups]) * scale[groups])
    close(ops.npu_quant_matmul(packed_int4(x), packed, scale, offset=zeros.half(), **half), expected.half(), 1e-3)
    expected = x.float() @ (weight * scale[groups])
    close(ops.npu_quant_matmul(packed_int4(x), packed, scale, **half), expected.half(), 1e-3)
    correction = 8 * (weight * scale[groups]).sum(0)
    close(ops.npu_quant_matmul(x, packed, scale, offset=correction, **half), expected.half(), 1e-3)


def test_weight_quantisation():
    x, weight, scale, offset = torch.randn(3, 80), integers(-8, 8, 80, 8), torch.rand(3, 8), torch.randn(3, 8)
    groups, bias, product = torch.arange(80) // 32, torch.randn(8), ops.npu_weight_quant_batchmatmul
    expected = x @ ((weight + offset[groups]) * scale[groups]) + bias
    close(product(x, packed_int4(weight), scale, offset, None, None, bias, 32), expected)
    x, scale, offset = x.bfloat16(), scale.bfloat16(), offset.bfloat16()
    rounded_once = ((weight + offset[0].double()) * scale[0].double()).bfloat16()
    same(product(torch.eye(80).bfloat16(), weight, scale[0], offset[0]), rounded_once)
    x, scale = x.float(), scale.float()
    same(product(x, weight, scale[0], None, scale[1], bias), to_int8(x @ (weight * scale[0]) * scale[1] + bias))


GROUP_LISTS = [
    {"group_list": torch.tensor([2, 2, 5]), "group_type": 0},
    {"group_list": torch.tensor([2, 0, 3]), "group_type": 0, "group_list_type": 1},
    {"group_list": torch.tensor([[0, 2], [2, 3], [1, 0]]), "group_type": 0, "group_list_type": 2},
    {"group_list": [2, 2, 5]},
]
OWNERS = [0, 0, 2, 2, 2]


@pytest.mark.parametrize(
    ("groups", "stacked"), [*itertools.product(GROUP_LISTS[:3], [True, False]), (GROUP_LISTS[3], False)]
)
def test_grouped_matmul_by_rows(groups, stacked):
    x, weight, bias = torch.randn(6, 4), torch.randn(3, 4, 2), torch.randn(3, 2)
    weights, biases = ([weight], [bias]) if stacked else (list(weight), list(bias))
    expected = torch.einsum("mk,mkn->mn", x[:5], weight[OWNERS]) + bias[OWNERS]
    (result,) = ops.npu_grouped_matmul([x], weights, bias=biases, split_item=2, **groups)
    close(result[:5], expected)
    assert result[5:].isnan().tolist() == [[True, True]]  # no group has this row


def test_grouped_matmul_of_separate_inputs_and_by_depth():
    xs, weights = [torch.randn(2, 4), torch.randn(3, 5)], [torch.randn(4, 2), torch.randn(5, 2)]
    expected = [x @ weight for x, weight in zip(xs, weights, strict=True)]
    close(ops.npu_grouped_matmul(xs, weights, group_type=-1), expected)
    close(ops.npu_grouped_matmul(xs, weights, group_type=0, split_item=2), [torch.cat(expected)])
    close(ops.npu_grouped_matmul(xs, weights, group_list=[2, 5]), expected)
    x, weight = xs[1], weights[1]
    by_depth = ops.npu_grouped_matmul([x], [weight], group_list=torch.tensor([2, 5]), group_type=2, split_item=3)
    close(by_depth, [torch.stack([x[:, :2] @ weight[:2], x[:, 2:] @ weight[2:]])])


@pytest.mark.parametrize(("act_type", "activation"), [(0, torch.clone), (1, torch.relu), (5, functional.silu)])
def test_quantised_grouped_matmul(act_type, activation):
    x, weight, scale, tokens = integers(-8, 8, 5, 8), integers(-8, 8, 3, 8, 8), torch.rand(3, 8), torch.rand(5)
    plain = torch.einsum("mk,mkn->mn", x.float(), weight[OWNERS].float()) * scale[OWNERS]
    expected = [activation(plain * tokens[:, None]).half()]
    options = GROUP_LISTS[0] | {"split_item": 3, "act_type": act_type}
    close(ops.npu_grouped_matmul([x.float()], [weight], antiquant_scale=[scale], **options), [activation(plain)])
    options |= {"per_token_scale": [tokens], "output_dtype": torch.float16}
    close(ops.npu_grouped_matmul([x], [weight], scale=[scale], **options), expected, 1e-3)
    options |= {"bias": [8 * weight.sum(1) * scale], "scale": [scale[:, None]]}
    close(ops.npu_grouped_matmul([x], [packed_int4(weight)], **options), expected, 1e-3)


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (RuntimeError, "group_type", lambda x: ops.npu_grouped_matmul([x], [x])),
        (RuntimeError, "never fall", lambda x: ops.npu_grouped_matmul([x], [x, x], group_list=[8, 4])),
        (RuntimeError, "end at 8", lambda x: ops.npu_grouped_matmul([x], [x, x], group_list=[4, 9])),
        (RuntimeError, "2 groups, but 1", lambda x: ops.npu_grouped_matmul([x], [x], group_list=[4, 8])),
        (RuntimeError, "agree", lambda x: ops.npu_grouped_matmul([x, x], [x, x], group_list=[4, 16])),
        (RuntimeError, "3 values for 8", lambda x: ops.npu_quant_matmul(x.char(), x.char(), x[0, :3])),
        (RuntimeError, "8 divides", lambda x: ops.npu_dynamic_quant(x[:, :7], dst_type=torch.quint4x2)),
        (RuntimeError, "quantised dtype", lambda x: ops.npu_quantize(x, x[0], None, torch.float16)),
        (NotImplementedError, "torch.float32", lambda x: ops.npu_quant_matmul(x, x, x[0])),
        (NotImplementedError, "weight torch.float32", lambda x: ops.npu_weight_quant_batchmatmul(x, x, x[0])),
        (NotImplementedError, "4-bit floats", lambda x: ops.npu_convert_weight_to_int4pack(x)),
        (NotImplementedError, "offset", lambda x: ops.npu_grouped_matmul([x], [x], offset=[x], group_type=-1)),
        (NotImplementedError, "scale", lambda x: ops.npu_grouped_matmul([x], [x], scale=[x], group_type=-1)),
    ],
)
def test_refusals(error, text, call):
    with pytest.raises(error, match=text):
        call(torch.ones(8, 8))


def test_quant_matmul_cuts_a_float_scale_unless_there_is_one_per_token():
    ones, scale = torch.ones(32, 32, dtype=torch.int8), torch.full((32,), 1 + 2**-10 - 2**-20)
    product = functools.partial(ops.npu_quant_matmul, ones, ones, scale, output_dtype=torch.half)
    assert (product()[0, 0], product(pertoken_scale=torch.ones(32))[0, 0]) == (32, 32.03125)
