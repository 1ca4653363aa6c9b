"""The file and line of the user's own code in a stack."""

from __future__ import annotations

import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

_PACKAGES = (str(Path(__file__).parents[2]) + os.sep, str(Path(torch.__file__).parent) + os.sep)
_STANDARD = sysconfig.get_path("stdlib")


def _is_the_users(file: str) -> bool:
    is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
    return not (is_standard or file.startswith(_PACKAGES) or f"{os.sep}triton{os.sep}runtime{os.sep}" in file)


def first_of_the_user(frames: Iterable[tuple[str, int]]) -> str:
    """Return the first such place among frames that go outwards, as far as the check that made the call."""
    for file, line in frames:
        if file.endswith(f"_execution{os.sep}running.py"):
            break
        if _is_the_users(file):
            return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"  # noqa: PTH109
    return ""


def of_error(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return first_of_the_user(reversed(frames))


def is_from_a_stand_in(error: BaseException) -> bool:
    """Tell whether the simulator's version of one of torch_npu's operators raised it."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("npu_testkit._sim.operators.") for module in modules)
