"""`torch_npu.optim`: each fused optimizer's update and restrictions, computed one parameter at a time."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT

from npu_testkit._base import allowing
from npu_testkit._base.errors import PortabilityWarning, UnsupportedError

__all__ = [
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamP",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedOptimizerBase",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
]

Group = dict[str, Any]


class NpuFusedOptimizerBase(optim.Optimizer):
    """On a card the first step joins all gradients in one buffer, so they must stay the same tensors."""

    is_fused_optimizer = True

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        super().__init__(params, *args, **kwargs)
        self._joined: list[weakref.ref[Tensor]] = []
        self.register_step_pre_hook(lambda optimizer, *_: optimizer._check_gradients())

    def _trained(self, *groups: Group) -> list[Any]:
        return [each for group in groups or self.param_groups for each in group["params"] if each.grad is not None]

    def _check_gradients(self) -> None:
        trained = self._trained()
        for each in trained:
            if each.dtype not in (torch.float32, torch.float16):
                raise TypeError(
                    f"Fused optimizer's parameters must be either float32 or float16, but received {each.dtype}"
                )
            if each.device.type != "npu":
                raise RuntimeError(f"Tensors to combine must be on NPU, got {each.device.type}.")
        self._joined = self._joined or [weakref.ref(each.grad) for each in trained]
        if [id(joined()) for joined in self._joined] != [id(each.grad) for each in trained]:
            text = (
                f"The gradients are not the tensors that {type(self).__name__} saw in its first step. On a card it "
                "would go on reading those. Clear gradients with the optimizer's zero_grad(), never by setting None."
            )
            allowing.raise_or_warn("refusals", text, UnsupportedError, PortabilityWarning)

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the norm of all gradients together, and return what it was."""
        trained = self._trained()
        total = torch.nn.utils.get_total_norm([each.grad.float() for each in trained], norm_type)
        torch.nn.utils.clip_grads_with_norm_(trained, max_norm, total)
        return total


class NpuFusedSGD(NpuFusedOptimizerBase, optim.SGD):
    pass


class NpuFusedAdadelta(NpuFusedOptimizerBase, optim.Adadelta):
    pass


class NpuFusedAdam(NpuFusedOptimizerBase, optim.Adam):
    pass


class NpuFusedAdamW(NpuFusedOptimizerBase, optim.AdamW):
    pass


class NpuFusedRMSprop(NpuFusedOptimizerBase, optim.RMSprop):
    pass


class _OwnUpdate(NpuFusedOptimizerBase):
    """An optimizer that torch does not have."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name in ("lr", "eps", "e", "weight_decay", "momentum", "alpha"):
            if defaults.get(name, 0) < 0:
                raise ValueError(f"Invalid {name}: {defaults[name]}; it must not be negative")
        for beta in defaults.get("betas") or (defaults.get("b1", 0), defaults.get("b2", 0)):
            if not 0 <= beta < 1:
                raise ValueError(f"Invalid beta parameter: {beta}; it must be at least 0 and below 1")
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._prepare()
        for group in self.param_groups:
            for parameter in self._trained(group):
                self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1
                self._update(parameter, parameter.grad, group)
        return loss

    def _prepare(self) -> None:
        """Do what needs all gradients."""

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        raise NotImplementedError

    def _slot(self, parameter: Tensor, name: str, start: float = 0) -> Tensor:
        slots: dict[str, Tensor] = self.state[parameter]
        if name not in slots:
            slots[name] = torch.full_like(parameter, start)
        return slots[name]

    def _moments(self, parameter: Tensor, gradient: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
        """Update Adam's averages, and return the first and the root of the second."""
        first = self._slot(parameter, "exp_avg").lerp_(gradient, 1 - beta1)
        return first, self._slot(parameter, "exp_avg_sq").lerp_(gradient.square(), 1 - beta2).sqrt()


