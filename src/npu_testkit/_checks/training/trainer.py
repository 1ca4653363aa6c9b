"""One side's copy of a model with its optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from npu_testkit._base import walker
from npu_testkit._base.walker import leaves, map_leaves
from npu_testkit._checks.operators.stand_ins import StandIns
from npu_testkit._device.selection import backend
from npu_testkit._execution import caches
from npu_testkit._execution.bits import on_host, overwrite
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import CPU, substitute
from npu_testkit._execution.reach import Reach
from npu_testkit._execution.record import Values
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import Perturbation, Setting

Loss = Callable[[Any, Any], torch.Tensor]
MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
UPDATE = "update of {}"


class Objective(nn.Module):
    """A model with its loss function, so that both are copied, moved and checked as one module."""

    __module__ = "objective"  # the walker of arguments does not look inside the library's own classes

    def __init__(self, model: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> torch.Tensor:
        if self.loss is not None:
            result: Any = self.loss(self.model, batch)
        elif isinstance(batch, Mapping):
            result = self.model(**batch)
        else:
            result = self.model(*batch) if isinstance(batch, tuple | list) else self.model(batch)
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point()):
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(result).__name__
            source = "the model" if self.loss is None else "loss"
            raise ValueError(f"{source} returned {found}, not a loss; give loss=, a function of the model and a batch")
        return loss


@dataclass(frozen=True)
class Start:
    """What an optimizer step starts from, on the CPU. `weights`, `gradients` and `state` go by name."""

    weights: Values
    gradients: Values
    state: dict[str, dict[Any, Any]]
    groups: list[dict[str, Any]]


class Trainer:
    """`optimizer` makes one, or is one to copy; `names` then gives the name of each of its parameters, by id."""

    def __init__(
        self,
        case: Case,
        optimizer: Optimizer | MakeOptimizer,
        names: Mapping[int, str],
        setting: Setting,
        *,
        on_device: bool,
    ) -> None:
        self._run, self._setting, self._on_device = Run(case, setting, on_device=on_device), setting, on_device
        self._device = backend().device if on_device else CPU
        self.objective: Any = self._run.function
        self.parameters: dict[str, nn.Parameter] = dict(self.objective.model.named_parameters())
        self._cached: caches.Entries = []
        self.holding = self._run.holding
        self.objective.zero_grad()
        if isinstance(optimizer, Optimizer):
            self._optimizer = self._copied(optimizer, names)
            return
        with self._stepping():
            self._optimizer = optimizer(list(self.parameters.values()))
        if not isinstance(self._optimizer, Optimizer):
            raise TypeError(f"the optimizer function returned {type(self._optimizer).__name__}, not an Optimizer")
        if not set(map(id, self.parameters.values())).issuperset(map(id, parameters_of(self._optimizer))):
            raise ValueError("the optimizer function must optimize the parameters that it is given, and no others")

    def backward(self, batch: Any, draws: contextlib.AbstractContextManager[Any]) -> float:
        """Compute the gradients of a batch, and return its loss."""
        moved = {id(each): each.detach().to(self._device, copy=True) for each in walker.tensors(batch).values()}
        with self._run.entered(), torch.enable_grad():
            with draws:
                loss = self.objective(substitute(batch, moved, own=[batch]))
            if not loss.requires_grad:
                raise ValueError("the loss does not depend on any parameter that requires a gradient")
            loss.backward()
        return float(loss.detach())

    def step(self) -> None:
        with self._stepping(), caches.private(Reach([type(self._optimizer)]), self._cached):
            self._optimizer.step()
            self._optimizer.zero_grad()
        torch.clear_autocast_cache()  # it holds casts of the weights as they were

    def start(self) -> Start:
        def copied(value: Any) -> Any:
            return map_leaves(lambda _, leaf: on_host(leaf, copy=True) if torch.is_tensor(leaf) else leaf, value)

        state, groups = self._optimizer.state, self._optimizer.param_groups
        return Start(
            copied(self.parameters),
            {name: each.grad.clone() for name, each in self.parameters.items() if each.grad is not None},
            {name: copied(dict(state[each])) for name, each in self.parameters.items() if each in state},
            [copied({key: value for key, value in group.items() if key != "params"}) for group in groups],
        )

    def adopt(self, start: Start, perturb: Perturbation | None) -> None:
        """Become the reference as it was before a step, in this side's dtypes."""

        def converted(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            values = leaf.to(self._setting.dtypes.get(leaf.dtype, leaf.dtype), copy=True)
            moves = leaf.dim() and leaf.is_floating_point() and not leaf.is_sparse
            return perturb(values, leaf.dtype, False) if perturb and moves else values

        for name, parameter in self.parameters.items():
            overwrite(parameter, converted(name, start.weights[name]))
            parameter.grad = converted(name, start.gradients.get(name))
            if name in start.state:
                self._optimizer.state[parameter] = map_leaves(converted, start.state[name])
        for group, settings in zip(self._optimizer.param_groups, start.groups, strict=True):
            group.update(map_leaves(converted, settings))

    def take_weights(self, other: Trainer) -> None:
        theirs = dict((*other.objective.named_parameters(), *other.objective.named_buffers()))
        for name, own in (*self.objective.named_parameters(), *self.objective.named_buffers()):
            if name in theirs and own.shape == theirs[name].shape:
                overwrite(own, theirs[name].detach())

    def take_gradients_and_state(self, start: Start) -> None:
        """Write in place, since a fused optimizer keeps views. Settings, and state that only it has, stay its own."""
        for name, parameter in self.parameters.items():
            gradient = start.gradients.get(name)
            if gradient is None or parameter.grad is None:
                parameter.grad = None if gradient is None else gradient.to(self._device, copy=True)
            else:
                overwrite(parameter.grad, gradient)
        theirs = state_values(start.state)
        for label, own in state_values(self._state()).items():
            if label in theirs and own.shape == theirs[label].shape:
                overwrite(own, theirs[label])

    def values(self) -> Values:
        """Return copies of the parameters and of the optimizer's state, by the label that messages use."""
        found = {UPDATE.format(name): each for name, each in self.parameters.items() if each.requires_grad}
        return {label: on_host(each, copy=True) for label, each in (found | state_values(self._state())).items()}

    def uncleared(self) -> set[str]:
        """Return the names of the optimizer's parameters that still have a gradient."""
        own = set(map(id, parameters_of(self._optimizer)))
        gradients = {name: each.grad for name, each in self.parameters.items() if id(each) in own}
        return {name for name, gradient in gradients.items() if gradient is not None and on_host(gradient).any()}

    def _state(self) -> dict[str, dict[Any, Any]]:
        return {name: self._optimizer.state.get(each, {}) for name, each in self.parameters.items()}

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        fused = contextlib.nullcontext() if self._on_device else StandIns()
        try:
            with self._run.entered(), fused, torch.autocast(self._device.type, enabled=False):
                yield
        except (RuntimeError, AssertionError) as error:
            if self._on_device:
                raise
            advice = "give reference_optimizer=, such as torch.optim.AdamW with the same settings"
            raise ValueError(f"the optimizer cannot run on the CPU ({error}); {advice}") from error

    def _copied(self, optimizer: Optimizer, names: Mapping[int, str]) -> Optimizer:
        counts_on_device = any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)
        copies: dict[int, object] = {}
        for tensor in (*parameters_of(optimizer), *walker.tensors(optimizer).values()):
            if id(tensor) in names:
                copies[id(tensor)] = self.parameters[names[id(tensor)]]
            else:
                home = self._device if tensor.dim() or counts_on_device else CPU
                copies[id(tensor)] = tensor.detach().to(home, copy=True)
        copy = substitute(optimizer, copies)
        vars(copy).pop("step", None)  # a scheduler's wrapper, which would step the caller's own optimizer
        return copy


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_values(state: Mapping[str, Mapping[Any, Any]]) -> Values:
    """Return the tensors and numbers in an optimizer's state, by labels such as "exp_avg of fc.weight"."""
    return {
        f"{path} of {name}": leaf if isinstance(leaf, torch.Tensor) else torch.tensor(float(leaf), device=CPU)
        for name, entries in state.items()
        for key, entry in entries.items()
        for path, leaf in leaves(entry, str(key))
        if isinstance(leaf, torch.Tensor | int | float)
    }
