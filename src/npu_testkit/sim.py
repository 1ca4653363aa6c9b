"""Extending the simulated device, and checking Triton launches on it without running them."""

import contextlib as _contextlib
from collections.abc import Iterator as _Iterator

from npu_testkit._device.loading import import_torch as _import_torch

_import_torch()

from npu_testkit._sim.stand_ins import stand_in  # noqa: E402

__all__ = ["dry_run", "stand_in"]


@_contextlib.contextmanager
def dry_run() -> _Iterator[None]:
    """Check each Triton launch in a `with` block for the chip, at any size, and compute nothing.

    Tensors that the block makes on the device have no values and take no memory. A launch is held to the limit of the
    grid, to 32-bit offsets and, if Huawei's compiler is installed, to on-chip memory.

    Raises:
        DeviceError: The device under test is not the simulator.
        RuntimeError: A launch breaks a limit, or a value of such a tensor is read.
    """
    from npu_testkit._base.errors import DeviceError
    from npu_testkit._device.selection import backend
    from npu_testkit._sim import unfilled
    from npu_testkit._sim.triton import hook

    if (info := backend().info).kind != "simulated":
        raise DeviceError(
            f"dry_run needs the simulator, but the device is {info.describe()}. Set NPU_TESTKIT_DEVICE=sim."
        )
    hook.install()
    with unfilled.running("all"):
        yield
