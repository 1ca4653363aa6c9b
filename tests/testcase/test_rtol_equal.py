"""assertRtolEqual on everything that torch_npu.testing wrongly passes, wrongly fails or crashes on."""

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import current_run
from tests.allowed import accepted
from tests.testcase.outcomes import FAIL, INF, NAN, PASS, WARN, bf16, half, ones_but, outcome, tensor, twice

OUTLIER, UNCHECKED = "outliers", "unchecked"  # it fails, unless that is allowed
ONES = torch.ones(10_000)
SOFTMAX = torch.linspace(-1, 1, 32_000).softmax(0).half()
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)


def zeroed_tail(count, dtype):
    return torch.ones(1024, 1024, dtype=dtype), ones_but(2**20, *[0] * count, dtype=dtype).view(1024, 1024)


def minimum(dtype):
    return tensor(torch.iinfo(dtype).min, dtype=dtype)


def ints(dtype, first, second):
    return tensor(first, dtype=dtype), tensor(second, dtype=dtype)


def quantized(*values):
    return torch.quantize_per_tensor(tensor(*values), 0.5, 0, torch.qint8)


def jagged(last):
    return torch.nested.nested_tensor([tensor(1.0), tensor(2.0, last)], layout=torch.jagged)


CONVERT = {"auto_trans_dtype": True}
WRONG_DATA = {
    "a shorter list": (FAIL, (tensor(1.0), tensor(2.0)), (tensor(1.0),)),
    "an empty list": (FAIL, [], (tensor(1.0),)),
    "one huge outlier": (OUTLIER, ONES, ones_but(10_000, 1e30)),
    "one huge value too early": (FAIL, ONES[1:], ones_but(9_999, 1e30)),
    "two outliers where one may be": (FAIL, ONES, ones_but(10_000, 1.001, 1.001)),
    "a mild outlier": (PASS, ONES, ones_but(10_000, 1.005)),
    "a barely gross outlier": (OUTLIER, ONES, ones_but(10_000, 1.02)),
    "an outlier where terms cancel": (PASS, ones_but(10_000, 1e-5) * 100, ones_but(10_000, -1e-5) * 100),
    "one infinity": (FAIL, ONES, ones_but(10_000, INF)),
    "opposite infinities": (FAIL, ones_but(10_000, INF), ones_but(10_000, -INF)),
    "one NaN": (FAIL, ones_but(10_000, NAN), ONES),
    "a saturated outlier": (WARN, *(ones_but(1000, last, dtype=torch.half) for last in (-INF, -65504))),
    "saturated the other way": (FAIL, *(ones_but(1000, last, dtype=torch.half) for last in (65504, -INF))),
    "nearly saturated": (FAIL, *(ones_but(1000, last, dtype=torch.half) for last in (65472, INF))),
    "saturated with no outlier to spare": (FAIL, half(INF), half(65504)),
    "a zeroed fp16 row": (OUTLIER, *zeroed_tail(1024, torch.float16)),
    "a zeroed fp32 tail": (OUTLIER, *zeroed_tail(64, torch.float32)),
    "an integer outlier": (OUTLIER, ONES.long(), ones_but(10_000, 7, dtype=torch.long)),
    "a slight integer outlier": (OUTLIER, ONES.long() * 1000, ones_but(10_000, 0, dtype=torch.long) + 999),
    **{f"an infinity at p={p}": (FAIL, tensor(1.0), tensor(-INF), {"prec": p}) for p in (1, INF, NAN)},
    **{f"anything at p={p}": (OUTLIER, tensor(5.0), tensor(-1e9), {"prec": p}) for p in (1, 1.01, INF, NAN)},
    "a small error at p=1": (WARN, tensor(10.0), tensor(10.5), {"prec": 1}),
    "rounding at p=1": (PASS, tensor(1000.0), tensor(1000.01), {"prec": 1}),
    "integers one apart at p=1": (PASS, *ints(torch.int8, 50, 51), {"prec": 1}),
    "integers two apart at p=1": (OUTLIER, *ints(torch.int8, 50, 52), {"prec": 1}),
    "a tenth of garbage": (OUTLIER, torch.ones(100), ones_but(100, *[1e9] * 10), {"prec": 0.1}),
    "more than a tenth": (FAIL, torch.ones(100), ones_but(100, *[1e9] * 11), {"prec": 0.1}),
    "prec does not tighten fp16": (PASS, half(1), half(1.001), {"prec": 1e-6}),
    "prec does not tighten bf16": (PASS, bf16(0.1), bf16(0.1005), {"prec": 0}),
    "a wrapped int8": (FAIL, *ints(torch.int8, 100, -28)),
    "a wrapped outlier": (FAIL, *(ones_but(10_000, last, dtype=torch.int8) for last in (100, -28))),
    "an outlier that does not wrap": (OUTLIER, *(ones_but(10_000, last, dtype=torch.int8) for last in (100, -27))),
    **{f"the minimum of {t}": (FAIL, minimum(t), tensor(0, dtype=t)) for t in SIGNED},
    "both ends of int32": (FAIL, *ints(torch.int32, -(2**31), 2**31 - 1)),
    "both ends of uint16": (FAIL, *ints(torch.uint16, 65535, 0)),
    "neighbouring integers": (OUTLIER, tensor(10_000), tensor(10_001)),
    "integers that fp64 cannot tell apart": (OUTLIER, tensor(2**60), tensor(2**60 + 1)),
    "large integers": (OUTLIER, tensor(2**40), tensor(2**40 + 10**8)),
    "Python integers": (OUTLIER, 1_000_000, 1_000_099),
    "a softmax against zeros": (WARN, SOFTMAX, torch.zeros_like(SOFTMAX)),
    "zeros against a softmax": (WARN, torch.zeros_like(SOFTMAX), SOFTMAX),
    "small values against zeros": (WARN, torch.full((8,), 9e-5), torch.zeros(8)),
    "tiny values against zeros": (WARN, torch.full((8,), 1e-20), torch.zeros(8)),
    "small values that agree": (WARN, *twice(lambda: torch.full((8,), 9e-5))),
    "a one-hot that zeros would match": (WARN, *twice(lambda: ones_but(10_000, 0) - 1)),
    "two-hot": (PASS, *twice(lambda: ones_but(10_000, 0, 0) - 1)),
    "zeros against noise": (PASS, torch.zeros(8), torch.full((8,), 1e-7)),
    "zeros against zeros": (PASS, *twice(lambda: torch.zeros(8))),
    "fp64 keeps its tuned tolerance": (PASS, tensor(1.0).double(), tensor(1.00009).double()),
    "a list that would be truncated": (FAIL, tensor(1, 2), [1.9, 2.9]),
    "a fraction beside a large integer": (OUTLIER, tensor(10_000), [10_000.9]),
    "a list that would become True": (FAIL, tensor(True), [7]),
    "a fraction lost in conversion": (FAIL, tensor(1.9), tensor(1), CONVERT),
    "a wrap in conversion": (FAIL, tensor(256.0), tensor(0, dtype=torch.uint8), CONVERT),
    "an imaginary part lost in conversion": (FAIL, tensor(1 + 5j), tensor(1.0), CONVERT),
    "an imaginary part lost in bf16": (FAIL, tensor(1 + 5j), bf16(1.0), CONVERT),
    "an overflow in conversion": (FAIL, tensor(1e6), half(INF), CONVERT),
    "a conversion to bool": (FAIL, tensor(1.00001), tensor(True), CONVERT),
    "one wrong bool": (FAIL, ONES.bool(), ones_but(10_000, 0).bool(), {"prec": 0.5}),
    "one wrong bf16": (FAIL, ONES.bfloat16(), ones_but(10_000, 1.02, dtype=torch.bfloat16)),
    "one wrong float in a long list": (FAIL, [1.0] * 10_000, [1.0] * 9_999 + [2.0]),
    "itself": (UNCHECKED, ONES, ONES),
    "a small tensor itself": (UNCHECKED, ONES[:3], ONES[:3].detach()),
    "its own ndarray": (UNCHECKED, ONES, ONES.numpy()),
    "two views of one ndarray": (UNCHECKED, ONES.numpy(), ONES.numpy()),
}
RIGHT_DATA = {
    **{f"inf in {t}": (WARN, *twice(lambda t=t: tensor(INF, -INF, dtype=t))) for t in (torch.half, torch.float)},
    "Python inf": (PASS, INF, INF),
    "bf16 NaN": (WARN, bf16(NAN), bf16(NAN)),
    "one element for each bound": (PASS, tensor(1000, 1e-6), tensor(1000.01, 2e-6)),
    "one bf16 step": (PASS, bf16(1, 2, 1e30), bf16(1.0078125, 1.9921875, 1.004e30)),
    "two bf16 steps": (FAIL, bf16(2), bf16(1.984375)),
    "one bf16 step at p=0": (PASS, bf16(1, NAN), bf16(1.0078125, NAN), {"prec16": 0}),
    "prec does not loosen fp16": (FAIL, half(1), half(1.005), {"prec": 0.01}),
    "prec does not loosen bf16": (FAIL, bf16(1), bf16(1.02), {"prec": 0.05}),
    "prec16 does": (PASS, half(1), half(1.005), {"prec16": 0.01}),
    "one fp16 step at a tight p": (FAIL, half(1), half(1.001), {"prec16": 9e-4}),
    "a pass owed to fp16 arithmetic": (PASS, half(1.9501953125), half(1.9521484375)),
    **{
        str(t): (PASS, *twice(lambda t=t: tensor(1, 2).to(t)))
        for t in (torch.complex64, torch.complex128, torch.complex32, torch.uint32, torch.uint64)
    },
    "a tensor and an ndarray": (PASS, tensor(1.0), np.ones(1, np.float32)),
    "uint8 downwards": (OUTLIER, *ints(torch.uint8, 5, 4), {"prec": 0.5}),
    "uint8 upwards": (OUTLIER, *ints(torch.uint8, 4, 5), {"prec": 0.5}),
    "a numpy scalar": (PASS, np.float32(1), 1.0),
    "an int and a float": (PASS, 1, 1.0),
    "converted ndarrays": (PASS, np.ones(2, np.float32), np.ones(2), CONVERT),
    "converted to fp16, which chooses prec16": (PASS, tensor(1.0009), half(1), CONVERT),
    "converted to fp32, which chooses prec": (FAIL, half(1), tensor(1.0009), CONVERT),
    "rounded in conversion": (PASS, tensor(1.0004), half(1), {**CONVERT, "prec16": 0}),
    "converted integers": (PASS, tensor(3, dtype=torch.int8), tensor(3), CONVERT),
    "big-endian": (PASS, *twice(lambda: np.ones(3, ">f4"))),
    "big-endian fp16": (PASS, np.ones(3, ">f2"), np.ones(3, "<f2")),
    "requires_grad": (PASS, torch.ones(2, requires_grad=True), torch.ones(2)),
    "strided": (PASS, torch.arange(6.0).view(2, 3).T, torch.arange(6.0).view(2, 3).T.contiguous()),
    "None": (WARN, None, None),
    "empty": (WARN, *twice(lambda: torch.ones(0, 3))),
    "the two zeros": (PASS, torch.tensor(0.0), torch.tensor(-0.0)),
    "sizes": (PASS, torch.Size([2, 3]), (2, 3)),
    "bools": (PASS, True, np.True_),
    "a tensor and a list": (PASS, half(0.1, 0.2), [0.1, 0.2]),
    "a list of scalar tensors": (PASS, [torch.tensor(1), torch.tensor(2)], tensor(1.0, 2.0)),
    "a list of wider rows": (PASS, torch.ones(2, 3), [np.ones(3), np.ones(3)]),
    "the same elements in another shape": (FAIL, torch.ones(2, 3), torch.ones(3, 2)),
    "the same in ndarrays": (FAIL, np.ones((2, 1)), np.ones(2)),
}
CRASHES = {
    "a scalar NaN": (WARN, *twice(lambda: torch.tensor(NAN))),
    "a Python NaN": (PASS, NAN, NAN),
    "a scalar tensor and a number": (PASS, torch.tensor(2.0), 2.0),
    "a scalar ndarray and a number": (PASS, np.array(2.0), 2),
    "an ndarray and a list": (PASS, np.array([[1.0, 2.0]]), [[1, 2]]),
    "dicts": (PASS, *twice(lambda: {"a": tensor(1.0), "b": (None, 1)})),
    "unequal dicts": (FAIL, {"a": tensor(1.0)}, {"a": tensor(2.0)}),
    **{repr(value): (PASS, value, value) for value in ("a", torch.float16, frozenset({1}))},
    "unequal strings": (FAIL, "a", "b"),
    **{
        f"{name} {last}": (
            wanted,
            tensor(1.0, 2.0).to(getattr(torch, name)),
            tensor(1.0, last).to(getattr(torch, name)),
        )
        for name in ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")
        for wanted, last in ((PASS, 2.0), (FAIL, 4.0))
        if hasattr(torch, name)
    },
    "quantized": (PASS, *twice(lambda: quantized(1.0, 2.0))),
    "a conjugate bit": (PASS, tensor(1 + 2j).conj(), tensor(1 - 2j)),
    "an unheeded conjugate bit": (FAIL, tensor(1 + 2j).conj(), tensor(1 + 2j)),
    "a negative bit": (PASS, tensor(1 + 2j).conj().imag, tensor(-2.0)),
    "COO": (PASS, *twice(lambda: torch.eye(3).to_sparse())),
    "unequal COO": (FAIL, torch.eye(3).to_sparse(), torch.eye(3).flip(0).to_sparse()),
    "CSR": (PASS, *twice(lambda: torch.eye(3).to_sparse_csr())),
    "bf16 and fp32": (FAIL, bf16(1), tensor(1.0)),
    "a tensor and None": (FAIL, tensor(1.0), None),
    "a tensor and its rows": (PASS, torch.eye(3) + 1, list(torch.eye(3) + 1)),
    "atol": (PASS, tensor(10.0), tensor(10.5), {"atol": 0.5}),
    "too small an atol": (FAIL, tensor(10.0), tensor(10.6), {"atol": 0.5}),
    "rtol": (PASS, tensor(10.0), tensor(11.0), {"rtol": 0.1, "atol": 0}),
    "too small an rtol": (FAIL, tensor(10.0), tensor(11.0), {"rtol": 0.09, "atol": 0}),
    "rtol and atol add up": (PASS, tensor(10.0), tensor(11.0), {"rtol": 0.05, "atol": 0.5}),
    "no outliers beside atol": (FAIL, ONES, ones_but(10_000, 1.1), {"atol": 0.01}),
    "atol on integers": (PASS, tensor(5), tensor(6), {"atol": 1}),
    "rtol on integers": (OUTLIER, tensor(50), tensor(51), {"rtol": 0.1}),
    "an atol that zeros meet": (WARN, tensor(0.4), tensor(0.4), {"atol": 0.5}),
    "prec=None": (PASS, tensor(1.0), tensor(1.00005), {"prec": None}),
    "prec as a tensor": (PASS, tensor(1.0), tensor(1.005), {"prec": torch.tensor(0.01)}),
}
EDGES = {
    "just beyond the default prec": (FAIL, tensor(1.0), tensor(1.00011)),
    "two fp16 steps": (FAIL, half(1), half(1.002)),
    "relative to the larger, first": (PASS, tensor(10.0).cdouble(), tensor(6.0).cdouble(), {"prec": 0.45}),
    "relative to the larger, second": (PASS, tensor(6.0).cdouble(), tensor(10.0).cdouble(), {"prec": 0.45}),
    "the wider bound of bf16": (PASS, bf16(1.1875), bf16(1), {"prec16": 0.1}),
    "beyond the wider bound of bf16": (FAIL, bf16(1.25), bf16(1), {"prec16": 0.1}),
    "a wrap beside another outlier": (FAIL, *(ones_but(20_000, *v, dtype=torch.int8) for v in ((100, 5), (-28, 6)))),
    "a NaN beside another outlier": (FAIL, torch.ones(20_000), ones_but(20_000, NAN, 1.001)),
    "an infinity beside another outlier": (FAIL, torch.ones(20_000), ones_but(20_000, INF, 1.001)),
    "an infinity beside integers": (FAIL, ones_but(10_000, INF), ONES.long(), CONVERT),
    "a gross outlier beside a mild one": (OUTLIER, torch.ones(20_000), ones_but(20_000, 5, 1.001)),
    "outliers in two chunks add up": (FAIL, torch.ones(40_000), ones_but(40_000, *[1.001] * 5).roll(2)),
    "one of two integers allowed at p=1": (OUTLIER, tensor(50, 60), tensor(51, 70), {"prec": 1}),
    "one of two integers allowed by rtol": (OUTLIER, tensor(50, 60), tensor(51, 62), {"atol": 1, "rtol": 0.1}),
    "a Python integer beside a float": (PASS, 1_000_000, 1_000_001.0),
    "a list at p=1": (OUTLIER, [5.0] * 40, [-5.0] * 40, {"prec": 1}),
    "an outlier in a list": (PASS, ONES, [1.0] * 9_999 + [1.001]),
    "a number takes the tolerance of fp16": (PASS, torch.tensor(1.0).half(), 1.0009),
    "zeros against one value above noise": (WARN, torch.zeros(40_000), ones_but(40_000, 0) * -3e-6 + 3e-6),
    "values at the bound, which zeros meet": (WARN, *twice(lambda: tensor(0.25)), {"prec": 0.25}),
    "a one-hot beside atol": (PASS, *twice(lambda: ones_but(10_000, 0) - 1), {"atol": 0.1}),
}
ROWS = {**WRONG_DATA, **RIGHT_DATA, **CRASHES, **EDGES}


