"""`compare_layers`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from npu_testkit._base import current_run, settings
from npu_testkit._base.errors import WeakCheckWarning
from npu_testkit._compare.api import choose_standard, is_strict
from npu_testkit._compare.standard import Standards
from npu_testkit._execution.case import Rules
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.running import optional_run
from npu_testkit._layers.cases import model_case, with_input_gradient
from npu_testkit._layers.report import LayerReport
from npu_testkit._layers.runs import Runs
from npu_testkit._layers.summary import summarise
from npu_testkit._verdict.allowances import choose_allowances


def compare_layers(
    model: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: nn.Module | None = None,
    standard: Standards | None = None,
    gradients: bool = True,
    allowances: str | Iterable[str] = "all",
    allow_cpu_fallback: bool = False,
) -> LayerReport:
    """Run a model forward and backward on the device and on the CPU, and find the first module that is wrong.

    Each module is judged on the reference's inputs and upstream gradients, so that it is never blamed for error that
    earlier ones passed to it. Copies are run: the model, its arguments and the random state are left as they were.

    Args:
        model: The model, on any device, in the mode and dtype to be checked.
        args: Its positional arguments, on any device. One tensor may stand alone.
        kwargs: Its keyword arguments.
        reference: Another implementation, with the same module names and weights, for the CPU to run instead.
        standard: A rule from `npu_testkit.standards`, in place of the default.
        gradients: False checks the forward pass alone, without autograd.
        allowances: "all", or the names of those that may pass a value which misses the standard; `()` for none.
        allow_cpu_fallback: Accept operators that torch_npu hands to the CPU.

    Returns:
        The report. A wrong module does not raise: call its `assert_passed()`.

    Raises:
        TypeError: An argument is of a kind that cannot be used.
        ValueError: The model is compiled or not yet initialised, or returns nothing to compare.

    Warns:
        WeakCheckWarning: It passed, but part of it proved nothing.
    """
    _check_model(model, "model")
    if reference is not None:
        _check_model(reference, "reference")
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of positional arguments, not {type(args).__name__}")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise TypeError(f"kwargs must be a dict from names to values, not {type(kwargs).__name__}")
    if not isinstance(gradients, bool):
        raise TypeError(f"gradients must be True or False, not {gradients!r}")
    if not isinstance(allow_cpu_fallback, bool):
        raise TypeError(f"allow_cpu_fallback must be True or False, not {allow_cpu_fallback!r}")
    rules = Rules(choose_standard(standard), choose_allowances(allowances))
    arguments = tuple(args), dict(kwargs or {})
    with preserved_random_state() as random_state, torch.inference_mode(False), torch.set_grad_enabled(gradients):
        fields: dict[str, Any] = {
            "random_state": random_state,
            "seed": settings.seed(),
            "rules": rules,
            "gradients": gradients,
        }
        models = model, model if reference is None else reference
        runs = None
        if gradients and (tracked := with_input_gradient(arguments)):
            with optional_run():  # the model may not be able to differentiate its input
                runs = Runs(model_case(*models, *tracked, **fields))
        runs = runs or Runs(model_case(*models, *arguments, **fields))
        results = runs.perform(allow_cpu_fallback=allow_cpu_fallback)
    report = summarise(results, model, strict=is_strict())
    current_run.notify(report)
    if report.passed and report.weaknesses:
        warnings.warn(f"compare_layers passed, but {report.weaknesses[0].text}", WeakCheckWarning, stacklevel=2)
    return report


def _check_model(model: object, role: str) -> None:
    if not isinstance(model, nn.Module):
        advice = "; assert_parity checks functions" if callable(model) and not isinstance(model, type) else ""
        raise TypeError(f"{role} must be a torch.nn.Module, not {type(model).__name__}{advice}")
    for name, module in model.named_modules():
        where = f"{role}.{name}" if name else role
        if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
            raise ValueError(f"{where} is compiled, so the calls of its modules cannot be seen; pass it uncompiled")
        if any(map(nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values()))):
            raise ValueError(f"{where} is a lazy module that has no weights yet; call the model once first")
