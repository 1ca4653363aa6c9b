"""The combinations behind `@cases`, with ids that are the same in every process."""

from __future__ import annotations

import contextlib
import enum
import inspect
import itertools
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npu_testkit._layout.ids import Format

_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Choice:
    """One value of one parameter."""

    label: str
    value: object
    marks: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Case:
    labels: tuple[str, ...]
    values: dict[str, object]
    marks: list[Any]


def combine(axes: Mapping[str, Sequence[Choice]]) -> list[Case]:
    return [
        Case(
            labels=tuple(choice.label for choice in choices),
            values={name: choice.value for name, choice in zip(axes, choices, strict=True)},
            marks=[mark for choice in choices for mark in choice.marks],
        )
        for choices in itertools.product(*axes.values())
    ]


def parse_axis(name: str, values: object) -> list[Choice]:
    """Label each value of a parameter. A mapping's keys are its labels."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"cases({name}=...) takes a list of values, not {values!r}; write {name}=[{values!r}]")
    if isinstance(values, set | frozenset):
        raise TypeError(f"cases({name}=...) takes a list, not a set, whose order differs from one process to another")
    if isinstance(values, Mapping):
        choices = [_choice(name, index, value, str(key)) for index, (key, value) in enumerate(values.items())]
    else:
        choices = [_choice(name, index, value, None) for index, value in enumerate(values)]
    if not choices:
        raise ValueError(f"cases({name}=...) has no values, so the test would never run")
    distinct: dict[str, Choice] = {}
    for choice in choices:
        labels = itertools.chain([choice.label], (f"{choice.label}_{number}" for number in itertools.count(2)))
        label = next(label for label in labels if label not in distinct)
        distinct[label] = Choice(label, choice.value, choice.marks)
    return list(distinct.values())


def _choice(name: str, index: int, value: Any, label: str | None) -> Choice:
    marks = ()
    if type(value).__name__ == "ParameterSet":  # pytest.param, recognised without importing pytest
        if len(value.values) != 1:
            raise ValueError(f"a pytest.param in cases({name}=...) must hold one value, not {len(value.values)}")
        value, marks, label = value.values[0], tuple(value.marks), label or value.id
    text = re.sub(r"\W+", "_", label or _describe(name, value) or "", flags=re.ASCII).strip("_")
    return Choice(text if text and (label or len(text) <= _LONGEST_LABEL) else f"{name}{index}", value, marks)


def _describe(name: str, value: Any) -> str | None:
    """Return readable text for a value, or None if only its position identifies it from run to run."""
    if "format" in name and isinstance(value, int) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return Format(value).name
    if isinstance(value, numbers.Real | None) and not isinstance(value, enum.Enum):
        return f"{name}_{_word(value)}"
    if isinstance(value, tuple | list):
        if all(isinstance(size, numbers.Integral) for size in value):
            return "x".join(_word(size) or "" for size in value) or "scalar"
        parts = [_describe(name, part) if isinstance(part, tuple | list) else _word(part) for part in value]
        return "_".join(filter(None, parts)) if all(parts) else None
    return _word(value)


def _word(value: object) -> str | None:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, numbers.Real | None):
        return re.sub(r"^-", "neg", str(value)).replace(".", "p").replace("+", "")
    if isinstance(value, str | torch.dtype | torch.device | torch.memory_format | torch.layout | np.dtype):
        return str(value).removeprefix("torch.")
    if inspect.isroutine(value) or inspect.isclass(value):
        name: str = getattr(value, "__name__", "<lambda>")
        return None if name == "<lambda>" else name
    return None
