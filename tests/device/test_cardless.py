"""The stand-in runtime never passes for a card, and what it does not compute never passes a test."""

import json
import os

import pytest

from tests.processes import run_python

pytestmark = pytest.mark.skipif("CARDLESS_CHIP" not in os.environ, reason="runs over the stand-in runtime")

NOT_COMPUTED = "torch.ones(4, 4).npu().cummin(0)[0].triangular_solve(torch.eye(4).npu())"
TESTS = f"""
import contextlib, subprocess, sys
import pytest, torch, npu_testkit as nt

@pytest.fixture(scope="module")
def shared():
    with contextlib.suppress(RuntimeError):
        {NOT_COMPUTED}

def test_that_expects_an_error():
    with pytest.raises(RuntimeError):
        {NOT_COMPUTED}

def test_in_a_child():
    subprocess.run([sys.executable, "-c", "import torch; {NOT_COMPUTED}"])

def test_first_user(shared): ...
def test_second_user(shared): ...

@nt.requires_npu(hardware=True)
def test_for_a_card(): ...

def test_computed():
    nt.assert_parity(torch.tanh, (torch.randn(8),))

def test_wrong():
    nt.assert_parity(torch.tanh, (torch.randn(8),), reference=torch.sin)
"""


def run(*arguments, **options):
    return run_python("-m", "cardless", "--", *arguments, NPU_TESTKIT_DEVICE="npu", **options)


def test_under_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    done = run("-m", "pytest", "-n", "1", "-p", "no:randomly", "--npu-report=report.html", cwd=tmp_path)
    assert "1 failed, 1 passed, 5 skipped" in done.stdout
    assert "4 of 6 tests were skipped for a kernel" in done.stdout
    assert "0 ran on hardware, 0 simulated, 2 on torch_npu with no card" in done.stdout
    page = (tmp_path / "report.html").read_text()
    assert "NO CARD" in page and "Ascend hardware npu" not in page + done.stdout


def test_a_script_that_hides_the_error_fails():
    done = run("-c", f"import torch\ntry: {NOT_COMPUTED}\nexcept RuntimeError: pass")
    assert done.returncode == 1
    assert "NO CARD WAS USED" in done.stderr and "Not computed: aclnnTriangularSolve" in done.stderr


def test_doctor_and_survey(tmp_path):
    done = run("-m", "npu_testkit", "doctor")
    assert done.returncode == 0 and "No check failed on NO CARD" in done.stdout
    done = run("-m", "npu_testkit", "survey", "--only", "abs", "--output", tmp_path / "survey.json")
    found = json.loads((tmp_path / "survey.json").read_text())
    assert done.returncode == 0 and found["simulated"] and "torch_npu" in found["software"]
    assert found["results"]["aten::abs"]["float32"]["passes"]
