"""Skipping tests that the device under test cannot run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

from npu_testkit._base import chips
from npu_testkit._device.selection import backend
from npu_testkit._testing.wrapping import Target, skip_when


@overload
def requires_npu(count: Target, /) -> Target: ...
@overload
def requires_npu(
    count: int = 1, chip: str | Iterable[str] | None = None, hardware: bool = False
) -> Callable[[Target], Target]: ...
def requires_npu(count: Any = 1, chip: str | Iterable[str] | None = None, hardware: bool = False) -> Any:
    """Skip a test, or a class of tests, unless the device under test is an Ascend NPU that meets the conditions.

    The device is asked when the test runs. One that cannot be started is an error, never a skip.

    Args:
        count: How many cards must be visible. The simulator has one, unless `NPU_TESTKIT_DEVICE_COUNT` gives it more.
        chip: A family ("910B", "A2"), one model ("Ascend910B3"), or a list of which any will do.
        hardware: Skip on the simulator too.

    Raises:
        ValueError: The chip is unknown, or the count is below 1.
    """
    if callable(count) or isinstance(count, staticmethod | classmethod):
        return requires_npu(1, chip, hardware)(count)
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"count must be an int, not {type(count).__name__} {count!r}; name a chip with chip=")
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    if not isinstance(hardware, bool):
        raise TypeError(f"hardware must be True or False, not {hardware!r}")
    names = _chip_names(chip)
    wanted = tuple(model for name in names for model in chips.parse(name, "chip"))

    def reason() -> str | None:
        device = backend()
        info = device.info
        if info.kind == "other":
            return f"needs an Ascend NPU, and the device under test is {info.device}"
        if hardware and info.kind != "hardware":
            return "needs real Ascend hardware, and no card is used here"
        simulated = "simulated " if info.kind == "simulated" else ""
        if wanted and not chips.matches(info.name, wanted):
            return f"needs the chip {' or '.join(names)}, and this {simulated}device is {info.name}"
        if (visible := device.device_count()) < count:
            return f"needs {count} NPUs, and sees {visible} {simulated}".rstrip()
        return None

    return lambda test: skip_when(reason, test)


def _chip_names(chip: object) -> list[str]:
    if chip is None:
        return []
    names: list[Any] = list(chip) if isinstance(chip, Iterable) and not isinstance(chip, str) else [chip]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"chip must be a name such as '910B', or a list of names, not {chip!r}")
    if not names:
        raise ValueError("chip is empty, so the test could never run; use None for any chip")
    return names
