"""The names of `torch_npu.testing.common_utils`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from npu_testkit._device.ascend import AscendBackend
from npu_testkit._device.selection import backend, started_backend
from npu_testkit._testing import inputs
from npu_testkit._testing.inputs import DeviceLike, create_common_tensor
from npu_testkit._testing.wrapping import Target, skip_when

__all__ = [
    "SkipIfNoLapack",
    "SkipIfNotGteCANNVersion",
    "SupportedDevices",
    "check_operators_in_prof",
    "create_common_tensor",
    "create_dtype_tensor",
    "freeze_rng_state",
    "get_cycles_per_ms",
    "get_npu_device",
    "is_iterable",
    "iter_indices",
    "set_npu_device",
    "test_2args_broadcast",
]

_SLEEP_CYCLES = 1_000_000


def get_npu_device() -> str:
    """Return the device under test as a string such as "npu:0"."""
    return str(backend().device)


def set_npu_device() -> str:
    """Make the device under test the current one, and return it as a string."""
    device = backend().device
    module = torch.get_device_module(device.type)
    if hasattr(module, "set_device"):
        module.set_device(device)
    return str(device)


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Restore torch's random state, the device's included, when the block ends in any way."""
    device = started_backend()
    host_state, device_state = torch.get_rng_state(), device.rng_state() if device else None
    try:
        yield
    finally:
        torch.set_rng_state(host_state)
        if device and device_state is not None:
            device.set_rng_state(device_state)


def iter_indices(tensor: torch.Tensor) -> Iterable[int] | Iterable[tuple[int, ...]]:
    """Return every index of a tensor: ints for one dimension, tuples for more, and nothing for none."""
    if tensor.dim() > 1:
        return itertools.product(*map(range, tensor.shape))
    return range(len(tensor) if tensor.dim() else 0)


def is_iterable(obj: Any) -> bool:
    """Tell whether `iter` accepts an object."""
    with contextlib.suppress(TypeError):
        iter(obj)
        return True
    return False


def create_dtype_tensor(
    shape: Sequence[int] | int,
    dtype: object,
    npu_format: int | str = -1,
    min_value: float = -5,
    max_value: float = 5,
    no_zero: bool = False,
    device: DeviceLike = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw a random tensor from numpy's global stream, and return it on the CPU and on the device.

    Args:
        shape: A sequence of sizes, or one size.
        dtype: A dtype of torch or numpy.
        npu_format: The storage format of the second tensor; -1 leaves the device's default.
        min_value: The lower bound. Integers stay within what the dtype holds; bools ignore both bounds.
        max_value: The upper bound, which integers can reach.
        no_zero: Replace each zero by 1, or by the value nearest to it in the range.
        device: Where the second tensor goes. The default is the device under test.
    """
    sizes, kind = inputs.parse_shape(shape, "shape"), inputs.parse_dtype(dtype, "dtype")
    layout, target = inputs.parse_format(npu_format, "npu_format"), inputs.resolve_device(device)
    if min_value > max_value:
        raise ValueError(f"min_value, {min_value}, is above max_value, {max_value}")
    low, high = (0, 1) if kind == torch.bool else (min_value, max_value)
    values: npt.NDArray[Any]
    if kind.is_floating_point or kind.is_complex:
        values = np.random.uniform(low, high, sizes)
        if kind.is_complex:
            values = values + 1j * np.random.uniform(low, high, sizes)
    else:
        if kind != torch.bool:
            low, high = max(int(low), torch.iinfo(kind).min), min(int(high), torch.iinfo(kind).max)
        if low > high:
            raise ValueError(f"{kind} holds no value from {min_value} to {max_value}")
        values = np.random.randint(int(low), int(high) + 1, sizes, dtype=np.uint64 if high >= 2**63 else np.int64)
    cpu = inputs.from_values(values, kind)
    if no_zero:
        substitute = min(1, high) if high > 0 else max(-1, low)
        if substitute == 0:
            raise ValueError(f"no_zero is set, but {kind} holds only zero from {min_value} to {max_value}")
        rounded_to_zero = (cpu.to(torch.complex128) == 0).numpy()
        cpu = inputs.from_values(np.where(rounded_to_zero, np.asarray(substitute, values.dtype), values), kind)
    return cpu, inputs.place(cpu, layout, target)


def test_2args_broadcast(fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> list[list[npt.NDArray[Any]]]:
    """Call `fn` on two pairs of operands that broadcast, and return `[cpu_result, device_result]` for each."""
    device = backend().device
    results = []
    for shapes in ((2, 3, 4, 5), (1, 1, 1)), ((2, 3, 4, 5), (4, 5)):
        on_cpu = [inputs.from_values(np.random.random_sample(shape), torch.float32) for shape in shapes]
        on_device = [operand.to(device, copy=True) for operand in on_cpu]
        results.append([fn(*operands).cpu().numpy() for operands in (on_cpu, on_device)])
    return results


vars(test_2args_broadcast)["__test__"] = False  # or pytest would collect it from every file that imports it


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    """Tell whether a profile shows every expected operator and no unexpected one. An empty profile shows nothing."""
    seen = {event.key.replace("cached_", "") for event in prof.key_averages()}
    if not seen:
        warnings.warn("the profile is empty", stacklevel=2)
    return bool(seen) and seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())


@functools.cache
def get_cycles_per_ms() -> float:
    """Measure how many cycles of `torch.npu._sleep` take a millisecond."""
    module = torch.get_device_module(backend().device.type)
    sleep = getattr(module, "_sleep", None)
    if sleep is None:
        raise RuntimeError(f"{backend().info.describe()} has no _sleep to time; older releases of torch_npu lack it")
    rates = []
    for _ in range(9):
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        start.record()
        sleep(_SLEEP_CYCLES)
        end.record()
        end.synchronize()
        rates.append(_SLEEP_CYCLES / start.elapsed_time(end))
    return float(statistics.median(rates))


class SkipIfNoLapack:
    """Skip a test if torch was built without LAPACK."""

    def __call__(self, fn: Target) -> Target:
        return skip_when(lambda: None if torch._C.has_lapack else "PyTorch compiled without Lapack", fn)


class SupportedDevices:
    """Skip a test, or a class, unless the chip is one of those listed, such as "Ascend910B" or "Ascend910_93"."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, fn: Target) -> Target:
        return skip_when(self._reason, fn)

    def _reason(self) -> str | None:
        name = backend().info.name
        lengths = {"Ascend910_": 12, "Ascend950": 9, "Ascend": 10, "": len(name)}
        key = name[: next(length for stem, length in lengths.items() if name.startswith(stem))]
        if key in self.supported_devices:
            return None
        return f"Only run on {self.supported_devices!r}, current device is {key}."


class SkipIfNotGteCANNVersion:
    """Skip a test, or a class, if CANN or one of its modules is older than `base_version`."""

    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version = base_version
        self.module = module

    def __call__(self, fn: Target) -> Target:
        return skip_when(self._reason, fn)

    def _reason(self) -> str | None:
        device = backend()
        if not isinstance(device, AscendBackend):
            return f"Only run on CANN {self.base_version} or greater, and {device.device} has no CANN."
        if device.has_cann(self.base_version, self.module):
            return None
        return (
            f"Only run on {self.base_version} or greater, current cann version is {device.cann_version(self.module)}."
        )
