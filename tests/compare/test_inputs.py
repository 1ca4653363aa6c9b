"""What compare and assert_close take, and what they refuse."""

import collections
import dataclasses
import gc
import json
import pickle
import tracemalloc
import warnings
import weakref
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import current_run
from npu_testkit._compare import api, arrays

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    logits: object
    extra: object = None


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "tensor": torch.from_numpy,
    "ndarray": np.copy,
    "big-endian": lambda data: data.astype(data.dtype.newbyteorder(">")),
    "read-only": lambda data: read_only(data.copy()),
    "reversed strides": lambda data: data[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "column-major": np.asfortranarray,
    "stepped": lambda data: torch.from_numpy(data.repeat(2, axis=1))[:, ::2],
    "device": lambda data: torch.from_numpy(data.copy()).to(nt.device()),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_on_either_side(layout, dtype, monkeypatch):
    monkeypatch.setattr(arrays, "_SLAB", 50_000)
    data = np.random.default_rng(0).uniform(1, 99, (2, 171, 205)).astype(dtype)
    wrong = data.copy()
    wrong[1, 170, 3] += 9
    for sides in ((LAYOUTS[layout](data.copy()), data), (data, LAYOUTS[layout](data.copy()))):
        nt.assert_close(*sides)
        nt.TestCase().assertRtolEqual(*sides)
    for sides in ((LAYOUTS[layout](wrong), data), (wrong, LAYOUTS[layout](data))):
        (leaf,) = nt.compare(*sides).failures
        assert (leaf.mismatched, leaf.worst_index, leaf.worst_actual) == (1, (1, 170, 3), wrong[1, 170, 3])
        with pytest.raises(nt.MismatchError):
            nt.TestCase().assertEqual(*sides)


@pytest.mark.ascend
@pytest.mark.usefixtures("internal_formats")
def test_a_tensor_that_is_costly_to_slice_is_fetched_at_once(monkeypatch):
    monkeypatch.setattr(arrays, "_SLAB", 2)
    plain = torch.ones(16, 16, dtype=torch.float16, device=nt.device())
    assert isinstance(arrays.as_array(plain).data, torch.Tensor)
    assert isinstance(arrays.as_array(nt.formats.cast(plain, nt.Format.FRACTAL_NZ)).data, np.ndarray)


DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")], ids=str)
def test_every_dtype(dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        codes = (1, 1, 0) if dtype == torch.bool else (0x34, 0x34, 0x54)
        first, same, other = (torch.full((16,), code, dtype=torch.uint8).view(dtype) for code in codes)
    assert nt.compare(first, same)
    assert not nt.compare(first, other)


AGREE = {
    "containers of any kind": ((1, [2.0, None]), [1, collections.deque([2, None])]),
    "a dataclass and a dict": (Output(torch.ones(2)), {"logits": np.ones(2, np.float32), "extra": None}),
    "a named tuple": (Pair(1, "a"), (1, "a")),
    "a tensor and a list": (torch.tensor([[0.1, 0.2]]), [[0.1, 0.2]]),
    "a list and a tensor": ([0.1, 0.2], torch.tensor([0.1, 0.2]).half()),
    "an empty list": ((torch.ones(0), 1), ([], 1)),
    "integers and whole floats": (torch.tensor([1, 2]), [1.0, 2.0]),
    "huge integers": ([2**70, 1], np.array([2**70, 1], object)),
    "other numbers": ([Fraction(1, 4), Decimal("0.5"), 1j], torch.tensor([0.25, 0.5, 1j])),
    "a wider reference": (torch.tensor([0.1]).bfloat16(), torch.tensor([0.1])),
    "a wider complex reference": (torch.tensor([0.1j]), np.array([0.1j])),
    "long doubles": (np.ones(2, np.longdouble), np.ones(2)),
    "strings in ndarrays": (np.array(["a", "b"]), ["a", "b"]),
    "masked arrays": (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 3], mask=[0, 1])),
    "an unmasked one": (np.ma.array([1, 2]), [1, 2]),
    "sparse and dense": (torch.eye(3).to_sparse(), torch.eye(3)),
    "parameters by name": (torch.nn.ParameterDict({"w": torch.nn.Parameter(torch.ones(1))}), {"w": [1]}),
    "zeros without memory": (torch._efficientzerotensor(2, dtype=torch.bfloat16), [0, 0]),
    "one row twice": (torch.ones(2, 2), [[1, 1]] * 2),
}
DIFFER = {
    "no broadcasting": (torch.ones(3), torch.ones(1), "shapes differ: actual is (3,), expected is (1,)"),
    "nor of a number": (torch.ones(3), 1, "shapes differ"),
    "a number and an empty list": (3, [], "actual is 3, expected is list of length 0"),
    "transposed shapes": (torch.ones(4, 2, 3), torch.ones(4, 3, 2), "(transposed?)"),
    "a narrower reference": (torch.ones(1), torch.ones(1).half(), "only expected may be the wider float"),
    "two 16-bit floats": (torch.ones(1).half(), torch.ones(1).bfloat16(), "actual is float16, expected is bfloat16"),
    "the same two swapped": (torch.ones(1).bfloat16(), torch.ones(1).half(), "dtypes differ"),
    "two integer types": (torch.ones(1).int(), torch.ones(1).long(), "dtypes differ"),
    "real and complex": (torch.ones(1), torch.ones(1).cdouble(), "dtypes differ"),
    "integers beyond fp64": (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "expected 1152921504606846977"),
    "an integer and its nearest float": (torch.tensor([2**60 + 1]), [2.0**60], "off"),
    "unsigned and negative": (np.array([2**64 - 1], np.uint64), [-1], "1.84e+19 absolute"),
    "no wrap": (np.array([0], np.uint8), np.array([1], np.uint8), "largest error: 1 absolute"),
    "huge integers": (2**70, 2**70 + 1, "off"),
    "a fraction beside a large integer": (1e12 + 0.5, torch.tensor(10**12), "off"),
    "lengths": ([1, 2], [1], "lengths differ: actual is 2, expected is 1"),
    "keys": ({"a": 1, "b": 1}, {"a": 1, "c": 1}, "only actual has ['b']; only expected has ['c']"),
    "a ragged list": (torch.ones(2, 2), [[1, 1], [1]], "[1]: shapes differ"),
    "a row that is a dict": (torch.ones(2, 1), [[1], {1: 1}], "[1]: types differ"),
    "a list with text": (torch.ones(2), [1, "1"], "[1]: types differ"),
    "None": (torch.ones(1), None, "actual is Tensor of shape (1,), expected is None"),
    "masks": (np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0]), "['mask']"),
    "a long list": ([1.0] * 99 + [2.0], [1.0] * 100, "index (99,)"),
    "long texts": ("a\n" * 50 + "b\n", "a\n" * 50 + "c\n", "-b\n  +c"),
    "a longer text": ("a" * 100, "a" * 101, "at character 100"),
    "sets": ({1, 2}, {2, 3}, "only expected has {3}"),
    "a path": ({"o": [Output(1, Pair(1, 2))]}, {"o": [Output(1, Pair(1, 3))]}, "['o'][0].extra[1]"),
}


