"""The names of `torch_npu.testing.testcase`."""

from npu_testkit._compat.common_utils import is_iterable, iter_indices, set_npu_device
from npu_testkit._testing.main import in_ci, report_path, run_tests
from npu_testkit._testing.testcase import TestCase

__all__ = ["IS_IN_CI", "TEST_REPORT_PATH", "TestCase", "is_iterable", "iter_indices", "run_tests", "set_npu_device"]

IS_IN_CI = in_ci()
TEST_REPORT_PATH = report_path()
