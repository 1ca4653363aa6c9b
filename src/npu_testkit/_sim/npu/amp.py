"""Mixed precision."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import deprecated

from npu_testkit._sim.npu import cards, tensor_types, utils
from npu_testkit._sim.state import switches

__all__ = [
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "is_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
]

Function = Callable[..., Any]


@deprecated('Use torch.amp.custom_fwd(..., device_type="npu").', category=FutureWarning)
def custom_fwd(fwd: Function | None = None, *, cast_inputs: torch.dtype | None = None) -> Any:
    return torch.amp.custom_fwd(fwd, device_type="npu", cast_inputs=cast_inputs)


@deprecated('Use torch.amp.custom_bwd(..., device_type="npu").', category=FutureWarning)
def custom_bwd(bwd: Function) -> Any:
    return torch.amp.custom_bwd(bwd, device_type="npu")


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
        if enabled and not backoff_factor < 1 < growth_factor:
            raise ValueError("growth_factor must be above 1, and backoff_factor below 1")
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic
        self._has_overflow = self._has_scaled = False
        self._is_distributed: bool | None = None

    @property
    def _reads_the_flag(self) -> bool:
        """A saturating chip leaves no infinity in the gradients, only its overflow flag."""
        return self._dynamic and not utils.is_support_inf_nan()

    @staticmethod
    def get_npu_overflow_flag() -> bool:
        return switches.overflowed

    @staticmethod
    def clear_npu_overflow_flag() -> None:
        switches.overflowed = False

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if self._is_distributed is None:
            self._is_distributed = dist.is_initialized()
        if self._reads_the_flag and not self._has_scaled:
            self.clear_npu_overflow_flag()  # so an overflow in the forward pass goes unnoticed
        self._has_scaled = True
        if isinstance(outputs, torch.Tensor):
            if outputs.device.type != "npu":
                raise ValueError(f"GradScaler scales tensors on the npu, not on {outputs.device}")
            return super().scale(outputs)
        if not isinstance(outputs, Iterable):
            raise TypeError(f"outputs must be a tensor or an iterable of tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        gradients = (each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
        if hasattr(optimizer, "is_fused_optimizer"):
            optimizer._join()
        elif not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in gradients):
            raise TypeError("Attempting to unscale FP16 gradients. Only those of an NpuFused optimizer can be.")
        found = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
        self._has_overflow |= self._dynamic and any(found.values())
        if self._reads_the_flag:
            self._has_overflow |= utils.npu_check_overflow(0.0)
            if self._is_distributed:  # no infinity reaches the other ranks with the gradients
                dist.all_reduce(count := torch.tensor([self._has_overflow], dtype=torch.float32, device="npu"))
                self._has_overflow = bool(count)
        return {found_inf.device: found_inf.fill_(self._has_overflow)}

    def _maybe_opt_step(self, *args: Any, **kwargs: Any) -> float | None:
        return None if self._has_overflow else super()._maybe_opt_step(*args, **kwargs)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> float | None:
        if self._enabled and getattr(optimizer, "_step_supports_amp_scaling", False):
            try:
                inspect.signature(optimizer.step).bind_partial(grad_scaler=self)
            except TypeError:
                raise TypeError(
                    f"torch.npu.amp.GradScaler passes grad_scaler= to {type(optimizer).__name__}.step, which does not "
                    'take it. Leave out fused=True, or use torch.amp.GradScaler("npu").'
                ) from None
        return super().step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        scale, _ = self._check_scale_growth_tracker("update")
        if not isinstance(new_scale, float | None):
            advice = "new_scale must be a float, or one fp32 number on the npu that needs no gradient"
            if not isinstance(new_scale, tensor_types.TYPES["FloatTensor"]):
                raise TypeError(advice)
            if new_scale.numel() != 1 or new_scale.requires_grad:
                raise ValueError(advice)
            new_scale = float(new_scale)
        # torch's update wants a verdict from an optimizer. This one needs none to have stepped.
        self._per_optimizer_states[0]["found_inf_per_device"] = {0: torch.full_like(scale, self._has_overflow)}
        super().update(self.get_scale() if new_scale is None and not self._dynamic else new_scale)
        self._has_overflow = self._has_scaled = False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict["dynamic"]  # the checkpoint of torch's own scaler lacks it


def amp_definitely_not_available() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, *([torch.bfloat16] if cards.is_bf16_supported() else []), torch.float32]


def is_autocast_enabled() -> bool:
    return torch.is_autocast_enabled("npu")


def set_autocast_enabled(enable: bool) -> None:
    torch.set_autocast_enabled("npu", enable)


def get_autocast_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("npu")


def set_autocast_dtype(dtype: torch.dtype) -> None:
    torch.set_autocast_dtype("npu", dtype)
