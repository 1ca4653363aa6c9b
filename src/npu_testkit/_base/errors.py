"""The library's exceptions and warnings. Free of torch, so that warning filters can name them cheaply."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_testkit._compare.result import Comparison


class MismatchError(AssertionError):
    """Two results differ by more than their standard allows.

    Attributes:
        comparison: The facts in the message, as data.
    """

    __module__ = "npu_testkit"

    _reproducer: Callable[[Path], Path] | None = None

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison

    def save_reproducer(self, folder: str | os.PathLike[str]) -> Path:
        """Write a folder with the smallest failing inputs, the expected values and a script. Return the script's path.

        Raises:
            ValueError: The error is not from a parity check in this process.
        """
        if self._reproducer is None:
            raise ValueError(
                "only a wrong result or an exception under assert_parity, @dual_execution, @dual_test or "
                "assert_operator_parity has a reproducer, in the process that raised it"
            )
        return self._reproducer(Path(folder))

    def __reduce__(self) -> tuple[object, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_reproducer"}
        return type(self), (self.args[0], self.comparison), state


class WeakCheckWarning(UserWarning):
    """A check passed, but would also have passed wrong data; or `allow` has accepted its failure."""

    __module__ = "npu_testkit"


class DeviceError(RuntimeError):
    """The requested device cannot be used. The message names the cause and what to do."""

    __module__ = "npu_testkit"


class PortabilityWarning(UserWarning):
    """The simulator ran something that a card hands to the CPU, or may refuse."""

    __module__ = "npu_testkit"


class UnsupportedError(RuntimeError):
    """The simulator refused a call that a card refuses; in strict mode also one that would give a warning."""

    __module__ = "npu_testkit"


class RaceError(RuntimeError):
    """Nothing orders two uses of the same memory, so on a card the result would depend on timing."""
