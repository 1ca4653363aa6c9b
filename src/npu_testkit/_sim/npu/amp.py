"""Mixed precision."""

from __future__ import annotations

import functools
from typing import Any

import torch

from npu_testkit._sim import state
from npu_testkit._sim.npu import utils

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")


class autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """Unlike torch's, an overflow skips the steps of all optimizers until the next `update`.

    With `dynamic=False` the scale stays fixed and no step is skipped.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        self._has_overflow = False

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        found = super()._unscale_grads_(*args, **kwargs)
        # A saturating chip leaves no infinity in the gradients, only its overflow flag.
        saturated = not utils.is_support_inf_nan() and utils.npu_check_overflow(0.0)
        self._has_overflow = self._dynamic and (self._has_overflow or saturated or any(found.values()))
        for flag in found.values():
            flag.fill_(float(self._has_overflow))
        return found

    def _maybe_opt_step(self, *args: Any, **kwargs: Any) -> float | None:
        return None if self._has_overflow else super()._maybe_opt_step(*args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        super().update(self.get_scale() if new_scale is None and not self._dynamic else new_scale)
        self._has_overflow = False


def amp_definitely_not_available() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, *([torch.bfloat16] if state.chip.family.bf16 else []), torch.float32]


AUTOCAST_STATE = {
    "get_amp_supported_dtype": get_amp_supported_dtype,
    **{
        name: functools.partial(getattr(torch, name), "npu")
        for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")
    },
}
"""What torch.npu itself offers of autocast."""
