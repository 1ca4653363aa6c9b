import pytest
import torch

import npu_testkit as nt


@pytest.fixture(autouse=True)
def _seeded_device():
    nt.device()
    torch.manual_seed(0)
