import pytest

from npu_testkit._plugin import workers
from tests.device import fakes
from tests.plugin.sessions import write
from tests.processes import run_python

execnet = pytest.importorskip("execnet")


def test_workers_are_numbered_on_each_machine_and_share_only_portable_settings(monkeypatch):
    monkeypatch.setenv("SEED", "7")
    monkeypatch.setenv("SET_NPU_DEVICE", "3")
    monkeypatch.setenv("NPU_TESTKIT_GOLDEN", "replay")
    texts = ["popen", "ssh=me@a", "ssh=-p 22 a", "ssh=b//env:SEED=8", "popen", "socket=a:8888", "socket=127.0.0.1:1"]
    specs = [execnet.XSpec(text) for text in texts]  # parsed only: nothing connects
    workers.prepare(specs)
    assert [spec.env[workers._SLOT_VARIABLE] for spec in specs] == ["0", "0", "1", "0", "1", "2", "2"]
    assert [spec.env["SEED"] for spec in specs[2:4]] == ["7", "8"]
    assert not any("SET_NPU_DEVICE" in spec.env for spec in specs)
    assert all(spec.env["NPU_TESTKIT_GOLDEN"] == "replay" for spec in specs)


def test_each_worker_takes_its_own_card_and_their_findings_merge(tmp_path):
    source = """
        import os, torch, torch_npu
        import npu_testkit as nt
        from npu_testkit._base import current_run
        from npu_testkit._compare.result import LeafComparison
        from npu_testkit._device.selection import backend

        def test_card(worker_id): ...

        def test_card(worker_id):
            assert torch_npu.calls == [int(worker_id[2:])], "the card must be selected before the first test"
            assert os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "4,6"
            torch_npu.allocations += 1
            backend().computes = lambda: True  # which the imitation does not
            nt.TestCase().assertRtolEqual(torch.ones(3), torch.ones(3), prec=2)
            current_run.report_finding(current_run.Finding("sort", "no float64", "", "", f"{worker_id}.py:1"))
            current_run.tally("kernels run", worker_id), current_run.tally("kernels run", "shared")
            leaf = LeafComparison(worker_id, True, allowance="ties", limit_used=3.0)
            current_run.notify(nt.Comparison((leaf,), _same_operators=True))

        def test_only_asks(npu_device): ...
    """
    write(tmp_path, test_it=source)
    variables = {**fakes.install(tmp_path, fakes.WORKING), "ASCEND_RT_VISIBLE_DEVICES": "4,6"}
    options = ("-n2", "--dist=each", "--npu-audit", "-pno:cacheprovider", "-pno:hypothesispytest")
    done = run_python("-m", "pytest", *options, cwd=tmp_path, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    for phrase in (
        "1 with a weak check, 1 hidden",
        "Ascend hardware npu:0",
        "Ascend hardware npu:1",
        "2 ran on hardware, 0 simulated, 0 skipped, 4 did not use the device; 3 kernels run",
        "at: gw0.py:1, gw1.py:1",
        "gw0: 3 times the limit; passed by 'ties'",
        "gw1: 3 times the limit; passed by 'ties'",
        "2 of 4 checks ran the same stock operators",
    ):
        assert phrase in done.stdout
