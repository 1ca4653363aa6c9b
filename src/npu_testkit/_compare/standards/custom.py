"""A standard that the user's own function states."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from npu_testkit._compare import arrays
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Standard, Verdict, is_all_zero


@dataclass(frozen=True)
class Custom(Standard):
    function: Callable[[torch.Tensor, torch.Tensor], object]
    name: str

    def _judge(self, pair: Pair) -> Verdict:
        problem = self._problem(_tensor(pair.actual), _tensor(pair.expected))
        return Verdict(not problem, self.name, problem=problem)

    _judge_integers = _judge

    def _zeros_would_pass(self, pair: Pair) -> bool:
        zeros = torch.zeros_like(_tensor(pair.actual))
        return not is_all_zero(pair.expected) and not self._problem(zeros, _tensor(pair.expected))

    def _problem(self, actual: torch.Tensor, expected: torch.Tensor) -> str:
        try:
            outcome = self.function(actual, expected)
        except AssertionError as error:
            return f"it misses {self.name}: {str(error).strip() or 'an assertion failed'}"
        is_flag = isinstance(outcome, torch.Tensor) and outcome.dtype == torch.bool and outcome.numel() == 1
        if not (outcome is None or is_flag or isinstance(outcome, (bool, np.bool_))):
            raise TypeError(f"{self.name} returned {type(outcome).__name__}; it must return one bool, or assert")
        return "" if outcome is None or outcome else f"it misses {self.name}"


def _tensor(array: Array) -> torch.Tensor:
    """Return a copy on the CPU, so that the function cannot change the caller's values."""
    values = torch.from_numpy(np.concatenate([part for (part,) in arrays.chunks(array)])).view(array.shape)
    return values.to(getattr(torch, array.dtype.name)) if array.dtype.bits >= 8 else values
