import pytest

import npu_testkit as nt
from npu_testkit._device.selection import backend
from npu_testkit._testing.hidden import hidden_tests
from tests.device.like_a_card import QUEUED_ERROR, failing_queue
from tests.plugin.sessions import run_pytest, write

MIXED = """
    import pytest, torch
    import npu_testkit as nt

    DEVICE = nt.device()

    @pytest.fixture(scope="module", autouse=True)
    def shared():
        torch.ones(1, device=DEVICE)

    def test_on_the_cpu():
        nt.assert_close([1.0], [1.0])

    def test_fixture(npu_device): ...

    def test_torch_alone():
        assert torch.ones(1, device=DEVICE).item() == 2

    @pytest.mark.xfail
    def test_known(npu_device):
        assert False

    @pytest.mark.skip
    def test_marked(): ...

    def test_late_skip(npu_device):
        pytest.skip()

    class TestIt(nt.TestCase):
        def test_no_tensor(self):
            self.assertEqual(1, 1)
"""
WEAK = """
    import pytest, torch
    import npu_testkit as nt

    class TestIt(nt.TestCase):
        @pytest.mark.filterwarnings("ignore")
        def test_weak(self):
            for _ in range(2):
                self.assertRtolEqual(torch.ones(3), torch.ones(3), prec=2)

        def test_sound(self):
            self.fail()

        def test_sound(self):
            self.assertRtolEqual(torch.ones(3), torch.ones(3))

        def test_wrong(self):
            self.assertRtolEqual(torch.ones(3), torch.zeros(3))

    def test_warns():
        import warnings
        warnings.warn("proves little", nt.WeakCheckWarning)
"""


@pytest.mark.simulator
def test_the_closing_line_counts_only_what_used_the_device(tmp_path):
    outcome = run_pytest(tmp_path, test_it=MIXED, test_other="import pytest; pytest.skip(allow_module_level=True)")
    assert outcome.closing_line == "npu-testkit: 0 ran on hardware, 3 simulated, 3 skipped, 2 did not use the device"
    assert outcome.output.count("SIMULATED") == 2  # in the failure, and at the end


@pytest.mark.simulator
@pytest.mark.parametrize("arguments", [["--no-summary"], ["-pno:terminal"], ["-qq"]])
def test_a_quiet_run_still_says_that_it_was_simulated(tmp_path, arguments):
    outcome = run_pytest(tmp_path, *arguments, test_it="def test_it(npu_device): ...")
    assert outcome.output.count("SIMULATED") == 1


def test_collecting_runs_nothing_and_says_nothing(tmp_path):
    assert "npu-testkit: " not in run_pytest(tmp_path, "--collect-only", "--npu-strict", test_it=MIXED).output


@pytest.mark.parametrize("phase", ["setup", "call", "teardown"])
def test_an_asynchronous_error_is_charged_to_its_test(tmp_path, monkeypatch, phase):
    source = f"""
        import pytest
        import npu_testkit as nt
        from npu_testkit._device.selection import backend

        def launch(now):
            backend().queued = now == {phase!r}

        @pytest.fixture
        def fixture():
            launch("setup")
            yield
            backend().queued = {phase == "teardown"}

        def test_culprit(fixture):
            launch("call")

        def test_innocent(): ...
    """
    device = backend()

    def synchronize():
        if vars(device).pop("queued", False):
            raise RuntimeError("ACL stream synchronize failed")

    monkeypatch.setattr(device, "synchronize", synchronize)
    lines = run_pytest(tmp_path, "-rA", test_it=source).output.splitlines()
    blamed = [line.split()[:2] for line in lines if line.startswith(("FAILED", "ERROR"))]
    assert blamed == [["FAILED" if phase == "call" else "ERROR", "test_it.py::test_culprit"]]


@pytest.mark.parametrize(
    ("arguments", "result"), [([], "2 failed, 3 passed"), (["--npu-strict"], "3 failed, 2 passed")]
)
def test_the_audit_is_one_table(tmp_path, arguments, result):
    output = run_pytest(tmp_path, "--npu-audit", *arguments, test_it=WEAK).output
    rows = [line for line in output.splitlines() if line.startswith(("weak ", "hidden "))]
    assert [row.split()[:2] for row in rows] == [
        ["weak", "test_it.py::TestIt::test_weak"],
        ["weak", "test_it.py::test_warns"],
        ["hidden", "test_it.py::TestIt::test_sound"],
    ]
    assert "test_it.py:9: " in rows[0]
    assert rows[0].endswith(" more)") == (not arguments)  # strict mode stops at the first
    assert "line 11 is hidden by line 14" in rows[2]
    assert "2 with a weak check, 1 hidden" in output
    assert result in output


