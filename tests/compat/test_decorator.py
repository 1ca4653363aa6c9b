import unittest
from types import SimpleNamespace

import pytest
import torch

import npu_testkit as nt
from npu_testkit.compat import Dtypes, Formats, SupportedDevices, feed_data, instantiate_ops_tests, instantiate_tests
from tests.cases.test_cases import names, run


@pytest.mark.parametrize("decorator", [instantiate_tests, instantiate_tests()])
def test_names_and_values(decorator):
    seen = {}

    @decorator
    class Case(unittest.TestCase):
        @Dtypes(torch.half)
        @Formats(29, -1)
        def test_both(self, device, dtype, npu_format):
            seen[self._testMethodName] = device, dtype, npu_format

        @Formats(-1)
        def test_keyword_only(self, *, my_format):
            seen[self._testMethodName] = my_format

        @Dtypes(torch.int8)
        def test_exact_name_wins(self, out_dtype=None, dtype=None):
            seen[self._testMethodName] = out_dtype, dtype

        @Dtypes(torch.int8)
        def test_any(self, **values):
            seen[self._testMethodName] = values

        def test_device(self, device):
            seen[self._testMethodName] = device

        def test_default(self, device="mine"):
            seen[self._testMethodName] = device

    assert run(Case).wasSuccessful()
    assert seen == {
        "test_both_float16_29": (nt.device().type, torch.half, 29),
        "test_both_float16_-1": (nt.device().type, torch.half, -1),
        "test_keyword_only_-1": -1,
        "test_exact_name_wins_int8": (None, torch.int8),
        "test_any_int8": {"dtype": torch.int8},
        "test_device": nt.device().type,
        "test_default": "mine",
    }


def test_tags_work_above_and_below_skips():
    @instantiate_tests
    class Case(unittest.TestCase):
        @Dtypes(torch.half)
        @SupportedDevices(["no such chip"])
        def test_a(self, dtype): ...

        @Dtypes(torch.half)
        @unittest.skipIf(True, "skipped")
        def test_b(self, dtype): ...

        @SupportedDevices(["no such chip"])
        @Dtypes(torch.half)
        def test_c(self, dtype): ...

    assert [test._testMethodName for test, _ in run(Case).skipped] == [f"test_{name}_float16" for name in "abc"]


def test_inherited_tests_are_expanded_once():
    class Base:
        @Dtypes(torch.half)
        def test_a(self, device, dtype): ...

    @instantiate_tests
    class Child(Base, unittest.TestCase): ...

    @instantiate_tests
    class Grandchild(Child): ...

    assert names(Child) == names(Grandchild) == ["test_a_float16"]
    assert run(Grandchild).wasSuccessful()
    assert callable(Base.test_a)


@pytest.mark.parametrize(
    ("method", "text"), [(lambda self: None, "has none"), (lambda self, in_dtype, out_dtype: None, "in_dtype and out")]
)
def test_a_tag_without_one_receiver(method, text):
    with pytest.raises(TypeError, match=f"test_a needs one parameter.*{text}"):
        instantiate_tests(type("Case", (), {"test_a": Dtypes(torch.half)(method)}))


def test_misuse():
    for make, text in ((Dtypes, "No dtypes"), (Formats, "No formats"), (lambda: Dtypes("half"), "Unknown dtype")):
        with pytest.raises(RuntimeError, match=text):
            make()
    with pytest.raises(TypeError, match="only a class"):
        instantiate_tests(lambda: None)


def test_feed_data():
    fed = feed_data(lambda self, a, b: (self, a, b), "test_fed", 1, b=2)
    assert (fed.__name__, fed("self")) == ("test_fed", ("self", 1, 2))


def test_one_test_per_operator_dtype_and_format():
    def decorators(case, test, device, dtype, values):
        return [unittest.skip("listed"), lambda test: test] if dtype == torch.half else []

    op = SimpleNamespace(name="abs", dtypesIfNPU=[torch.float, torch.half], formats=[2], get_decorators=decorators)
    seen = []

    @instantiate_ops_tests([op])
    class Case(unittest.TestCase):
        def test_all(self, dtype, op, npu_format):
            seen.append((dtype, op.name, npu_format))

        @Dtypes(torch.int8)
        @Formats(3)
        def test_tagged(self, dtype, op, npu_format): ...

        def test_variant_consistency_eager(self, dtype, op, npu_format): ...

    assert names(Case) == [
        "test_all_abs_float16_2",
        "test_all_abs_float32_2",
        "test_tagged_abs_int8_3",
        "test_variant_consistency_eager_abs_float32_2",
    ]
    assert len(run(Case).skipped) == 1
    assert seen == [(torch.float, "abs", 2)]
