"""The program that is running, and errors that say where it is."""

from __future__ import annotations

import linecache
import sys
from dataclasses import dataclass
from types import FrameType

from npu_testkit._sim.triton.switches import KernelFaultError

RUNTIME_NAME = "_npu_testkit_runtime"
"""A free variable of every rewritten kernel, by which its frames are known."""


@dataclass
class Program:
    kernel: str = ""  # empty outside a launch
    grid: tuple[int, ...] = ()
    id: tuple[int, ...] = ()
    sub_core: int = 0


current = Program()


def fault(problem: str) -> KernelFaultError:
    return KernelFaultError(f"Triton kernel {current.kernel}, program id {current.id}: {problem}{kernel_lines()}")


def not_modelled(what: str) -> NotImplementedError:
    return NotImplementedError(f"The simulator does not model {what}. It needs Ascend hardware.{kernel_lines()}")


def kernel_lines() -> str:
    """Return the line that runs in the kernel, and in each of the user's functions that it has called."""
    lines = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if RUNTIME_NAME in code.co_freevars and code.co_name != "<lambda>" and not module.startswith("triton."):
            text = linecache.getline(code.co_filename, frame.f_lineno).strip()
            lines.append(f"\n  {code.co_filename}:{frame.f_lineno}: {text}")
        frame = frame.f_back
    return "".join(reversed(lines))
