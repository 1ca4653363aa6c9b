"""Importing torch and torch_npu safely.

torch imports an installed torch_npu by itself. Without Ascend's runtime that fails, and torch cannot be imported again
in the process. So the library imports torch with that step off, and takes it separately.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import os
import sys
from types import ModuleType

from npu_testkit._base import settings
from npu_testkit._base.errors import DeviceError

AUTOLOAD_VARIABLE = "TORCH_DEVICE_BACKEND_AUTOLOAD"
FAILED_IMPORT_ADVICE = (
    "`import torch` failed and cannot be repeated in this process. It loads the installed torch_npu, which needs "
    "Ascend's CANN runtime (source its set_env.sh) and a CPU build of torch. Without a card, uninstall it, or set "
    f"{settings.DEVICE_VARIABLE}=sim and import npu_testkit before torch, or set {AUTOLOAD_VARIABLE}=0."
)

worker_slot = 0
"""This process's place among the test workers on its machine. Unless a card is named, it picks the card."""


def torch_npu_is_installed() -> bool:
    # Not find_spec, which would also see the torch_npu that compat.install() serves, and a bare folder of that name.
    spec = importlib.machinery.PathFinder.find_spec("torch_npu")
    if spec is not None and spec.origin is not None:
        return True
    finders = (finder for finder in sys.meta_path if not type(finder).__module__.startswith("npu_testkit."))
    specs = (finder.find_spec("torch_npu", None) for finder in finders if hasattr(finder, "find_spec"))
    return any(spec is not None and spec.origin is not None for spec in specs)


def wants_ascend_hardware() -> bool:
    choice = settings.device_choice()
    return choice.startswith("npu") or (choice == "auto" and torch_npu_is_installed())


def keep_torch_npu_out_of_simulated_runs() -> None:
    """Stop a later `import torch` from loading torch_npu, if the simulator was asked for by name."""
    if settings.read(settings.DEVICE_VARIABLE) == "sim" and "torch" not in sys.modules and torch_npu_is_installed():
        os.environ[AUTOLOAD_VARIABLE] = "0"


@functools.cache
def torch_npu_import_error() -> Exception | None:
    """Import the real torch_npu, once; return what went wrong."""
    try:
        importlib.import_module("torch_npu")
    except Exception as error:
        return error
    return None


def import_torch() -> None:
    """Import torch, even beside a broken torch_npu. A working one is loaded too, as torch would have done."""
    if "torch" in sys.modules:
        return
    if not torch_npu_is_installed():
        importlib.import_module("torch")
        return
    if "torch._C" in sys.modules:
        raise DeviceError(FAILED_IMPORT_ADVICE)
    before = os.environ.get(AUTOLOAD_VARIABLE)
    os.environ[AUTOLOAD_VARIABLE] = "0"
    importlib.import_module("torch")
    # The variable stays off unless torch_npu works, so that child processes can import torch too.
    if before in (None, "1") and wants_ascend_hardware() and torch_npu_import_error() is None:
        del os.environ[AUTOLOAD_VARIABLE]


def load(module: str) -> ModuleType:
    """Import one of this library's modules that needs torch, for code that must not load torch until then."""
    import_torch()
    return importlib.import_module(f"npu_testkit.{module}")