@pytest.mark.parametrize("name", AGREE)
def test_values_that_agree(name):
    nt.assert_close(*AGREE[name])


@pytest.mark.parametrize("name", DIFFER)
def test_values_that_differ(name):
    actual, expected, text = DIFFER[name]
    with pytest.raises(nt.MismatchError) as raised:
        nt.assert_close(actual, expected)
    assert text in str(raised.value)
    json.dumps(raised.value.comparison._record(), allow_nan=False)


def test_ndarrays_of_ml_dtypes():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    nt.assert_close(np.array([1.5], ml_dtypes.bfloat16), torch.tensor([1.5]).bfloat16())
    assert not nt.compare(np.array([1.5], ml_dtypes.float8_e4m3fn), [2.0])


def test_a_huge_sparse_tensor_is_never_made_dense():
    def sparse(indices, values):
        return torch.sparse_coo_tensor(indices, values, (10**8, 10**8), check_invariants=True)

    expected = sparse([[5, 7], [6, 10**7]], [1.0, 2.0])
    nt.assert_close(sparse([[7, 5, 5, 9], [10**7, 6, 6, 9]], [2.0, 0.5, 0.5, 0.0]), expected)
    (leaf,) = nt.compare(sparse([[5], [6]], [1.0]), expected).failures
    assert (leaf.shape, leaf.worst_index, leaf.worst_expected) == ((10**8, 10**8), (7, 10**7), 2.0)


