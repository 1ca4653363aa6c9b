"""Our functions, by the name that Triton gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""A kernel that calls a function of Triton's with one of these names gets ours, however it imported the name."""


def provides(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register