@pytest.mark.parametrize("name", ROWS)
def test_outcome(name, monkeypatch):
    wanted, first, second, options = (*ROWS[name], {})[:4]
    if wanted in (OUTLIER, UNCHECKED):
        with nt.allow(wanted):
            assert outcome("assertRtolEqual", first, second, **options) == WARN
        wanted = FAIL
    assert outcome("assertRtolEqual", first, second, **options) == wanted
    heard = []
    monkeypatch.setattr(current_run, "observers", [heard.append])  # which turns the shortcuts off
    assert outcome("assertRtolEqual", first, second, **options) == wanted
    assert [comparison.passed for comparison in heard] == [wanted != FAIL]


def test_jagged_tensors():
    assert outcome("assertRtolEqual", jagged(3.0), jagged(3.0)) == PASS
    assert outcome("assertRtolEqual", jagged(3.0), jagged(4.0)) == FAIL


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no fp4")
def test_fp4():
    first, same, other = (tensor(code, dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for code in (0x72, 0x72, 0xF2))
    assert outcome("assertRtolEqual", first, same) == PASS
    (leaf,) = nt.compare(first, other).failures
    assert (leaf.worst_index, leaf.worst_actual, leaf.worst_expected) == ((0, 1), 6, -6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int32])
def test_tensors_on_the_device(dtype):
    values = torch.arange(1, 7).to(dtype)
    assert outcome("assertRtolEqual", values, values.clone().to(nt.device())) == PASS
    assert outcome("assertRtolEqual", values, values.flip(0).to(nt.device())) == FAIL
    there = values.to(nt.device())
    assert outcome("assertRtolEqual", there, there.detach()) == FAIL


