"""Check PyTorch code for Ascend NPUs against the CPU, with a card or without one.

Importing this package loads neither torch nor a device. Each name below is loaded when it is first used.
"""

import importlib as _importlib
import typing as _typing

from npu_testkit._device import loading as _loading
from npu_testkit._errors import DeviceError, MismatchError, WeakCheckWarning
from npu_testkit._layout.ids import Format
from npu_testkit._version import __version__ as __version__

__all__ = [
    "Comparison",
    "DeviceError",
    "Format",
    "GradientRecorder",
    "LayerReport",
    "MismatchError",
    "TestCase",
    "WeakCheckWarning",
    "assert_close",
    "assert_parity",
    "capture_gradients",
    "cases",
    "compare",
    "compare_layers",
    "compat",
    "create_common_tensor",
    "device",
    "dual_execution",
    "dual_test",
    "formats",
    "golden",
    "requires_npu",
    "run_tests",
    "sim",
    "standards",
]

if _typing.TYPE_CHECKING:
    from npu_testkit import compat, formats, sim, standards
    from npu_testkit._compare.api import assert_close, compare
    from npu_testkit._compare.result import Comparison
    from npu_testkit._device.selection import device
    from npu_testkit._parity.api import assert_parity
    from npu_testkit._parity.golden.api import golden
    from npu_testkit._parity.gradients import GradientRecorder, capture_gradients
    from npu_testkit._parity.inputs import create_common_tensor
    from npu_testkit._parity.layers.api import compare_layers
    from npu_testkit._parity.layers.report import LayerReport
    from npu_testkit._runners.cases import cases
    from npu_testkit._runners.dual import dual_execution, dual_test
    from npu_testkit._runners.main import run_tests
    from npu_testkit._runners.requirements import requires_npu
    from npu_testkit._runners.testcase import TestCase
else:
    _HOMES = {
        "Comparison": "_compare.result",
        "GradientRecorder": "_parity.gradients",
        "LayerReport": "_parity.layers.report",
        "TestCase": "_runners.testcase",
        "assert_close": "_compare.api",
        "assert_parity": "_parity.api",
        "capture_gradients": "_parity.gradients",
        "cases": "_runners.cases",
        "compare": "_compare.api",
        "compare_layers": "_parity.layers.api",
        "create_common_tensor": "_parity.inputs",
        "device": "_device.selection",
        "dual_execution": "_runners.dual",
        "dual_test": "_runners.dual",
        "golden": "_parity.golden.api",
        "requires_npu": "_runners.requirements",
        "run_tests": "_runners.main",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _HOMES:
            return _importlib.import_module(f"{__name__}.{name}")
        _loading.import_torch()
        value = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_loading.keep_torch_npu_out_of_simulated_runs()
