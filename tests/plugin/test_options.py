import os

import pytest

import npu_testkit as nt
from npu_testkit._device import loading
from tests.device import fakes
from tests.plugin.sessions import run_pytest, write
from tests.processes import run_python

SHOW = """
    import os

    def test_show():
        print("SETTINGS", os.environ.get("SEED"), os.environ.get("NPU_TESTKIT_STRICT"))
"""
ALONE = ("-m", "pytest", "-p", "no:randomly", "-p", "no:cacheprovider", "-p", "no:hypothesispytest")


def test_the_command_line_beats_a_variable_which_beats_the_ini_file(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\nnpu_seed = 1\nnpu_strict = Off\nnpu_audit = YES\n")
    from_ini = run_pytest(tmp_path, "-s", test_it=SHOW).output
    assert "SETTINGS 1 0" in from_ini
    assert "npu-testkit audit" in from_ini
    assert "SEED" not in os.environ
    monkeypatch.setenv("SEED", "2")
    assert "SETTINGS 2 0" in run_pytest(tmp_path, "-s").output
    assert "SETTINGS 3 1" in run_pytest(tmp_path, "-s", "--npu-seed= 3 ", "--npu-strict").output
    assert os.environ["SEED"] == "2"


@pytest.mark.skipif(pytest.version_tuple[:2] < (9, 2), reason="a setting has one type before pytest 9.2")
@pytest.mark.parametrize(
    ("seed", "strict", "shown"), [("7", "true", "7 1"), ("0", "false", "0 0"), ('"7"', '"on"', "7 1")]
)
def test_toml_settings_may_be_numbers_and_booleans(tmp_path, monkeypatch, seed, strict, shown):
    monkeypatch.delenv("SEED", raising=False)
    monkeypatch.delenv("NPU_TESTKIT_STRICT", raising=False)
    (tmp_path / "pyproject.toml").write_text(f"[tool.pytest]\nnpu_seed = {seed}\nnpu_strict = {strict}\n")
    assert f"SETTINGS {shown}" in run_pytest(tmp_path, "-s", "-c", "pyproject.toml", test_it=SHOW).output


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        (["--npu-device=gpu"], {}, "--npu-device is 'gpu'; valid values are auto, sim, npu"),
        (["--npu-seed=-1"], {}, "--npu-seed is '-1'; valid values are whole numbers"),
        (["-o", "npu_compat=maybe"], {}, "npu_compat is 'maybe'; valid values are 1, true"),
        (["--npu-report=."], {}, "a folder; give the name of a file"),
        (["--npu-device=mtia"], {}, "this process already runs on"),
        ([], {"NPU_TESTKIT_DEVICE": "gpu"}, "NPU_TESTKIT_DEVICE is 'gpu'; valid values"),
        ([], {"NPU_TESTKIT_CHIP": "999"}, "NPU_TESTKIT_CHIP is '999'; valid values are 910B"),
        (["--npu-strict"], {"SEED": "x"}, "SEED is 'x'; valid values"),
    ],
)
def test_a_wrong_value_lists_the_valid_ones(tmp_path, monkeypatch, arguments, variables, text):
    nt.device()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    outcome = run_pytest(tmp_path, *arguments)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert text in outcome.output


def test_hardware_that_is_missing_stops_the_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("npu_testkit._base.current_run.device_info", None)
        patch.setattr("npu_testkit._device.selection._backend", None)
        patch.setattr(loading, "torch_npu_is_installed", lambda: False)
        outcome = run_pytest(tmp_path, "--npu-device= NPU:0", test_it=SHOW)
    assert outcome.code == pytest.ExitCode.USAGE_ERROR
    assert "torch_npu is not installed" in outcome.output


def test_an_unrelated_project_is_left_alone(tmp_path):
    conftest = """
        import sys

        def pytest_unconfigure():
            print("LOADED", {"torch", "numpy", "npu_testkit._plugin.hooks"} & set(sys.modules))
    """
    write(tmp_path, conftest=conftest, test_it="def test_it(tmp_path): ...")
    done = run_python(*ALONE, "-q", cwd=tmp_path, SEED="another tool's", NPU_TESTKIT_DEVICE=None)
    assert done.returncode == 0
    assert "LOADED {'npu_testkit._plugin.hooks'}" in done.stdout
    assert "npu-testkit" not in done.stdout + done.stderr


@pytest.mark.simulator
def test_the_simulator_works_beside_a_broken_torch_npu_when_torch_comes_first(tmp_path):
    write(tmp_path, conftest="import torch", test_it="def test_it(npu_device): assert npu_device.type == 'npu'")
    done = run_python(*ALONE, "--npu-device= SIM ", cwd=tmp_path, **fakes.install(tmp_path, fakes.BROKEN))
    assert done.returncode == 0, done.stdout + done.stderr
    assert (done.stdout + done.stderr).count("SIMULATED") == 1


def test_torch_s_own_error_about_torch_npu_gets_the_way_out(tmp_path):
    outcome = run_pytest(tmp_path, test_it="raise RuntimeError('Failed to load the backend extension: torch_npu.')")
    assert "--npu-device=sim is enough" in outcome.output
    outcome = run_pytest(tmp_path, test_it="raise ModuleNotFoundError(\"No module named 'torch_npu'\")")
    assert "add --npu-compat" in outcome.output


def test_the_plugin_may_be_loaded_late(tmp_path):
    conftest = "pytest_plugins = ['npu_testkit._plugin.hooks']"
    outcome = run_pytest(tmp_path, "-s", "--npu-seed=4", plugin=None, conftest=conftest, test_it=SHOW)
    assert "SETTINGS 4 None" in outcome.output
