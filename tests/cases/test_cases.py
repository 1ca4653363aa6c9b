import enum
import random
import unittest
from unittest import mock

import numpy as np
import pytest
import torch

import npu_testkit as nt
from tests.plugin.sessions import run_pytest


def names(case):
    return list(unittest.defaultTestLoader.getTestCaseNames(case))


def run(case, only=None):
    result = unittest.TestResult()
    unittest.TestSuite(map(case, only or names(case))).run(result)
    return result


def test_each_combination_becomes_a_method_with_its_values():
    seen = {}

    class Case(unittest.TestCase):
        @nt.cases(dtype=[torch.float16, np.float32], format=[2, "NZ"])
        def test_op(self, dtype, format):
            seen[self._testMethodName] = dtype, format

    assert run(Case).wasSuccessful()
    assert seen == {
        "test_op_float16_ND": (torch.float16, 2),
        "test_op_float16_NZ": (torch.float16, "NZ"),
        "test_op_float32_ND": (np.float32, 2),
        "test_op_float32_NZ": (np.float32, "NZ"),
    }


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([(2, 3), [4], ()], ["2x3", "4", "scalar"]),
        ([-1, 0.5, 1e-5, True, None], ["x_neg1", "x_0p5", "x_1e_05", "x_True", "x_None"]),
        ([object(), lambda: 0, torch.ones(2), "?", "a" * 50, [object()]], ["x0", "x1", "x2", "x3", "x4", "x5"]),
        ([torch.add, torch.nn.ReLU, enum.Enum("Mode", "FAST").FAST], ["add", "ReLU", "FAST"]),
        ([[np.float16, 3, (2, 3)]], ["float16_3_2x3"]),
        (["a", "a", "a_2", "a"], ["a", "a_2", "a_2_2", "a_3"]),
        ({"two words": 1, 7: 2}, ["two_words", "7"]),
        ([pytest.param(1, id="one")], ["one"]),
        (iter("ab"), ["a", "b"]),
    ],
)
def test_ids(values, labels):
    class Case(unittest.TestCase):
        @nt.cases(x=values)
        def test(self, x): ...

    assert names(Case) == sorted(f"test_{label}" for label in labels)


def draws_of(values, only=None):
    seen = {}

    class Case(nt.TestCase):
        @nt.cases(x=values)
        def test(self, x):
            seen[x] = random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=nt.device()).item()

    assert run(Case, only).wasSuccessful()
    return seen


def test_a_seed_depends_on_the_id_and_the_run_s_seed_alone(monkeypatch):
    both = draws_of(["a", "b"])
    assert all(first != second for first, second in zip(both["a"], both["b"], strict=True))
    assert draws_of(["c", "b"], only=["test_b"])["b"] == both["b"]
    monkeypatch.setenv("SEED", "12345")
    assert draws_of(["b"])["b"] != both["b"]


def test_other_decorators_may_stand_on_either_side():
    class Case(unittest.TestCase):
        @unittest.skip("above")
        @nt.cases(x=[1, 2])
        def test_above(self, x): ...

        @nt.cases(x=[1, 2])
        @nt.requires_npu(99)
        def test_below(self, x): ...

        @unittest.expectedFailure
        @nt.cases(x=[1, 2])
        def test_failing(self, x):
            self.fail()

        @mock.patch("os.getlogin")
        @nt.cases(x=[1])
        @nt.cases(y=[2, 3])
        def test_patched(self, getlogin, x, y=0):
            assert isinstance(getlogin, mock.Mock) and x == 1 and y in (2, 3)

        @nt.cases
        def test_bare(self): ...

    result = run(Case)
    assert (result.testsRun, len(result.skipped), len(result.expectedFailures)) == (9, 4, 2)
    assert result.wasSuccessful(), result.errors + result.failures


