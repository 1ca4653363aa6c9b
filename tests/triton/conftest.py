import importlib.util

import pytest

from npu_testkit._base import settings
from npu_testkit._sim.triton import hook

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def adapted_triton(monkeypatch):
    """Triton was imported when the tests were collected, so they also show that an early import does no harm."""
    monkeypatch.setenv(settings.TRITON_COMPILE_VARIABLE, "0")
    hook.install()
