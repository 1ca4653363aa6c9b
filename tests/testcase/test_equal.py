"""assertEqual, its negation, and the assertions built on it."""

import dataclasses
import datetime
from collections import OrderedDict

import numpy as np
import pytest
import torch

import npu_testkit as nt
from tests.testcase.outcomes import FAIL, INF, NAN, PASS, WARN, half, outcome, tensor, twice


@dataclasses.dataclass
class Point:
    x: object


def quantized(scale, values=(1.0, 2.0)):
    return twice(lambda: torch.quantize_per_tensor(tensor(*values), scale, 0, torch.qint8))[0]


def per_channel(scale):
    return twice(lambda: torch.quantize_per_channel(torch.ones(1, 2), tensor(scale), tensor(0), 0, torch.qint8))[0]


ROWS = {
    "int8 upwards": (FAIL, tensor(1, dtype=torch.int8), tensor(100, dtype=torch.int8)),
    "int8 across its range": (FAIL, tensor(-128, dtype=torch.int8), tensor(0, dtype=torch.int8)),
    "a lost fraction": (FAIL, tensor(1), tensor(1.9)),
    "seven is not True": (FAIL, tensor(True), tensor(7)),
    "one is True": (PASS, tensor(True), tensor(1)),
    "a wrap to zero": (FAIL, tensor(0, dtype=torch.uint8), tensor(256)),
    "a lost imaginary part": (FAIL, tensor(1.0), tensor(1 + 5j)),
    "the minimum of int32": (FAIL, tensor(-(2**31), dtype=torch.int32), tensor(0, dtype=torch.int32)),
    "the minimum of int64": (FAIL, tensor(-(2**63)), tensor(0)),
    "an integer that fp64 cannot hold": (FAIL, tensor(2**53 + 1), tensor(2.0**53, dtype=torch.float64)),
    "opposite infinities": (FAIL, tensor(INF), tensor(-INF)),
    "ndarrays that broadcast": (FAIL, np.ones((2, 1)), np.ones(2)),
    "empty ndarrays of two shapes": (FAIL, np.ones((0, 3)), np.ones((0, 5))),
    "empty and not": (FAIL, torch.ones(0), torch.ones(1)),
    "ndarrays of two dtypes": (PASS, np.ones(2), np.ones(2, int)),
    "the same with exact_dtype": (FAIL, np.ones(2), np.ones(2, int), {"exact_dtype": True}),
    "numbers have no dtype": (PASS, half(1, 2), [1, 2], {"exact_dtype": True}),
    "a dict and a list": (FAIL, {"a": 1}, ["a"]),
    "a string and a list": (FAIL, "ab", ["a", "b"]),
    "equal infinities": (PASS, tensor(INF, 1.0), tensor(INF, 1.0)),
    "unequal beside an infinity": (FAIL, tensor(INF, 1.0), tensor(INF, 2.0)),
    "Python infinities": (PASS, INF, INF),
    "Python NaNs": (PASS, NAN, NAN),
    "NaNs in ndarrays": (WARN, np.array([NAN]), np.array([NAN])),
    "frozensets": (PASS, frozenset([0, 8]), frozenset([8, 0])),
    "unequal sets": (FAIL, {1, 2}, {1, 3}),
    **{str(t): (PASS, *twice(lambda t=t: tensor(3.0).to(t))) for t in (torch.uint16, torch.uint32, torch.float8_e5m2)},
    "CSR": (PASS, *twice(lambda: torch.eye(2).to_sparse_csr())),
    "sparse and dense": (FAIL, torch.eye(2).to_sparse(), torch.eye(2)),
    "quantized": (PASS, quantized(0.5), quantized(0.5)),
    "quantized on another scale": (FAIL, quantized(0.5), quantized(0.25)),
    "quantized one step apart": (PASS, quantized(4.0, [40.0]), quantized(4.0, [44.0]), {"prec": 1}),
    "quantized by channel": (PASS, per_channel(0.5), per_channel(0.5)),
    "by channel on another scale": (FAIL, per_channel(0.5), per_channel(0.51)),
    "a number and None": (FAIL, 1, None),
    "a number and a string": (FAIL, 1, "1"),
    "a list and a number": (FAIL, [1, 1], 1.0),
    "a tensor and a number": (FAIL, tensor(1.0, 1.0), 1.0),
    "one element and a number": (PASS, torch.full((1, 1), 3.0), 3),
    "a numpy bool and one element": (PASS, np.True_, tensor(True)),
    "one element and a scalar tensor": (FAIL, torch.ones(1), torch.ones(())),
    "a column and a list": (PASS, [1, 2], tensor([1], [2])),
    "a row and a list": (FAIL, [1, 2], tensor([1, 2])),
    "within precision": (PASS, 1.0, 1.0 + 1e-9),
    "beyond precision": (FAIL, 1.0, 1.00002),
    "exactly at prec": (PASS, tensor(1.0), tensor(1.5), {"prec": 0.5}),
    "at prec once rounded": (PASS, tensor(1.0), tensor(1.5 + 1e-9, dtype=torch.float64), {"prec": 0.5}),
    "identical at prec=0": (PASS, tensor(1.0), tensor(1.0), {"prec": 0}),
    "atol": (PASS, 1.0, 1.4, {"atol": 0.5}),
    "rtol": (PASS, tensor(100.0), tensor(101.0), {"rtol": 0.01}),
    "the second rounded to the first's dtype": (PASS, tensor(1000.1), tensor(1000.1, dtype=torch.float64)),
    "not the first to the second's": (FAIL, tensor(1000.1, dtype=torch.float64), tensor(1000.1)),
    "fp16 on the CPU is widened": (FAIL, half(1), tensor(1.0004)),
    "a number is rounded to an ndarray's dtype": (PASS, np.float32(1000.1), 1000.1),
    "but not to a tensor's": (FAIL, half(1), 1.0004),
    "ndarrays are not rounded": (FAIL, np.ones(1, np.float16), np.array([1.0004])),
    "shapes": (PASS, torch.Size([2, 3]), [2, 3]),
    "unequal shapes": (FAIL, torch.Size([2, 3]), torch.Size([2, 4])),
    "a shape and a tensor": (PASS, torch.Size([2, 3]), tensor(2, 3)),
    "dtypes": (PASS, np.dtype("float32"), np.float32),
    "unequal dtypes": (FAIL, torch.float32, torch.float16),
    "a format and its id": (PASS, nt.Format.FRACTAL_NZ, 29),
    "a format and another id": (FAIL, nt.Format.FRACTAL_NZ, 2),
    "a range": (PASS, range(3), [0, 1, 2]),
    "keys": (PASS, {"a": 1}.keys(), ["a"]),
    "dicts in any order": (PASS, {"a": 1, "b": 2}, OrderedDict(b=2, a=1)),
    "ordered dicts in two orders": (FAIL, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)),
    "dataclasses": (PASS, Point(tensor(1.0)), Point(tensor(1.000001))),
    "a dataclass and a dict": (FAIL, Point(1), {"x": 1}),
    "unequal ndarrays": (FAIL, np.array([1, 2]), np.array([1, 3])),
    "unequal lists of tensors": (FAIL, [tensor(1.0, 2.0)], [tensor(1.0, 3.0)]),
    "values that zeros would match": (WARN, tensor(1e-6), tensor(2e-6)),
    "a small difference and zero": (PASS, torch.tensor(5e-6), 0),
    "zero and a small difference": (PASS, 0, torch.tensor(5e-6)),
    "equal small numbers": (PASS, [1e-6] * 40, [1e-6] * 40),
}


