"""Bringing the simulated device up. It cannot be taken down again within a process."""

from __future__ import annotations

import functools
import sys
from types import ModuleType

import torch
from torch.utils import backend_registration

from npu_testkit._base import chips, settings, torch_private
from npu_testkit._base.errors import DeviceError
from npu_testkit._sim import environment, machine, usage
from npu_testkit._sim.limits import survey

_OLDEST_TORCH = "2.10"


@functools.cache
def start() -> dict[str, ModuleType]:
    """Start the device, once. Return the simulated torch_npu's modules by name; sys.modules does not get them."""
    if torch.__version__ < f"{_OLDEST_TORCH}.0.dev0":
        raise DeviceError(
            f"The simulated npu needs torch {_OLDEST_TORCH} or newer, and this is {torch.__version__}. Upgrade torch, "
            f"or choose another device with {settings.DEVICE_VARIABLE}. Comparing values needs no device."
        )
    torch_private.require()
    torch_private.require(simulator=True)
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone" and hasattr(torch, owner):
        raise DeviceError(
            f"The simulator needs torch's one slot for an outside device, and {owner!r} has taken it. If that is the "
            "real torch_npu, set TORCH_DEVICE_BACKEND_AUTOLOAD=0 before Python starts, and do not import it."
        )
    # A misspelt setting fails here, while nothing has changed yet.
    environment.read(chips.simulated_chip())
    survey.in_use()
    machine.count = machine.count_from_environment()
    usage.start()

    # The other parts use private APIs of a recent torch as they load, and most name the device, so they wait.
    from npu_testkit._sim.patches import backward
    from npu_testkit._sim.unsafe import device_guard

    backward.prepare_engine()
    backend_registration.rename_privateuse1_backend("npu")
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(device_guard.DeviceGuard())

    from npu_testkit._sim import dispatch, format_api, namespaces, stand_ins
    from npu_testkit._sim.operators import aten
    from npu_testkit._sim.patches import index

    modules = namespaces.build()
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch._register_device_module("npu", modules["torch_npu.npu"])
    for name, module in modules.items():
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu", "torch")] = module
    dispatch.install(aten.BODIES)
    for patch in index.PATCHES:
        patch.install()
    format_api.install()
    stand_ins.install()
    return modules
