"""Extending the simulated device."""

from npu_testkit._device.loading import import_torch as _import_torch

_import_torch()

from npu_testkit._sim.stand_ins import stand_in  # noqa: E402

__all__ = ["stand_in"]