class NpuFusedLamb(_OwnUpdate):
    """LAMB without bias correction; a weight's norm counts as 10 at most."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        self.adam, self.use_global_grad_norm, self._divisor = adam, use_global_grad_norm, 1.0

    def _prepare(self) -> None:
        if self.use_global_grad_norm:
            self._divisor = max(1.0, float(torch.nn.utils.get_total_norm([each.grad for each in self._trained()])))

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        first, root = self._moments(parameter, gradient / self._divisor, *group["betas"])
        change = first / (root + group["eps"]) + group["weight_decay"] * parameter
        weight_norm, change_norm = min(float(parameter.norm()), 10), float(change.norm())
        trust = weight_norm / change_norm if weight_norm and change_norm and not self.adam else 1
        parameter.sub_(change, alpha=group["lr"] * trust)


_AFTER_WARMUP: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda progress, warmup: 1,
    "warmup_cosine": lambda progress, warmup: (1 + math.cos(math.pi * progress)) / 2,
    "warmup_linear": lambda progress, warmup: max((1 - progress) / (1 - warmup), 0),
    "warmup_poly": lambda progress, warmup: math.sqrt(1 - progress),
}


class NpuFusedBertAdam(_OwnUpdate):
    """BERT's Adam: no bias correction, decoupled weight decay, and a schedule of its own."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        if schedule not in _AFTER_WARMUP:
            raise ValueError(f"Invalid schedule parameter: {schedule}; valid values are {', '.join(_AFTER_WARMUP)}")
        if warmup != -1 and not 0 <= warmup < 1:
            raise ValueError(f"Invalid warmup: {warmup}; give a share below 1, or -1")
        timing = {"warmup": warmup, "t_total": t_total, "schedule": schedule}
        super().__init__(
            params, lr=lr, b1=b1, b2=b2, e=e, weight_decay=weight_decay, max_grad_norm=max_grad_norm, **timing
        )

    def _prepare(self) -> None:
        if (limit := self.defaults["max_grad_norm"]) > 0:
            for group in self.param_groups:
                for dtype in (torch.float32, torch.float16):  # a card keeps one buffer for each, and clips it whole
                    torch.nn.utils.clip_grad_norm_([p for p in self._trained(group) if p.dtype == dtype], limit)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        first, root = self._moments(parameter, gradient, group["b1"], group["b2"])
        rate, warmup = group["lr"], group["warmup"]
        if group["t_total"] != -1:
            progress = (self.state[parameter]["step"] - 1) / group["t_total"]
            rate *= progress / warmup if progress < warmup else _AFTER_WARMUP[group["schedule"]](progress, warmup)
        parameter.sub_(first / (root + group["e"]) + group["weight_decay"] * parameter, alpha=rate)


class NpuFusedAdamP(_OwnUpdate):
    """AdamP (Heo et al., 2021): a weight whose scale does not matter gets no change along itself."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        projection = {"delta": delta, "wd_ratio": wd_ratio}
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, nesterov=nesterov, **projection
        )

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        (beta1, beta2), eps, step = group["betas"], group["eps"], self.state[parameter]["step"]
        first, root = self._moments(parameter, gradient, beta1, beta2)
        ahead = first.lerp(gradient, 1 - beta1) if group["nesterov"] else first
        change, decay = ahead / (root / math.sqrt(1 - beta2**step) + eps), group["weight_decay"]
        for rows in (len(parameter), 1) if parameter.dim() > 1 else ():  # by channel, then as a whole
            weights, gradients = (each.reshape(rows, -1) for each in (parameter, gradient))
            weights, gradients = (each / (each.norm(dim=1, keepdim=True) + eps) for each in (weights, gradients))
            if (weights * gradients).sum(1).abs().max() < group["delta"] / math.sqrt(weights.shape[1]):
                along = (weights * change.reshape(rows, -1)).sum(1, keepdim=True)
                change, decay = change - (weights * along).view(change.shape), decay * group["wd_ratio"]
                break
        parameter.mul_(1 - group["lr"] * decay).sub_(change, alpha=group["lr"] / (1 - beta1**step))


class NpuFusedRMSpropTF(_OwnUpdate):
    """TensorFlow's RMSprop: the average starts at 1, and eps goes inside the root."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        forms = {"centered": centered, "decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        super().__init__(params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, **forms)

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        if group["decoupled_decay"]:
            parameter.mul_(1 - group["weight_decay"])
        else:
            gradient = gradient + group["weight_decay"] * parameter
        variance = self._slot(parameter, "square_avg", 1).lerp_(gradient.square(), 1 - group["alpha"])
        if group["centered"]:
            variance = variance - self._slot(parameter, "grad_avg").lerp_(gradient, 1 - group["alpha"]).square()
        before, after = (group["lr"], 1) if group["lr_in_momentum"] else (1, group["lr"])
        change = before * gradient / (variance + group["eps"]).sqrt()
        if group["momentum"] > 0:
            change = self._slot(parameter, "momentum_buffer").mul_(group["momentum"]).add_(change)
        parameter.sub_(change, alpha=after)
