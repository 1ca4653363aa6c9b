"""`record_layers`, and `compare_layers` with a recording as the reference."""

import copy
import importlib
import random
import re
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from npu_testkit._checks.recordings import writing
from tests.layers.models import Function, blamed, convnet, language_model, mlp, plant
from tests.processes import run_python

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


def recorded(model, args, path, **options):
    nt.record_layers(model, args, path=path, **options)
    return model


MODELS = {
    "mlp": lambda: (mlp(), torch.randn(4, 8)),
    "convnet": lambda: (convnet(), torch.randn(2, 2, 8, 8)),
    "language": lambda: (language_model(), torch.randint(20, (2, 6))),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_clean_model_gets_the_rows_of_a_live_comparison(path, name, dtype):
    model, x = MODELS[name]()
    model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
    report = nt.compare_layers(recorded(model, x, path), x, reference=path)
    report.assert_passed()
    assert report.rows == nt.compare_layers(model, x).rows


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("name", ["attention", "attention.key", "embedding"])
def test_a_fault_is_named(path, name, phase):
    model, x = language_model().bfloat16(), torch.randint(20, (4, 6))
    report = nt.compare_layers(plant(recorded(model, x, path), name, phase, 1.02), x, reference=path)
    assert blamed(report)[0] == (name, phase)


def test_code_that_is_wrong_on_the_cpu_too_is_not_its_own_truth(path):
    model, x = mlp().bfloat16(), torch.randn(16, 8).bfloat16()
    recorded(model, x, path)[1].register_forward_hook(lambda module, args, output: output * 1.02)
    report = nt.compare_layers(model, x, reference=path)
    assert blamed(report)[0] == ("1", "forward")
    assert "the code or the weights differ" in report.first_divergence.detail


def cancelling(self, x):
    """Far from the truth in bf16, and by another error in the other order."""
    a, b = self.first(x), self.second(x)
    return (a + 16 * b) - 16 * b if x.is_cpu else a + 0 * b


def test_a_recording_that_rounds_badly_raises_no_false_alarm_and_copies_one_modules_weights(path):
    model = Function(cancelling, first=nn.Linear(64, 64), second=nn.Linear(64, 64)).bfloat16()
    x = torch.randn(32, 64).bfloat16()
    recorded(model, x, path, gradients=False)
    with mock.patch("torch.nn.functional.linear", wraps=nn.functional.linear) as linear:
        report = nt.compare_layers(model, x, reference=path, gradients=False)
    report.assert_passed()
    assert report.rows[0].output.error > 0.02
    assert not any(call.args[0].is_cpu for call in linear.call_args_list)
    assert blamed(nt.compare_layers(plant(model, "", "forward", 1.2), x, reference=path)) == [("", "forward")]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(path, reentrant):
    model = Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=convnet())
    x = torch.randn(2, 2, 8, 8)
    nt.compare_layers(recorded(model, x, path), x, reference=path).assert_passed()
    assert blamed(nt.compare_layers(plant(model, "inner.0", "backward"), x, reference=path)) == [
        ("inner.0", "backward")
    ]


def test_draws_from_every_stream_are_shared(path):
    model = Function(lambda self, x: self.drop(x) * random.random() + np.random.rand() + torch.rand_like(x))
    model.drop, x = nn.Dropout(), torch.randn(64)
    recorded(model, x, path)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    nt.compare_layers(model, x, reference=path).assert_passed()


def test_the_model_and_the_random_state_stay_as_they_were(path):
    model, x = nn.Sequential(convnet(), nn.Dropout()).to(nt.device()), torch.randn(2, 2, 8, 8).to(nt.device())
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    nt.compare_layers(recorded(model, x, path), x, reference=path).assert_passed()
    nt.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and all(each.grad is None for each in model.parameters())


@pytest.mark.simulator
def test_a_recording_from_the_simulator_says_so(path):
    model, x = mlp().to(nt.device()), torch.ones(8).to(nt.device())
    assert "on SIMULATED npu" in nt.compare_layers(recorded(model, x, path), reference=path).notes[0]


