"""Patches that apply to the device's runs alone, and the operator inside the module that is blamed."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.layers.models import Function, blamed, mlp, plant
from tests.layers.wrong_operator import ten_operators, wrong_line


def steep(self, x):
    return 1.03 * torch.tanh(x)


@contextlib.contextmanager
def patched():
    with mock.patch.object(nn.Tanh, "forward", steep):
        yield


@pytest.mark.parametrize("port", [patched, patched(), mock.patch.object(nn.Tanh, "forward", steep)])
def test_a_port_does_not_patch_the_reference(port):
    model, x = mlp(), torch.randn(4, 8)
    assert blamed(nt.compare_layers(model, x, port=port))[0] == ("1", "forward")
    assert nn.Tanh.forward is not steep


def test_a_port_with_a_recording(tmp_path):
    model = mlp()
    nt.record_layers(model, torch.randn(4, 8), path=tmp_path)
    assert blamed(nt.compare_layers(model, reference=tmp_path, port=patched))[0] == ("1", "forward")


@pytest.mark.parametrize(("port", "text"), [(3, "port must be"), (lambda: None, "must undo its patches")])
def test_a_port_that_is_no_context_is_refused(port, text):
    with pytest.raises(TypeError, match=text):
        nt.compare_layers(mlp(), torch.ones(8), port=port)


@pytest.mark.simulator
def test_a_fused_operator_runs_as_its_stand_in_to_tell_wrong_code_from_a_wrong_kernel(tmp_path):
    def other_epsilon(self, x):
        return x * ((x * x).mean(-1, keepdim=True) + 0.1).rsqrt() * self.weight

    def fused(self, x):
        return torch.ops.npu.npu_rms_norm(x, self.weight, 0.0)[0]

    weight, x = nn.Parameter(torch.rand(64).half() + 1), torch.randn(8, 64).half()
    nt.record_layers(Function(other_epsilon, weight=weight), x, path=tmp_path)
    report = nt.compare_layers(Function(fused, weight=weight), reference=tmp_path)
    assert "the device agrees with this module's code on the CPU" in report.first_divergence.detail


@pytest.mark.parametrize("from_recording", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_wrong_operator_is_named_with_its_line(tmp_path, phase, from_recording):
    model = nn.Sequential(
        nn.Linear(8, 8), Function(lambda self, x: ten_operators(self.inner(x), phase), inner=nn.ReLU())
    )
    x = torch.randn(16, 8)
    report = nt.compare_layers(
        model, x, reference=nt.record_layers(model, x, path=tmp_path) if from_recording else None
    )
    assert blamed(report)[0] == ("1", phase)
    assert (report.operator.name, report.operator.phase) == ("testkit_tests.scale", phase)
    assert report.operator.location == wrong_line(phase) and f"First wrong operator: {report.operator}" in str(report)
    report.save_json(tmp_path / "report.json")
    assert nt.LayerReport.load_json(tmp_path / "report.json").operator == report.operator
    assert report.save_reproducer(tmp_path / "script").is_file()


def test_a_module_whose_operators_are_right_says_so():
    report = nt.compare_layers(plant(mlp(), "1", "forward"), torch.randn(4, 8))
    assert report.operator is None and "The 2 operator call(s) in that module agree with the CPU" in str(report)
    with pytest.raises(ValueError, match="no operator is wrong"):
        report.save_reproducer("unused")
