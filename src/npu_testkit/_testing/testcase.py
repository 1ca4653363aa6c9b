"""TestCase: what happens around each test. Its assertions are in the modules that it draws on."""

from __future__ import annotations

import contextlib
import functools
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from npu_testkit._base import current_run, settings, user_code
from npu_testkit._compare.report import strict_test
from npu_testkit._device.selection import backend, started_backend
from npu_testkit._testing.expectations import Expectations
from npu_testkit._testing.seeding import seed_everything
from npu_testkit._testing.sparse import SparseHelpers

__unittest = True  # unittest and pytest leave this module's frames out of their tracebacks

_PERF_VARIABLE = "PERF_TEST_ENABLE"


class TestCase(SparseHelpers, Expectations):
    """A unittest base class with the assertions of `torch_npu.testing`.

    Before each test it starts the device and seeds Python, numpy and torch with `SEED` (666 by default), whatever
    a subclass overrides. After each it waits for the device, so that an asynchronous error fails that test.

    Attributes:
        npu_device: The device under test, such as "npu:0".
        precision: The default tolerance of `assertEqual`.
        exact_dtype: Whether `assertEqual` requires equal dtypes by default.
        strict: Whether a weak check fails, instead of raising `WeakCheckWarning`.
        maxDiff: None, so that unittest shows a whole diff.
    """

    __module__ = "npu_testkit"

    npu_device: ClassVar[str]
    maxDiff = None

    def __init__(self, methodName: str = "runTest", *, method_name: str | None = None) -> None:
        super().__init__(method_name or methodName)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("setUpClass")
        if isinstance(own, classmethod):
            cls.setUpClass = classmethod(_after_starting(own.__func__))  # type: ignore[assignment,method-assign]

    @classmethod
    def setUpClass(cls) -> None:
        """Start the device and seed. This happens even if a subclass does not call it."""
        _start(cls)
        super().setUpClass()

    def setUp(self) -> None:
        """Seed. This happens even if a subclass does not call it."""
        seed_everything(settings.seed())
        super().setUp()

    @contextlib.contextmanager
    def subTest(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Run a block as unittest does, and charge it with its own asynchronous errors."""
        with super().subTest(*args, **kwargs), _Step():
            yield

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        """Run the test as unittest does. `strict` holds for every check in it, `assert_close` included."""
        token = strict_test.set(self.strict)
        try:
            return super().run(result)
        finally:
            strict_test.reset(token)

    # unittest, and pytest through it, call these four around whatever a subclass has overridden.

    def _callSetUp(self) -> None:
        if started_backend() and hasattr(self, "npu_device"):
            seed_everything(settings.seed())
        else:
            _start(type(self))
        with _Step():
            super()._callSetUp()  # type: ignore[misc]

    def _callTestMethod(self, method: Callable[[], object]) -> None:
        with _Step():
            super()._callTestMethod(method)  # type: ignore[misc]

    def _callTearDown(self) -> None:
        with _Step():
            super()._callTearDown()  # type: ignore[misc]

    def _callCleanup(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        with _Step():
            super()._callCleanup(function, *args, **kwargs)  # type: ignore[misc]

    def debug(self) -> None:
        """Run the test without collecting errors in a result."""
        _start(type(self))  # before Python 3.11, debug() does not go through _callSetUp
        super().debug()


def _start(cls: type[TestCase]) -> None:
    device = backend().device
    cls.npu_device = str(device)
    if device.index is not None and hasattr(module := torch.get_device_module(device.type), "set_device"):
        module.set_device(device)  # an earlier test may have chosen another card
    if settings.read(_PERF_VARIABLE) in ("on", "1", "yes", "true", "y"):
        warnings.warn(f"{_PERF_VARIABLE} is ignored: npu-testkit does not time tests", stacklevel=1)
    seed_everything(settings.seed())


def _after_starting(set_up_class: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(set_up_class)
    def start_then_set_up(cls: type[TestCase]) -> None:
        _start(cls)
        with _Step():
            set_up_class(cls)

    return start_then_set_up


class _Step:
    """Surrounds a part of a test: waits for the device after it, and finishes the text of its failure."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, Exception):
            return
        try:
            if device := started_backend():
                device.synchronize()
        except Exception as late:
            if error is None or isinstance(error, unittest.SkipTest):
                _say_if_simulated(late)
                raise
            _add_line(error, f"Afterwards the device reported {type(late).__name__}: {late}")
        if error is not None and not isinstance(error, unittest.SkipTest):
            _say_if_simulated(error)
            if isinstance(error, AssertionError):
                _drop_library_frames(error)


def _say_if_simulated(error: Exception) -> None:
    notice = current_run.simulation_notice()
    if notice and not any(notice in text for text in (str(error), *getattr(error, "__notes__", ()))):
        _add_line(error, notice)


def _add_line(error: Exception, line: str) -> None:
    """Add to the error's own text where that is plain, since not every runner shows notes."""
    if not error.args or error.args == (None,):
        error.args = (line,)
    elif error.args == (str(error),):
        error.args = (f"{error}\n{line}",)
    if line not in str(error):
        error.__notes__ = [*getattr(error, "__notes__", ()), line]  # type: ignore[attr-defined,unused-ignore]


def _drop_library_frames(error: AssertionError) -> None:
    """End a traceback at the test's own line. unittest does that for AssertionError itself, but for no subclass."""
    entry, last_outside = error.__traceback__, None
    while entry:
        if user_code.is_users_frame(entry.tb_frame):
            last_outside = entry
        entry = entry.tb_next
    if last_outside:
        last_outside.tb_next = None
