"""The line of the user's code that an operator comes from, in the forward pass and in the backward pass."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from npu_testkit._base import user_code

_native: Any = torch._C


class Line(NamedTuple):
    file: str
    number: int


class Origin(NamedTuple):
    """Where an operator comes from. `node` names the autograd node that ran it; None in the forward pass."""

    line: Line | None
    node: str | None

    @property
    def phase(self) -> Literal["forward", "backward"]:
        return "forward" if self.node is None else "backward"

    @property
    def location(self) -> str | None:
        return self.line and f"{self.line.file}:{self.line.number}"

    @property
    def text(self) -> str:
        code = linecache.getline(*self.line).strip() if self.line else ""
        return f"{code}  (in {self.node})".strip() if self.node else code


class Origins:
    """Remembers the line that made each autograd node, since the node runs with none of that code on the stack."""

    def __init__(self) -> None:
        self._lines: dict[int, Line | None] = {}

    @contextlib.contextmanager
    def of_operator(self) -> Iterator[Origin]:
        """Yield the origin of the operator that is being dispatched, and that runs inside the block."""
        line, node = _calling_line(), _native._current_autograd_node()
        if node is not None:
            yield Origin(line or self._lines.get(node._sequence_nr()), node.name())
            return
        first = _native._autograd._get_sequence_nr() - 1  # autograd has just numbered its node, if it has one
        yield Origin(line, None)
        for number in range(first, _native._autograd._get_sequence_nr()) if line else ():
            self._lines.setdefault(number, line)


def _calling_line() -> Line | None:
    """Return the innermost line that is the user's. If a check called a module of torch's own, return that one's."""
    stock = None
    for frame in user_code.stack():
        code, module = frame.f_code, user_code.module_of(frame)
        if user_code.is_users_frame(frame):
            return Line(code.co_filename, frame.f_lineno)
        if module.startswith("torch.") and code.co_name == "forward":
            stock = stock or Line(code.co_filename, frame.f_lineno)
        if code.co_name == "_engine_run_backward" or module == "npu_testkit._checks.layers.walker":
            break
    return stock
