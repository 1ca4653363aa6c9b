"""Keeping torch.compile out of the simulator's own Python, which stands for a device's native code."""

from __future__ import annotations

import functools
from types import CodeType
from typing import Any

import torch

_frames: Any = torch._C._dynamo.eval_frame


@functools.cache
def _skip(code: CodeType) -> None:
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))


def hide(kernel: Any) -> None:
    """After a graph break every Python frame is compiled. Exempt this function's, and all that it calls."""
    if code := getattr(kernel, "__code__", None):
        _skip(code)


def break_graph_at(function: Any) -> None:
    """Do what torch.compiler.disable does, without its import of the compiler, which takes seconds."""
    hide(function)
    function._torchdynamo_disable = True
