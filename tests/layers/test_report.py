"""What can be done with a LayerReport."""

import io
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import npu_testkit as nt
from npu_testkit._base import current_run, progress
from tests.layers.models import Function, mlp, plant

STORED = Path(__file__).parent / "stored"


def failing(factor=1.03):
    return nt.compare_layers(plant(mlp(), "1", "forward", factor), torch.randn(4, 8))


def test_it_prints_as_a_table():
    report = failing()
    lines = str(report).splitlines()
    assert lines[0] == "compare_layers: first divergence: 1 (Tanh), forward: output"
    assert next(line for line in lines if "<-" in line).split()[:4] == ["1", "Tanh", "3.0e-02", "*"]
    assert lines[-1] == current_run.device_info.describe()
    assert repr(nt.compare_layers(mlp(), torch.ones(8))) == "<LayerReport: no divergence in 4 module call(s)>"


def test_it_asserts_in_one_screen():
    model = nn.Sequential(*(nn.Identity() for _ in range(60)))
    nt.compare_layers(model, torch.ones(8)).assert_passed()
    for name in range(30, 36):
        plant(model, str(name), "forward")
    with pytest.raises(nt.MismatchError, match=r"(?s)^my port\n.*first divergence: 30 .*and 2 more.*of 61") as caught:
        nt.compare_layers(model, torch.ones(8)).assert_passed("my port")
    assert len(str(caught.value).splitlines()) < 25
    assert current_run.device_info.describe() in str(caught.value)
    assert caught.value.comparison.failures[0].mismatched == 8


def test_observers_hear_of_it_once(monkeypatch):
    heard = []
    monkeypatch.setattr(current_run, "observers", [heard.append])
    report = failing()
    assert heard == [report]
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize("factor", [1.03, float("inf")])
def test_json_is_strict_and_comes_back(tmp_path, factor):
    report, path = failing(factor), tmp_path / "new" / "report.json"
    report.save_json(path)
    record = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (record["format_version"], record["passed"], record["first_divergence"]["name"]) == (1, False, "1")
    loaded = nt.LayerReport.load_json(path)
    assert (loaded, str(loaded)) == (report, str(report))
    with pytest.raises(nt.MismatchError):
        loaded.assert_passed()
    with pytest.raises(ValueError, match="read from JSON"):
        loaded.save_inputs(tmp_path / "inputs")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "npu', "truncated"),
        ("[]", "damaged"),
        ("{}", "not an npu-testkit layer report"),
        ('{"format": "npu-testkit layer report", "format_version": 2}', "format version 2"),
    ],
)
def test_a_bad_json_file_is_named(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.json.*{cause}"):
        nt.LayerReport.load_json(tmp_path / "bad.json")


def test_saved_inputs_rerun_the_one_layer(tmp_path):
    layer = Function(lambda self, x, *, scale, same, cache: x * scale + same)
    model = Function(lambda self, x: self.layer(y := self.fc(x).t(), scale=2.0, same=y, cache=object()), layer=layer)
    model.fc, x = nn.Linear(8, 3), torch.randn(4, 8)
    nt.compare_layers(plant(model, "layer", "backward"), x).save_inputs(tmp_path / "inputs.safetensors")
    inputs = nt.LayerReport.load_inputs(tmp_path / "inputs.safetensors")
    (given,) = inputs.args
    assert torch.equal(given, model.fc(x).t())
    assert (given.stride(), given.requires_grad, inputs.upstream["output"].shape) == ((1, 3), True, (3, 4))
    assert inputs.kwargs["same"] is given
    assert inputs.omitted == ("input['cache'] (object)",)
    with pytest.raises(nt.MismatchError, match="gradient"):
        nt.assert_parity(model.get_submodule(inputs.name), inputs.args, inputs.kwargs)
    with pytest.raises(ValueError, match="no module is wrong"):
        nt.compare_layers(mlp(), x).save_inputs(tmp_path / "none")


def test_files_of_the_first_format_are_still_read():
    report = nt.LayerReport.load_json(STORED / "report.json")
    assert (report.first_divergence.name, report.rows[1].output.passed) == ("0", False)
    assert "SIMULATED" in str(report)
    inputs = nt.LayerReport.load_inputs(STORED / "inputs.safetensors")
    assert (inputs.name, inputs.args[0].tolist()) == ("0", [1, 2])


@pytest.mark.parametrize(("is_terminal", "delay", "shown"), [(True, 0, True), (False, 0, False), (True, 1e6, False)])
def test_progress_shows_on_long_runs_in_a_terminal(monkeypatch, is_terminal, delay, shown):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0)
    failing()
    text = stream.getvalue()
    assert ("compare_layers: device" in text and text.endswith(" \r")) if shown else not text
