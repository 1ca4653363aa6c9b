import pytest
import torch

import npu_testkit as nt


@pytest.fixture(autouse=True)
def _seeded():
    if nt.device().type == "cpu":
        pytest.skip("these tests tell the sides apart by their device")
    torch.manual_seed(0)