def test_what_differs_is_said_first_and_kept_in_json(path, tmp_path):
    model = Function(lambda self, x, scale=1: self.norm(self.body_(x)) * scale, body_=mlp(), norm=nn.LayerNorm(4))
    x = torch.randn(4, 8)
    nt.record_layers(model, x, {"scale": 1}, path=path)
    assert nt.compare_layers(model, reference=path).differences == ()
    model.body_[0].weight.data[3, 3] += 1
    model.body_[1], model.norm.eps, model.extra = nn.ReLU(), 1e-3, nn.Identity()
    with torch.autocast(nt.device().type, torch.bfloat16):
        report = nt.compare_layers(model, x + 1, {"scale": 2}, reference=path)
    assert str(report).startswith("The run differs from the recording:\n  Weights with other values: body_.0.weight")
    for text in (
        "Inputs with other values: input[0] (by about",
        "input['scale'] (2 here, 1 in the recording)",
        "Modules that the recording lacks: extra",
        "Modules whose class is ReLU here, Tanh in the recording: body_.1",
        "Modules whose eps is 0.001 here, 1e-05 in the recording: norm",
        "autocast (bfloat16 here, off in the recording)",
    ):
        assert text in "\n".join(report.differences)
    report.save_json(tmp_path / "report.json")
    assert not report.passed and nt.LayerReport.load_json(tmp_path / "report.json").differences == report.differences


def test_weights_that_came_untied_are_named(path):
    model, x = MODELS["language"]()
    recorded(model, x, path).head.weight = nn.Parameter(model.head.weight.detach().clone())
    assert "Weights that are tied on one side only: head.weight" in nt.compare_layers(model, reference=path).differences


def test_other_weights_fail_in_the_first_module(path):
    recorded(nn.Sequential(*(nn.Linear(8, 8) for _ in range(7))), torch.randn(4, 8), path)
    report = nt.compare_layers(nn.Sequential(*(nn.Linear(8, 8) for _ in range(7))), reference=path)
    assert blamed(report)[0] == ("0", "forward") and "earlier modules are wrong" in report.divergences[6].detail


def test_an_input_of_another_shape_fails(path):
    report = nt.compare_layers(recorded(mlp(), torch.ones(4, 8), path), torch.ones(2, 8), reference=path)
    assert not report.passed and report.differences[0].startswith("Inputs of another shape: input[0]")


def test_a_recording_in_fp32_serves_a_model_in_bf16(path):
    model, x = mlp(), torch.randn(32, 8)
    report = nt.compare_layers(recorded(model, x, path).bfloat16(), x.bfloat16(), reference=path)
    report.assert_passed()
    assert [line.partition(":")[0] for line in report.differences][:2] == [
        "Weights whose dtype is bfloat16 here, float32 in the recording",
        "Inputs whose dtype is bfloat16 here, float32 in the recording",
    ]


@pytest.mark.parametrize("name_map", [{"net": ""}, lambda name: name.removeprefix("net").lstrip(".")])
def test_names_can_be_mapped(path, name_map):
    x = torch.randn(4, 8)
    wrapped = Function(lambda self, x: self.net(x), net=recorded(mlp(), x, path))
    with pytest.raises(ValueError, match=r"the model has net, net\.0.*Give name_map="):
        nt.compare_layers(wrapped, x, reference=path)
    nt.compare_layers(wrapped, x, reference=path, name_map=name_map).assert_passed()
    report = nt.compare_layers(plant(wrapped, "net.2", "backward"), x, reference=path, name_map=name_map)
    assert blamed(report) == [("net.2", "backward")]


def test_a_module_that_only_the_recording_has_counts_as_its_caller(path):
    model, x = Function(lambda self, x: self.act(self.fc(x)), fc=nn.Linear(8, 8), act=nn.Dropout()), torch.randn(4, 8)
    fused = Function(lambda self, x: nn.functional.dropout(self.fc(x)), fc=recorded(model, x, path).fc)
    nt.compare_layers(fused, x, reference=path).assert_passed()


def test_a_recording_of_some_modules_is_smaller_and_judges_only_those(path, tmp_path):
    model, x = MODELS["language"]()
    recorded(model, x, path, modules=["att*"]), recorded(model, x, tmp_path / "whole")
    assert size_of(path) < size_of(tmp_path / "whole")
    report = nt.compare_layers(plant(model, "feed", "forward"), x, reference=path)
    report.assert_passed()
    assert {row.name.partition(".")[0] for row in report.rows} == {"", "attention"}
    assert "Only some modules were recorded" in str(report)
    report = nt.compare_layers(plant(model, "attention.key", "backward"), x, reference=path)
    assert blamed(report) == [("attention.key", "backward")]


def test_a_recording_without_gradients_says_so(path):
    model = plant(recorded(mlp(), torch.ones(8), path, gradients=False), "1", "backward")
    report = nt.compare_layers(model, reference=path)
    assert report.passed and "The recording has no gradients" in str(report)


def size_of(path):
    return sum(file.stat().st_size for file in path.glob("*.safetensors"))


