import unittest
from types import SimpleNamespace

import pytest

import npu_testkit as nt
from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._testing import requirements
from tests.cases.test_cases import run
from tests.plugin.sessions import run_pytest


@pytest.fixture
def pretend(monkeypatch):
    def pretend(kind, name="Ascend910B3", count=1):
        device = SimpleNamespace(info=DeviceInfo(kind, "somewhere:0", name, ""), device_count=lambda: count)
        monkeypatch.setattr(requirements, "backend", lambda: device)

    return pretend


@pytest.mark.parametrize(
    ("device", "needs", "reason"),
    [
        (("simulated",), {}, None),
        (("hardware", "Ascend910B3", 2), {"count": 2, "chip": " a2 ", "hardware": True}, None),
        (("hardware",), {"chip": ["310P", "Ascend910B3"]}, None),
        (("other",), {}, "needs an Ascend NPU, and the device under test is somewhere:0"),
        (("simulated",), {"hardware": True}, "real Ascend hardware"),
        (("simulated",), {"count": 2}, "needs 2 NPUs, and sees 1 simulated$"),
        (("hardware",), {"count": 2}, "needs 2 NPUs, and sees 1$"),
        (("simulated",), {"chip": "950"}, "needs the chip 950, and this simulated device is Ascend910B3"),
        (("hardware",), {"chip": "910B4"}, "needs the chip 910B4"),
        (("hardware", "Ascend910B"), {"chip": "910B"}, "needs the chip"),  # that name is a first-generation card's
    ],
)
def test_skips_say_what_is_missing(pretend, device, needs, reason):
    test = nt.requires_npu(**needs)(lambda: "ran")
    pretend(*device)
    if reason is None:
        assert test() == "ran"
    else:
        with pytest.raises(unittest.SkipTest, match=reason):
            test()


def test_a_device_that_cannot_start_is_an_error_when_the_test_runs(monkeypatch):
    def broken():
        raise nt.DeviceError("no driver")

    with monkeypatch.context() as patch:
        patch.setattr(requirements, "backend", broken)
        test = nt.requires_npu(lambda: None)
        with pytest.raises(nt.DeviceError):
            test()


@pytest.mark.parametrize(("count", "events"), [(1, []), (2, ["base", "own", "inherited", "test"])])
def test_a_class_is_skipped_before_its_set_up(pretend, count, events):
    seen = []

    class Base(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            seen.append("base")

        def test_inherited(self):
            seen.append("inherited")

    @nt.requires_npu
    class Middle(Base): ...

    @nt.requires_npu(2)
    class Case(Middle):
        @classmethod
        def setUpClass(cls):
            super().setUpClass()
            seen.append("own")

        @nt.requires_npu
        @staticmethod
        def test_own():
            seen.append("test")

    pretend("hardware", count=count)
    result = run(Case)
    assert result.wasSuccessful(), result.errors
    assert seen == events


def test_pytest_skips_before_fixtures(tmp_path):
    source = """
        import pytest, unittest
        import npu_testkit as nt

        @pytest.fixture
        def many_cards():
            raise RuntimeError("set up too early")

        @nt.requires_npu(99)
        @nt.cases(x=[1, 2])
        def test_function(x, many_cards): ...

        @nt.dual_test
        @nt.requires_npu(99)
        def test_dual(device): ...

        @nt.requires_npu(99)
        class TestPlain:
            def test_method(self, many_cards): ...

        class TestChild(TestPlain): ...

        @nt.compat.SkipIfNoLapack()
        class TestRuns:
            def setup_class(cls):
                cls.ready = True

            def test_method(self):
                assert self.ready
    """
    outcome = run_pytest(tmp_path, "-rs", test_it=source)
    assert "1 passed, 5 skipped" in outcome.output
    assert "test_it.py:9: needs" in outcome.output


@pytest.mark.parametrize(
    ("needs", "error", "text"),
    [
        ({"chip": "910X"}, ValueError, "chip is '910X'; valid values are 910B"),
        ({"chip": []}, ValueError, "never run"),
        ({"chip": 950}, TypeError, "chip must be"),
        ({"count": 0}, ValueError, "at least 1"),
        ({"count": "910B"}, TypeError, "chip="),
        ({"hardware": "no"}, TypeError, "True or False"),
    ],
)
def test_misuse_is_an_error_at_once(needs, error, text):
    with pytest.raises(error, match=text):
        nt.requires_npu(**needs)


def test_only_tests_can_be_decorated():
    with pytest.raises(TypeError, match="function or class"):
        nt.requires_npu(2)(3)