@pytest.mark.parametrize("name", ROWS)
def test_equal_and_its_negation(name):
    wanted, first, second, options = (*ROWS[name], {})[:4]
    assert outcome("assertEqual", first, second, **options) == wanted
    assert outcome("assertNotEqual", first, second, **options, msg="CTX") == (PASS if wanted == FAIL else FAIL)


def test_allow_inf_does_not_allow_a_sign():
    assert outcome("assertEqual", tensor(INF), tensor(-INF), allow_inf=True) == FAIL


def test_fp16_on_the_device_rounds_the_second():
    wanted = FAIL if nt.device().type == "cpu" else PASS
    assert outcome("assertEqual", half(1).to(nt.device()), tensor(1.0004)) == wanted


def test_the_class_sets_the_defaults():
    class Loose(nt.TestCase):
        precision = 0.1
        exact_dtype = True

    Loose().assertEqual(tensor(1.0), tensor(1.05))
    Loose().assertEqual(tensor(1.0), tensor(1), exact_dtype=False)
    with pytest.raises(AssertionError, match="dtypes differ"):
        Loose().assertEqual(tensor(1.0), tensor(1))


def test_a_registered_equality_function_is_used():
    case = nt.TestCase()
    case.addTypeEqualityFunc(Point, lambda first, second, msg: case.fail(f"custom {msg}"))
    with pytest.raises(AssertionError, match="custom CTX"):
        case.assertEqual(Point(1), Point(1), msg="CTX")