def test_the_size_is_said_beforehand_and_a_full_disk_is_refused(path, capsys):
    model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)), torch.randn(512, 256)
    recorded(model, x, path)
    assert 0.7 < float(re.search(r"about (\S+)MB", capsys.readouterr().err)[1]) * 1e6 / size_of(path) < 1.5
    full = mock.patch.object(writing.shutil, "disk_usage", return_value=mock.Mock(free=1000))
    with full, pytest.raises(OSError, match=r"where 1.00kB are free; give modules="):
        recorded(model, x, path)
    nt.compare_layers(model, reference=path).assert_passed()


KILLED = """
import os, signal, sys, torch, npu_testkit as nt

class Dying(torch.nn.Tanh):
    def forward(self, x):
        x.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        return x

nt.record_layers(torch.nn.Linear(8, 8), torch.ones(8), path=sys.argv[3], gradients=False)
assert "npu_testkit._sim.startup" not in sys.modules
model = torch.nn.Sequential(torch.nn.Linear(8, 4096), Dying())
if child := os.fork():
    os.waitpid(child, 0)
nt.record_layers(model, torch.ones(8), path=sys.argv[1 if child else 2])
"""


def test_a_killed_recording_is_refused_and_keeps_the_earlier_one(path, tmp_path):
    model, fresh = recorded(mlp(), torch.ones(8), path), tmp_path / "fresh"
    done = run_python("-c", KILLED, path, fresh, tmp_path / "other")
    assert done.returncode == -signal.SIGKILL, done.stderr
    with pytest.raises(ValueError, match=re.escape(f"Cannot read {fresh}: it is half-written")):
        nt.compare_layers(model, reference=fresh)
    report = nt.compare_layers(model, reference=path)
    assert report.passed and "did not finish" in str(report)
    assert len(list(recorded(model, torch.ones(8), path) and path.iterdir())) == 2


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda path: nt.compare_layers(mlp(), reference=path / "no"), FileNotFoundError, "no layer recording at"),
        (lambda path: nt.compare_layers(mlp(), reference=path), ValueError, "the folder is empty"),
        (lambda path: nt.compare_layers(mlp(), reference=STORED / "report.json"), ValueError, "report.json: it is not"),
        (lambda path: nt.compare_layers(mlp(), reference=path, name_map={"9": "0"}), ValueError, "the model lacks"),
        (lambda path: nt.compare_layers(mlp(), reference=path, name_map={"0": "2"}), ValueError, "gives both"),
        (lambda path: nt.compare_layers(mlp(), reference=mlp(), name_map={}), TypeError, "is for a recording"),
        (lambda path: recorded(mlp(), torch.ones(8), path, modules="mlp"), ValueError, "matches no module"),
        (lambda path: recorded(mlp(), torch.ones(8), path, modules=[]), ValueError, "modules is empty"),
        (lambda path: recorded(mlp(), torch.ones(8), None), TypeError, "path must be"),
        (lambda path: recorded(mlp(), torch.ones(8), STORED / "report.json"), NotADirectoryError, "it is a file"),
        (lambda path: recorded(Function(lambda self: None), (), path), ValueError, "nothing to record"),
    ],
)
def test_misuse(tmp_path, misuse, error, text):
    with pytest.raises(error, match=text):
        misuse(tmp_path)


def test_a_recorded_module_that_the_device_does_not_call_is_no_pass(path):
    model = Function(lambda self, x: self.fc(x) if x.is_cpu else x, fc=nn.Linear(8, 8), unused=nn.ReLU())
    report = nt.compare_layers(recorded(model, torch.ones(8), path, modules="fc"), reference=path)
    assert blamed(report) == [("fc", "forward")]
    with pytest.raises(ValueError, match="calls none of these modules"):
        recorded(model, torch.ones(8), path, modules="unused")


def test_a_full_temporary_folder_is_not_put_down_to_the_device(path):
    model = plant(recorded(mlp(), torch.ones(8), path), "1", "forward")
    full = mock.Mock(**{"write.side_effect": OSError("No space left")})
    with mock.patch("tempfile.TemporaryFile", return_value=full), pytest.raises(OSError, match="set TMPDIR"):
        nt.compare_layers(model, reference=path)


def test_dropout_that_only_one_side_fuses_is_explained(path):
    def attend(self, x):
        if x.is_cpu:
            return nn.functional.dropout((x @ x.mT).softmax(-1)) @ x
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5, scale=1)

    report = nt.compare_layers(recorded(Function(attend), torch.randn(1, 1, 8, 8), path), reference=path)
    assert not report.passed and "Only one side has its dropout inside scaled_dot_product_attention" in str(report)