@pytest.mark.simulator
@pytest.mark.parametrize("base", ["object", "nt.TestCase"])
def test_after_the_device_stops_later_tests_say_why_they_did_not_run(tmp_path, monkeypatch, base):
    source = f"""
        import pytest, torch
        import npu_testkit as nt
        from npu_testkit._device.selection import backend

        def test_harmless_error():
            torch.ones(2).npu() + torch.ones(3).npu()

        class TestIt({base}):
            def test_culprit(self):
                backend().fail()
                torch.ones(1).npu().cpu()

        def test_later():
            torch.ones(1).npu()

        @pytest.mark.skip
        def test_skipped(): ...
    """
    with failing_queue() as fail:
        monkeypatch.setattr(backend(), "fail", fail, raising=False)
        outcome = run_pytest(tmp_path, test_it=source)
    assert "2 failed, 1 skipped, 1 error" in outcome.output
    where, error = "npu:0 stopped computing in test_it.py::TestIt::test_culprit", QUEUED_ERROR.partition("\n")[0]
    assert f"Not run: {where}. Its first error was RuntimeError: {error}" in outcome.output
    assert f"npu-testkit: {where}: RuntimeError: {error}" in outcome.output
    assert outcome.closing_line.endswith("2 simulated, 1 skipped, 1 not run because the device had stopped")


PROOFS = """
    import npu_testkit as nt
    from npu_testkit._base import current_run
    from npu_testkit._base.current_run import Finding
    from npu_testkit._compare.result import LeafComparison

    current_run.report_finding(Finding("sort", "int64 runs on the CPU", "manual", "sort floats", "a.py:3", True))

    def allowed(path):
        return LeafComparison(path, True, allowance="subgradient", max_abs_error=0.94, limit_used=62.5)

    def test_allowed():
        current_run.notify(nt.Comparison(tuple(allowed(f"[{index}]") for index in range(7)), location="/b/c.py:4"))

    def test_failed_anyway():
        current_run.notify(nt.Comparison((allowed("[0]"), LeafComparison("[1]", False, "wrong"))))

    def test_same():
        current_run.notify(nt.Comparison((LeafComparison("", True),), _same_operators=True))
        for line in (10, 9):
            current_run.report_finding(Finding("where", "no float64", "manual", "use float32", f"a.py:{line}"))
        current_run.tally("kernels interpreted", "softmax")
"""


def test_the_audit_and_the_page_say_what_was_proved(tmp_path, monkeypatch):
    monkeypatch.setattr("npu_testkit._report.page._CHECKS_WITH_PICTURES", 0)
    outcome = run_pytest(tmp_path, "--npu-audit", "--npu-report=report.html", test_it=PROOFS)
    output, text = outcome.output, (tmp_path / "report.html").read_text("utf-8")
    rows = [line.split(None, 2)[1:] for line in output.splitlines() if line.startswith("allowance ")]
    assert {test for test, _ in rows} == {"test_it.py::test_allowed"}
    assert rows[0][1] == "c.py:4: [0]: largest error 0.94, 62.5 times the limit; passed by 'subgradient'"
    assert (len(rows), rows[-1][1].startswith("2 more")) == (6, True)
    assert "1 of 3 checks missed their standard" in output
    assert text.count("<td>largest error 0.94, 62.5 times the limit</td><td>subgradient</td>") == 7
    assert "closest to their limit" not in text
    for shown in (output, text):
        assert "1 of 3 checks ran the same stock operators" in shown
        assert "1 kernels interpreted" in shown
        assert shown.index("no float64") < shown.index("a.py:9, a.py:10") < shown.index("int64 runs on the CPU")
    assert outcome.closing_line.endswith("; 1 kernels interpreted")


def test_without_the_audit_findings_are_only_counted(tmp_path):
    output = run_pytest(tmp_path, test_it=PROOFS).output
    assert "2 portability finding(s) in 2 operator(s); --npu-audit lists them" in output
    assert "no float64" not in output