@pytest.mark.parametrize(
    ("first", "second", "options", "wanted"),
    [
        (1, 1.000005, {}, FAIL),
        (1, 1.009, {"places": 2}, FAIL),
        (1, 1.4, {"places": 0}, PASS),
        (INF, INF, {}, PASS),
        (1, 1.4, {"delta": 0.5}, PASS),
        (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), {"delta": datetime.timedelta(1)}, PASS),
        (tensor(1.0), tensor(1.000005), {}, PASS),
        (tensor(1.0), tensor(1.009), {"places": 2}, FAIL),
        (tensor(1.0), tensor(1.004), {"places": 2}, PASS),
        ([1.0, 2.0], np.array([1.0, 2.4]), {"places": 0}, PASS),
        (tensor(1.0), 1.4, {"delta": 0.3}, FAIL),
    ],
)
def test_almost_equal_and_its_negation(first, second, options, wanted):
    assert outcome("assertAlmostEqual", first, second, **options) == wanted
    assert outcome("assertNotAlmostEqual", first, second, **options) == (PASS if wanted == FAIL else FAIL)


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        (torch.tensor(1.0), torch.tensor(9.0), FAIL),
        (tensor(1.0), tensor(NAN), FAIL),
        (tensor(1.0), tensor(1), FAIL),
        (tensor(1.0), tensor(1.000001), PASS),
    ],
)
def test_slow_equal(first, second, wanted):
    assert outcome("assertTensorsSlowEqual", first, second) == wanted


def test_contradictory_tolerances():
    with pytest.raises(ValueError, match="prec or atol"):
        nt.TestCase().assertEqual(1, 1, 0.1, atol=0.1)
    with pytest.raises(TypeError, match="delta or places"):
        nt.TestCase().assertAlmostEqual([1], [1], places=1, delta=0.1)


def test_not_equal_gives_the_message():
    with pytest.raises(AssertionError, match=r"^CTX: assertNotEqual: first and second are equal"):
        nt.TestCase().assertNotEqual(1, 1, "CTX")


def test_a_0_dim_ndarray_stands_for_an_ndarray_of_one_element():
    case = nt.TestCase()
    case.assertEqual(np.array([10]), np.array(10))
    case.assertEqual(np.array(10), np.array([[10]]))
    for other in (np.array([11]), np.array([10, 10]), np.zeros(0), torch.tensor([10])):
        with pytest.raises(nt.MismatchError):
            case.assertEqual(np.array(10), other)


@pytest.mark.ascend
def test_a_result_that_is_its_input_only_warns():
    values = torch.ones(3).to(nt.device())
    assert outcome("assertEqual", torch.nn.functional.dropout(values, 0), values) == WARN
    assert outcome("assertEqual", values := values.cpu(), values) == FAIL


def test_one_name_on_both_sides_fails_though_an_operator_may_return_its_input():
    if nt.device().type == "cpu":
        pytest.skip("a CPU tensor is never compared with itself on purpose")
    case, x = nt.TestCase(), torch.ones(3, device=nt.device())
    results = {"out": [x]}
    with pytest.raises(nt.MismatchError, match="compared with itself"):
        case.assertEqual(x, x)
    with pytest.raises(nt.MismatchError, match="compared with itself"):
        case.assertEqual(
            results["out"][0],
            results["out"][0],
        )
    with pytest.raises(nt.MismatchError, match="compared with itself"):
        [case.assertEqual(each.detach(), each.detach()) for each in results["out"]]
    with pytest.warns(nt.WeakCheckWarning, match="compared with itself"):
        case.assertEqual(torch.nn.functional.dropout(x, 0.0), x)
    with pytest.warns(nt.WeakCheckWarning, match="compared with itself"):
        case.assertEqual(x.transpose(0, 0), x)
