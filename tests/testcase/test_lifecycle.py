"""What TestCase does around each test, and run_tests."""

import random
import sys
import textwrap
import types
import unittest

import numpy as np
import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import current_run
from npu_testkit._device.selection import backend
from npu_testkit._testing.seeding import seed_everything
from tests.processes import run_python


def run(case):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    return result


def problems(result):
    return {test.id().rpartition(".")[2]: text for test, text in result.failures + result.errors}


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=nt.device()).item()


@pytest.mark.parametrize("seed", [None, 7])
def test_every_test_is_seeded_whatever_is_overridden(seed, monkeypatch):
    monkeypatch.setenv("SEED", str(seed or ""))
    drawn = []

    class Plain(nt.TestCase):
        def test_one(self):
            drawn.append(draw())

        test_two = test_one

    class Overriding(Plain):
        @classmethod
        def setUpClass(cls):
            drawn.append(draw())
            assert cls.npu_device == str(nt.device())

        def setUp(self):
            pass

    assert run(Plain).wasSuccessful()
    assert run(Overriding).wasSuccessful()
    Overriding("test_one").debug()
    seed_everything(seed or 666)
    assert drawn == [draw()] * 6


def test_the_constructor_and_run_are_those_of_unittest():
    class Case(nt.TestCase):
        def test_it(self):
            assert self.npu_device == str(nt.device())

    assert Case(methodName="test_it").run().wasSuccessful()
    assert Case(method_name="test_it").id().endswith("test_it")


def test_an_asynchronous_error_is_charged_to_its_test(monkeypatch):
    queued = []

    def synchronize():
        if queued:
            raise RuntimeError(queued.pop())

    monkeypatch.setattr(backend(), "synchronize", synchronize)

    class Case(nt.TestCase):
        def test_a(self):
            queued.append("kernel a")

        def test_b(self):
            pass

        def test_c(self):
            queued.append("kernel c")
            self.fail("wrong")

        def test_d(self):
            self.addCleanup(queued.append, "kernel d")

        def test_e(self):
            queued.append("kernel e")
            self.skipTest("too late")

    found = problems(run(Case))
    assert sorted(found) == ["test_a", "test_c", "test_d", "test_e"]
    assert all(f"kernel {name[-1]}" in text for name, text in found.items())
    assert "AssertionError: wrong" in found["test_c"]


@pytest.mark.simulator
def test_every_failure_says_once_that_it_is_simulated():
    class Case(nt.TestCase):
        def test_values(self):
            self.assertEqual(1, 2)

        def test_unittest(self):
            self.assertIn(1, [])

        def test_bare(self):
            raise AssertionError

        def test_error(self):
            raise RuntimeError("broken")

        def test_in_a_subtest(self):
            with self.subTest(size=1):
                self.fail()

        def test_skipped(self):
            self.skipTest("reason")

    result = run(Case)
    assert [text.count("SIMULATED") for text in problems(result).values()] == [1] * 5
    assert [reason for _, reason in result.skipped] == ["reason"]


@pytest.mark.simulator
def test_an_error_with_fields_keeps_them():
    class Case(nt.TestCase):
        def test_it(self):
            raise KeyError("key")

    with pytest.raises(KeyError) as raised:
        Case("test_it")._callTestMethod(Case("test_it").test_it)
    assert (raised.value.args, raised.value.__notes__) == (("key",), [current_run.simulation_notice()])


def test_an_interrupt_passes_through():
    class Case(nt.TestCase):
        def test_it(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        run(Case)
    assert raised.value.args == ()


def test_a_traceback_ends_at_the_line_of_the_test():
    class Case(nt.TestCase):
        def test_method(self):
            self.assertRtolEqual(1, 2)

        def test_function(self):
            nt.assert_close(1, 2)

    assert [text.count('File "') for text in problems(run(Case)).values()] == [1, 1]


def test_strict_holds_for_every_check_of_a_test_and_no_longer():
    values = torch.full((2,), torch.nan)

    class Case(nt.TestCase):
        strict = True

        def test_it(self):
            nt.assert_close(values, values.clone())

    assert "the check is weak" in problems(run(Case))["test_it"]
    assert nt.compare(values, values.clone())


def test_timing_is_declined_aloud(monkeypatch):
    monkeypatch.setenv("PERF_TEST_ENABLE", "ON")
    with pytest.warns(UserWarning, match="PERF_TEST_ENABLE is ignored"):
        type("Case", (nt.TestCase,), {}).setUpClass()


SCRIPT = """
    import numpy as np
    from npu_testkit import TestCase, run_tests

    class Case(TestCase):
        def setUp(self):
            pass

        def test_seeded(self):
            self.assertEqual(np.random.rand(), np.random.RandomState(666).rand(), 0)

        def test_wrong(self):
            self.assertRtolEqual(1.0, 2.0)

    if __name__ == "__main__":
        run_tests()
"""


@pytest.mark.simulator
def test_a_file_runs_as_a_script_and_under_pytest(tmp_path):
    (tmp_path / "test_file.py").write_text(textwrap.dedent(SCRIPT))
    done = run_python("test_file.py", cwd=tmp_path, IN_CI=None)
    assert done.returncode == 1
    assert "Ran 2 tests" in done.stderr
    assert "FAILED (failures=1)" in done.stderr
    done = run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=tmp_path)
    assert "1 failed, 1 passed in" in done.stdout
    assert "SIMULATED" in done.stdout
    assert "npu_testkit/_" not in done.stdout


@pytest.fixture
def main_module(monkeypatch, tmp_path):
    module = types.ModuleType("__main__")
    module.Case = type("Case", (nt.TestCase,), {"test_it": lambda self: self.assertEqual(1, 1)})
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.setenv("IN_CI", "1")
    monkeypatch.setenv("TEST_REPORT_PATH", str(tmp_path))


@pytest.mark.parametrize("options", [[], ["-v"]])
def test_xml_reports(main_module, monkeypatch, tmp_path, capsys, options):
    pytest.importorskip("xmlrunner")
    monkeypatch.setattr(sys, "argv", ["file.py", *options])
    with pytest.raises(SystemExit) as raised:
        nt.run_tests()
    (report,) = tmp_path.glob("*.test_lifecycle/*.xml")
    assert not raised.value.code
    assert 'name="test_it"' in report.read_text()
    assert (str(report.parent) in capsys.readouterr().out) == bool(options)


def test_xml_reports_name_their_extra(main_module, monkeypatch):
    monkeypatch.setitem(sys.modules, "xmlrunner", None)
    with pytest.raises(ImportError, match=r"npu-testkit\[xml\]"):
        nt.run_tests()