def test_meta_tensors_have_no_data():
    with pytest.raises(ValueError, match="no data"):
        nt.TestCase().assertRtolEqual(*twice(lambda: torch.ones(2, device="meta")))


@pytest.mark.parametrize("options", [{"prec": -1.0}, {"prec16": [1]}, {"rtol": NAN}, {"atol": "1"}, {"prec": True}])
def test_a_bad_tolerance_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must be"):
        nt.TestCase().assertRtolEqual(tensor(1.0), tensor(1.0), **options)


@pytest.mark.parametrize("method", ["assertRtolEqual", "assertEqual"])
@pytest.mark.parametrize(
    ("second", "parts"),
    [
        (tensor(1.0, 2.5), ["['k'][0]", "1 of 2 elements", "index (1,)", "first 2, second 2.5", "prec=", "would pass"]),
        (tensor(1.0), ["first is (2,), second is (1,)"]),
        (tensor(1.0, NAN), ["NaN on one side: 1 only in second", "index (1,)"]),
    ],
)
@pytest.mark.parametrize("spelling", ["message", "msg", "prec"])
def test_a_failure_says_what_and_where(method, second, parts, spelling):
    with pytest.raises(nt.MismatchError) as raised:
        getattr(nt.TestCase(), method)({"k": [tensor(1.0, 2.0)]}, {"k": [second]}, **{spelling: "CTX"})
    assert str(raised.value).startswith(f"CTX: {method}: ")
    assert [part for part in parts if part not in str(raised.value)] == []


