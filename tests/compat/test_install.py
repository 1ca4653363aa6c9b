import importlib.metadata
import importlib.util
import sys
from types import ModuleType

import pytest
import torch

import npu_testkit as nt
from npu_testkit._cli.main import main
from npu_testkit._compat import importer
from npu_testkit._device import loading, selection
from tests.device import fakes
from tests.plugin.sessions import run_pytest, write
from tests.processes import run_python

pytestmark = pytest.mark.usefixtures("restored_imports")

VENDOR_STYLE = """
    import numpy as np
    import torch
    import torch_npu
    from torch_npu.testing.common_utils import create_common_tensor, test_2args_broadcast
    from torch_npu.testing.testcase import TestCase, run_tests

    class TestAdd(TestCase):
        def test_right(self):
            cpu, npu = create_common_tensor([np.float32, 0, (2, 3)], 1, 2)
            self.assertRtolEqual(cpu + cpu, (npu + cpu.npu()).cpu())

        def test_wrong(self):
            self.assertRtolEqual(torch.ones(3), torch.zeros(3).npu())

    if __name__ == "__main__":
        run_tests()
"""


@pytest.mark.simulator
class TestSimulated:
    def test_torch_npu_is_served_with_a_spec(self):
        sys.modules["torch_npu.leftover"] = ModuleType("leftover")
        nt.compat.install()
        nt.compat.install()
        assert sum(isinstance(finder, importer._Finder) for finder in sys.meta_path) == 1
        assert importlib.util.find_spec("torch_npu").name == "torch_npu"
        assert importlib.import_module("torch_npu.npu") is torch.npu
        assert "torch_npu.leftover" not in sys.modules
        assert not loading.torch_npu_is_installed() or "torch_npu" in importlib.metadata.packages_distributions()

    @pytest.mark.parametrize("name", ["torch_npu.nonesuch", "torch_npu.npu.nonesuch", "torch_npu.testing._internal"])
    def test_an_unknown_module_is_explained_but_can_be_probed(self, name):
        nt.compat.install()
        assert importlib.util.find_spec(name) is None
        with pytest.raises(ModuleNotFoundError, match=f"'{name}'.*served by npu-testkit"):
            importlib.import_module(name)

    def test_an_unknown_name(self):
        nt.compat.install()
        with pytest.raises(
            AttributeError, match=r"npu-testkit's torch_npu\.testing\.common_utils has no 'PerfBaseline'"
        ):
            importlib.import_module("torch_npu.testing.common_utils").PerfBaseline  # noqa: B018

    def test_pytest_installs_before_conftest(self, tmp_path):
        outcome = run_pytest(tmp_path, "--npu-compat", test_add=VENDOR_STYLE, conftest="import torch_npu")
        assert "1 failed, 1 passed" in outcome.output
        assert outcome.closing_line == "npu-testkit: 0 ran on hardware, 2 simulated, 0 skipped"

    def test_a_file_runs_beside_a_broken_torch_npu(self, tmp_path):
        write(tmp_path, test_add=VENDOR_STYLE)
        variables = {**fakes.install(tmp_path, fakes.BROKEN), "NPU_TESTKIT_DEVICE": " Sim"}
        done = run_python("-m", "npu_testkit", tmp_path / "test_add.py", "-v", **variables)
        assert done.returncode == 1
        for phrase in ("npu-testkit: SIMULATED", "Ran 2 tests", "failures=1"):
            assert phrase in done.stderr


def test_every_replaced_name_is_in_the_public_namespace():
    nt.compat.install()
    for served in importer._REPLACED:
        module = importlib.import_module(served)
        for name in set(module.__all__) - {"IS_IN_CI", "TEST_REPORT_PATH"}:
            assert getattr(module, name) is getattr(nt if name in nt.__all__ else nt.compat, name)


def test_on_another_device_only_the_testing_package_exists(monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_DEVICE", "cpu")
    monkeypatch.setattr(importer, "backend", lambda: selection._start("cpu"))
    nt.compat.install()
    assert importlib.import_module("torch_npu.testing.testcase").TestCase is nt.TestCase
    with pytest.raises(AttributeError, match="npu_format_cast needs an Ascend device, but the one under test is cpu"):
        sys.modules["torch_npu"].npu_format_cast  # noqa: B018


class TestCommandLine:
    def test_a_file_runs_as_a_script_with_its_own_arguments(self, tmp_path, monkeypatch, capsys):
        monkeypatch.setattr(sys, "argv", [])
        monkeypatch.setattr(sys, "path", list(sys.path))
        write(tmp_path, script="import sys, torch_npu; print(__name__, sys.argv[1:], sys.path[0])")
        assert main([str(tmp_path / "script.py"), "--help", "--", "x"]) == 0
        assert capsys.readouterr().out == f"__main__ ['--help', '--', 'x'] {tmp_path.resolve()}\n"

    @pytest.mark.parametrize(
        ("arguments", "text"),
        [([], "FILE"), (["absent.py"], "no such file"), (["."], "--npu-compat"), (["doctor", "x"], "no arguments")],
    )
    def test_misuse(self, arguments, text, capsys):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert text in capsys.readouterr().err

    def test_a_wrong_variable(self, monkeypatch, capsys):
        monkeypatch.setenv("NPU_TESTKIT_DEVICE", "gpu")
        assert main([__file__]) == 1
        assert "valid values are auto, sim" in capsys.readouterr().err

    def test_the_doctor(self, capsys):
        assert main(["doctor"]) == 0
        output = capsys.readouterr().out
        assert torch.__version__.partition("+")[0] in output
        assert selection.backend().info.reason in output
        assert output.endswith(f"No check failed on {selection.backend().info.describe()}\n")

    def test_the_doctor_carries_on_after_a_failure(self, monkeypatch, capsys):
        self_check = importlib.import_module("npu_testkit._cli.self_check")
        monkeypatch.setattr(self_check, "assert_parity", lambda *args, **kwargs: None)
        monkeypatch.setattr(selection.backend(), "saturates", lambda: 1 / 0)
        assert main(["doctor"]) == 1
        output = capsys.readouterr().out
        for phrase in ("unknown (ZeroDivisionError", "a result that is 2% off passed", "1 of 7 checks failed"):
            assert phrase in output
