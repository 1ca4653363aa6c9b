import warnings

import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import current_run


@pytest.fixture(autouse=True)
def _seeded_device(monkeypatch):
    nt.device()
    torch.manual_seed(0)
    # The maths is tested with small shapes and wide dtypes, which a card's kernels would refuse.
    warnings.simplefilter("ignore", nt.PortabilityWarning)
    monkeypatch.setenv("NPU_TESTKIT_ALLOW", "refusals")
    monkeypatch.setattr(current_run, "findings", [])
