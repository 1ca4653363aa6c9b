"""What the rest of the library needs from a device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._layout.ids import Format


@dataclass(frozen=True)
class OperandBits:
    """The mantissa bits to which the device now rounds fp32 operands (HF32, TF32); None for full precision."""

    conv: int | None = None
    matmul: int | None = None


class Backend:
    """Any torch device. Ascend devices, real or simulated, add storage formats to it."""

    has_formats = False

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.device = torch.device(info.device)
        self._module = torch.get_device_module(self.device.type)

    def device_count(self) -> int:
        return int(self._module.device_count())

    def synchronize(self) -> None:
        """Wait for queued work, so that its errors surface here."""
        self._module.synchronize()

    def rng_state(self) -> torch.Tensor:
        state: torch.Tensor = torch.get_rng_state() if self._is_cpu else self._module.get_rng_state(self.device)
        return state

    def set_rng_state(self, state: torch.Tensor) -> None:
        if self._is_cpu:
            torch.set_rng_state(state)
        else:
            self._module.set_rng_state(state, self.device)

    def operand_bits(self) -> OperandBits:
        if self.device.type != "cuda":
            return OperandBits()
        tf32 = 10
        return OperandBits(
            conv=tf32 if torch.backends.cudnn.allow_tf32 else None,
            matmul=tf32 if torch.backends.cuda.matmul.allow_tf32 else None,
        )

    def saturates(self) -> bool:
        """Tell whether fp16 overflow gives the largest finite value, and NaN gives 0."""
        return False

    def format_of(self, tensor: torch.Tensor) -> Format:
        return Format.ND

    def cast_format(self, tensor: torch.Tensor, format: Format) -> torch.Tensor:
        """Ask for a storage format. The device may give another: check with `format_of`."""
        return tensor

    @contextlib.contextmanager
    def cpu_fallbacks(self) -> Iterator[list[str]]:
        """Yield a list that, after the block, names the operators which the device handed to the CPU in it."""
        yield []

    @property
    def _is_cpu(self) -> bool:
        return self.device.type == "cpu"
