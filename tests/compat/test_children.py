import os
import sys
from pathlib import Path

import pytest

import npu_testkit as nt
from npu_testkit._compat import children
from tests.processes import run_code, run_python

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("restored_imports")]


def test_a_child_gets_the_simulator_and_runs_a_program_written_for_cuda():
    nt.compat.install()
    done = run_python(Path(__file__).with_name("ported.py"), NPU_TESTKIT_DEVICE_COUNT=2)
    assert done.returncode == 0, done.stderr


def test_another_sitecustomize_still_runs_and_another_environment_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("mine = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    nt.compat.install()
    children.pass_on()
    assert os.environ["PYTHONPATH"].count("child_startup") == 1
    probe = """
        import importlib.util, sitecustomize, sys
        print(sitecustomize.mine, bool(importlib.util.find_spec("torch_npu")), "torch" in sys.modules)
    """
    assert run_code(probe).stdout.split() == ["True", "True", "False"]
    elsewhere = run_code(f"{probe}\n        print(sys.meta_path)", **{children.PREFIX_VARIABLE: f"{sys.prefix}-other"})
    assert elsewhere.stdout.startswith("True")
    assert "_InstallOnImport" not in elsewhere.stdout
