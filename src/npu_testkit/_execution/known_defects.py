"""Naming the vendor's known defects that a failing call runs into."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from npu_testkit._base import chips
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.interception import Interceptor, Proceed, family
from npu_testkit._execution.running import watch
from npu_testkit._sim.limits import defects


def of_operator(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    chip = chips.identify(backend().info.name)
    call = dict(zip((each.name for each in operator._schema.arguments), args, strict=False), **kwargs)
    return defects.fitting(family(operator), call, chip.family.label) if chip and backend().info.is_torch_npu else []


def of_case(case: Case) -> list[str]:
    """Run the device's forward pass once more."""
    found: list[str] = []

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        found.extend(of_operator(operator, args, kwargs))
        return proceed(*args, **kwargs)

    if backend().info.is_torch_npu:
        watch(case, Interceptor(note), on_device=True)
    return list(dict.fromkeys(found))
