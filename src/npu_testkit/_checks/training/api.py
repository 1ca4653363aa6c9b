"""`compare_training`."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers.cases import model_case
from npu_testkit._checks.models import check_model
from npu_testkit._checks.options import Port, check_flags, checking, read_options
from npu_testkit._checks.training.engine import Training
from npu_testkit._checks.training.report import TrainingReport
from npu_testkit._checks.training.trainer import Loss, MakeOptimizer, Objective, parameters_of
from npu_testkit._compare.message import some
from npu_testkit._compare.report import conclude
from npu_testkit._compare.standard import Standard


def compare_training(
    model: nn.Module,
    optimizer: Optimizer | MakeOptimizer,
    batches: Iterable[Any],
    *,
    loss: Loss | None = None,
    steps: int | None = None,
    reference: nn.Module | None = None,
    reference_optimizer: Optimizer | MakeOptimizer | None = None,
    port: Port | None = None,
    layers: bool = True,
    standard: Standard | None = None,
    allowances: str | Iterable[str] = "all",
    allow_cpu_fallback: bool = False,
    seed: int | None = None,
) -> TrainingReport:
    """Train on the device and on the CPU, and find the first step that is wrong.

    At each step the device starts from the reference's weights, gradients and optimizer state, and its update and new
    state are judged. A second copy trains on the device by itself, for the loss curve. Your model, your optimizer and
    the random state are left as they were.

    Args:
        model: The model, on any device, in the mode and dtype to be checked.
        optimizer: An optimizer of the model's parameters, or a function that makes one from a list of parameters.
        batches: One for each step, on any device.
        loss: A function of the model and a batch. By default the model is called with the batch, unpacked if it is a
            tuple, list or dict, and returns the loss or an object that has one as `loss`.
        steps: Stop after this many batches.
        reference: Another implementation, with the same names and weights, for the CPU to run instead.
        reference_optimizer: Another optimizer for the CPU to run, in either form.
        port: A context, such as `unittest.mock.patch(...)`, that is entered around the device's runs alone.
        layers: Also judge each step's forward and backward pass, as `compare_layers` does. False is faster.
        standard: A rule from `npu_testkit.standards`, in place of the default.
        allowances: "all", or the names of those that may pass a value which misses the standard; `()` for none.
        allow_cpu_fallback: Accept operators that torch_npu hands to the CPU.
        seed: For the upstream gradients of `layers`. The default is the `SEED` variable, or 666.

    Returns:
        The report. A wrong step does not raise: call its `assert_passed()`.

    Raises:
        TypeError: An argument is of a kind that cannot be used.
        ValueError: There is no batch or no loss, or the models and optimizers do not have the same parameters.

    Warns:
        WeakCheckWarning: It passed, but part of it proved nothing.
    """
    options = read_options(locals())
    check_model(model, "model")
    check_flags(layers=layers)
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the model and a batch, not {type(loss).__name__}")
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must hold one batch for each step, as [batch] * 3 does, not be a {type(batches).__name__}"
        )
    if steps is not None and (type(steps) is not int or steps < 1):
        raise ValueError(f"steps must be a whole number from 1, not {steps!r}")
    objectives = [Objective(model, loss)] * 2
    if reference is not None:
        check_model(reference, "reference")
        objectives[1] = Objective(reference, loss)
    optimizers = optimizer, optimizer if reference_optimizer is None else reference_optimizer
    names = _parameter_names([objective.model for objective in objectives], optimizers)
    progress = Progress("compare_training", steps or operator.length_hint(batches))
    with checking(options) as fields, contextlib.closing(progress):
        case = model_case(objectives[0], objectives[1], (), {}, **fields)
        training = Training(case, optimizers, names, options, checks_layers=layers)
        for batch in itertools.islice(batches, steps):
            training.step(batch)
            progress.tick()
            if training.is_stopped:
                break
    report = training.report()
    if steps is not None and len(report.steps) < steps and report.passed:
        raise ValueError(f"steps is {steps}, but batches ended after {len(report.steps)}")
    return conclude(report)


def _parameter_names(models: list[nn.Module], optimizers: tuple[object, object]) -> dict[int, str]:
    """Return the name of each parameter of either model, by id, once it is clear that all four go together."""
    own, other = ({(name, p.shape, p.requires_grad) for name, p in model.named_parameters()} for model in models)
    if unpaired := sorted({name for name, *_ in own ^ other}):
        raise ValueError(f"the model and the reference must have the same parameters, and differ in {some(unpaired)}")
    names = {id(parameter): name for model in models for name, parameter in model.named_parameters()}
    for role, optimizer in zip(("optimizer", "reference_optimizer"), optimizers, strict=True):
        if isinstance(optimizer, Optimizer):
            if not all(id(parameter) in names for parameter in parameters_of(optimizer)):
                raise ValueError(f"{role} has parameters that are not the model's")
            if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
                raise ValueError(
                    f"{role} has step hooks, which would act on your own objects and not on the copies; "
                    "give a function that makes the optimizer and registers the hooks"
                )
        elif not callable(optimizer):
            raise TypeError(f"{role} must be an Optimizer or a function that makes one, not {type(optimizer).__name__}")
    return names
