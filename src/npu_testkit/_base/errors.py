"""The library's exceptions and warnings. Free of torch, so that warning filters can name them cheaply."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_testkit._compare.result import Comparison


class MismatchError(AssertionError):
    """Two results differ by more than their standard allows.

    Attributes:
        comparison: The facts in the message, as data.
    """

    __module__ = "npu_testkit"

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.comparison), self.__dict__


class WeakCheckWarning(UserWarning):
    """A check passed, but would also have passed wrong data."""

    __module__ = "npu_testkit"


class DeviceError(RuntimeError):
    """The requested device cannot be used. The message names the cause and the way out."""

    __module__ = "npu_testkit"


class PortabilityWarning(UserWarning):
    """The simulator ran something that a card refuses or hands to the CPU."""

    __module__ = "npu_testkit"


class UnsupportedError(RuntimeError):
    """The simulator refused something that a card refuses or hands to the CPU."""

    __module__ = "npu_testkit"
