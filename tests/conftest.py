import pytest

import npu_testkit as nt
from npu_testkit._base import current_run


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator"):
        nt.device()
        if current_run.device_info.kind != "simulated":
            pytest.skip("tests the simulator's internals")
    if item.get_closest_marker("ascend") and nt.device().type != "npu":
        pytest.skip("needs an Ascend device, real or simulated")
