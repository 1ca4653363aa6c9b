"""Checking a call of a torch_npu operator against its limits."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from npu_testkit._base import settings
from npu_testkit._base.chips import Chip
from npu_testkit._sim import state
from npu_testkit._sim.limits import npu_operators, operator_limits, reporting, torch_operators
from npu_testkit._sim.limits.kinds import no_kernel_for
from npu_testkit._sim.limits.operator_limits import OperatorLimits


@functools.cache
def _limits(name: str, chip: Chip, is_bound: bool, survey_file: str) -> OperatorLimits:
    dtypes, conditions = (npu_operators.DTYPES, npu_operators.CONDITIONS) if is_bound else ((), ())
    lacking = {
        dtype: no_kernel_for(dtype, limit.source, raises=True)
        for dtype, limit in torch_operators.lacking_on(chip.family).items()
    }
    return operator_limits.gather(
        f"torch_npu.{name}", f"npu::{name}", chip, lacking=lacking, dtypes=dtypes, conditions=conditions
    )


def check(name: str, parameters: inspect.Signature | None, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """Check the arguments. The tables use the names in `parameters`, which an operator of the user's own lacks."""
    call = dict(zip(map(str, range(len(args))), args, strict=True), **kwargs)
    is_bound = False
    if parameters is not None:
        try:
            bound = parameters.bind(*args, **{key: kwargs[key] for key in kwargs if key in parameters.parameters})
        except TypeError:  # the user's stand-in has replaced a built-in one, and takes other arguments
            pass
        else:
            bound.apply_defaults()
            call, is_bound = bound.arguments, True
    _limits(name, state.chip, is_bound, settings.read(settings.SURVEY_VARIABLE)).check(call)


def check_results(name: str, tensors: Iterable[torch.Tensor]) -> None:
    """Refuse a result in a dtype that the chip lacks."""
    limits = _limits(name, state.chip, False, settings.read(settings.SURVEY_VARIABLE))
    for dtype in {tensor.dtype for tensor in tensors} & limits.lacking & limits.by_dtype.keys():
        reporting.report(limits.name, limits.by_dtype[dtype], state.chip.name)
