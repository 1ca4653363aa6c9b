"""Kernels mean what they mean to the compiler, in Huawei's dialect."""

import warnings

import pytest
import torch
import triton
import triton.language as tl
from triton.language.math import rsqrt

import npu_testkit as nt
from npu_testkit._sim.triton import switches
from tests.triton.kernels import assert_computes

pytestmark = pytest.mark.simulator

HALF = tl.constexpr(0.5)
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def test_the_helper_fails_on_a_wrong_value():
    @triton.jit
    def same(x):
        return x

    with pytest.raises(AssertionError):
        assert_computes(same, torch.ones(1, 3), torch.tensor([[1, 1, 1.0000002]]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_step_rounds_to_nearest_even(dtype):
    @triton.jit
    def steps(x):
        return tl.where(x > -1, x * x + HALF * x, -tl.abs(x) - 3)

    x = random(37, 100, dtype=dtype)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, 1e-40])
    assert_computes(steps, x, torch.where(x > -1, x * x + 0.5 * x, -x.abs() - 3))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dot_accumulates_in_fp32(dtype):
    @triton.jit
    def gram(x):
        return tl.dot(x, x.T)

    x = random(5, 70, dtype=dtype)
    assert_computes(gram, x, x.float() @ x.float().T, rtol=1e-5, atol=1e-5)


def test_hf32_shortens_the_operands():
    @triton.jit
    def square(x):
        return tl.dot(x, x, input_precision="hf32")

    assert_computes(square, torch.tensor([[1 + 2**-14]]), torch.ones(1, 1))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name", "exp log sqrt tanh erf sigmoid log1p atan asinh erfinv lgamma floor reciprocal relu".split()
)
def test_maths_takes_narrow_floats(name, dtype):
    function = getattr(tl.extra.cann.libdevice, name)
    x = random(3, 11, dtype=dtype)
    assert_computes(function, x, getattr(torch, name)(x.double()).to(dtype), rtol=4 * torch.finfo(dtype).eps, atol=1e-6)