def test_a_value_that_a_checkpoint_computes_again_keeps_its_verdict(path):
    def part(self, x):
        return self.last(cancelling(self, x))

    layers = {name: nn.Linear(64, 64) for name in ("first", "second", "last")}
    model = Function(lambda self, x: checkpoint(part, self, x, use_reentrant=False).sin(), **layers).bfloat16()
    nt.compare_layers(recorded(model, torch.randn(32, 64).bfloat16(), path), reference=path).assert_passed()


def test_a_parameter_that_a_module_returns_is_not_overwritten(path):
    table = Function(lambda self: self.weight[:2], weight=nn.Parameter(torch.ones(4, 8)))
    model = recorded(Function(lambda self: self.table().exp(), table=table), (), path).to(nt.device())
    table.weight.data.fill_(2)
    assert blamed(nt.compare_layers(model, reference=path, gradients=False))[0] == ("table", "forward")
    assert table.weight.cpu().eq(2).all()


def test_a_kept_recording_still_serves(monkeypatch):
    """`checks/gpu_recording.py` made it on an H100 with torch 2.11, in format version 1."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "checks")
    model, _ = importlib.import_module("gpu_recording").MODELS["tiny"]()
    report = nt.compare_layers(model, reference=STORED / "recording")
    report.assert_passed()
    assert not any(line.startswith(("Weights", "Inputs")) for line in report.differences)
    report = nt.compare_layers(plant(model, "layers.0.linear1", "backward", 1.02), reference=STORED / "recording")
    assert blamed(report) == [("layers.0.linear1", "backward")]


@pytest.mark.parametrize("from_recording", [False, True])
def test_a_returned_input_is_judged_on_its_change(path, from_recording):
    def stepping(sign_on_device):
        return Function(lambda self, p, g: p.add_(g, alpha=3e-6 * (1 if p.is_cpu else sign_on_device)))

    args = torch.rand(32, 32) + 1, torch.rand(32, 32) + 1
    options = {"reference": nt.record_layers(stepping(1), args, path=path) if from_recording else None}
    nt.compare_layers(stepping(1), args, gradients=False, **options).assert_passed()
    assert blamed(nt.compare_layers(stepping(-1), args, gradients=False, **options)) == [("", "forward")]


@pytest.mark.filterwarnings("ignore::npu_testkit.PortabilityWarning")
@pytest.mark.parametrize("from_recording", [False, True])
def test_a_result_in_eight_bits(path, from_recording):
    model, x = Function(lambda self, x: x.detach().to(torch.float8_e4m3fn)), torch.randn(8, 8)
    reference = nt.record_layers(model, x, path=path) if from_recording else None
    nt.compare_layers(model, x, reference=reference).assert_passed()


def test_many_faults_do_not_make_the_sound_modules_between_them_wrong(path):
    def block():
        return nn.Sequential(nn.LayerNorm(64), Function(cancelling, first=nn.Linear(64, 64), second=nn.Linear(64, 64)))

    model = nn.Sequential(*(block() for _ in range(6))).bfloat16()
    recorded(model, torch.randn(32, 64).bfloat16(), path, gradients=False)
    for number in range(6):
        plant(model, f"{number}.0", "forward")
    assert blamed(nt.compare_layers(model, reference=path)) == [(f"{number}.0", "forward") for number in range(6)]


def test_gradients_that_hold_only_rounding_are_no_gain_that_grows(tmp_path):
    """The bias of a convolution before a batch norm has no effect, so its gradient is noise on both sides."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(8))
    )
    x = torch.randn(2, 64, 8, 8)
    nt.record_layers(model, (x,), path=tmp_path / "run")
    nt.compare_layers(model, (x,), reference=tmp_path / "run").assert_passed()


@pytest.mark.parametrize("sums_alike", [True, False])
def test_a_long_sum_that_cancels_may_be_recorded_in_any_order(path, sums_alike):
    """oneDNN adds up the gradients of the parameters term by term, and so keeps no digit of that of the bias."""
    torch.manual_seed(1)
    model, x = nn.Sequential(nn.Conv2d(3, 8, 7, 2), nn.BatchNorm2d(8), nn.ReLU()), torch.rand(8, 3, 224, 224)
    nt.record_layers(model, (x,), path=path)
    with torch.backends.mkldnn.flags(enabled=sums_alike, allow_tf32=None):
        nt.compare_layers(model, (x,), reference=path).assert_passed()
