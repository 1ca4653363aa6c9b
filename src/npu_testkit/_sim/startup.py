"""Bringing the simulated device up. It cannot be taken down again within a process."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType

import torch
from torch.utils import backend_registration

from npu_testkit._base import chips, settings
from npu_testkit._base.errors import DeviceError

_OLDEST_TORCH = "2.10"


@functools.cache
def start() -> dict[str, ModuleType]:
    """Start the device, once. Return the simulated torch_npu's modules by name; sys.modules does not get them."""
    if torch.__version__ < f"{_OLDEST_TORCH}.0.dev0":
        raise DeviceError(
            f"The simulated npu needs torch {_OLDEST_TORCH} or newer, and this is {torch.__version__}. Upgrade torch, "
            f"or choose another device with {settings.DEVICE_VARIABLE}. Comparing values needs no device."
        )
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone" and hasattr(torch, owner):
        raise DeviceError(
            f"The simulator needs torch's one slot for an outside device, and {owner!r} has taken it. If that is the "
            "real torch_npu, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 before Python starts, and do not import it."
        )
    chips.simulated_chip()  # a misspelt chip fails here, while nothing has changed yet
    _load("patches.backward").prepare_engine()
    backend_registration.rename_privateuse1_backend("npu")
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(_load("patches.backward").DeviceGuard())
    modules: dict[str, ModuleType] = _load("namespaces").build()
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch._register_device_module("npu", modules["torch_npu.npu"])
    for name, module in modules.items():
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch")] = module
    _load("dispatch").install(_load("operators.aten").BODIES)
    patches = "storages serialization printing autocast accelerator modules".split()
    for part in (*(f"patches.{name}" for name in patches), "format_api", "stand_ins"):
        _load(part).install()
    torch.Generator = _load("rules.randomness").Generator  # type: ignore[misc]
    return modules


def _load(part: str) -> ModuleType:
    # Most parts name the device or private torch APIs as they load, so they wait until here.
    return importlib.import_module(f"npu_testkit._sim.{part}")
