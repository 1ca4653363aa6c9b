"""Check PyTorch code for Ascend NPUs against the CPU, with a card or without one.

Importing this package loads neither torch nor a device. Each name below is loaded when it is first used.
"""

import importlib as _importlib
import typing as _typing

from npu_testkit._base.errors import DeviceError, MismatchError, PortabilityWarning, UnsupportedError, WeakCheckWarning
from npu_testkit._base.version import __version__ as __version__
from npu_testkit._device import loading as _loading
from npu_testkit._layout.ids import Format

__all__ = [
    "Comparison",
    "DeviceError",
    "Format",
    "GradientRecorder",
    "LayerReport",
    "MismatchError",
    "OperatorReport",
    "PortabilityWarning",
    "Report",
    "TestCase",
    "TrainingReport",
    "UnsupportedError",
    "WeakCheckWarning",
    "assert_close",
    "assert_operator_parity",
    "assert_parity",
    "capture_gradients",
    "cases",
    "compare",
    "compare_layers",
    "compare_training",
    "compat",
    "create_common_tensor",
    "device",
    "distributed_test",
    "dual_execution",
    "dual_test",
    "formats",
    "golden",
    "record_layers",
    "requires_npu",
    "run_tests",
    "sim",
    "standards",
    "undefined",
]

if _typing.TYPE_CHECKING:
    from npu_testkit import compat, formats, sim, standards
    from npu_testkit._checks.function.api import assert_parity
    from npu_testkit._checks.function.decorators import dual_execution, dual_test
    from npu_testkit._checks.layers.report import LayerReport
    from npu_testkit._checks.models import compare_layers, record_layers
    from npu_testkit._checks.operators.api import assert_operator_parity
    from npu_testkit._checks.operators.report import OperatorReport
    from npu_testkit._checks.training.api import compare_training
    from npu_testkit._checks.training.report import TrainingReport
    from npu_testkit._compare.api import assert_close, compare
    from npu_testkit._compare.report import Report
    from npu_testkit._compare.result import Comparison
    from npu_testkit._device.selection import device
    from npu_testkit._execution.undefined import undefined
    from npu_testkit._golden.api import golden
    from npu_testkit._testing.cases import cases
    from npu_testkit._testing.distributed.decorator import distributed_test
    from npu_testkit._testing.gradients import GradientRecorder, capture_gradients
    from npu_testkit._testing.inputs import create_common_tensor
    from npu_testkit._testing.main import run_tests
    from npu_testkit._testing.requirements import requires_npu
    from npu_testkit._testing.testcase import TestCase
else:
    _HOMES = {
        "Comparison": "_compare.result",
        "GradientRecorder": "_testing.gradients",
        "LayerReport": "_checks.layers.report",
        "OperatorReport": "_checks.operators.report",
        "Report": "_compare.report",
        "TestCase": "_testing.testcase",
        "TrainingReport": "_checks.training.report",
        "assert_close": "_compare.api",
        "assert_operator_parity": "_checks.operators.api",
        "assert_parity": "_checks.function.api",
        "capture_gradients": "_testing.gradients",
        "cases": "_testing.cases",
        "compare": "_compare.api",
        "compare_layers": "_checks.models",
        "compare_training": "_checks.training.api",
        "create_common_tensor": "_testing.inputs",
        "device": "_device.selection",
        "distributed_test": "_testing.distributed.decorator",
        "undefined": "_execution.undefined",
        "dual_execution": "_checks.function.decorators",
        "dual_test": "_checks.function.decorators",
        "golden": "_golden.api",
        "record_layers": "_checks.models",
        "requires_npu": "_testing.requirements",
        "run_tests": "_testing.main",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _HOMES:
            return _importlib.import_module(f"{__name__}.{name}")
        _loading.import_torch()
        _importlib.import_module(f"{__name__}._base.torch_private").require()
        value = globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_loading.keep_torch_npu_out_of_simulated_runs()
