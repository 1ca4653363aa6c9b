"""`torch_npu.optim`: each fused optimizer's update and restrictions, computed one parameter at a time."""

# ruff: noqa: C408  # dict(lr=lr) reads better than a literal that spells each name twice in quotes
from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, optim
from torch.optim.optimizer import ParamsT, required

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
_REQUIRED: Any = required


class NpuFusedOptimizerBase(optim.Optimizer):
    """On a card the first step joins all gradients in one buffer, so they must stay the same tensors."""

    _NOT_NEGATIVE: ClassVar[str] = ""  # each optimizer checks other options
    _joined: tuple[weakref.ref[Tensor], ...] = ()

    def __init__(self, params: ParamsT, default: dict[str, Any]) -> None:
        for name in self._NOT_NEGATIVE.split():
            if default[name] is not required and default[name] < 0:
                raise ValueError(f"Invalid {name}: {default[name]}; it must not be negative")
        super().__init__(params, default)
        self.is_fused_optimizer = True

    def _trained(self, *groups: Group) -> list[Any]:
        return [each for group in groups or self.param_groups for each in group["params"] if each.grad is not None]

    def _join(self) -> None:
        if self._joined:
            return
        trained = self._trained()
        for each in trained:
            if each.device.type != "npu":
                raise NotImplementedError(f"A fused optimizer's parameters must be on NPU, not on {each.device}")
            if each.dtype not in (torch.float32, torch.float16):
                raise TypeError(f"A fused optimizer's parameters must be float32 or float16, not {each.dtype}")
            if each.grad.is_sparse or not (each.is_contiguous() and each.grad.is_contiguous()):
                raise RuntimeError("A fused optimizer's parameters and gradients must be dense and contiguous")
        self._joined = tuple(weakref.ref(each.grad) for each in trained)

    def _check_gradients(self) -> None:
        self._join()
        if [id(joined()) for joined in self._joined] != [id(each.grad) for each in self._trained()]:
            text = (
                f"The gradients are not the tensors that {type(self).__name__} saw in its first step. On a card it "
                "would go on reading those. Clear gradients with the optimizer's zero_grad(), never by setting None."
            )
            allowing.raise_or_warn("refusals", text, UnsupportedError, PortabilityWarning)

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        self._join()
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the norm of all gradients together, and return what it was."""
        self._join()
        if not (trained := self._trained()):
            raise ValueError("clip_grad_norm_fused_ was called before any parameter had a gradient")
        total = torch.nn.utils.get_total_norm([each.grad.float() for each in trained], norm_type)
        torch.nn.utils.clip_grads_with_norm_(trained, max_norm, total)
        return total

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unlike torch's optimizers, most of these call the closure with gradients off."""
        with torch.set_grad_enabled(isinstance(self, NpuFusedLamb | NpuFusedAdamP)):
            loss = closure() if closure else None
        self._check_gradients()
        self._prepare()
        for group in self.param_groups:
            for parameter in self._trained(group):
                if not isinstance(self, NpuFusedSGD):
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

    def _variance(self, parameter: Tensor, gradient: Tensor, group: Group, start: float) -> Tensor:
        """Update RMSprop's averages."""
        squares = self._slot(parameter, "square_avg", start).lerp_(gradient.square(), 1 - group["alpha"])
        if not group["centered"]:
            return squares
        return squares - self._slot(parameter, "grad_avg").lerp_(gradient, 1 - group["alpha"]).square()

    def _with_momentum(self, parameter: Tensor, change: Tensor, group: Group) -> Tensor:
        momentum = group["momentum"]
        return self._slot(parameter, "momentum_buffer").mul_(momentum).add_(change) if momentum > 0 else change


def _check_betas(*betas: float) -> None:
    for beta in betas:
        if not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter: {beta}; it must be at least 0 and below 1")


def _decayed(parameter: Tensor, gradient: Tensor, group: Group) -> Tensor:
    return gradient.add(parameter, alpha=group["weight_decay"]) if group["weight_decay"] else gradient


