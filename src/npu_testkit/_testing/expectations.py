"""The assertions of TestCase on warnings, and on text kept in expect files."""

from __future__ import annotations

import contextlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import expecttest

from npu_testkit._base import settings

__unittest = True  # unittest and pytest leave this module's frames out of their tracebacks


class Expectations(expecttest.TestCase):
    """Assertions on what a call warns of, raises or prints."""

    def assertWarns(self, expected_warning: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Assert that a warning is raised.

        `with self.assertWarns(category):` and `self.assertWarns(category, fn, *args)` work as in unittest.
        `self.assertWarns(fn, msg="")` calls `fn` and accepts any warning.
        """
        if isinstance(expected_warning, tuple) or _is_category(expected_warning):
            return super().assertWarns(expected_warning, *args, **kwargs)
        if expected_warning is not None:
            args = (expected_warning, *args)
        return self._assert_call_warns(*args, **kwargs)

    def _assert_call_warns(self, call_fn: Callable[[], object], msg: str = "") -> None:
        if not _warnings_of(call_fn):
            self.fail(self._formatMessage(msg or None, "no warning was raised"))

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        """Assert that calling `call_fn` raises no warning."""
        if caught := _warnings_of(call_fn):
            self.fail(self._formatMessage(msg or None, _unexpected(caught)))

    @contextlib.contextmanager
    def maybeWarnsRegex(self, category: type[Warning], regex: str = "") -> Iterator[None]:
        """Hide warnings of a category whose text starts with a pattern, and fail on any other."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", regex, category)
            yield
        if caught:
            self.fail(_unexpected(caught))

    def assertExpected(self, s: str, subname: str | None = None) -> None:
        """Assert that text equals `expect/<Class>.<test>[-<subname>].expect`, beside the file of the test's class.

        Run with `EXPECTTEST_ACCEPT=1` to write that file.
        """
        if not isinstance(s, str):
            raise TypeError(f"assertExpected compares a str, not {type(s).__name__}")
        name = f"{type(self).__qualname__}.{self._testMethodName}{f'-{subname}' if subname else ''}.expect"
        path = Path(inspect.getfile(type(self))).resolve().parent / "expect" / name
        if settings.flag("EXPECTTEST_ACCEPT"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(s, encoding="utf-8")
        elif path.exists():
            self.assertMultiLineEqual(path.read_text(encoding="utf-8"), s, f"EXPECTTEST_ACCEPT=1 would update {path}")
        else:
            self.fail(f"{path} does not exist. Run with EXPECTTEST_ACCEPT=1 to save this as expected:\n{s}")

    def assertExpectedRaises(
        self,
        exc_type: type[BaseException],
        call_fn: Callable[..., object],
        *args: Any,
        subname: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Assert that a call raises, with the text that `assertExpected` has on file."""
        with self.assertRaises(exc_type) as raised:
            call_fn(*args, **kwargs)
        self.assertExpected(str(raised.exception), subname)

    def assertExpectedStripMangled(self, s: str, subname: str | None = None) -> None:
        """Assert as `assertExpected` does, without TorchScript's mangled names."""
        self.assertExpected(re.sub(r"__torch__[^ ]+", "", s), subname)


def _is_category(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _warnings_of(call: Callable[[], object]) -> list[warnings.WarningMessage]:
    if not callable(call):
        raise TypeError(f"expected something to call, not {call!r}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return caught


def _unexpected(caught: list[warnings.WarningMessage]) -> str:
    lines = [f"{found.filename}:{found.lineno}: {found.category.__name__}: {found.message}" for found in caught]
    return "\n".join(["Caught unexpected warnings:", *lines])