def test_maths_that_numpy_lacks_or_defines_otherwise():
    library = tl.extra.cann.libdevice
    x = torch.tensor([[-2.5, -0.5, 0.5, 4.0]])
    assert_computes(library.round, x, torch.tensor([[-3.0, -1, 1, 4]]))
    assert_computes(library.gamma, x, torch.tensor([[-0.9453087, -3.5449077, 1.7724539, 6]]), rtol=1e-6, atol=0)
    assert_computes(library.ilogb, x, torch.tensor([[1.0, -1, -1, 2]]))
    assert_computes(library.float_as_int, x, x.view(torch.int32))
    assert_computes(library.isnan, x.sqrt(), x < 0)
    with pytest.raises(ValueError, match=r"exp: Expected dtype .* got int32"):
        assert_computes(library.exp, x.int(), x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nextafter_steps_in_the_dtype(dtype):
    @triton.jit
    def towards_one(x):
        return tl.extra.cann.libdevice.nextafter(x, 1.0)

    x = torch.tensor([[-3, -0.0, 0, 0.5, 1, 7, torch.nan]], dtype=dtype)
    assert_computes(towards_one, x, x.nextafter(torch.ones_like(x)))


def test_a_builtin_imported_by_name():
    @triton.jit
    def by_name(x):
        return rsqrt(x) + x.sqrt()

    assert_computes(by_name, torch.full((1, 3), 4.0, dtype=torch.bfloat16), torch.full((1, 3), 2.5))


def test_and_or_not_work_lane_by_lane():
    @triton.jit
    def logic(x):
        return (x > 0 and x < 3 and True) or not (x > -2) or (len(x.shape) == 3 and x.missing)

    x = torch.arange(-3, 5)[None]
    assert_computes(logic, x, ((x > 0) & (x < 3)) | (x <= -2))


def test_a_block_is_no_condition():
    @triton.jit
    def branch(x):
        return x if x > 0 else -x

    with pytest.raises(ValueError, match=r"use tl.where"):
        assert_computes(branch, torch.ones(1, 2), torch.ones(1, 2))


def test_loop_variables_and_named_numbers_are_tensors():
    @triton.jit
    def loops(x):
        count, step = 0, 1
        for i in range(-3, 0):
            count += (i // 2).to(tl.int64)  # rounds towards zero, unlike Python
        for i in tl.static_range(-3, 0):
            count += i // 2
        for i in tl.extra.cann.extension.parallel(2, bind_sub_block=True):
            count += max(i, step) + tl.cdiv(i + 4, 4) + tl.cdiv(5, 4)
        return x + count

    assert_computes(loops, torch.zeros(1, 1, dtype=torch.int64), torch.tensor([[-2 - 4 + 9]]))


def test_casts():
    @triton.jit
    def saturated(x):
        return x.to(tl.int8, overflow_mode="saturate")

    @triton.jit
    def towards_zero(x):
        return x.to(tl.bfloat16, fp_downcast_rounding="rtz")

    x = torch.tensor([[-300.0, -1.999, 1.999, 127.5, 1e20]])
    assert_computes(saturated, x, torch.tensor([[-128, -1, 1, 127, 127]], dtype=torch.int8))
    assert_computes(towards_zero, x, (x.view(torch.int32) & -65536).view(torch.float32))


def test_maximum_and_clamp_drop_nan_unless_told():
    @triton.jit
    def dropping(x):
        return tl.maximum(x, 0.0) + tl.minimum(x, 1.0) + tl.clamp(x, 2.0, 3.0) + tl.max(x)

    @triton.jit
    def keeping(x):
        return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)

    x = torch.tensor([[torch.nan, 5]])
    assert_computes(dropping, x, torch.tensor([[8.0, 14]]))
    assert_computes(keeping, x, x)


@triton.jit
def _later_unless_zero(a, b):
    if b == 0:
        return a
    return b


@triton.jit
def _smaller_with_index(a, i, b, j):
    return tl.minimum(a, b), tl.where(b < a, j, i)


def test_sum_keeps_the_type_of_its_input_and_warns_where_other_tritons_differ():
    @triton.jit
    def plain(x):
        return tl.sum(x)

    @triton.jit
    def with_dtype(x):
        return tl.sum(x, dtype=tl.float32)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_computes(plain, torch.tensor([[100, 27]], dtype=torch.int8), torch.tensor(127))
        assert_computes(with_dtype, torch.tensor([[2048.0, 1]]), torch.tensor(2049.0))
    for function, x, expected in (
        (plain, torch.tensor([[100, 28]], dtype=torch.int8), -128),
        (plain, torch.tensor([[True, True]]), 1),
        (with_dtype, torch.tensor([[2048.0, 1]]).half(), 2048.0),
    ):
        with pytest.warns(nt.PortabilityWarning, match=r"(?s)does not widen.*return tl\.sum\(x"):
            assert_computes(function, x, torch.tensor(expected))


def test_the_types_of_scans():
    @triton.jit
    def scans(x):
        tl.static_assert(tl.cumsum(x, 1).dtype == tl.int32)
        tl.static_assert(tl.cumsum(x.to(tl.uint8), 1).dtype == tl.uint32)
        tl.static_assert(tl.cumsum(x, 1, dtype=tl.int64).dtype == tl.int64)
        tl.static_assert(tl.cumprod(x.to(tl.bfloat16), 1).dtype == tl.float32)
        return tl.cumprod(x, 1)

    assert_computes(scans, torch.tensor([[16, 9]], dtype=torch.int8), torch.tensor([[16, -112]]))


def test_reductions_and_scans():
    @triton.jit
    def built_in(x):
        largest, at = tl.max(x, 1, return_indices=True)
        totals = x.to(tl.int32).sum(1) + tl.sum(tl.cumsum(x, 1, reverse=True), 1) + tl.sum((x > 0).to(tl.int32))
        return totals + largest + at + tl.argmin(x, 1)

    @triton.jit
    def with_pairs(x):
        return tl.reduce((x, tl.arange(0, 7)[None, :].broadcast_to(3, 7)), 1, _smaller_with_index, keep_dims=True)[1]

    @triton.jit
    def with_a_branch(x):
        return tl.associative_scan(x, 1, _later_unless_zero) * 10 + tl.reduce(x, None, _later_unless_zero)

    x = (random(3, 7) * 40).to(torch.int8)
    suffixes = x.flip(1).cumsum(1).sum(1)
    assert_computes(built_in, x, x.sum(1) + x.amax(1) + x.argmax(1) + x.argmin(1) + suffixes + (x > 0).sum())
    assert_computes(with_pairs, x, x.argmin(1))
    assert_computes(with_a_branch, torch.tensor([[1, 0, 2], [3, 4, 0]]), torch.tensor([[14, 14, 24], [34, 44, 44]]))


def test_ordering_blocks_of_any_size():
    @triton.jit
    def ordered(x):
        return tl.topk(tl.flip(x, 0), 3) + tl.gather(tl.sort(x), tl.full((2, 3), 1, tl.int32), 1)

    @triton.jit
    def counted(x):
        return tl.histogram(tl.ravel(x), 3)

    x = random(2, 5)
    assert_computes(ordered, x, x.flip(0).topk(3).values + x.sort().values[:, 1:2])
    assert_computes(counted, torch.tensor([[0, 2, 2, 3, -1]], dtype=torch.int32), torch.tensor([1, 0, 2]))


@pytest.mark.parametrize("spelling", ["now", "older"])
def test_slices(spelling):
    dialect = tl.extra.cann.extension if spelling == "now" else tl

    @triton.jit
    def moved(x):
        odd = dialect.extract_slice(x, (0, 1), (1, 3), (1, 2))
        dialect.compile_hint(odd, "anything")
        return dialect.insert_slice(x, odd + dialect.get_element(x, (1, 0)), (1, 4), (1, 3), (1, 1))

    x = torch.arange(12).view(2, 6)
    assert_computes(moved, x, torch.tensor([[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 7, 9]]))


def test_a_slice_past_the_end_is_undefined_there():
    @triton.jit
    def tail(x):
        return tl.extract_slice(x, (0, 2), (1, 2), (1, 1))

    with switches.switched(poison=lambda dtype: 99):
        assert_computes(tail, torch.tensor([[1, 2, 3]]), torch.tensor([3, 99]))


def test_scaled_dot():
    @triton.jit
    def scaled(x):
        return tl.dot_scaled(x, tl.full((2, 2), -1, tl.int8), "bf16", x.T, None, "bf16")

    x = random(2, 64, dtype=torch.bfloat16)
    assert_computes(scaled, x, x.float() @ x.float().T / 2, rtol=1e-5, atol=1e-5)


def test_random_numbers_wrap_without_a_report():
    @triton.jit
    def mean(x):
        return tl.sum(tl.rand(7, tl.arange(0, 4096))) / 4096

    assert_computes(mean, torch.ones(1, 1), torch.tensor(0.5), rtol=0, atol=0.03)


def test_both_vector_sub_cores_run():
    @triton.jit
    def halves(out, DOT: tl.constexpr):
        if DOT:
            tl.dot(tl.zeros((2, 2), tl.float32), tl.zeros((2, 2), tl.float32))
        tl.store(out + tl.extra.cann.extension.sub_vec_id(), tl.extra.cann.extension.sub_vec_num())

    out = torch.zeros(3, device="npu")
    halves[(1,)](out, True)
    assert out.tolist() == [2, 2, 0]
    with pytest.raises(NotImplementedError, match="sub_vec_id"):
        halves[(1,)](out, False)


def test_what_is_not_modelled_is_named():
    from triton.language.extra import libdevice

    @triton.jit
    def bessel(x):
        return libdevice.j1(x)

    @triton.jit
    def assembly(x):
        return tl.inline_asm_elementwise("nop", "=r,r", [x], tl.float32, True, 1)

    x = torch.ones(1, 1)
    for function, name in (bessel, "libdevice.j1"), (assembly, "inline_asm"), (tl.extra.cann.extension.copy, "copy"):
        with pytest.raises(NotImplementedError, match=f"does not model .*{name}"):
            assert_computes(function, x, x)


def test_assertions_and_prints(capsys):
    @triton.jit
    def checked(x):
        tl.static_assert(x.shape[1] == 2, "two columns")
        tl.static_print("columns", x.shape[1])
        tl.device_print("x", x)
        assert x >= 0, "negative"
        tl.assume(x < 9)
        return x

    assert_computes(checked, torch.tensor([[1, 2]]), torch.tensor([[1, 2]]))
    assert capsys.readouterr().out == "columns 2\npid (0, 0, 0) x [[1 2]]\n"
    for values, message in ([1], "two columns"), ([1, -1], "negative"), ([1, 9], "tl.assume"):
        with pytest.raises((triton.CompilationError, switches.KernelFaultError), match=message):
            assert_computes(checked, torch.tensor([values]), torch.tensor([values]))
