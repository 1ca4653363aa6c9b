"""Every check ends in the same way."""

import ast
import contextlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_testkit as nt
from npu_testkit._base import torch_private
from tests.layers.wrong_operator import ten_operators
from tests.processes import run_code
from tests.verdict.verdicts import Ported, draw


def model(factor):
    return nn.Sequential(nn.Linear(8, 8), Ported(torch.tanh, lambda x: x.tanh() * factor))


def of_operators(factor):
    x = draw(16, 8).to(nt.device())
    with contextlib.suppress(nt.MismatchError), nt.assert_operator_parity() as report:
        x.exp() if factor == 1 else ten_operators(x, "forward")
    return report


REPORTS = {
    nt.Comparison: lambda factor: nt.compare(torch.ones(4) * factor, torch.ones(4)),
    nt.LayerReport: lambda factor: nt.compare_layers(model(factor), draw(16, 8)),
    nt.TrainingReport: lambda factor: nt.compare_training(
        model(factor), torch.optim.Adam, [draw(16, 8)], loss=lambda model, x: model(x).square().mean()
    ),
    nt.OperatorReport: of_operators,
}


@pytest.mark.parametrize("kind", REPORTS, ids=lambda kind: kind.__name__)
def test_what_every_report_has(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_REPRODUCERS", str(tmp_path))
    right, wrong = REPORTS[kind](1), REPORTS[kind](1.1)
    assert type(right) is kind and isinstance(right, nt.Report) and kind.__name__ in repr(wrong)
    assert (right.passed, bool(right), wrong.passed, bool(wrong)) == (True, True, False, False)
    right.assert_passed()
    with pytest.raises(nt.MismatchError, match=r"^my words"):
        wrong.assert_passed("my words")
    wrong.save_html(tmp_path / "page.html")
    assert "<html" in (tmp_path / "page.html").read_text()


def test_strict_mode_fails_a_weak_check_and_blames_no_layer(monkeypatch):
    overflowing, x = Ported(torch.exp, torch.exp), draw(4, 32, dtype=torch.float16) + 20
    with pytest.warns(nt.WeakCheckWarning):
        assert nt.compare_layers(overflowing, x)
    monkeypatch.setenv("NPU_TESTKIT_STRICT", "1")
    report = nt.compare_layers(overflowing, x)
    assert not report and report.first_divergence is None and "strict mode" in str(report)


def test_a_torch_that_lacks_a_private_name_is_refused_by_that_name(monkeypatch):
    torch_private.require.__wrapped__()
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(nt.DeviceError, match=r"needs torch\._C\._current_graph_task_id, which torch 2"):
        torch_private.require.__wrapped__()


def test_each_native_name_in_the_source_is_checked_at_the_start():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in Path(nt.__file__).parent.rglob("*.py"))
    read = (x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Load))
    used = {x.attr for x in read if re.match("_[^_]", x.attr) and ast.unparse(x.value) in ("torch._C", "_native")}
    listed = {name.partition(":")[2].split(".")[0] for name in (*torch_private.NAMES, *torch_private.SIMULATORS)}
    assert used - listed == {"_remove_obj_from_tls"}  # which only some releases have


@pytest.mark.simulator
def test_a_torch_without_a_name_that_the_simulator_needs():
    code = """
        import torch, npu_testkit as nt
        del torch._C._construct_storage_from_data_pointer
        for _ in range(2):
            try:
                nt.device()
            except nt.DeviceError as error:
                print(error)
    """
    assert run_code(code).stdout.count("needs torch._C._construct_storage_from_data_pointer, which torch") == 2


def test_a_failure_within_the_standard_shows_its_worst_element():
    x = torch.randn(16, 128).half()
    with pytest.raises(nt.MismatchError, match="also when the kernel is given fp32") as failure:
        nt.assert_parity(lambda x: F.gelu(x, approximate="tanh"), (x,), reference=F.gelu)
    (leaf,) = failure.value.comparison.leaves
    assert leaf.worst_actual == F.gelu(x, approximate="tanh")[leaf.worst_index] != leaf.worst_expected
    assert f"worst at index {leaf.worst_index}" in str(failure.value) and "times the limit" not in str(failure.value)


def test_a_parity_failure_advises_no_keyword_that_the_check_lacks():
    with pytest.raises(nt.MismatchError) as failure:
        nt.assert_parity(lambda x: x * 0.1, (torch.randn(16),), reference=lambda x: x * 0)
    assert "give atol" not in str(failure.value)
