"""`assert_operator_parity`."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import npu_testkit as nt
from npu_testkit._checks.operators import report as reports
from tests.allowed import accepted
from tests.layers.models import convnet, language_model
from tests.layers.wrong_operator import ten_operators, wrong_line
from tests.processes import run_python


@pytest.fixture(autouse=True)
def _reproducers_in_the_tests_folder(monkeypatch, tmp_path):
    if nt.device().type == "cpu":
        pytest.skip("faults are planted by telling the device from the CPU")
    monkeypatch.setenv("NPU_TESTKIT_REPRODUCERS", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its operators have no CPU kernel
    torch.manual_seed(0)


def on_device(*shape, dtype=torch.float32):
    return torch.randn(shape).to(nt.device(), dtype).requires_grad_()


class Spoiling(TorchDispatchMode):
    """Plays a wrong kernel: it is entered first, and so lies below the check."""

    def __init__(self, name, spoil=lambda result: result.mul_(1.02)):
        super().__init__()
        self.name, self.spoil = name, spoil

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket.__name__ == self.name:
            self.spoil(result)
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_one_wrong_operator_of_ten_is_named_with_its_line(phase, dtype):
    with pytest.raises(nt.MismatchError) as raised, nt.assert_operator_parity() as report:
        ten_operators(on_device(16, 8, dtype=dtype), phase).square().sum().backward()
    wrong = report.first_wrong
    assert (wrong.name, wrong.phase, wrong.location) == ("testkit_tests.scale", phase, wrong_line(phase))
    assert wrong.location in str(raised.value) and "[16, 8]" in wrong.call and not raised.value.comparison.passed
    assert Path(re.search("Reproducer: (.*)", str(raised.value))[1]).is_file()


def test_a_derivative_of_torchs_own_gets_the_line_of_its_forward_operator():
    with pytest.raises(nt.MismatchError), Spoiling("tanh_backward"), nt.assert_operator_parity() as report:
        x = on_device(8, 8).exp()
        x, line = x.tanh(), sys._getframe().f_lineno
        x.sin().sum().backward()
    assert report.first_wrong.location == f"{__file__}:{line}" and "TanhBackward" in report.first_wrong.source


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("add_", lambda x: x.add_(1)),
        ("mul", lambda x: torch.mul(x, x, out=torch.empty_like(x))),
        ("ones", lambda x: torch.ones(64, device=x.device)),
        ("_to_copy", lambda x: x.half()),
    ],
)
def test_writes_factories_and_casts_are_checked(name, run):
    x = on_device(64).detach()
    with pytest.raises(nt.MismatchError, match=f"aten.{name}"), Spoiling(name), nt.assert_operator_parity():
        run(x)


def test_a_statistic_in_the_devices_own_form_is_judged_by_the_backward_operator():
    norm, x = nn.BatchNorm1d(8).to(nt.device()), on_device(16, 8)
    with (
        pytest.raises(nt.MismatchError, match="batch_norm_backward"),
        Spoiling("native_batch_norm", lambda result: result[2].mul_(2)),
        nt.assert_operator_parity(),
    ):
        norm(x).sin().sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_correct_training_step_passes_with_the_results_that_it_has_unchecked(dtype):
    def train():
        torch.manual_seed(0)
        models = nn.ModuleList([convnet(), language_model()]).to(nt.device(), dtype)
        optimizer = torch.optim.AdamW(models.parameters())
        logits = models[1](torch.randint(20, (2, 6)).to(nt.device()))["logits"]
        loss = nn.functional.cross_entropy(logits[0], logits[1].argmax(-1))
        (loss + models[0](on_device(2, 2, 8, 8, dtype=dtype)).mean()).backward()
        optimizer.step()
        return [parameter.detach().cpu() for parameter in models.parameters()]

    with nt.assert_operator_parity() as report:
        checked = train()
    nt.assert_close(checked, train(), rtol=0, atol=0)
    assert report.checked > 100 and not report.skipped


@pytest.mark.simulator
def test_a_fused_operator_counts_as_one():
    x, weight = on_device(8, 16), on_device(16)
    with nt.assert_operator_parity() as report:
        result = torch.ops.npu.npu_rms_norm(x, weight)[0]
    assert report.checked == 1 and result.requires_grad
    spoiling = Spoiling("npu_rms_norm", lambda result: result[0].data.mul_(1.02))
    with pytest.raises(nt.MismatchError, match=r"torch_npu\.npu_rms_norm\("), spoiling, nt.assert_operator_parity():
        torch.ops.npu.npu_rms_norm(x, weight)


def test_the_reproducer_runs_without_the_library(tmp_path):
    with pytest.raises(nt.MismatchError), Spoiling("add_"), nt.assert_operator_parity() as report:
        on_device(8, 8).detach().T.add_(on_device(8).detach(), alpha=2)
    done = run_python(report.save_reproducer(tmp_path / "script"))
    assert done.returncode == 0, done.stderr  # the kernel there is right


def test_an_error_after_a_wrong_operator_gives_way_to_it_and_others_pass_through():
    with pytest.raises(nt.MismatchError) as raised, nt.assert_operator_parity():
        ten_operators(on_device(8, 8), "forward")
        raise FloatingPointError
    assert isinstance(raised.value.__context__, FloatingPointError)
    with pytest.raises(FloatingPointError), nt.assert_operator_parity():
        raise FloatingPointError
    assert not torch._C._len_torch_dispatch_stack()


def test_a_check_of_nothing_fails():
    with accepted("unchecked", "no operator that can be checked"), nt.assert_operator_parity():
        torch.ones(3) + 1
    with pytest.raises(nt.MismatchError, match="no operator"), nt.assert_operator_parity():
        pass


def test_an_operator_without_a_cpu_kernel_is_not_checked():
    only = torch.library.custom_op(
        "testkit_tests::only",
        lambda x: x + 1,
        mutates_args=(),
        schema="(Tensor x) -> Tensor",
        device_types=nt.device().type,
    )
    with accepted("unchecked", "testkit_tests.only was not checked"), nt.assert_operator_parity():
        only(on_device(4).exp())


def test_the_page_draws_a_bounded_number_of_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "_CALLS_DRAWN", 4)
    with pytest.raises(nt.MismatchError), nt.assert_operator_parity() as report:
        ten_operators(on_device(8, 8), "backward").square().sum().backward()
    calls = report._record()["calls"]
    assert not report._record()["same_operators"]
    assert len(calls) <= 4 and (calls[-1]["number"], calls[-1]["passed"]) == (report.checked, False)
    report.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Error by operator call" in page and "testkit_tests.scale wrong" in page and page.count("<img") == 2


def test_a_lazy_module_gets_its_weights_inside_the_block():
    layer = nn.LazyLinear(4, device=nt.device())
    with nt.assert_operator_parity() as report:
        layer(on_device(2, 8))
    assert report.checked


@torch.library.custom_op("testkit_tests::softmax_with_scratch", mutates_args=())
def softmax_with_scratch(x: torch.Tensor) -> torch.Tensor:
    powers = x.exp() if x.is_cpu else x.exp_()
    return powers / powers.sum(-1, True)


def test_an_input_that_serves_as_scratch():
    with pytest.raises(nt.MismatchError, match="argument 0 after the call"), nt.assert_operator_parity():
        softmax_with_scratch(on_device(8, 8).detach())


@pytest.mark.parametrize("sample", [torch.rand_like, torch.randn_like, lambda x: x.sigmoid().bernoulli()])
def test_a_random_operator_is_held_to_its_distribution(sample):
    x = on_device(64, 64).detach()
    with nt.assert_operator_parity(seed=1) as report:
        sample(x)
    assert report.checked and not report.skipped
    with pytest.raises(nt.MismatchError, match="another distribution"), nt.assert_operator_parity():
        skewed(x)


@torch.library.custom_op("testkit_tests::skewed", mutates_args=())
def skewed(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x) ** (1 if x.is_cpu else 1.3)
