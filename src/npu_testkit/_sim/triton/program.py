"""The program that is running, and errors that say where it is."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType

from npu_testkit._sim.triton import switches

RUNTIME_NAME = "_npu_testkit_runtime"
"""A free variable of every rewritten kernel, by which its frames are known."""


@dataclass
class Program:
    kernel: str = ""  # empty outside a launch
    grid: tuple[int, ...] = ()
    id: tuple[int, ...] = ()
    sub_core: int = 0
    is_dry: bool = False  # it only works out offsets
    rounds: int = 0  # of `while` loops, in such a run


current = Program()


Line = tuple[CodeType, int]


def fault(problem: str) -> Exception:
    text = f"Triton kernel {current.kernel}, program id {current.id}: {problem}{kernel_lines()}"
    return switches.noted(switches.KernelFaultError(text))


def not_modelled(what: str) -> NotImplementedError:
    return NotImplementedError(f"The simulator does not model {what}. It needs Ascend hardware.{kernel_lines()}")


def _lines() -> Iterator[Line]:
    """Yield the line that runs in each of the user's kernel functions, the innermost first."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        is_kernel = RUNTIME_NAME in code.co_freevars and code.co_name != "<lambda>"
        if is_kernel and not frame.f_globals.get("__name__", "").startswith("triton."):
            yield code, frame.f_lineno
        frame = frame.f_back


def line() -> Line:
    return next(_lines(), None) or (line.__code__, 0)


def quoted(at: Line) -> str:
    file, number = at[0].co_filename, at[1]
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def kernel_lines() -> str:
    return "".join(f"\n  {quoted(at)}" for at in reversed(list(_lines())))
