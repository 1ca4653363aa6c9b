"""Giving child processes the same torch_npu, through the environment that they inherit.

A folder with a `sitecustomize.py` goes first on PYTHONPATH. That file acts only in the parent's own Python environment.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from npu_testkit._base import current_run
from npu_testkit._device import loading

PREFIX_VARIABLE = "NPU_TESTKIT_COMPAT_PREFIX"

_STARTUP_FOLDER = str(Path(__file__).with_name("child_startup"))


def pass_on() -> None:
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != _STARTUP_FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP_FOLDER, *(others if any(others) else ())])
    os.environ[PREFIX_VARIABLE] = sys.prefix


def install_in_child() -> None:
    current_run.announce_device = False  # the parent has said it
    loading.load("_compat.importer").install()
