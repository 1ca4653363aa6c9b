import sys
import threading
import warnings

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from npu_testkit._base import current_run
from npu_testkit._sim.limits.reporting import collect_findings
from tests.limits.calls import on
from tests.processes import run_python

pytestmark = pytest.mark.simulator


def test_one_warning_at_the_users_line_and_the_result_still_comes():
    values = on(2, 8, dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            result, line = torch.nn.GELU()(values), sys._getframe().f_lineno
    [warning], [finding] = caught, current_run.findings
    assert (warning.category, warning.filename, warning.lineno) == (nt.PortabilityWarning, __file__, line)
    assert finding.location == f"{__file__}:{line}" and not finding.falls_back
    for part in (finding.operator, finding.limit, finding.source, finding.advice, "simulated"):
        assert part in str(warning.message)
    assert torch.equal(result.cpu(), functional.gelu(values.cpu()))


@pytest.mark.parametrize("variable", ["NPU_TESTKIT_STRICT", "TORCH_NPU_FALLBACK_CPU_DISABLE"])
def test_a_refusal_comes_before_anything_is_written(monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    values = on(4)
    before = values.cpu()
    with pytest.raises(nt.UnsupportedError, match="aten::lgamma falls back"):
        values.lgamma_()
    assert torch.equal(values.cpu(), before) and current_run.findings[0].falls_back


def test_collecting_is_silent_nests_and_ends(monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_STRICT", "1")
    values = on(4)
    with collect_findings() as outer:
        with pytest.raises(KeyError), collect_findings() as inner:
            values.lgamma()
            raise KeyError
        values.digamma()
    assert [[finding.operator for finding in found] for found in (inner, outer)] == [
        ["aten::lgamma"],
        ["aten::digamma"],
    ]
    assert current_run.findings == []
    with pytest.raises(nt.UnsupportedError):
        values.lgamma()


def test_collecting_covers_backward_but_no_other_thread():
    leaf = on(4, dtype=torch.float32).requires_grad_()

    def elsewhere():
        with pytest.raises(nt.PortabilityWarning):
            leaf.digamma()

    with collect_findings() as found:
        functional.huber_loss(leaf, leaf.detach() + 1).backward()
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    assert [finding.operator for finding in found] == ["aten::huber_loss", "aten::huber_loss_backward"]
    assert found[0].location == found[1].location
    assert [finding.operator for finding in current_run.findings] == ["aten::digamma"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16])
def test_the_librarys_own_reading_finds_nothing(use_chip, dtype):
    use_chip("310P")
    values = on(*[2] * 9, dtype=dtype).transpose(1, 5)
    nt.assert_close(values, values.cpu())
    assert not nt.compare(values, values.cpu() + 1).passed
    assert "npu" in repr(values) and values.tolist() == values.cpu().tolist()
    assert current_run.findings == []


def test_a_script_ends_with_the_list_even_if_it_fails(tmp_path):
    script = tmp_path / "port.py"
    script.write_text("import torch, torch_npu\nx = torch.ones(2).npu()\ntorch.fmax(x, x)\nraise KeyError('late')\n")
    done = run_python("-W", "ignore", "-m", "npu_testkit", script)
    ending = done.stderr.partition("KeyError: 'late'")[2]
    assert done.returncode == 1
    assert "1 portability finding(s)" in ending and "aten::fmax" in ending and f"{script}:3" in ending
