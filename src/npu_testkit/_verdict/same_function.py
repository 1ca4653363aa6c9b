"""Keeping the run in higher precision the same function, where the reference asks about its dtype."""

from __future__ import annotations

import math
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.operands import tensors_in
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Proceed, family
from npu_testkit._execution.precision import Dtypes
from npu_testkit._verdict.thresholds import ROUNDING


def _constant(operator: Any, value: object) -> float | None:
    is_literal = family(operator) == "lift_fresh" and isinstance(value, torch.Tensor) and value.numel() == 1
    number = value.item() if is_literal else value  # type: ignore[attr-defined]
    return number if isinstance(number, float) else None


def _with_stated_limits(name: str, args: list[Any]) -> list[Any]:
    """`nan_to_num` takes its defaults from the dtype. As arguments they are constants like any other."""
    if name != "nan_to_num" or not args[0].is_floating_point():
        return args
    form, (values, nan, *limits) = torch.finfo(args[0].dtype), (*args, None, None, None)
    return [values, nan, form.max if limits[0] is None else limits[0], form.min if limits[1] is None else limits[1]]


class Casts:
    """A rule that finds each cast from fp64 to fp32, such as `.float()`, and can leave it out."""

    def __init__(self, *, left_out: bool) -> None:
        self._left_out, self.were_found = left_out, False

    def __call__(self, operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dtype") == torch.float32 and any(each.dtype == torch.float64 for each in tensors_in(args)):
            self.were_found = True
            kwargs = {**kwargs, "dtype": torch.float64} if self._left_out else kwargs
        return proceed(*args, **kwargs)


class DtypeUse:
    """How the reference uses its dtype. `observe` a run at the device's dtype, then `restore` in the wider runs.

    Attributes:
        is_essential: It reads the bits of floats, or calls an operator that the dtype defines. It has no wider run.
        overflow: The first operator that overflowed fp16.
    """

    def __init__(self, wide: Dtypes) -> None:
        self.is_essential, self.overflow = False, ""
        self._constants: set[float] = set()
        forms = [(torch.finfo(narrow), torch.finfo(wider)) for narrow, wider in wide.items() if narrow in ROUNDING]
        self._ratios = [
            (getattr(wider, limit) / getattr(narrow, limit)) ** power
            for narrow, wider in forms
            for limit in ("eps", "max", "tiny")
            for power in (1, 0.5)
        ]

    def observe(self, operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = family(operator)
        views_bits = name == "view" and isinstance(args[1], torch.dtype) and args[0].is_floating_point()
        self.is_essential |= views_bits or name in operators.DEFINED_BY_DTYPE
        args = _with_stated_limits(name, args)
        self._constants.update(filter(None, (_constant(operator, value) for value in (*args, *kwargs.values()))))
        may_overflow = name in operators.GROWING and all(is_dense(x) and x.isfinite().all() for x in tensors_in(args))
        result = proceed(*args, **kwargs)
        if may_overflow and not self.overflow and result.dtype == torch.float16 and result.isinf().any():
            self.overflow = name
        return result

    def restore(self, operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Put back each constant that follows `torch.finfo`, such as an epsilon or a mask of the smallest value."""

        def original(value: Any) -> Any:
            number = _constant(operator, value)
            if number and number not in self._constants:
                for known in self._constants:
                    if any(math.isclose(number, known * ratio, rel_tol=1e-6) for ratio in self._ratios):
                        return value.fill_(known) if isinstance(value, torch.Tensor) else known
            return value

        args = _with_stated_limits(family(operator), args)
        return proceed(*map(original, args), **{key: original(value) for key, value in kwargs.items()})
