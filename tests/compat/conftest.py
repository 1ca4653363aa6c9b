import os
import sys

import pytest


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
