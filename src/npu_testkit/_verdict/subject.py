"""All that a check supplies to the judge, beside the values of its first runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch

from npu_testkit._execution.precision import Dtypes
from npu_testkit._execution.setting import Setting

Results = Mapping[Any, torch.Tensor]


class Subject(Protocol):
    """Further runs of one call. Each returns the wanted results by key, or None if it cannot be made.

    Attributes:
        dtypes: Those of the call's inputs.
        wide: The conversions that gave the truth; empty if there is no run in higher precision.
        same_code: The device and the CPU run the same function.
        draws: The reference draws random numbers that depend on the dtype.
    """

    dtypes: set[torch.dtype]
    wide: Dtypes
    same_code: bool
    draws: bool

    def on_cpu(self, setting: Setting, wanted: Collection[Any]) -> Results | None: ...
    def on_device(self, setting: Setting, wanted: Collection[Any]) -> Results | None: ...
