"""Which module is named."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from tests.layers.models import Function, blamed, convnet, language_model, mlp, plant, spoil

PHASES = ["forward", "backward"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def images(dtype=torch.float32):
    return torch.randn(2, 2, 8, 8).to(dtype)


def tokens():
    return torch.randint(20, (2, 6))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_clean_models_report_nothing(dtype):
    for model, inputs in [(convnet(), images(dtype)), (language_model(), tokens())]:
        report = nt.compare_layers(model.to(dtype), (inputs,))
        assert report.passed, report
        assert report.first_divergence is None


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", [name for name, _ in convnet().named_modules()])
def test_only_the_faulty_module_of_a_convnet_is_named(name, phase):
    assert blamed(nt.compare_layers(plant(convnet(), name, phase), images())) == [(name, phase)]


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("name", [name for name, _ in language_model().named_modules() if name])
def test_only_the_faulty_module_of_a_bf16_language_model_is_named(name, phase):
    report = nt.compare_layers(plant(language_model(), name, phase, 1.02).bfloat16(), tokens())
    assert set(blamed(report)) == {(name, phase)}


def test_forward_faults_come_first_and_backward_ones_from_the_end():
    model = mlp()
    for name, phase in [("0", "backward"), ("2", "backward"), ("2", "forward"), ("1", "forward")]:
        plant(model, name, phase)
    report = nt.compare_layers(model, torch.randn(4, 8))
    assert blamed(report) == [("1", "forward"), ("2", "forward"), ("2", "backward"), ("0", "backward")]


def test_carried_error_is_drift_and_not_blame():
    rows = nt.compare_layers(plant(mlp(), "0", "forward"), torch.randn(4, 8)).rows
    assert [(row.name, row.depth, row.passed) for row in rows] == [
        ("", 0, True),
        ("0", 1, False),
        ("1", 1, True),
        ("2", 1, True),
    ]
    assert rows[1].output.error == pytest.approx(0.03, rel=1e-3)
    assert rows[3].output.error < 1e-5 < 5e-3 < rows[3].output.drift
    assert rows[3].parameter_gradients.error < 1e-5 < 5e-3 < rows[3].parameter_gradients.drift
    assert rows[2].parameter_gradients is None


@pytest.mark.parametrize("phase", PHASES)
def test_a_containers_own_code_between_its_children(phase):
    block = Function(lambda self, x: self.b(spoil(self.a(x), phase)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    report = nt.compare_layers(nn.Sequential(block), torch.randn(4, 8))
    assert blamed(report) == [("0", phase)]
    assert (
        report.first_divergence.quantity
        == {"forward": "input[0] of 0.b", "backward": "gradient of output of 0.a"}[phase]
    )


def test_one_wrong_element_in_bf16():
    def nick(_module, _args, output):
        if not output.is_cpu:
            output.data[1, 13] += 0.25

    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).bfloat16()
    model[1].register_forward_hook(nick)
    assert blamed(nt.compare_layers(model, torch.randn(64, 64).bfloat16())) == [("1", "forward")]


def test_the_faulty_call_of_a_module_that_is_called_twice():
    inner = Function(lambda self, x, bad: spoil(x.sin(), "forward") if bad else x.sin())
    report = nt.compare_layers(Function(lambda self, x: self.f(self.f(x, False), True), f=inner), torch.randn(4))
    assert [(row.name, row.call, row.passed) for row in report.rows[1:]] == [("f", 0, True), ("f", 1, False)]
    assert str(report.first_divergence) == "f (Function, call 2), forward: output"


def test_the_first_layers_input_gradient_is_checked_though_the_input_wants_none():
    assert blamed(nt.compare_layers(plant(nn.Sequential(nn.Tanh()), "0", "backward"), torch.randn(4))) == [
        ("0", "backward")
    ]


def bad_weight_gradient():
    return Function(lambda self, x: x * spoil(self.weight, "backward"), weight=nn.Parameter(torch.randn(8)))


def test_a_tied_weights_gradient_is_charged_to_the_call_that_got_it_wrong():
    good = Function(lambda self, x: x * self.weight)
    for model, name in [
        (nn.Sequential(good, bad_weight_gradient()), "1"),
        (nn.Sequential(bad_weight_gradient(), good), "0"),
    ]:
        good.weight = model[int(name)].weight
        report = nt.compare_layers(model, torch.randn(4, 8))
        assert blamed(report) == [(name, "backward")]
        assert report.first_divergence.quantity == "gradient of parameter weight"


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_weight_of_the_model_itself_that_a_long_loop_uses_too(tmp_path, is_recorded):
    def model_with(factor):
        def forward(self, x):
            for _ in range(6):
                x = self.cell(x)
            return x @ spoil(self.weight, "backward", factor)

        torch.manual_seed(0)
        model = Function(forward, cell=nn.Linear(8, 8, bias=False))
        model.weight = model.cell.weight
        return model

    x = torch.randn(4, 8)
    reference = nt.record_layers(model_with(1), x, path=tmp_path / "run") if is_recorded else None
    nt.compare_layers(model_with(1), x, reference=reference).assert_passed()
    assert blamed(nt.compare_layers(model_with(2), x, reference=reference)) == [("", "backward")]


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize("factors", [(1, 1), (2, 1), (1, 2)], ids=str)
def test_a_weight_that_two_reentrant_checkpoints_close_over(tmp_path, factors, is_recorded):
    def forward(self, x):
        weight = self.weight
        x = checkpoint(lambda x: x @ spoil(weight, "backward", factors[0]), x, use_reentrant=True)
        return checkpoint(lambda x: x @ spoil(weight, "backward", factors[1]), x, use_reentrant=True)

    model = nn.Sequential(Function(forward, weight=nn.Parameter(torch.randn(8, 8))))
    x = torch.randn(4, 8, requires_grad=True)
    reference = nt.record_layers(model, x, path=tmp_path / "run") if is_recorded else None
    report = nt.compare_layers(model, x, reference=reference)
    assert report.passed == (factors == (1, 1)), report
    assert report.passed or report.first_divergence.quantity.endswith("weight")


def test_a_weight_gradient_that_is_wrong_only_late_in_a_long_loop():
    cell = Function(
        lambda self, x, step: x + (spoil(self.bias, "backward") if step == 7 else self.bias),
        bias=nn.Parameter(torch.randn(8)),
    )

    def loop(self, x):
        for step in range(9):
            x = self.cell(x, step)
        return x

    assert blamed(nt.compare_layers(Function(loop, cell=cell), torch.randn(8))) == [("cell", "backward")]


def test_a_childs_weight_that_its_parent_uses():
    block = Function(lambda self, x: functional.linear(x, spoil(self.fc.weight, "backward")), fc=nn.Linear(8, 8))
    report = nt.compare_layers(nn.Sequential(block), torch.randn(4, 8))
    assert blamed(report) == [("0", "backward")]
    assert report.first_divergence.quantity == "gradient of parameter fc.weight"


def on_device(wrong, right=lambda x: x * 2):
    return Function(lambda self, x: right(x) if x.is_cpu else wrong(x))


class Refuses(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: 1 / 0)


@pytest.mark.parametrize(
    ("middle", "phase", "text"),
    [
        (on_device(lambda x: (x * 2).detach()), "backward", "the device has none"),
        (on_device(lambda x: x * 2, lambda x: x.detach() * 2 + 0 * x), "backward", "gradient of input"),
        (on_device(lambda x: x * float("nan")), "forward", "NaN"),
        (on_device(lambda x: (x * 2)[:2]), "forward", "shapes differ"),
        (on_device(lambda x: (x * 2).half()), "forward", "dtypes differ"),
        (on_device(lambda x: None), "forward", "missing"),
        (on_device(lambda x: x.mul_(2) * 1), "forward", "after the call"),
        (on_device(lambda x: x.no_such_method()), "forward", "raised AttributeError at tests/layers/test_blame.py"),
        (on_device(Refuses.apply), "backward", "raised ZeroDivisionError"),
    ],
)
def test_faults_that_are_not_small_errors(middle, phase, text):
    first = nt.compare_layers(
        nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 2)), torch.randn(4, 8)
    ).first_divergence
    assert (first.name, first.phase) == ("1", phase)
    assert text in first.detail


def test_a_gradient_that_only_the_device_has():
    model = Function(lambda self, x: x + (self.fc(x).detach() if x.is_cpu else self.fc(x)), fc=nn.Linear(8, 8))
    assert blamed(nt.compare_layers(model, torch.randn(4, 8))) == [("", "backward")]


def test_a_wrong_running_statistic():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model[1].register_forward_pre_hook(lambda module, args: setattr(module, "momentum", 0.1 if args[0].is_cpu else 0.2))
    assert str(nt.compare_layers(model, torch.randn(4, 8)).first_divergence).endswith("forward: buffer running_mean")


def test_a_fault_that_needs_the_inputs_strides():
    ignores_strides = on_device(lambda x: x.as_strided(x.shape, (4, 1)) * 2)
    model = nn.Sequential(nn.Conv1d(4, 4, 1), Function(lambda self, x: x.t()), ignores_strides)
    assert blamed(nt.compare_layers(model, torch.randn(4, 4)))[0] == ("2", "forward")


def test_a_mask_of_the_dtypes_minimum_excuses_nothing():
    def mask(self, x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min if x.is_cpu else -1.0)

    assert blamed(nt.compare_layers(Function(mask), torch.randn(64))) == [("", "forward")]


def test_wrong_integers_and_numbers():
    choose = Function(lambda self, x: x.argmax(1) if x.is_cpu else x.argmin(1).int())
    model = Function(lambda self, x: self.table(self.choose(x)), choose=choose, table=nn.Embedding(8, 2))
    assert blamed(nt.compare_layers(model, torch.randn(4, 8))) == [("choose", "forward")]
    assert not nt.compare_layers(Function(lambda self, x: 1.0 if x.is_cpu else 1.1), torch.ones(1))


def test_patched_forwards_and_backward_hooks_belong_to_their_module():
    model = mlp()
    first, last = model[0].forward, model[2].forward
    model[0].forward = lambda x: spoil(first(x), "forward")
    model[2].forward = lambda x, *, original=last: original(x)
    model[1].register_full_backward_hook(lambda _, into, out: (into[0] * (1 if into[0].is_cpu else 1.03),))
    assert blamed(nt.compare_layers(model, torch.randn(4, 8))) == [("0", "forward"), ("1", "backward")]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_standard_of_the_callers():
    model, x = plant(mlp(), "1", "forward"), torch.randn(4, 8)
    assert nt.compare_layers(model, x, standard=nt.standards.allclose(0.05, 1e-4))
    assert not nt.compare_layers(model, x, standard=nt.standards.allclose(0.01, 1e-4))
    assert blamed(nt.compare_layers(model, x, standard=nt.standards.no_worse_than_baseline(10))) == [("1", "forward")]


def test_forward_only():
    report = nt.compare_layers(plant(mlp(), "1", "backward"), torch.randn(4, 8), gradients=False)
    assert report.passed
    assert all(row.input_gradient is None and row.output for row in report.rows)
