"""Operator schemas, which let torch check and convert a stand-in's arguments as it does the original's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

FILE = Path(__file__).with_name("schemas.txt")
"""torch_npu's own schemas of the built-in stand-ins, one on each line. checks/card_tables.py writes it."""


@functools.cache
def _originals() -> dict[str, tuple[str, dict[str, str]]]:
    found: dict[str, tuple[str, dict[str, str]]] = {}
    for line in FILE.read_text(encoding="utf-8").splitlines():
        head, bracket, rest = line.partition("(")
        namespace, _, qualified = head.partition("::")
        name, _, overload = qualified.partition(".")
        found.setdefault(name, (namespace, {}))[1][overload] = bracket + rest
    return found


def namespace_of(name: str) -> str:
    """Return where in `torch.ops` an operator is: "atb" for those of Ascend's Transformer Boost, otherwise "npu"."""
    return _originals()[name][0] if name in _originals() else "npu"


def of_original(name: str) -> dict[str, str]:
    """Return the schema of each overload, without the name."""
    return _originals()[name][1]


def checked(name: str, schema: str) -> str:
    """Return a user's schema without the operator's name, which it may begin with."""
    head, bracket, rest = schema.strip().partition("(")
    if head.strip().removeprefix("npu::") not in ("", name):
        raise ValueError(f"the schema {schema!r} must begin with '(' or with '{name}('")
    try:
        torch._C.parse_schema(f"{name}{bracket}{rest}")
    except (RuntimeError, IndexError, ValueError) as error:
        raise ValueError(f"the schema {schema!r} is malformed: {error}") from None
    return bracket + rest


def with_defaults(function: Callable[..., Any], arguments: Sequence[torch.Argument]) -> Callable[..., Any]:
    """Return a kernel that passes every argument. torch leaves out those that equal the schema's default."""
    positional = [argument.default_value for argument in arguments if not argument.kwarg_only]
    keywords = {argument.name: argument.default_value for argument in arguments if argument.kwarg_only}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*args, *positional[len(args) :], **keywords | kwargs)

    return kernel
