"""Check PyTorch code for Ascend NPUs against the CPU, with a card or without one.

Importing this package loads neither torch nor a device. Each name below is loaded when it is first used.
"""

import importlib as _importlib
import typing as _typing

from npu_testkit._base.allowing import allow as allow
from npu_testkit._base.errors import (
    DeviceError as DeviceError,
    MismatchError as MismatchError,
    PortabilityWarning as PortabilityWarning,
    UnsupportedError as UnsupportedError,
    WeakCheckWarning as WeakCheckWarning,
)
from npu_testkit._base.version import __version__ as __version__
from npu_testkit._device import loading as _loading
from npu_testkit._layout.ids import Format as Format

if _typing.TYPE_CHECKING:
    from npu_testkit import compat as compat, formats as formats, sim as sim, standards as standards
    from npu_testkit._checks.function.api import assert_parity as assert_parity
    from npu_testkit._checks.function.decorators import dual_execution as dual_execution, dual_test as dual_test
    from npu_testkit._checks.layers.report import LayerReport as LayerReport
    from npu_testkit._checks.models import compare_layers as compare_layers, record_layers as record_layers
    from npu_testkit._checks.operators.api import assert_operator_parity as assert_operator_parity
    from npu_testkit._checks.operators.report import OperatorReport as OperatorReport
    from npu_testkit._checks.training.api import compare_training as compare_training
    from npu_testkit._checks.training.report import TrainingReport as TrainingReport
    from npu_testkit._compare.api import assert_close as assert_close, compare as compare
    from npu_testkit._compare.report import Report as Report
    from npu_testkit._compare.result import Comparison as Comparison
    from npu_testkit._device.selection import device as device
    from npu_testkit._execution.undefined import undefined as undefined
    from npu_testkit._golden.api import golden as golden
    from npu_testkit._testing.cases import cases as cases
    from npu_testkit._testing.distributed.decorator import distributed_test as distributed_test
    from npu_testkit._testing.gradients import (
        GradientRecorder as GradientRecorder,
        capture_gradients as capture_gradients,
    )
    from npu_testkit._testing.inputs import create_common_tensor as create_common_tensor
    from npu_testkit._testing.main import run_tests as run_tests
    from npu_testkit._testing.requirements import requires_npu as requires_npu
    from npu_testkit._testing.testcase import TestCase as TestCase
else:
    _HOMES = {
        "_checks.function.api": "assert_parity",
        "_checks.function.decorators": "dual_execution dual_test",
        "_checks.layers.report": "LayerReport",
        "_checks.models": "compare_layers record_layers",
        "_checks.operators.api": "assert_operator_parity",
        "_checks.operators.report": "OperatorReport",
        "_checks.training.api": "compare_training",
        "_checks.training.report": "TrainingReport",
        "_compare.api": "assert_close compare",
        "_compare.report": "Report",
        "_compare.result": "Comparison",
        "_device.selection": "device",
        "_execution.undefined": "undefined",
        "_golden.api": "golden",
        "_testing.cases": "cases",
        "_testing.distributed.decorator": "distributed_test",
        "_testing.gradients": "GradientRecorder capture_gradients",
        "_testing.inputs": "create_common_tensor",
        "_testing.main": "run_tests",
        "_testing.requirements": "requires_npu",
        "_testing.testcase": "TestCase",
    }
    _LAZY = {name: home for home, names in _HOMES.items() for name in names.split()}
    __all__ = [*(name for name in globals() if name[0].isalpha()), *_LAZY, "compat", "formats", "sim", "standards"]

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name not in _LAZY:
            return _importlib.import_module(f"{__name__}.{name}")
        _loading.load("_base.torch_private").require()
        value = globals()[name] = getattr(_loading.load(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


_loading.keep_torch_npu_out_of_simulated_runs()
