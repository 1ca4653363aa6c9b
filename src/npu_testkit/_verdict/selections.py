"""Indices from sort, top-k, max and their kin, which are judged by the values that they select."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.operators import POOLS
from npu_testkit._execution.interception import family


class Selection:
    """One call of an operator that returns indices."""

    def __init__(self, operator: Any, args: list[Any], kwargs: dict[str, Any], indices: torch.Tensor) -> None:
        self.name, self.operator, self.args, self.indices = family(operator), operator, args, indices
        arguments = operator._schema.arguments
        self.options = {argument.name: argument.default_value for argument in arguments}
        self.options.update(zip((argument.name for argument in arguments), args, strict=False), **kwargs)
        operand, dim = args[0], self.options.get("dim")
        if self.name in POOLS:
            operand, dim = operand.flatten(-POOLS[self.name]), -1
        elif dim is None or operand.dim() == 0:
            operand, dim = operand.flatten(), 0
        self.shape, self.dim = operand.shape, dim % operand.dim()

    def _aligned(self, indices: torch.Tensor) -> torch.Tensor:
        return indices.reshape(*self.shape[: self.dim], -1, *self.shape[self.dim + 1 :])

    def select(self, values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        return values.reshape(self.shape).gather(self.dim, self._aligned(indices))

    def accepts(self, indices: torch.Tensor, uncertainty: torch.Tensor | None) -> bool:
        """Tell whether these indices are as right as the operator's own, given the uncertainty of its operand."""
        if indices.min() < 0 or indices.max() >= self.shape[self.dim] or not self._reaches(indices):
            return False
        theirs, ours = (self.select(self.args[0], each) for each in (indices, self.indices))
        if self.options.get("sorted") is False:
            theirs, ours = theirs.sort(self.dim).values, ours.sort(self.dim).values
        tied = (theirs == ours) | (theirs.isnan() & ours.isnan())
        if uncertainty is not None:
            tied |= (theirs - ours).abs() <= self.select(uncertainty, indices) + self.select(uncertainty, self.indices)
        if self.options.get("stable"):  # rounding may swap close values, but equal ones keep their order
            order = theirs.argsort(dim=self.dim, descending=bool(self.options.get("descending")), stable=True)
            tied &= self._aligned(indices).gather(self.dim, order) == self._aligned(self.indices)
        return bool(tied.all())

    def _reaches(self, indices: torch.Tensor) -> bool:
        """Tell whether the operator could have returned these positions, whatever they hold."""
        aligned = self._aligned(indices)
        if self.name in operators.ORDERINGS:
            return bool(aligned.sort(self.dim).values.diff(dim=self.dim).all())
        if self.name in operators.RUNNING_EXTREMES:
            return bool((aligned.movedim(self.dim, -1) <= torch.arange(aligned.shape[self.dim])).all())
        if self.name in POOLS:
            shape = self.args[0].shape
            space = shape[-POOLS[self.name] :]
            for axis in torch.unravel_index(torch.arange(space.numel()), space):
                grid = axis.double().view(space).expand(shape)
                first, last = (sign * self.operator(sign * grid, *self.args[1:])[0] for sign in (-1, 1))
                if not ((first <= axis[indices]) & (axis[indices] <= last)).all():
                    return False
        return True
