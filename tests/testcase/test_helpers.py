"""The assertions on warnings and expect files, and the helpers for sparse tensors."""

import sys
import types
import warnings

import pytest
import torch

import npu_testkit as nt

CASE = nt.TestCase()


def warn(text="careful"):
    warnings.warn(text, UserWarning, stacklevel=1)


def quiet():
    pass


def test_every_spelling_of_assert_warns():
    with CASE.assertWarns(UserWarning) as caught:
        warn()
    assert str(caught.warning) == "careful"
    CASE.assertWarns((UserWarning, FutureWarning), warn, "with an argument")
    CASE.assertWarns(warn)
    CASE.assertWarns(call_fn=warn, msg="CTX")


def test_assert_warns_fails_without_a_warning():
    with pytest.raises(AssertionError, match="not triggered"), CASE.assertWarns(UserWarning):
        quiet()
    with pytest.raises(AssertionError, match="FutureWarning not triggered"), warnings.catch_warnings(record=True):
        CASE.assertWarns(FutureWarning, warn)
    with pytest.raises(AssertionError, match="CTX"):
        CASE.assertWarns(quiet, "CTX")
    with pytest.raises(TypeError, match="something to call"):
        CASE.assertWarns("text")


def test_assert_not_warn():
    CASE.assertNotWarn(quiet)
    with pytest.raises(AssertionError, match=r"UserWarning: careful.*CTX"):
        CASE.assertNotWarn(warn, "CTX")


def test_maybe_warns_regex():
    with CASE.maybeWarnsRegex(UserWarning, "care"):
        warn()
    with pytest.raises(AssertionError, match="other"), CASE.maybeWarnsRegex(UserWarning, "care"):
        warn("other")


def test_object_in_goes_by_identity():
    item = []
    CASE.assertObjectIn(item, [1, item])
    with pytest.raises(AssertionError, match="not found"):
        CASE.assertObjectIn(item, [[]])


def test_expect_files(tmp_path, monkeypatch):
    module = types.ModuleType("beside_the_files")
    module.__file__ = str(tmp_path / "test_it.py")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    case = type("Case", (nt.TestCase,), {"__module__": module.__name__, "test_it": quiet})("test_it")
    with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT=1"):
        case.assertExpected("text")
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    case.assertExpectedRaises(ValueError, int, "x", subname="int")
    case.assertExpectedStripMangled("a __torch__.mangle_1 b")
    monkeypatch.delenv("EXPECTTEST_ACCEPT")
    assert (tmp_path / "expect" / "Case.test_it.expect").read_text() == "a  b"
    case.assertExpectedStripMangled("a __torch__.mangle_2 b")
    case.assertExpectedRaises(ValueError, int, "x", subname="int")
    with pytest.raises(AssertionError, match="'y'"):
        case.assertExpectedRaises(ValueError, int, "y", subname="int")
    with pytest.raises(AssertionError, match="not raised"):
        case.assertExpectedRaises(ValueError, int, "1")
    with pytest.raises(TypeError, match="str"):
        case.assertExpected(1)


@pytest.mark.parametrize(("sparse_dim", "nnz"), [(2, 5), (1, 5), (0, 2), (2, 0)])
@pytest.mark.parametrize("uncoalesced", [False, True])
def test_sparse_helpers(sparse_dim, nnz, uncoalesced):
    made, indices, values = CASE.genSparseTensor((3, 4), sparse_dim, nnz, uncoalesced)
    assert (made.shape, made.sparse_dim()) == ((3, 4), sparse_dim)
    assert len(values) == 2 * nnz if uncoalesced else made.is_coalesced()
    assert torch.equal(indices, made._indices())
    assert CASE.safeCoalesce(made).is_coalesced()
    nt.assert_close(CASE.safeToDense(made), made.to_dense())


def test_safe_coalesce_catches_a_wrong_coalesce(monkeypatch):
    made = CASE.genSparseTensor((3, 4), 2, 5, True)[0]
    wrong = made.coalesce() * 2
    monkeypatch.setattr(torch.Tensor, "coalesce", lambda _: wrong)
    with pytest.raises(AssertionError, match=r"coalesce\(\) is wrong"):
        CASE.safeCoalesce(made)


def test_an_empty_dimension_holds_no_entry():
    with pytest.raises(ValueError, match="no room"):
        CASE.genSparseTensor((0, 4), 2, 1, False)
