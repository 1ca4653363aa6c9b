import warnings

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit.compat import create_dtype_tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draw(dtype, low, high, shape=2000):
    return nt.create_common_tensor([dtype, -1, shape], low, high)[0]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        *((dtype, -100, 100) for dtype in (np.float16, np.float32, np.float64, np.int8, np.int32, np.int64)),
        (np.uint8, 0, 256),
        (np.int32, -3, 3),
        (np.int32, 1, 3),
        (np.float32, 2, 2),
        (np.int32, -1, -1),
        (np.bool_, 1, 1),
        (np.bool_, 0, 0),
        (np.complex64, 1, 1),
    ],
)
def test_values_are_one_uniform_draw_cast_to_the_dtype(dtype, low, high):
    np.random.seed(5)
    expected = np.random.uniform(low, high, (30, 7)).astype(dtype)
    np.random.seed(5)
    cpu, npu = nt.create_common_tensor([dtype, -1, (30, 7), "further", "fields"], low, high)
    assert cpu.numpy().tobytes() == npu.cpu().numpy().tobytes() == expected.tobytes()
    assert (cpu.device.type, npu.device.type) == ("cpu", nt.device().type)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.complex64, torch.bfloat16])
def test_every_dtype_leaves_the_stream_where_a_float_would(dtype):
    np.random.seed(5)
    draw(dtype, -2, 2, 10)
    after = np.random.rand()
    assert after == np.random.RandomState(5).rand(11)[-1]


@pytest.mark.parametrize(("low", "high", "values"), [(-2, 2, [-2, -1, 0, 1]), (-1, 1, [-1, 0]), (-2, 0, [-2, -1])])
def test_narrow_integer_ranges_are_even_and_exclude_the_upper_bound(low, high, values):
    found, counts = draw(np.int32, low, high).unique(return_counts=True)
    assert found.tolist() == values
    assert counts.max() < 1.3 * counts.min()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-100, 100), (0, 100)])
def test_bools_take_both_values(low, high):
    assert 0.4 < draw(bool, low, high).float().mean() < 0.6


def test_complex_values_keep_the_real_draw_and_gain_an_imaginary_one():
    np.random.seed(5)
    values = draw(np.complex128, 1, 3)
    assert values.real.tolist() == np.random.RandomState(5).uniform(1, 3, 2000).tolist()
    assert 1 <= values.imag.min() < 1.1 < 2.9 < values.imag.max() <= 3
    assert abs(np.corrcoef(values.real, values.imag)[0, 1]) < 0.1
    np.random.seed(5)
    assert torch.equal(draw(np.complex128, 1, 3), values)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "text"),
    [
        (np.int32, 0, 1, "0 throughout"),
        (np.int32, -1, 0, "0 throughout"),
        (np.bool_, 1, 100, "True throughout"),
        (np.uint8, -100, 100, "wraps"),
        (np.int8, 0, 200, "wraps"),
        (np.float16, -1e5, 1e5, "overflows beyond 65504"),
        (np.float32, 5, 1, "minValue above maxValue"),
    ],
)
def test_a_useless_range_keeps_its_draw_and_warns_at_the_call(dtype, low, high, text):
    np.random.seed(5)
    with pytest.warns(UserWarning, match=text) as caught:
        values = draw(dtype, low, high)
    assert [warning.filename for warning in caught] == [__file__]
    with np.errstate(all="ignore"):
        assert values.tolist() == np.random.RandomState(5).uniform(low, high, 2000).astype(dtype).tolist()


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        *((name, torch.bfloat16) for name in (torch.bfloat16, "bfloat16", "bf16", " BF16", "torch.bfloat16")),
        ("fp16", torch.float16),
        ("float", torch.float64),
        ("torch.float", torch.float32),
        (np.dtype(">i4"), torch.int32),
        (int, torch.int64),
        (torch.float8_e4m3fn, torch.float8_e4m3fn),
    ],
)
def test_dtype_spellings(given, dtype):
    assert [tensor.dtype for tensor in nt.create_common_tensor([given, -1, 3], 0, 9, device="cpu")] == [dtype, dtype]


@pytest.mark.parametrize(
    ("given", "shape"),
    [(3, (3,)), ((), ()), ([], ()), ([2, 0], (2, 0)), (torch.Size([2]), (2,)), (np.array([2, 1]), (2, 1))],
)
@pytest.mark.parametrize("dtype", [np.float32, bool, np.int32, np.complex64, torch.bfloat16])
def test_shape_spellings(given, shape, dtype):
    assert [tensor.shape for tensor in nt.create_common_tensor([dtype, -1, given], -1, 1)] == [shape, shape]


@pytest.mark.parametrize("device", [None, "cpu", torch.device("cpu")])
def test_the_two_results_share_no_memory(device):
    cpu, npu = nt.create_common_tensor([np.float32, 2, 4], 1, 2, device)
    cpu.zero_()
    assert npu.min().item() >= 1


@pytest.mark.ascend
def test_a_device_may_be_named_or_numbered():
    for device in ("npu", nt.device().index):
        assert nt.create_common_tensor([np.float32, -1, 4], 1, 2, device)[1].device == nt.device()


