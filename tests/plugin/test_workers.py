import pytest

from npu_testkit._plugin import workers
from tests.device import fakes
from tests.plugin.sessions import write
from tests.processes import run_python

execnet = pytest.importorskip("execnet")


def test_workers_are_numbered_on_each_machine_and_share_only_portable_settings(monkeypatch):
    monkeypatch.setenv("SEED", "7")
    monkeypatch.setenv("SET_NPU_DEVICE", "3")
    texts = ["popen", "ssh=me@a", "ssh=-p 22 a", "ssh=b//env:SEED=8", "popen", "socket=a:8888", "socket=127.0.0.1:1"]
    specs = [execnet.XSpec(text) for text in texts]  # parsed only: nothing connects
    workers.prepare(specs)
    assert [spec.env[workers._SLOT_VARIABLE] for spec in specs] == ["0", "0", "1", "0", "1", "2", "2"]
    assert [spec.env["SEED"] for spec in specs[2:4]] == ["7", "8"]
    assert not any("SET_NPU_DEVICE" in spec.env for spec in specs)


def test_each_worker_takes_its_own_card_and_their_findings_merge(tmp_path):
    source = """
        import os, torch, torch_npu
        import npu_testkit as nt

        def test_card(worker_id): ...

        def test_card(worker_id):
            assert torch_npu.calls == [int(worker_id[2:])], "the card must be selected before the first test"
            assert os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "4,6"
            torch_npu.allocations += 1
            nt.TestCase().assertRtolEqual(torch.ones(3), torch.zeros(3), prec=2)

        def test_only_asks(npu_device): ...
    """
    write(tmp_path, test_it=source)
    variables = {**fakes.install(tmp_path, fakes.WORKING), "ASCEND_RT_VISIBLE_DEVICES": "4,6"}
    options = ("-n2", "--dist=each", "--npu-audit", "-pno:cacheprovider", "-pno:hypothesispytest")
    done = run_python("-m", "pytest", *options, cwd=tmp_path, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    for phrase in (
        "1 with a hollow pass, 1 hidden",
        "Ascend hardware npu:0",
        "Ascend hardware npu:1",
        "2 ran on hardware, 0 simulated, 0 skipped, 2 did not use the device",
    ):
        assert phrase in done.stdout