class NpuFusedSGD(NpuFusedOptimizerBase):
    _NOT_NEGATIVE = "lr momentum weight_decay"

    def __init__(
        self,
        params: ParamsT,
        lr: float = _REQUIRED,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov needs a momentum, and no dampening")
        super().__init__(
            params, dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        )

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        change = _decayed(parameter, gradient, group)
        if momentum := group["momentum"]:
            share = 1 - group["dampening"] if "momentum_buffer" in self.state[parameter] else 1
            velocity = self._slot(parameter, "momentum_buffer").mul_(momentum).add_(change, alpha=share)
            change = change.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        parameter.sub_(change, alpha=group["lr"])


class NpuFusedAdadelta(NpuFusedOptimizerBase):
    _NOT_NEGATIVE = "lr rho eps weight_decay"

    def __init__(
        self, params: ParamsT, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0
    ) -> None:
        if rho > 1:
            raise ValueError(f"Invalid rho: {rho}; it must be from 0 to 1")
        super().__init__(params, dict(lr=lr, rho=rho, eps=eps, weight_decay=weight_decay))

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        gradient, eps, rate = _decayed(parameter, gradient, group), group["eps"], 1 - group["rho"]
        squares, changes = self._slot(parameter, "square_avg"), self._slot(parameter, "acc_delta")
        change = (changes + eps).sqrt() / (squares.lerp_(gradient.square(), rate) + eps).sqrt() * gradient
        changes.lerp_(change.square(), rate)
        parameter.sub_(change, alpha=group["lr"])


class _Adam(NpuFusedOptimizerBase):
    _NOT_NEGATIVE = "lr eps weight_decay"

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        (beta1, beta2), step = group["betas"], self.state[parameter]["step"]
        if isinstance(self, NpuFusedAdamW):
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            gradient = _decayed(parameter, gradient, group)
        first, root = self._moments(parameter, gradient, beta1, beta2)
        if group["amsgrad"]:
            largest = self._slot(parameter, "max_exp_avg_sq")
            root = largest.copy_(largest.maximum(self._slot(parameter, "exp_avg_sq"))).sqrt()
        divisor = root / math.sqrt(1 - beta2**step) + group["eps"]
        parameter.addcdiv_(first, divisor, value=-group["lr"] / (1 - beta1**step))


class NpuFusedAdam(_Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        _check_betas(*betas)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad))


class NpuFusedAdamW(_Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        _check_betas(*betas)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad))


class NpuFusedRMSprop(NpuFusedOptimizerBase):
    _NOT_NEGATIVE = "lr alpha eps weight_decay momentum"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        super().__init__(
            params, dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
        )

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        gradient = _decayed(parameter, gradient, group)
        change = gradient / (self._variance(parameter, gradient, group, 0).sqrt() + group["eps"])
        parameter.sub_(self._with_momentum(parameter, change, group), alpha=group["lr"])


class NpuFusedLamb(NpuFusedOptimizerBase):
    """LAMB without bias correction; a weight's norm counts as 10 at most."""

    _NOT_NEGATIVE = "lr eps"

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
        _check_betas(*betas)
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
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


class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """BERT's Adam: no bias correction, decoupled weight decay, and a schedule of its own."""

    _NOT_NEGATIVE = "lr e"

    def __init__(
        self,
        params: ParamsT,
        lr: float = _REQUIRED,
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
        _check_betas(b1, b2)
        timing = {"warmup": warmup, "t_total": t_total, "schedule": schedule}
        super().__init__(
            params, dict(lr=lr, b1=b1, b2=b2, e=e, weight_decay=weight_decay, max_grad_norm=max_grad_norm, **timing)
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


class NpuFusedAdamP(NpuFusedOptimizerBase):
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
            params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, nesterov=nesterov, **projection)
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


class NpuFusedRMSpropTF(NpuFusedOptimizerBase):
    """TensorFlow's RMSprop: the average starts at 1, and eps goes inside the root."""

    _NOT_NEGATIVE = NpuFusedRMSprop._NOT_NEGATIVE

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
        super().__init__(
            params, dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, **forms)
        )

    def _update(self, parameter: Tensor, gradient: Tensor, group: Group) -> None:
        if group["decoupled_decay"]:
            parameter.mul_(1 - group["weight_decay"])
        else:
            gradient = _decayed(parameter, gradient, group)
        before, after = (group["lr"], 1) if group["lr_in_momentum"] else (1, group["lr"])
        change = before * gradient / (self._variance(parameter, gradient, group, 1) + group["eps"]).sqrt()
        parameter.sub_(self._with_momentum(parameter, change, group), alpha=after)
