"""A 0-dim CPU tensor where a call takes a scalar, as torch's own operators allow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Call, Case
from npu_testkit._execution.interception import Interceptor, Proceed
from npu_testkit._execution.running import watch
from npu_testkit._probes.roles import parameters_of
from npu_testkit._probes.variant import Subject, Variant

_SETTINGS = ("eps", "epsilon")


def _with_tensor(call: Call, key: str | int, tensor: torch.Tensor) -> Call:
    return dataclasses.replace(
        call,
        args=tuple(tensor if key == position else value for position, value in enumerate(call.args)),
        kwargs={name: tensor if key == name else value for name, value in call.kwargs.items()},
        tensors={**call.tensors, f"argument {key}": tensor},
    )


def _operands(case: Case) -> set[int]:
    """Return the ints with which the reference computes, as against its axes and sizes."""
    found: set[int] = set()

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.pointwise in operator.tags:
            found.update(value for value in (*args, *kwargs.values()) if type(value) is int)
        return proceed(*args, **kwargs)

    watch(case, Interceptor(note), on_device=False)
    return found


def _numbers(subject: Subject, case: Case) -> dict[str | int, float]:
    """Return the arguments that are scalars, but for those that the function declares as plain numbers."""
    call = case.subject
    declared = {
        place
        for name, (parameter, place) in parameters_of(call).items()
        if name in _SETTINGS or parameter is None or parameter.annotation in (int, float, "int", "float")
    }
    given: dict[str | int, Any] = dict((*enumerate(call.args), *call.kwargs.items()))
    numbers = {key: value for key, value in given.items() if type(value) in (int, float) and value not in case.numbers}
    numbers = {key: x for key, x in numbers.items() if key not in declared and f"argument {key}" not in subject.roles}
    operands = _operands(case) if int in map(type, numbers.values()) and not case.is_recorded else set()
    return {key: value for key, value in numbers.items() if type(value) is float or value in operands}


def variants(subject: Subject, case: Case) -> Iterator[Variant]:
    if case.is_test or not any(case.inputs[name].dim() for name in subject.placeable):
        return
    changed = {}
    for name in subject.arguments:
        if not case.inputs[name].dim() and name not in subject.reference.changed:
            changed[name] = case.with_values({name: on_host(case.inputs[name])})
    for key, number in _numbers(subject, case).items():
        tensor = torch.tensor(number, device="cpu")
        calls = {side: _with_tensor(getattr(case, side), key, tensor) for side in ("subject", "reference")}
        changed[f"argument {key}"] = case.with_values({}, **calls)
    for name, each in changed.items():
        call = dataclasses.replace(each.subject, resident=each.subject.resident | {name})
        yield Variant("scalars", f"{name} as a 0-dim CPU tensor", each.with_values({}, subject=call), exotic=True)