def looping():
    loop = []
    loop += [loop, loop]
    return loop


def nested(depth):
    return [nested(depth - 1)] if depth else 1


class Ambiguous:
    def __eq__(self, other):
        return np.ones(2)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        ((looping(), looping()), {}, ValueError, "contains itself"),
        ((torch.ones(2, 2), looping()), {}, ValueError, "contains itself"),
        ((nested(200), nested(200)), {}, ValueError, "deep"),
        (([torch.ones(1, device="meta")], [1]), {}, ValueError, r"at \[0\] is a meta .* no data"),
        ((iter([1]), [1]), {}, TypeError, "use up"),
        ((Ambiguous(), Ambiguous()), {}, TypeError, "cannot compare the Ambiguous"),
        ((1, 1), {"rtol": 0.1}, ValueError, "rtol was given without atol"),
        ((1, 1), {"atol": 0.1}, ValueError, "atol was given without rtol"),
        ((1, 1), {"rtol": -1, "atol": 0}, ValueError, "rtol must be at least 0"),
        ((1, 1), {"rtol": 0, "atol": float("inf")}, ValueError, "atol must be"),
        ((1, 1), {"rtol": "1", "atol": 0}, TypeError, "rtol must be a number"),
        ((1, 1), {"atol": 0, "standard": nt.standards.exact()}, ValueError, "not both"),
        ((1, 1), {"standard": "exact"}, TypeError, "npu_testkit.standards"),
    ],
)
def test_misuse(arguments, options, error, text):
    with pytest.raises(error, match=text):
        nt.assert_close(*arguments, **options)


def test_weak_checks_warn_at_the_callers_line_and_fail_under_strict(monkeypatch):
    values = torch.full((1000,), 1e-6)
    for expected, options in ((values.clone(), {"rtol": 0, "atol": atol}) for atol in (1e-6, 1e-5)):
        with pytest.warns(nt.WeakCheckWarning) as caught:
            nt.assert_close(values, expected, **options)
        assert [found.filename for found in caught] == [__file__]
        assert nt.compare(values, expected, **options).weaknesses[0].text in str(caught[0].message)
        with monkeypatch.context() as patch:
            patch.setenv("NPU_TESTKIT_STRICT", "1")
            assert not nt.compare(values, expected, **options)
            assert api.evaluate(values, expected)


def test_sound_passes_are_silent():
    square, lone = torch.ones(2, 2), torch.zeros(100_000)
    lone[7] = 1
    nt.assert_close(square, square.T)
    nt.assert_close(torch.ones(1).cfloat().conj(), torch.ones(1).cfloat())
    nt.assert_close(lone, lone.clone(), rtol=0, atol=0.1)
    nt.assert_close(lone * 0, lone * 0, rtol=0, atol=0.1)
    nt.assert_close((lone[:0], lone), (lone[:0], lone.clone()))


def test_observers_hear_each_verdict_once_and_no_inner_one(monkeypatch):
    heard = []
    monkeypatch.setattr(current_run, "observers", [heard.append])
    nt.assert_close(1.0, torch.tensor(1.0), msg="CTX")
    nt.compare(1, 2)
    api.evaluate(1, 2)
    assert [(found.passed, found.message) for found in heard] == [(True, "CTX"), (False, None)]


def test_a_failure_pickles_and_lets_go_of_its_inputs():
    actual = torch.ones(1000)
    gone = weakref.ref(actual)
    comparison = nt.compare(actual, torch.zeros(1000))
    del actual
    gc.collect()
    assert gone() is None
    error = pickle.loads(pickle.dumps(nt.MismatchError(str(comparison), comparison)))
    assert error.comparison == comparison


@pytest.mark.parametrize("check", [nt.assert_close, nt.TestCase().assertRtolEqual])
def test_memory_does_not_grow_with_a_strided_failing_input(check):
    first = torch.linspace(1, 2, 2000).half().expand(1500, 2000).T
    second = torch.linspace(1, 3, 1500).half().expand(2000, 1500)
    tracemalloc.start()
    with pytest.raises(nt.MismatchError):
        check(first, second)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 2**20  # one input in fp32 would take 12
