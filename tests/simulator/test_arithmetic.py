import copy

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt

pytestmark = pytest.mark.simulator
HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "operator",
    [
        lambda x: functional.layer_norm(x, (64,)),
        lambda x: x.logsumexp(1),
        lambda x: x.cumsum(1),
        lambda x: x @ x.t(),
        lambda x: x.clone().addcmul_(x, x, value=0.3),
        lambda x: torch.var(x, 1, out=x.new_empty(0)),
        lambda x: functional.avg_pool3d(x.view(1, 8, 8, 8), 2),
        lambda x: torch.cdist(x[:3], x[3:]),
    ],
)
def test_16_bit_floats_are_computed_in_fp32_and_rounded_once(dtype, operator):
    values = torch.randn(8, 64).to(dtype)
    result = operator(values.npu())
    assert result.dtype == dtype
    assert torch.equal(result.cpu(), operator(values.float()).to(dtype))


def test_dtypes_follow_torch_promotion():
    half, single = torch.ones(2).half().npu(), torch.ones(2).npu()
    assert ((half + single).dtype, (half * single[0]).dtype) == (torch.float32, torch.float16)
    assert (half * 60000).sum(dtype=torch.float32).item() == 120000
    assert (half * 0.1 == 0.1).all()


def test_normalisation_keeps_fp32_statistics_and_parameter_gradients():
    values = torch.randn(4, 3).half().npu().requires_grad_()
    assert [t.dtype for t in torch.native_layer_norm(values, (3,), None, None, 1e-5)] == [
        torch.half,
        *[torch.float] * 2,
    ]
    norm = torch.nn.BatchNorm1d(3).npu()
    output = norm(values)
    output.sum().backward()
    assert (output.dtype, values.grad.dtype, norm.weight.grad.dtype) == (torch.half, torch.half, torch.float)
    torch.testing.assert_close(norm.running_mean.cpu(), values.detach().cpu().float().mean(0) / 10)
    norm = torch.nn.BatchNorm1d(3).half().npu()
    norm(values)
    torch.testing.assert_close(norm.running_mean.cpu(), (values.detach().cpu().float().mean(0) / 10).half())


def convolve_with_one(value):
    values = torch.full((1, 1, 1, 1), value, device="npu", requires_grad=True)
    bias = torch.zeros(1, device="npu", requires_grad=True)
    output = functional.conv2d(values, torch.ones(1, 1, 1, 1, device="npu"), bias)
    output.backward(values.detach())
    return output.item(), values.grad.item(), bias.grad.item()


def multiply_by_one(value):
    return (torch.full((1, 1), value, device="npu") @ torch.ones(1, 1, device="npu")).item()


def test_hf32_rounds_convolution_operands_with_ties_away_from_zero():
    tie = 1 + 2**-12
    assert convolve_with_one(tie) == (1 + 2**-11, 1 + 2**-11, tie)
    assert convolve_with_one(-tie)[0] == -1 - 2**-11
    assert convolve_with_one(1 + 2**-13)[0] == 1
    torch.npu.conv.allow_hf32 = False
    assert convolve_with_one(tie) == (tie, tie, tie)


def test_hf32_keeps_every_nan():
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert functional.conv1d(nans.view(1, 1, 2).npu(), torch.ones(1, 1, 1).npu()).isnan().all()


def test_matmul_switches():
    value = 1 + 2**-11 + 2**-20
    assert multiply_by_one(value) == value
    torch.npu.matmul.allow_hf32 = True
    assert multiply_by_one(value) == 1 + 2**-11
    assert torch.npu.matmul.cube_math_type is None
    torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_FP16
    assert (multiply_by_one(value), torch.npu.matmul.cube_math_type) == (1 + 2**-10, 2)
    with pytest.raises(TypeError, match="must be a bool"):
        torch.npu.conv.allow_hf32 = 1
    with pytest.raises(TypeError, match="CubeMathType"):
        torch.npu.matmul.cube_math_type = 2


def test_the_950_has_a_shorter_hf32(use_chip):
    use_chip("950")
    assert convolve_with_one(1 + 2**-11)[0] == 1 + 2**-10


