"""What the rest of the library needs from a device."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_testkit._base.current_run import DeviceInfo, Finding
from npu_testkit._base.errors import DeviceError
from npu_testkit._layout.ids import Format
from npu_testkit._sim.limits import reporting

# Never the same twice: a new tensor may get the memory of the last one, with its values.
_fill_values = itertools.count(0x5EED)


@dataclass(frozen=True)
class OperandBits:
    """The mantissa bits to which the device now rounds fp32 operands (HF32, TF32); None for full precision."""

    conv: int | None = None
    matmul: int | None = None
    by_fp16: bool = False
    """Operands with 10 bits are converted to fp16, so they have its range too."""


class Backend:
    """Any torch device. Ascend devices, real or simulated, add storage formats to it."""

    has_formats = False
    fatal_error: BaseException | None = None
    """The first error after which the device no longer computed."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.device = torch.device(info.device)
        self._module = torch.get_device_module(self.device.type)
        self._is_cpu = self.device.type == "cpu"

    def device_count(self) -> int:
        return int(self._module.device_count())

    def synchronize(self) -> None:
        """Wait for queued work, so that its errors surface here."""
        self._module.synchronize()

    def allocations(self) -> int | None:
        """Return how many allocations the device has made so far, or None if it does not say."""
        try:
            statistics = self._module.memory_stats()
        except (AttributeError, RuntimeError):
            return None
        return int(statistics.get("allocation.all.allocated", 0))

    def require_alive(self, error: BaseException | None = None) -> None:
        """Call after any error from the device. With no error, this only repeats what an earlier call has found.

        After an error in queued work a card drops all later work in silence, and results are whatever was in memory.

        Raises:
            DeviceError: The device has stopped computing. Its cause is the first error.
        """
        if error is not None and self.fatal_error is None and not self.computes():
            self.fatal_error = error
        if (first := self.fatal_error) is not None:
            raise DeviceError(
                f"{self.device} has stopped computing, so nothing more can run on it in this process. "
                f"Its first error was {type(first).__name__}: {first}"
            ) from first

    def computes(self) -> bool:
        """Tell by a trial whether the device still does its work."""
        value = next(_fill_values)
        try:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                filled = torch.full((8,), value, dtype=torch.int32, device=self.device)
                self.synchronize()
                return filled.tolist() == [value] * 8
        except torch.OutOfMemoryError:
            return True  # freeing memory fixes that
        except RuntimeError:
            return False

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

    def has_internal_formats(self) -> bool:
        """Tell whether a cast to an internal format takes effect now."""
        return False

    def place_module(self, module: torch.nn.Module) -> None:
        """Give the weights of a module that is on the device the formats that moving it there would have given them."""

    def format_of(self, tensor: torch.Tensor) -> Format:
        return Format.ND

    def cast_format(self, tensor: torch.Tensor, format: Format) -> torch.Tensor:
        """Ask for a storage format. The device may give another: check with `format_of`."""
        return tensor

    @contextlib.contextmanager
    def cpu_fallbacks(self) -> Iterator[list[str]]:
        """Yield a list that, after the block, names the operators which the device handed to the CPU in it."""
        yield []

    def is_capturing(self) -> bool:
        return bool(getattr(self._module, "is_current_stream_capturing", bool)())

    def note_use(self, tensors: Iterable[torch.Tensor], what: str, *, writes: bool) -> None:
        """On the simulator, have the current stream use these tensors, so that a race with that use is seen."""

    def collect_findings(self) -> contextlib.AbstractContextManager[list[Finding]]:
        """Yield a list that gets the limits of a card which the block breaks on the simulator, in place of warnings."""
        return reporting.collect_findings()