@pytest.mark.simulator
@pytest.mark.usefixtures("internal_formats")
class TestFormats:
    @pytest.mark.parametrize("given", [29, "FRACTAL_NZ", "nz", nt.Format.FRACTAL_NZ])
    def test_spellings(self, given):
        cpu, npu = nt.create_common_tensor([np.float16, given, (17, 33)], -1, 1)
        assert nt.formats.format_of(npu) == 29
        assert torch.equal(npu.cpu(), cpu)

    def test_a_refused_format_names_the_switch(self):
        torch.npu.config.allow_internal_format = False
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                nt.create_common_tensor([np.float16, 29, (17, 33)], -1, 1)
        finally:
            torch.npu.config.allow_internal_format = True
        assert "allow_internal_format = True" in str(caught[-1].message)
        assert caught[-1].filename == __file__

    def test_a_format_that_cannot_hold_the_shape(self):
        with pytest.raises(ValueError, match=r"format NDC1HWC0 does not fit the shape \[2, 3\]"):
            nt.create_common_tensor([np.float16, 32, (2, 3)], -1, 1)


def test_formats_do_not_apply_on_the_cpu():
    with pytest.warns(UserWarning, match="not applicable on cpu"):
        nt.create_common_tensor([np.float16, 29, (4, 4)], -1, 1, "cpu")


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (("float32", 0, 1), TypeError, "item must be"),
        (([np.float32, 0], 0, 1), ValueError, "has no shape"),
        (([None, 0, 2], 0, 1), TypeError, "dtype"),
        (([0, np.float32, 2], 0, 1), TypeError, "dtype"),
        ((["flaot32", 0, 2], 0, 1), ValueError, "dtype"),
        (([str, 0, 2], 0, 1), TypeError, "dtype"),
        (([torch.qint8, 0, 2], 0, 1), ValueError, "dtype"),
        (([np.float32, 99, 2], 0, 1), ValueError, "format"),
        (([np.float32, 16, 2], 0, 1), ValueError, "format"),
        (([np.float32, (2, 3), 0], 0, 1), TypeError, "format"),
        (([np.float32, 0, (2.5,)], 0, 1), TypeError, "shape"),
        (([np.float32, 0, None], 0, 1), TypeError, "shape"),
        (([np.float32, 0, (-1,)], 0, 1), ValueError, "shape"),
        (([np.float32, 0, 2], "0", 1), TypeError, "minValue"),
        (([np.float32, 0, 2], np.zeros(2), 1), TypeError, "minValue"),
        (([np.float32, 0, 2], 0, np.inf), ValueError, "maxValue"),
        (([np.float32, 0, 2], 0, 1, "gpu"), ValueError, "device is 'gpu'"),
    ],
)
def test_bad_input_names_its_field_and_draws_nothing(arguments, error, text):
    np.random.seed(5)
    with pytest.raises(error, match=text):
        nt.create_common_tensor(*arguments)
    assert np.random.rand() == np.random.RandomState(5).rand()


class TestCreateDtypeTensor:
    @pytest.mark.parametrize(
        "name", ["float64", "bfloat16", "int8", "int16", "int64", "uint8", "complex64", "bool", "float16"]
    )
    def test_gives_the_dtype_asked_for(self, name):
        cpu, other = create_dtype_tensor((50,), getattr(torch, name), device="cpu")
        assert cpu.dtype == other.dtype == getattr(torch, name)
        assert cpu.to(torch.complex128).real.abs().max() <= 5
        assert len(set(cpu.tolist())) > 1

    def test_keeps_the_draws_of_the_dtypes_that_always_worked(self):
        np.random.seed(5)
        found = [create_dtype_tensor(9, dtype)[1].tolist() for dtype in (torch.bool, torch.float32, np.int32)]
        stream = np.random.RandomState(5)
        assert found[0] == stream.randint(0, 2, 9).astype(bool).tolist()
        assert found[1] == stream.uniform(-5, 5, 9).astype(np.float32).tolist()
        assert found[2] == stream.randint(-5, 6, 9).tolist()

    def test_large_integers_stay_in_range(self):
        values = create_dtype_tensor(99, torch.int64, min_value=2**40, max_value=2**40 + 1)[0]
        assert set(values.tolist()) == {2**40, 2**40 + 1}

    @pytest.mark.parametrize(("low", "high", "values"), [(-3, 0, {-3, -2, -1}), (-1, 1, {-1, 1})])
    def test_no_zero_stays_in_range(self, low, high, values):
        assert set(create_dtype_tensor(99, torch.int32, -1, low, high, no_zero=True)[0].tolist()) == values

    def test_no_zero_sees_what_rounding_makes_zero(self):
        assert create_dtype_tensor(999, torch.float16, -1, 0, 1e-7, no_zero=True)[0].all()

    @pytest.mark.parametrize(
        ("dtype", "low", "high", "text"),
        [(torch.int32, 0, 0, "only zero"), (torch.uint8, -9, -1, "no value"), (torch.float32, 2, 1, "above")],
    )
    def test_an_impossible_range(self, dtype, low, high, text):
        with pytest.raises(ValueError, match=text):
            create_dtype_tensor(3, dtype, -1, low, high, no_zero=True)
