import pytest
import torch

import npu_testkit as nt


@pytest.fixture(autouse=True)
def _a_device_beside_the_cpu():
    if nt.device().type == "cpu":
        pytest.skip("faults are planted by telling the device from the CPU")
    torch.manual_seed(0)
