import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import npu_testkit as nt
from npu_testkit._device import ascend, loading, selection
from npu_testkit._device.backend import OperandBits
from tests.device import fakes
from tests.processes import run_code, run_python


@pytest.fixture
def torch_npu(monkeypatch):
    """A torch_npu with four cards, for the adapter to drive in this process."""
    fake = mock.Mock()
    fake.npu.device_count.return_value = 4
    fake.npu.matmul.cube_math_type = fake._C._npu_getOption.return_value = None
    fake.npu.get_device_name.return_value = "Ascend910B3"
    monkeypatch.setitem(sys.modules, "torch_npu", fake)
    monkeypatch.setattr(loading, "torch_npu_is_installed", lambda: True)
    monkeypatch.setattr(loading, "torch_npu_import_error", lambda: None)
    monkeypatch.setattr(loading, "worker_slot", 0)
    monkeypatch.setattr(ascend.Backend, "__init__", lambda self, info: setattr(self, "info", info))
    monkeypatch.setenv("SET_NPU_DEVICE", "")
    return fake


@pytest.mark.parametrize(
    ("choice", "variable", "slot", "card"),
    [
        ("auto", "", 0, 0),
        ("npu", " 2 ", 0, 2),
        ("npu:3", "2", 1, 3),
        ("npu", "", 1, 1),
        ("auto", "", 6, 2),
        ("npu", "0", 3, 0),
    ],
)
def test_which_card(torch_npu, monkeypatch, choice, variable, slot, card):
    monkeypatch.setenv("SET_NPU_DEVICE", variable)
    monkeypatch.setattr(loading, "worker_slot", slot)
    info = selection._start(choice).info
    assert (info.kind, info.device, info.name) == (ascend.real_kind(), f"npu:{card}", "Ascend910B3")
    torch_npu.npu.set_device.assert_called_once_with(card)
    assert os.environ["SET_NPU_DEVICE"] == (variable or (str(card) if slot else ""))


def test_a_card_that_is_not_there(torch_npu):
    with pytest.raises(nt.DeviceError, match="Card 4 was asked for, but 4 are visible"):
        selection._start("npu:4")


def test_no_card_is_never_a_quiet_fall_back(torch_npu):
    torch_npu.npu.is_available.return_value = False
    with pytest.raises(nt.DeviceError, match=r"finds no card.*NPU_TESTKIT_DEVICE=sim"):
        selection._start("auto")


def test_a_card_that_refuses(torch_npu):
    torch_npu.npu.set_device.side_effect = RuntimeError("error code is 507033")
    with pytest.raises(nt.DeviceError, match=r"507033\n.*NPU_TESTKIT_DEVICE=sim"):
        selection._start("npu")


def test_hardware_without_torch_npu(monkeypatch):
    monkeypatch.setattr(loading, "torch_npu_is_installed", lambda: False)
    with pytest.raises(nt.DeviceError, match="NPU_TESTKIT_DEVICE=npu, but torch_npu is not installed"):
        selection._start("npu")


def test_a_bad_card_variable(torch_npu, monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "first")
    with pytest.raises(ValueError, match="SET_NPU_DEVICE is 'first'; valid values"):
        selection._start("npu")


@pytest.mark.parametrize(
    ("chip", "conv", "matmul", "bits"),
    [
        ("Ascend910B3", True, False, OperandBits(11, None)),
        ("Ascend950PR", False, True, OperandBits(None, 10)),
        ("Ascend310P3", False, False, OperandBits(10, 10, by_fp16=True)),
        ("Ascend9999", True, False, OperandBits(10, None)),
    ],
)
def test_operand_precision_follows_the_chip_and_its_switches(torch_npu, chip, conv, matmul, bits):
    torch_npu.npu.get_device_name.return_value = chip
    torch_npu.npu.conv.allow_hf32, torch_npu.npu.matmul.allow_hf32 = conv, matmul
    assert selection._start("npu").operand_bits() == bits


def test_the_adapter_speaks_in_plain_ints_which_every_release_takes(torch_npu):
    device = selection._start("npu")
    torch_npu.get_npu_format.return_value = 29
    torch_npu.npu.utils.is_support_inf_nan.return_value = False
    assert device.format_of("tensor") is nt.Format.FRACTAL_NZ
    assert device.cast_format("tensor", nt.Format.NC1HWC0) is torch_npu.npu_format_cast.return_value
    assert [type(argument) for argument in torch_npu.npu_format_cast.call_args.args] == [str, int]
    assert device.saturates()


def test_another_torch_device():
    device = selection._start("cpu")
    assert (device.info.kind, device.device, device.has_formats) == ("other", torch.device("cpu"), False)
    with pytest.raises(nt.DeviceError, match="NPU_TESTKIT_DEVICE=mtia, but torch cannot use that device"):
        selection._start("mtia")


def test_another_device_s_index_is_selected(monkeypatch):
    module = mock.Mock(**{"get_device_name.return_value": "H100"})
    with monkeypatch.context() as patch:
        patch.setattr(torch, "zeros", lambda *sizes, device: SimpleNamespace(device=torch.device(device)))
        patch.setattr(torch, "get_device_module", lambda kind: module)
        info = selection._start("cuda:1").info
    assert info.describe() == "cuda:1 (H100): not an Ascend device"
    module.set_device.assert_called_once_with(torch.device("cuda:1"))


def test_a_folder_named_torch_npu_is_not_an_installation(tmp_path, monkeypatch):
    (tmp_path / "torch_npu").mkdir()
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        assert not loading.torch_npu_is_installed()


def test_importing_the_library_loads_no_torch_and_changes_no_variable():
    run_code(
        """
        import os, sys
        before = dict(os.environ)
        import npu_testkit
        assert "torch" not in sys.modules and "numpy" not in sys.modules and os.environ == before
    """,
        NPU_TESTKIT_DEVICE=None,
    )


def test_a_working_torch_npu_keeps_all_but_the_replaced_modules(tmp_path):
    code = """
        import os, sys
        import npu_testkit as nt
        install = nt.compat.install
        import torch_npu.testing.common_utils
        install()
        import torch_npu.testing.other
        from torch_npu.testing import common_utils, testcase

        assert torch_npu.calls == [], "install() must claim no card"
        assert "TORCH_DEVICE_BACKEND_AUTOLOAD" not in os.environ
        assert testcase.TestCase is nt.TestCase and common_utils.create_common_tensor is nt.create_common_tensor
        assert common_utils.vendor_only == torch_npu.testing.other.origin == torch_npu.testing.origin == "vendor"
        assert str(nt.device()) == common_utils.get_npu_device() == "npu:1" and torch_npu.calls == [1]
    """
    variables = {**fakes.install(tmp_path, fakes.WORKING), "ASCEND_RT_VISIBLE_DEVICES": "4,5", "SET_NPU_DEVICE": 1}
    assert "SIMULATED" not in run_code(code, **variables).stderr


def test_a_broken_torch_npu_is_named_with_the_way_out(tmp_path):
    done = run_python("-m", "npu_testkit", "doctor", **fakes.install(tmp_path, fakes.BROKEN))
    assert done.returncode == 1
    for phrase in ("9.9", "cannot start", "libhccl.so", "CANN", "NPU_TESTKIT_DEVICE=sim"):
        assert phrase in done.stdout


def test_an_import_of_torch_that_already_failed_is_explained(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loading, "torch_npu_is_installed", lambda: True)
        patch.delitem(sys.modules, "torch")
        with pytest.raises(nt.DeviceError, match=r"cannot be repeated.*CANN.*NPU_TESTKIT_DEVICE=sim"):
            loading.import_torch()
