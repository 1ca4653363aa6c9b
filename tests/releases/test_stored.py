"""Each kind of file that each release stored still opens, whole."""

import shutil

import pytest
import torch

import npu_testkit as nt
from npu_testkit._sim.limits import survey
from tests.releases import stored
from tests.releases.stored import HERE, X, model

RELEASES = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])


def replayed(release, reference):
    x = X.clone().requires_grad_()
    result = nt.golden(HERE / release / "goldens", mode="replay")(reference)(x)
    return result, *torch.autograd.grad(result.sum(), x)


@RELEASES
def test_a_golden(release):
    torch.testing.assert_close(replayed(release, stored.plain), ((3 * X).relu(), 3.0 * (X > 0)))


def test_a_golden_that_read_a_file_is_fresh_only_if_its_release_watched_files():
    torch.testing.assert_close(replayed("0.2.0", stored.with_a_file)[0], 2.5 * X)
    with pytest.raises(ValueError, match=r"is stale.*factor\.txt"):
        replayed("0.1.0", stored.with_a_file)


@RELEASES
def test_a_report_and_its_inputs(release, tmp_path):
    folder = shutil.copytree(HERE / release, tmp_path / release)
    report = nt.LayerReport.load_json(folder / "report.json")
    assert (report.passed, report.first_divergence.name, len(report.rows)) == (False, "1", 3)
    inputs = nt.LayerReport.load_inputs(folder / "inputs.safetensors")
    torch.testing.assert_close(inputs.args[0], model()[0](X).detach())
    again = nt.compare_layers(model(2.0), X, reference=model())
    again.save_json(folder / "report.json")  # they are known as ours
    again.save_inputs(folder / "inputs.safetensors")


def test_a_recording():
    assert nt.compare_layers(model(), reference=HERE / "0.2.0" / "recording")
    assert nt.compare_layers(model(2.0), reference=HERE / "0.2.0" / "recording").first_divergence.name == "1"


def test_a_survey():
    results = survey.read(HERE / "0.2.0" / "survey.json").results["aten::gelu"]
    assert (results["float16"].outcome, results["bfloat16"].outcome) == ("runs", "refused")