@pytest.mark.ascend
@pytest.mark.parametrize("order", [1, -1])
def test_it_combines_with_dual_test(order):
    first, second = [nt.cases(fault=[0, 1]), nt.dual_test][::order]

    class Case(unittest.TestCase):
        @first
        @second
        def test(self, device, fault):
            return torch.rand(9).to(device) + fault * (torch.device(device).type != "cpu")

    result = run(Case)
    assert not result.errors, result.errors
    assert [test._testMethodName for test, _ in result.failures] == ["test_fault_1"]


def test_mixins_overrides_and_coroutines():
    seen = []

    class Mixin:
        def test_old(self):
            seen.append("old")

        @nt.cases(x=[1])
        async def test_mixed_in(self, **values):
            seen.append(values)

    class Case(Mixin, unittest.IsolatedAsyncioTestCase):
        @nt.cases(x=[2])
        @staticmethod
        def test_old(x):
            seen.append(x)

    assert run(Case).wasSuccessful()
    assert seen == [{"x": 1}, 2]


def test_under_pytest(tmp_path):
    source = """
        import numpy as np, pytest, torch
        import npu_testkit as nt

        @pytest.fixture
        def noise():
            return np.random.rand()

        @pytest.mark.parametrize("n", [7])
        @nt.cases(dtype=[torch.float16, pytest.param(torch.float32, marks=pytest.mark.skip)])
        @nt.cases(format=[2, 29])
        def test_function(noise, dtype, n, format=None):
            print("\\nDREW", format, noise, np.random.rand())

        @nt.dual_test
        @nt.cases(n=[3])
        def test_dual_above(device, n, tmp_path):
            return torch.rand(n).to(device)

        @nt.cases(n=[3])
        @nt.dual_test
        def test_dual_below(device, n, tmp_path):
            return torch.rand(n).to(device)

        @nt.cases()
        def test_bare(): ...

        class TestPlain:
            @pytest.mark.xfail(strict=True)
            @nt.cases(x=[1, pytest.param(2, marks=pytest.mark.skip)])
            def test_method(self, x, tmp_path):
                assert not tmp_path.exists()
    """
    whole = run_pytest(tmp_path, "-vs", test_it=source)
    assert "5 passed, 3 skipped, 1 xfailed" in whole.output
    for name in ("test_function[float16-FRACTAL_NZ-7]", "TestPlain::test_method_x_1", "test_dual_above[n_3]"):
        assert f"test_it.py::{name}" in whole.output

    def draws(outcome):
        return [line.split()[2:] for line in outcome.output.splitlines() if line.startswith("DREW")]

    assert len({number for pair in draws(whole) for number in pair}) == 4
    assert draws(run_pytest(tmp_path, "-s", "-k", "FRACTAL_NZ")) == draws(whole)[1:]


@pytest.mark.parametrize(
    ("values", "error", "text"),
    [
        ({"x": []}, ValueError, "no values"),
        ({"x": torch.float16}, TypeError, r"write x=\[torch.float16\]"),
        ({"x": "ND"}, TypeError, "list of values"),
        ({"x": {1, 2}}, TypeError, "not a set"),
        ({"x": [pytest.param(1, 2)]}, ValueError, "one value"),
        ({"dtpye": [1]}, TypeError, "'dtpye'.*no such parameter"),
    ],
)
def test_bad_values(values, error, text):
    with pytest.raises(error, match=text):
        nt.cases(**values)(lambda x: None)


def test_misuse():
    with pytest.raises(TypeError, match="takes keywords"):
        nt.cases([1, 2])
    with pytest.raises(ValueError, match="x twice"):
        nt.cases(x=[1])(nt.cases(x=[2])(lambda x: None))
    with pytest.raises((ValueError, RuntimeError)) as caught:  # Python before 3.12 wraps what __set_name__ raises

        class Case:
            def test_a(self): ...

            @nt.cases(x=["a"])
            def test(self, x): ...

    assert "Case.test_a twice" in str(caught.value.__cause__ or caught.value)