def test_both_dtypes_and_both_messages_are_given():
    with pytest.raises(AssertionError, match=r"^one: two: .*first is bfloat16, second is float32"):
        nt.TestCase().assertRtolEqual(bf16(1), tensor(1.0), message="one", msg="two")


@pytest.mark.parametrize(
    ("options", "hinted"), [({"prec": 0.1}, True), ({}, False), ({"prec": 0.1, "prec16": 0}, False)]
)
def test_the_hint_that_prec16_applies(options, hinted):
    with pytest.raises(AssertionError) as raised:
        nt.TestCase().assertRtolEqual(half(1), half(1.01), **options)
    assert ("prec16 is the one that applies" in str(raised.value)) == hinted


@pytest.mark.parametrize("options", [{}, {"prec": 0, "prec16": 0}, {"atol": 0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_suggested_tolerance_passes(dtype, options):
    first = torch.linspace(-30, 30, 50).to(dtype)
    with pytest.raises(nt.MismatchError) as raised:
        nt.TestCase().assertRtolEqual(first, first * 1.03, **options)
    suggested = raised.value.comparison.failures[0].passing_tolerance
    assert outcome("assertRtolEqual", first, first * 1.03, **suggested) == PASS
    assert outcome("assertRtolEqual", first, first * 1.03, **{k: v / 2 for k, v in suggested.items()}) == FAIL


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("one huge outlier", ["outlier"]),
        ("a small error at p=1", ["loose_tolerance"]),
        ("neighbouring integers", ["unequal_integers"]),
        ("small values against zeros", ["zeros_would_pass"]),
        ("itself", ["self_comparison"]),
    ],
)
@pytest.mark.parametrize("by_variable", [False, True])
def test_strict_refuses_a_weak_check(name, kinds, by_variable, monkeypatch):
    _, first, second, options = (*ROWS[name], {})[:4]
    case = nt.TestCase()
    if by_variable:
        monkeypatch.setenv("NPU_TESTKIT_STRICT", "1")
    else:
        case.strict = True
    with pytest.raises(nt.MismatchError, match=r"strict|To accept this") as raised:
        case.assertRtolEqual([first, 1], [second, 1], **options)
    comparison = raised.value.comparison
    assert [weakness.kind for weakness in comparison.weaknesses] == kinds
    assert [leaf.passed for leaf in comparison.leaves] == [False, True]
    assert comparison.weaknesses[0].text in str(raised.value)


def test_the_warning_is_at_the_callers_line():
    with accepted("outliers", r"^CTX: .*first 1, second 1e\+30") as caught:
        nt.TestCase().assertRtolEqual(ONES, ones_but(10_000, 1e30), msg="CTX")
    assert [found.filename for found in caught] == [__file__]


def test_observers_hear_how_much_of_the_limit_was_used(monkeypatch):
    heard = []
    monkeypatch.setattr(current_run, "observers", [heard.append])
    nt.TestCase().assertRtolEqual(tensor(0.5), tensor(0.55), 0.1)
    nt.TestCase().assertRtolEqual(torch.ones(40), ones_but(40, 1.2), 0.1)
    assert [comparison.limit_used for comparison in heard] == pytest.approx([0.5, 0.25], rel=1e-5)
    assert heard[0].location.startswith(__file__)


@pytest.mark.parametrize("size", [1000, 100_000])
def test_a_few_large_values_do_not_vouch_for_the_rest(size):
    small = ones_but(size, 1e5, 1e5) * 2e-5
    assert outcome("assertRtolEqual", small, small.clone()) == WARN
    assert outcome("assertEqual", small, small.clone(), 1e-4) == WARN
    assert outcome("assertEqual", small.floor(), small.floor(), 1e-4) == PASS
