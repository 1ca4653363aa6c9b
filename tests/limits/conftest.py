import warnings

import pytest

import npu_testkit as nt
from npu_testkit._base import chips, current_run
from npu_testkit._sim import state


@pytest.fixture(autouse=True)
def _every_finding_is_an_error(monkeypatch):
    nt.device()
    monkeypatch.setattr(current_run, "findings", [])
    monkeypatch.setattr(state.switches, "allow_internal_format", True)
    monkeypatch.delenv("NPU_TESTKIT_STRICT", raising=False)
    warnings.simplefilter("error", nt.PortabilityWarning)


@pytest.fixture
def use_chip(monkeypatch):
    """Change only the limits that apply. A new chip object also makes each operator read the survey again."""
    return lambda name: monkeypatch.setattr(state, "chip", chips.parse(name, "chip")[0])
