"""The simulated card: its chip, and the switches that torch.npu sets."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from npu_testkit._base import chips, settings, user_code

chip = chips.simulated_chip()


def _saturates() -> bool:
    if chip.family.saturates or settings.read("INF_NAN_MODE_FORCE_DISABLE") != "1":
        return chip.family.saturates
    return chip.family.internal_formats  # the 950, which has none, is also the chip that cannot saturate


def _allows_internal_formats() -> bool:
    # Recent releases of torch_npu turn them off on A2 as well. The default chip keeps them, so that tests reach them.
    return chip.family.internal_formats and chip.family.label != "910_93"


@dataclass
class Switches:
    allow_internal_format: bool = field(default_factory=_allows_internal_formats)
    jit_compile: bool = field(default_factory=lambda: chip.family.jit_by_default)
    conv_hf32: bool = True
    matmul_hf32: bool = False
    cube_math_type: int | None = None
    matmul_in_nd: bool = True
    compatible_impl: bool = settings.read("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
    saturate: bool = field(default_factory=_saturates)
    overflowed: bool = False
    options: dict[str, str] = field(default_factory=dict)


switches = Switches()
fallback_listeners: list[Callable[[str], bool]] = []
"""Each is told of an operator that falls back to the CPU, and answers whether it will report that."""
_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Warn once per process, as torch_npu does."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=user_code.caller()[1])
