"""A torch.Generator, torch.Stream and torch.Event that also know "npu": torch's own cannot ask a Python backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._sim.npu import streams
from npu_testkit._sim.rules.randomness import DeviceGenerator

_STREAM_NUMBERS = "stream_id", "device_index", "device_type"


def _also_for_the_device(original: Any, default: str, make: Callable[..., Any]) -> type:
    """Return a class that passes for the original, and that calls `make` if its first argument is the device."""

    class Kind(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is replacement else type.__instancecheck__(cls, instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is replacement else type.__subclasscheck__(cls, other)

    def new(cls: type, *args: Any, **options: Any) -> Any:
        is_by_numbers = len(args) == len(_STREAM_NUMBERS) or _STREAM_NUMBERS[0] in options
        device = args[0] if args else options.get("device")
        if not is_by_numbers and (device := torch.device(default if device is None else device)).type == "npu":
            return make(device, *args[1:], **{name: value for name, value in options.items() if name != "device"})
        return original(*args, **options) if cls is replacement else original.__new__(cls, *args, **options)

    replacement: type = Kind(original.__name__, (original,), {"__new__": new, "__module__": "torch"})
    return replacement


def install() -> None:
    vars(torch).update(
        Generator=_also_for_the_device(torch.Generator, "cpu", DeviceGenerator),
        Stream=_also_for_the_device(torch.Stream, "npu", streams.Stream),
        Event=_also_for_the_device(torch.Event, "npu", lambda device, **options: streams.Event(**options)),
    )
