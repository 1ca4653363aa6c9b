"""The tensors in an operator's arguments or results. torch's pytree would cost more than a small operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HALVES = frozenset({torch.float16, torch.bfloat16})


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply a function to each tensor in a value, which may lie in lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        mapped = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(mapped, value, strict=True)):
            return value  # it may be of a special type, such as torch.Size
        return mapped if isinstance(value, list) else tuple(mapped)
    return value


def tensors_in(*values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found
