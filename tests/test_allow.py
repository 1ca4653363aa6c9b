"""`allow`, and the line with which each failure that it can accept ends."""

import asyncio
import threading
import unittest

import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import allowing
from tests.plugin.sessions import run_pytest
from tests.processes import run_python

ONES = torch.ones(20_000)
ONE_WRONG = ONES.index_fill(0, torch.tensor([7]), -3)


def hooked():
    (x := torch.ones(4, requires_grad=True)).register_hook(torch.neg)
    return x


def idle_operators():
    with nt.assert_operator_parity():
        pass


def no_gradient():
    with nt.capture_gradients(torch.ones(1, requires_grad=True)):
        pass


def one_outlier(x):
    return x.index_fill(0, torch.tensor([7], device=x.device), -3)


CASES = {
    "assertRtolEqual": ("outliers", lambda: nt.TestCase().assertRtolEqual(ONES, ONE_WRONG)),
    "a standard": ("outliers", lambda: nt.assert_close(ONE_WRONG, ONES, standard=nt.standards.dual_thousandth())),
    "parity": (
        "outliers",
        lambda: nt.assert_parity(one_outlier, ONES, reference=torch.clone, standard=nt.standards.ulp(outliers=0.01)),
    ),
    "itself": ("unchecked", lambda: nt.assert_close(ONES, ONES[:])),
    "a hook": ("unchecked", lambda: nt.assert_parity(torch.sin, hooked())),
    "layers": ("unchecked", lambda: nt.compare_layers(torch.nn.Tanh(), hooked()).assert_passed()),
    "operators": ("unchecked", idle_operators),
    "gradients": ("unchecked", no_gradient),
}


@pytest.mark.parametrize("name", CASES)
def test_a_failure_ends_with_the_line_that_accepts_it(name, monkeypatch):
    kind, check = CASES[name]
    with pytest.raises(nt.MismatchError) as caught, nt.allow(*set(allowing.KINDS) - {kind}):
        check()
    assert str(caught.value).endswith(f'npu_testkit.allow("{kind}")')
    with nt.allow(kind), pytest.warns(nt.WeakCheckWarning):
        check()
    monkeypatch.setenv("NPU_TESTKIT_ALLOW", f" ['Races'; '{kind.upper()}'] ")
    with pytest.warns(nt.WeakCheckWarning):
        check()


def test_it_accepts_no_plain_mismatch():
    with nt.allow(*allowing.KINDS), pytest.raises(nt.MismatchError):
        nt.TestCase().assertRtolEqual(ONES, ONES * 2)


def test_it_holds_for_its_block_alone_and_in_every_thread():
    seen = []
    with pytest.raises(KeyError), nt.allow("races"), nt.allow("races", "outliers"):
        (thread := threading.Thread(target=lambda: seen.append(allowing.allowed()))).start()
        thread.join()
        raise KeyError
    assert (seen, allowing.allowed()) == ([{"races", "outliers"}], set())


def test_it_decorates_coroutines_and_classes_with_what_they_inherit():
    seen = []

    class Base(unittest.TestCase):
        def test_inherited(self):
            seen.append(allowing.allowed())

    @nt.allow("races")
    class Case(Base):
        @classmethod
        def setUpClass(cls):
            seen.append(allowing.allowed())

    @nt.allow("races")
    async def later():
        await asyncio.sleep(0)
        seen.append(allowing.allowed())

    unittest.TestSuite([Case("test_inherited"), Base("test_inherited")]).run(unittest.TestResult())
    asyncio.run(later())
    assert seen == [{"races"}, {"races"}, set(), {"races"}]


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (nt.allow, TypeError, "one or more of outliers"),
        (lambda: nt.allow(print), TypeError, "one or more of outliers"),
        (lambda: nt.allow("outlier"), ValueError, "'outlier'; valid values are outliers"),
        (lambda: nt.allow("races")(lambda: (yield)), TypeError, "with block"),
    ],
)
def test_misuse(misuse, error, text):
    with pytest.raises(error, match=text):
        misuse()


@pytest.mark.simulator
def test_the_audit_and_the_report_list_each_use(tmp_path):
    pytest.importorskip("matplotlib")
    source = """
        import torch, npu_testkit as nt

        def test_itself():
            nt.assert_close(x := torch.ones(2), x)

        @nt.allow("refusals")
        def test_rank(npu_device):
            torch.ones([1] * 9).to(npu_device).exp()
    """
    assert "1 failed, 1 passed" in run_pytest(tmp_path, test_it=source).output
    outcome = run_pytest(tmp_path, "--npu-allow=unchecked", "--npu-audit", "--npu-report=r.html", test_it=source)
    assert not outcome.code
    assert "allowed    test_it.py::test_itself  unchecked: " in outcome.output
    assert 'is refused, which allow("refusals") accepts' in outcome.output
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "Accepted by allow(unchecked)" in page and "is refused, which allow(" in page
    assert "valid values are outliers" in run_pytest(tmp_path, "--npu-allow=all").output


@pytest.mark.simulator
def test_only_a_known_refusal_raises_and_before_it_changes_anything():
    deep = torch.zeros([1] * 9).to(nt.device())
    with pytest.raises(nt.UnsupportedError, match=r'(?s)8 dimensions.*allow\("refusals"\)$'):
        deep.add_(1)
    assert not deep.cpu().any()
    with pytest.warns(nt.PortabilityWarning, match="may be refused"):
        torch.nn.functional.gelu(torch.ones(2, dtype=torch.float64).to(nt.device()))


@pytest.mark.simulator
@pytest.mark.parametrize(("allowed", "status"), [(None, 1), ("refusals", 0)])
def test_a_script_runs_to_its_end_and_then_fails(tmp_path, allowed, status):
    lines = ["import sys, torch", "x = torch.ones([1] * 9).npu()", "x.exp()", "x.sin()", "sys.exit(0)"]
    (tmp_path / "script.py").write_text("\n".join(lines))
    done = run_python("-m", "npu_testkit", "script.py", cwd=tmp_path, NPU_TESTKIT_ALLOW=allowed)
    assert (done.returncode, "2 portability finding(s)" in done.stderr) == (status, True)


@nt.allow("outliers")
class TestAClassAllowsForItsFixtures:
    @pytest.fixture
    def kinds(self):
        yield allowing.allowed()

    def test_it(self, kinds):
        assert kinds == {"outliers"}