def test_first_generation_chips_saturate_and_lack_bf16(use_chip):
    assert torch.tensor([12.0]).half().npu().exp().item() == float("inf")
    use_chip("910A")
    assert (torch.npu.is_bf16_supported(), torch.npu.get_device_name()) == (False, "Ascend910PremiumA")
    assert not torch.npu.get_npu_overflow_flag()
    assert torch.tensor([12.0]).half().npu().exp().item() == 65504
    assert torch.tensor([-1.0]).half().npu().sqrt().item() == 0
    assert torch.tensor([-1e6]).npu().half().item() == -65504
    assert torch.ones(1).half().npu().copy_(torch.tensor([1e6]).npu()).item() == 65504
    assert torch.npu.get_npu_overflow_flag()
    torch.npu.clear_npu_overflow_flag()
    assert not torch.npu.utils.npu_check_overflow(0.0)
    assert multiply_by_one(1 + 2**-12) == 1
    with pytest.raises(RuntimeError, match="DT_BFLOAT16"):
        torch.ones(1).bfloat16().npu().exp()
    with pytest.raises(RuntimeError, match="do not support Complex"):
        torch.ones(1, dtype=torch.complex64).npu()


def test_the_float64_rule(npu):
    assert torch.ones(1).double().npu().dtype == torch.ones(1).npu().to(npu, torch.float64).dtype == torch.float64
    with pytest.warns(UserWarning, match="do not support double dtype") as caught:
        assert [torch.ones(1).npu().double().dtype for _ in range(2)] == [torch.float32] * 2
    assert [warning.filename for warning in caught] == [__file__]
    matrix = torch.ones(2, 2, dtype=torch.float64, device=npu)
    with pytest.raises(RuntimeError, match="DT_DOUBLE"):
        matrix @ matrix


@pytest.mark.parametrize(
    "operator",
    [
        lambda x, index: functional.nll_loss(x, index),
        lambda x, index: x.index_fill(0, index, 7),
        lambda x, index: x.take(index),
        lambda x, index: x.index_copy(0, index, x),
    ],
)
def test_int32_indices_and_targets(operator):
    values, index = torch.randn(2, 3), torch.tensor([1, 0])
    assert torch.equal(operator(values.npu(), index.int().npu()).cpu(), operator(values, index))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_one_hot_answers_in_the_dtype_of_its_input(npu, dtype):
    result = functional.one_hot(torch.tensor([1, 0], dtype=dtype, device=npu))
    assert (result.dtype, result.tolist()) == (dtype, [[0, 1], [1, 0]])


def test_matrix_products_promote_mixed_floats():
    low, full = torch.randn(3, 4).half(), torch.randn(4, 2)
    assert torch.equal((low.npu() @ full.npu()).cpu(), (low.float() @ full).half())
    assert torch.equal((full.t().npu() @ low.t().npu()).cpu(), full.t() @ low.t().float())
    with pytest.raises(RuntimeError, match="dtype"):
        low.int().npu() @ full.npu()


def test_half_to_float_softmax():
    values = torch.randn(2, 5).half()
    leaf = values.npu().requires_grad_()
    output = torch._softmax(leaf, 1, True)
    assert torch.equal(output.cpu(), values.float().softmax(1))
    output[:, 0].sum().backward()
    wide = values.float().requires_grad_()
    wide.softmax(1)[:, 0].sum().backward()
    assert torch.equal(leaf.grad.cpu(), wide.grad.half())


def test_real_mistakes_still_raise():
    with pytest.raises(RuntimeError, match="must match the size"):
        torch.ones(2).npu() + torch.ones(3).npu()
    with pytest.raises(IndexError, match="out of bounds"):
        functional.nll_loss(torch.ones(1, 2).npu(), torch.tensor([5]).int().npu())


