import pytest


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    for variable in ("SEED", "NPU_TESTKIT_STRICT"):
        monkeypatch.delenv(variable, raising=False)
