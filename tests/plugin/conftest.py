import pytest

from npu_testkit._base import current_run


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for variable in ("SEED", "NPU_TESTKIT_STRICT"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(current_run, "findings", [])
    monkeypatch.setattr(current_run, "tallies", {})
