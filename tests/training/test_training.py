"""`compare_training`."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

import npu_testkit as nt
from tests.allowed import accepted
from tests.layers.models import Function, mlp, plant


@pytest.fixture(autouse=True)
def _a_device_beside_the_cpu():
    if nt.device().type == "cpu":
        pytest.skip("faults are planted by telling the device from the CPU")
    torch.manual_seed(0)


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]).float(), batch[1])


def compare(optimizer, dtype=torch.float32, model=None, count=3, layers=False, **options):
    batches = [(torch.randn(16, 8).to(dtype), torch.randn(16, 4)) for _ in range(count)]
    return nt.compare_training((model or mlp()).to(dtype), optimizer, batches, loss=loss, layers=layers, **options)


def wrong_on_device(kind, right, wrong):
    return lambda parameters: kind(parameters, **right if parameters[0].is_cpu else right | wrong)


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [
        (AdamW, torch.float32),
        (AdamW, torch.bfloat16),
        (functools.partial(SGD, lr=0.1, momentum=0.9, nesterov=True), torch.float16),
        (functools.partial(torch.optim.RMSprop, foreach=True), torch.bfloat16),
    ],
)
def test_a_correct_port_passes(optimizer, dtype):
    report = compare(optimizer, dtype, nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Dropout()), layers=True)
    report.assert_passed()
    assert [step.number for step in report.steps] == [1, 2, 3]
    assert report.steps[0].device_loss == pytest.approx(report.steps[0].reference_loss, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "dtype", "found"),
    [
        (AdamW, {}, {"betas": (0.9, 0.99)}, torch.bfloat16, "exp_avg_sq of"),
        (AdamW, {}, {"betas": (0.9, 0.9989)}, torch.bfloat16, "exp_avg_sq of"),
        (AdamW, {}, {"weight_decay": 0}, torch.float32, "update of"),
        (AdamW, {}, {"lr": 1.01e-3}, torch.float32, "update of"),
        (SGD, {"lr": 0.01, "momentum": 0.9}, {"dampening": 0.1}, torch.bfloat16, "momentum_buffer of"),
    ],
)
def test_a_wrong_setting_fails(kind, right, wrong, dtype, found):
    report = compare(wrong_on_device(kind, right, wrong), dtype)
    assert not report and found in str(report)
    with pytest.raises(nt.MismatchError, match="first divergence: step"):
        report.assert_passed()


class OneRounding(torch.optim.Optimizer):
    """AdamW as a fused kernel computes it, with state under names of its own if `prefix` is given."""

    def __init__(self, parameters, beta2=0.999, prefix=""):
        super().__init__(parameters, {})
        self.beta2, self.names = beta2, [prefix + name for name in ("step", "exp_avg", "exp_avg_sq")]

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            step, mean, square = (state.get(name, 0) for name in self.names)
            step, g = step + 1, p.grad.float()
            mean = 0.9 * torch.as_tensor(mean).float() + 0.1 * g
            square = self.beta2 * torch.as_tensor(square).float() + (1 - self.beta2) * g * g
            update = mean / (1 - 0.9**step) / ((square / (1 - self.beta2**step)).sqrt() + 1e-8)
            p.copy_(p.float() * (1 - 1e-5) - 1e-3 * update)
            state.update(zip(self.names, (step, mean.to(p.dtype), square.to(p.dtype)), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_another_optimizer_is_held_to_the_reference(dtype):
    compare(OneRounding, dtype, count=6, reference_optimizer=AdamW).assert_passed()
    assert not compare(functools.partial(OneRounding, beta2=0.99), dtype, reference_optimizer=AdamW)


def test_state_without_a_counterpart_is_not_checked():
    with accepted("unchecked", "keep different state"):
        compare(functools.partial(OneRounding, prefix="own_"), reference_optimizer=AdamW)


def test_a_late_fault_is_found_at_its_step_and_the_curves_part(tmp_path):
    def optimizer(parameters):
        made, count = SGD(parameters, lr=0.1), itertools.count(1)

        def spoil(*_):
            if next(count) == 3 and not parameters[0].is_cpu:
                parameters[0].grad.mul_(2)

        made.register_step_pre_hook(spoil)
        return made

    report = compare(optimizer, count=5)
    assert [step.wrong for step in report.steps] == [None, None, "update of 0.weight", None, None]
    assert [abs(step.device_loss - step.reference_loss) > 1e-5 for step in report.steps] == [False] * 3 + [True] * 2
    report.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Loss and error by step" in page and "All 5 steps" in page and page.count("<img") == 2


def test_a_wrong_backward_pass_is_named_with_its_module():
    report = compare(AdamW, model=plant(mlp(), "1", "backward"), layers=True)
    assert report.first_divergence.wrong.startswith("1 (Tanh), backward") and not report.passed


def test_a_port_and_a_reference_model():
    model = mlp()
    port = mock.patch.object(nn.Tanh, "forward", lambda self, x: x.tanh() * 1.03)
    compare(AdamW, model=model, reference=copy.deepcopy(model), layers=True).assert_passed()
    assert "1 (Tanh), forward" in compare(AdamW, model=model, port=port, layers=True).first_divergence.wrong


def test_an_optimizer_in_use_is_copied_with_its_state_and_left_alone():
    model = mlp().to(nt.device())
    optimizer = AdamW([{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(torch.ones(8).to(nt.device())).sum().backward()
    optimizer.step()
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], model[0].weight.grad))
    compare(optimizer, model=model).assert_passed()
    nt.assert_close((model.state_dict(), optimizer.state_dict()["state"], model[0].weight.grad), before, rtol=0, atol=0)
    assert scheduler.last_epoch == 0


def test_a_model_that_returns_its_loss_and_an_endless_stream_of_batches():
    model = Function(lambda self, x: {"loss": self.net(x).square().mean()}, net=mlp())
    report = nt.compare_training(model, AdamW, itertools.repeat({"x": torch.ones(8)}), steps=2)
    assert report.passed and report.steps[1].reference_loss < report.steps[0].reference_loss


def test_an_optimizer_that_raises_on_the_device_fails():
    class Refusing(SGD):
        def step(self):
            assert self.param_groups[0]["params"][0].is_cpu, "no kernel"
            super().step()

    assert "the device raised AssertionError: no kernel" in str(report := compare(Refusing)) and not report.passed


def test_steps_that_change_nothing_are_weak(monkeypatch):
    with pytest.warns(nt.WeakCheckWarning, match="no step changed any parameter"):
        compare(functools.partial(SGD, lr=1e-12), torch.bfloat16)
    monkeypatch.setenv("NPU_TESTKIT_STRICT", "1")
    assert not compare(functools.partial(SGD, lr=0))


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda: compare(AdamW, count=0), ValueError, "batches is empty"),
        (lambda: compare(AdamW, count=1, steps=2), ValueError, "batches ended after 1"),
        (lambda: compare(AdamW, steps=0), ValueError, "steps must be"),
        (lambda: compare("adam"), TypeError, "optimizer must be"),
        (lambda: compare(functools.partial(AdamW, capturable=True)), ValueError, "give reference_optimizer="),
        (lambda: compare(list), TypeError, "returned list, not an Optimizer"),
        (lambda: compare(AdamW(mlp().parameters())), ValueError, "not the model's"),
        (lambda: compare(lambda _: AdamW(mlp().parameters())), ValueError, "that it is given"),
        (lambda: compare(AdamW, reference=nn.Linear(8, 4)), ValueError, "the same parameters"),
        (lambda: nt.compare_training(mlp(), AdamW, torch.ones(2, 8)), TypeError, "one batch for each step"),
        (lambda: nt.compare_training(mlp(), AdamW, [torch.ones(8)]), ValueError, "not a loss; give loss="),
    ],
)
def test_misuse(misuse, error, text):
    with pytest.raises(error, match=text):
        misuse()


def test_an_optimizer_whose_hooks_would_act_on_the_callers_objects_is_refused():
    model = mlp()
    optimizer = SGD(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    with pytest.raises(ValueError, match="optimizer has step hooks"):
        compare(optimizer, model=model)
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_gradients_that_the_device_never_clears():
    def optimizer(parameters):
        made = SGD(parameters, lr=0.1)
        if not parameters[0].is_cpu:
            made.zero_grad = lambda: None
        return made

    assert "only the device keeps it after zero_grad()" in str(report := compare(optimizer)) and not report


@pytest.mark.parametrize(
    ("kind", "dtype", "right", "wrong"),
    [
        (SGD, torch.float32, {"lr": 1e-4, "weight_decay": 0.05}, {"weight_decay": 0}),
        (AdamW, torch.float32, {"lr": 1e-4, "weight_decay": 0.02}, {"weight_decay": 0}),
        (AdamW, torch.bfloat16, {"lr": 2e-3}, {"lr": 3e-3}),
    ],
)
def test_a_setting_whose_effect_is_a_few_steps_of_the_weights(kind, dtype, right, wrong):
    assert compare(wrong_on_device(kind, right, {}), dtype)
    assert compare(wrong_on_device(kind, right, wrong), dtype).first_divergence.number == 1


def test_an_error_of_the_device_on_its_own_values_fails():
    class Stumbling(torch.optim.SGD):
        def step(self):
            if len(stepped) == 1 and not self.param_groups[0]["params"][0].is_cpu:
                stepped.append(self)
                raise RuntimeError("a stale workspace")
            super().step()

    stepped = [None]
    report = compare(lambda parameters: Stumbling(parameters, lr=0.1))
    assert not report and "training on its own" in str(report)