def test_the_device_has_its_own_random_stream(npu):
    torch.manual_seed(3)
    host_state = torch.get_rng_state()
    drawn = [torch.rand(4, device=npu).cpu(), functional.dropout(torch.ones(64, device=npu)).cpu()]
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(drawn[0], torch.rand(4))
    torch.npu.manual_seed(3)
    assert torch.npu.initial_seed() == 3
    states = torch.npu.get_rng_state_all()
    for _ in range(2):
        assert torch.equal(torch.empty(4, device=npu).uniform_().cpu(), drawn[0])
        assert torch.equal(functional.dropout(torch.ones(64, device=npu)).cpu(), drawn[1])
        torch.npu.set_rng_state_all(states)
    torch.npu.seed()
    assert torch.npu.initial_seed() != 3


def test_generators(npu):
    generator = torch.Generator(npu).manual_seed(5)
    assert isinstance(generator, torch.Generator)
    assert (generator.device, torch.Generator().device.type) == (npu, "cpu")
    twins = [generator.clone_state(), copy.deepcopy(generator)]
    drawn = torch.randn(3, device=npu, generator=generator).tolist()
    assert [torch.randn(3, device=npu, generator=twin).tolist() for twin in twins] == [drawn] * 2
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.randn(3, device=npu, generator=torch.Generator())


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_policies(npu, dtype):
    values = torch.rand(2, 2, device=npu)
    with torch.npu.amp.autocast(dtype=dtype):
        assert (torch.npu.is_autocast_enabled(), torch.npu.get_autocast_dtype()) == (True, dtype)
        low = functional.linear(values, values)
        assert [t.dtype for t in (low, low.relu(), low.sum(dtype=dtype), low.atan2(low))] == [dtype] * 4
        assert [t.dtype for t in (low.exp(), low.softmax(0), low[0].dot(values[0]))] == [torch.float32] * 3
        assert (values.cpu() @ values.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(values, values)


@pytest.mark.parametrize(
    ("chip", "dynamic", "scale", "stepped"),
    [("910B", True, 2.0**15, False), ("910A", True, 2.0**15, False), ("910B", False, 2.0**16, True)],
)
def test_grad_scaler_on_overflow(npu, use_chip, chip, dynamic, scale, stepped):
    use_chip(chip)
    weight = torch.ones(1, device=npu, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.npu.amp.GradScaler(dynamic=dynamic)
    scaler.scale(weight.half().float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), weight.item() != 1) == (scale, stepped)


def test_histc_counts_integers_in_their_dtype():
    counts = torch.histc(torch.tensor([0, 1, 1], dtype=torch.int32).npu(), 2, 0, 1)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 2])


def test_autocast_leaves_alone_what_torch_npu_has_no_rule_for():
    images = torch.ones(1, 1, 2, 2).half().npu()
    with torch.autocast("npu", torch.float16):
        assert functional.interpolate(images, scale_factor=2.0).dtype == torch.float16


def test_the_bias_of_a_convolution_without_input_channels_has_a_gradient_of_its_shape():
    bias = torch.ones(3, device="npu", requires_grad=True)
    functional.conv2d(torch.ones(2, 0, 4, 4).npu(), torch.ones(3, 0, 1, 1).npu(), bias).sum().backward()
    assert bias.grad.tolist() == [0, 0, 0]


def test_renorm_with_p_0_counts_the_nonzero_elements():
    values = torch.tensor([[3.0, 0, 0], [4, 2, 0]])
    torch.testing.assert_close(values.npu().renorm(0, 0, 1).cpu(), torch.tensor([[3.0, 0, 0], [2, 1, 0]]))


def test_bincount_sums_16_bit_weights_in_float64_as_the_cpu_does():
    assert torch.bincount(torch.tensor([1, 1]).npu(), torch.ones(2).half().npu()).dtype == torch.float64


def test_only_matrix_products_heed_cube_math_type():
    torch.npu.conv.allow_hf32 = False
    torch.npu.matmul.cube_math_type = torch.npu.CubeMathType.USE_FP16
    assert convolve_with_one(1 + 2**-12)[0] == 1 + 2**-12