def test_the_audit_lists_findings_made_while_importing(tmp_path):
    assert "sort floats" in run_pytest(tmp_path, "--npu-audit", "--collect-only", test_it=PROOFS).output


def test_what_counts_as_hidden(tmp_path):
    source = """
        def test_twice(): ...
        def test_twice(): ...
        async def test_twice(): ...
        def helper(): ...
        def helper(): ...
        if helper:
            def test_either(): ...
        else:
            def test_either(): ...
        class Replaced:
            def test_a(self): ...
        class Replaced:
            def test_a(self): ...
        class Extended:
            def test_a(self): ...
        class Extended(Extended): ...
    """
    write(tmp_path, sample=source, unreadable="def (")
    assert [each.name for each in hidden_tests(tmp_path / "sample.py")] == ["test_twice", "test_twice", "Replaced"]
    assert hidden_tests(tmp_path / "unreadable.py") == []


def test_a_hidden_test_runs(tmp_path):
    source = """
        import npu_testkit as nt

        def test_twice(): raise KeyError
        def test_twice(): ...

        class TestIt(nt.TestCase):
            @nt.cases(n=[1, 2])
            def test_method(self, n): super().assertEqual(n, 1)
            def test_method(self): ...

        class TestOther:
            def test_lost(self): ...
        class TestOther: ...
    """
    output = run_pytest(tmp_path, "-rf", test_it=source, test_foreign="def test_a(): 1 / 0\ndef test_a(): ...").output
    assert "2 failed, 5 passed" in output
    assert "test_twice_at_line_4 - KeyError" in output


@pytest.mark.simulator
def test_a_caught_error_does_not_hide_that_the_device_stopped(tmp_path, monkeypatch):
    source = """
        import pytest, torch
        from npu_testkit._device.selection import backend

        def test_catches(npu_device):
            backend().fail()
            with pytest.raises(RuntimeError):
                torch.ones(1).to(npu_device).cpu()
    """
    with failing_queue() as fail:
        monkeypatch.setattr(backend(), "fail", fail, raising=False)
        output = run_pytest(tmp_path, test_it=source).output
    assert "1 failed" in output and "stopped computing in test_it.py::test_catches" in output


class TestReport:
    @pytest.fixture
    def page(self):
        return pytest.importorskip("npu_testkit._report.page")

    def test_each_verdict_is_recorded_under_its_test(self, tmp_path, monkeypatch, page):
        written = []
        monkeypatch.setattr(page, "require", lambda: None)
        monkeypatch.setattr(page, "write", lambda path, checks, devices, **_: written.append((path, checks, devices)))
        outcome = run_pytest(tmp_path, "--npu-report=out/report.html", test_it=WEAK)
        [(path, checks, devices)] = written
        assert path == tmp_path / "out" / "report.html"
        assert [(check["test"].rpartition("_")[2], check["record"]["passed"]) for check in checks] == [
            ("sound", True),
            ("weak", True),
            ("weak", True),
            ("wrong", False),
        ]
        assert [device["device"] for device in devices] == [str(nt.device())]
        assert f"report written to {path}" in outcome.output

    def test_a_report_that_cannot_be_written_fails_the_run(self, tmp_path, monkeypatch, page):
        monkeypatch.setattr(page, "require", lambda: None)
        outcome = run_pytest(tmp_path, "--npu-report=test_it.py/report.html", test_it="def test_it(): ...")
        assert outcome.code != 0
        assert "cannot write the report" in outcome.output

    def test_a_missing_extra_is_found_before_the_tests_run(self, tmp_path, monkeypatch, page):
        def require():
            raise ImportError("install the extra")

        monkeypatch.setattr(page, "require", require)
        outcome = run_pytest(tmp_path, "--npu-report=report.html", test_it="def test_it(): ...")
        assert (outcome.code, "install the extra" in outcome.output) == (pytest.ExitCode.USAGE_ERROR, True)


def test_an_interrupted_test_does_not_wait_for_the_device(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(backend(), "synchronize", lambda: waits.append("waited"))
    assert run_pytest(tmp_path, test_it="def test_it(): raise KeyboardInterrupt").code == pytest.ExitCode.INTERRUPTED
    assert waits == ["waited"]  # after its set-up only
