"""The adapter to torch_npu. The simulator offers the same calls, so one class serves both."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

import torch

from npu_testkit._base import chips, settings
from npu_testkit._base.current_run import DeviceInfo, DeviceKind
from npu_testkit._base.errors import DeviceError
from npu_testkit._device import fallbacks, loading
from npu_testkit._device.backend import Backend, OperandBits
from npu_testkit._layout.ids import Format

_USE_SIMULATOR = f"set {settings.DEVICE_VARIABLE}=sim to use the simulator"
_FP16_MANTISSA = 10
# Whether a value of cube_math_type allows HF32, and fp16. The other values keep fp32.
_CUBE_MATH = {1: (True, True), 2: (False, True), 3: (True, False)}


class AscendBackend(Backend):
    has_formats = True

    def __init__(self, torch_npu: ModuleType, kind: DeviceKind, index: int | None, reason: str) -> None:
        self._torch_npu = torch_npu
        count = torch_npu.npu.device_count()
        if index is None:
            index = loading.worker_slot % count
            if loading.worker_slot and count > 1:  # for child processes, and for code that reads the variable itself
                os.environ[settings.CARD_VARIABLE] = str(index)
        if index >= count:
            raise DeviceError(
                f"Card {index} was asked for, but {count} are visible. "
                f"Check {settings.CARD_VARIABLE} and {settings.VISIBLE_CARDS_VARIABLE}."
            )
        torch_npu.npu.set_device(index)
        super().__init__(DeviceInfo(kind, f"npu:{index}", torch_npu.npu.get_device_name(index), reason))
        self._chip = chips.identify(self.info.name)

    def operand_bits(self) -> OperandBits:
        hf32_bits = self._chip.family.hf32_bits if self._chip else _FP16_MANTISSA
        mode = self._torch_npu._C._npu_getOption("ACL_PRECISION_MODE")
        to_fp16 = {b"allow_fp32_to_fp16": True, b"must_keep_origin_dtype": False}.get(mode, hf32_bits is None)

        def bits(may_use_hf32: bool, may_use_fp16: bool) -> int | None:
            if may_use_hf32 and hf32_bits is not None:
                return hf32_bits
            return _FP16_MANTISSA if may_use_fp16 else None

        npu = self._torch_npu.npu
        # Only matrix products heed cube_math_type. It reads None when unset, and in releases that lack it.
        chosen = npu.matmul.cube_math_type
        matmul = (npu.matmul.allow_hf32, to_fp16) if chosen is None else _CUBE_MATH.get(int(chosen), (False, False))
        by_fp16 = matmul[1] and not (matmul[0] and hf32_bits is not None)
        return OperandBits(bits(npu.conv.allow_hf32, to_fp16), bits(*matmul), by_fp16)

    def saturates(self) -> bool:
        return not self._torch_npu.npu.utils.is_support_inf_nan()

    def cann_version(self, module: str = "CANN") -> str:
        return str(self._torch_npu.npu.utils.get_cann_version(module))

    def has_cann(self, version: str, module: str = "CANN") -> bool:
        """Tell whether CANN, or one of its modules, is at least this version."""
        return bool(self._torch_npu.npu.utils._is_gte_cann_version(version, module))

    def has_internal_formats(self) -> bool:
        on_this_chip = self._chip is None or self._chip.family.internal_formats
        return on_this_chip and self._torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"

    def place_module(self, module: torch.nn.Module) -> None:
        with torch.no_grad():
            # torch_npu adds this method, and calls it in `to`.
            torch.nn.Module.cast_weight(module, self.device)  # type: ignore[attr-defined]

    def format_of(self, tensor: torch.Tensor) -> Format:
        return Format(int(self._torch_npu.get_npu_format(tensor)))

    def cast_format(self, tensor: torch.Tensor, format: Format) -> torch.Tensor:
        cast: torch.Tensor = self._torch_npu.npu_format_cast(tensor, int(format))
        return cast

    @contextlib.contextmanager
    def cpu_fallbacks(self) -> Iterator[list[str]]:
        copies = fallbacks.observing_copies() if self.info.is_torch_npu else contextlib.nullcontext()
        with fallbacks.watch() as operators, copies:
            yield operators


class SimulatedBackend(AscendBackend):
    def allocations(self) -> int:
        from npu_testkit._sim import machine, usage

        return usage.of_card[machine.chosen.card].blocks().allocated

    def synchronize(self) -> None:
        from npu_testkit._sim.ordering import timelines

        timelines.drop_reported_work()
        super().synchronize()

    def note_use(self, tensors: Iterable[torch.Tensor], what: str, *, writes: bool) -> None:
        from npu_testkit._sim import queue
        from npu_testkit._sim.ordering import races, timelines

        for tensor in (each for each in tensors if each.device.type == "npu"):
            timeline = timelines.chosen.timelines[tensor.device.index]
            queue.perform(timeline, races.stamp(what), functools.partial(queue.touch, tensor, writes))


def load_torch_npu(reason: str) -> ModuleType:
    """Return the real torch_npu, without claiming a card."""
    if not loading.torch_npu_is_installed():
        raise DeviceError(
            f"{reason}, but torch_npu is not installed. Install the release that matches torch {torch.__version__} "
            f"on a machine with Ascend's CANN runtime, or {_USE_SIMULATOR}."
        )
    if error := loading.torch_npu_import_error():
        raise DeviceError(
            f"torch_npu is installed but cannot be imported: {type(error).__name__}: {error}\n"
            "It needs Ascend's CANN runtime (source its set_env.sh), and the matching release of torch, built for the "
            f"CPU. This torch is {torch.__version__}{', built for CUDA' * bool(torch.version.cuda)}. "
            f"Without a card, uninstall torch_npu or {_USE_SIMULATOR}."
        ) from error
    return sys.modules["torch_npu"]


def real_kind() -> DeviceKind:
    """CANN's runtime reaches a card through the driver's library. Without that, something imitates the card."""
    maps = Path("/proc/self/maps")
    loaded = maps.read_bytes() if maps.exists() else b""
    return "no card" if b"/libascendcl.so" in loaded and b"/libascend_hal.so" not in loaded else "hardware"


def start_hardware(index: int | None, reason: str) -> AscendBackend:
    torch_npu = load_torch_npu(reason)
    try:
        if torch_npu.npu.is_available():
            return AscendBackend(torch_npu, real_kind(), index, reason)
    except DeviceError:
        raise
    except RuntimeError as error:
        raise DeviceError(f"torch_npu cannot start the card: {error}\nFix that, or {_USE_SIMULATOR}.") from error
    raise DeviceError(
        f"torch_npu is installed but finds no card. Check the driver (npu-smi info) and "
        f"{settings.VISIBLE_CARDS_VARIABLE}, or {_USE_SIMULATOR}."
    )


def simulated_modules() -> Mapping[str, ModuleType]:
    """Start the simulator, and return its torch_npu modules by name."""
    from npu_testkit._sim import startup  # a run on a card never loads it

    return startup.start()


def start_simulator(index: int | None, reason: str) -> AscendBackend:
    """Start the simulator. With one card it ignores `index`, which is then meant for a machine with real cards."""
    torch_npu = simulated_modules()["torch_npu"]
    from npu_testkit._sim import state  # it reads the settings as it loads

    state.fallback_listeners.append(fallbacks.note)
    return SimulatedBackend(torch_npu, "simulated", index if torch_npu.npu.device_count() > 1 else 0, reason)