def test_foreach_rounds_each_step_in_fp16_only():
    x, y, z = torch.rand(3, 500).half() + 1
    on_card = [[tensor.npu()] for tensor in (x, y, z)]
    assert torch.equal(torch._foreach_sub(*on_card[:2], alpha=5)[0].cpu(), x - y * 5)
    assert not torch.equal(x - y * 5, (x.float() - y.float() * 5).half())
    assert torch.equal(torch._foreach_addcmul(*on_card, torch.tensor([3.0]))[0].cpu(), x + y * z * 3)
    torch._foreach_addcdiv_(*on_card, [3])
    assert torch.equal(on_card[0][0].cpu(), x + y / z * 3)
    low = x.bfloat16()
    assert torch.equal(torch._foreach_sub([low.npu()], [low.npu()], alpha=-5)[0].cpu(), (low.float() * 6).bfloat16())
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_sub(on_card[0], on_card[1] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("operator", [torch.add, torch.sub, torch.mul, torch.div])
def test_16_bit_arithmetic_rounds_once_whatever_the_second_operand(operator, dtype):
    first, second = (torch.randn(4099).mul(100).to(dtype) for _ in range(2))
    for other in (second, second[0], 1.2345):
        is_tensor = torch.is_tensor(other)
        expected = operator(first.float(), other.float() if is_tensor else other).to(dtype)
        assert torch.equal(operator(first.npu(), other.npu() if is_tensor else other).cpu(), expected)


def test_batch_norm_may_read_expanded_16_bit_statistics():
    x, one = torch.randn(4, 3).half(), torch.ones(1).half()
    result = torch.nn.functional.batch_norm(x.npu(), one.npu().expand(3), one.npu().expand(3), eps=1e-30)
    assert torch.equal(result.cpu(), x - 1)


@pytest.mark.filterwarnings("ignore")
def test_a_saturating_chip_takes_compressed_sparse_tensors(use_chip):
    use_chip("310P")
    result = torch.eye(3).to_sparse_csr().npu().half()
    assert torch.equal(result.cpu().to_dense(), torch.eye(3).half())


def test_batch_norms_backward_pass_takes_statistics_with_gaps():
    x, statistics, weight = torch.randn(4, 10), torch.rand(2, 20) + 1, torch.ones(10)
    gradients = []
    for device, (mean, variance) in (("cpu", statistics[:, ::2].contiguous()), ("npu", statistics.npu()[:, ::2])):
        leaf = weight.to(device, copy=True).requires_grad_()
        functional.batch_norm(x.to(device), mean, variance, leaf).sum().backward()
        gradients.append(leaf.grad.cpu())
    assert torch.equal(*gradients)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_fp16_result_saturates_whatever_the_dtype_of_the_operands(use_chip, jit_compile):
    use_chip("310P")
    torch.npu.set_compile_mode(jit_compile=jit_compile)
    large = torch.full((2,), 6e4).npu()
    results = large.half().add_(large), torch.add(large, large, out=large.half()), large.sum(dtype=torch.half)
    assert [result.max().item() for result in (*results, (2 * large).half())] == [65504] * 4


def test_the_judge_knows_that_the_310p_multiplies_within_the_range_of_fp16(use_chip):
    use_chip("310P")
    args = torch.rand(4, 8) * 1e-8, torch.rand(8, 4)  # fp16 has only zeros for these
    with pytest.raises(nt.MismatchError, match="and the CPU at the same dtype 100%"):
        nt.assert_parity(torch.mm, args)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cpus_own_kernels_round_once_where_they_are_trusted_to(dtype):
    from npu_testkit._sim.rules.precision import ROUNDED_ONCE_ALONE

    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    for operator in (getattr(torch.ops.aten, name) for name in sorted(ROUNDED_ONCE_ALONE)):
        for values in (every, every[::2]):
            actual, expected = operator(values), operator(values.float()).to(dtype)
            # Two builds of an fp32 function may differ in its last bit, which rarely decides the rounding.
            assert ((actual != expected) & ~expected.isnan()).sum() <= 8, operator


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("operator", [torch.add, torch.sub, torch.mul, torch.div])
def test_a_number_may_be_the_first_operand(operator, dtype):
    x = torch.arange(1, 9).to(dtype)
    assert operator(0.3, x.to(nt.device())).cpu().equal(operator(0.3, x.float()).to(dtype))
