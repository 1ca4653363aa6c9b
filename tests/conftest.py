import contextlib
import gc
import os
import sys

import pytest
import torch

import npu_testkit as nt
from npu_testkit._base import chips, current_run
from npu_testkit._device.selection import backend


def is_as_recorded():
    info = backend().info
    is_that_release = not info.is_torch_npu or sys.modules["torch_npu"].__version__.startswith("2.13.")
    return is_that_release and chips.matches(info.name, chips.parse("A2", "") + chips.parse("A3", ""))


def pytest_collection_finish():
    gc.freeze()  # torch and transformers hold millions of objects, which each full collection would visit again


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator"):
        nt.device()
        if current_run.device_info.kind != "simulated":
            pytest.skip("tests the simulator's internals")
    if item.get_closest_marker("real") and not backend().info.is_torch_npu:
        pytest.skip("needs the real torch_npu")
    if item.get_closest_marker("as_recorded") and not is_as_recorded():
        pytest.skip("states what torch_npu 2.13 does on an A2 or A3")
    if item.get_closest_marker("ascend") and nt.device().type != "npu":
        pytest.skip("needs an Ascend device, real or simulated")


@pytest.fixture(autouse=True)
def _the_switch_of_internal_formats_is_put_back():
    """If it stayed on, `nox -s formats_off` would pass without running the later tests that way."""
    state = sys.modules.get("npu_testkit._sim.state")
    before = state and state.switches.allow_internal_format
    yield
    assert not state or state.switches.allow_internal_format == before


@pytest.fixture
def internal_formats():
    """Turn internal formats on for one test; some chips start with them off."""
    is_off = backend().has_formats and not backend().has_internal_formats()
    if is_off:
        torch.npu.config.allow_internal_format = True
    yield
    if is_off:
        torch.npu.config.allow_internal_format = False


@pytest.fixture
def new_library():
    """A library that is only collected leaves its operators in `torch.ops`, and Inductor then fails to import."""
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(torch.library._scoped_library(name, "FRAGMENT"))


@pytest.fixture
def restored_imports(monkeypatch):
    """Undo `install()` afterwards, so that other tests find no torch_npu that they did not ask for."""

    def served():
        return {
            name: module for name, module in sys.modules.items() if name.partition(".")[0] in ("torch_npu", "torchair")
        }

    before = served()
    others = [finder for finder in sys.meta_path if type(finder).__module__ != "npu_testkit._compat.importer"]
    monkeypatch.setattr(sys, "meta_path", others)
    for variable in ("PYTHONPATH", "NPU_TESTKIT_COMPAT_PREFIX"):
        monkeypatch.setenv(variable, os.environ.get(variable, ""))
    yield
    for name in served():
        parent, _, child = name.rpartition(".")
        if name not in before and ".testing" in name:
            vars(sys.modules[parent]).pop(child, None)
    for name in served().keys() - before.keys():
        del sys.modules[name]
    sys.modules.update(before)
