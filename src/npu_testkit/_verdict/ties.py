"""Results that are not unique: among equal values, sort, top-k and max may pick any index.

Indices from the device are checked by the values that they select. The reference is then run again with the valid ones
in place of its own, so that everything downstream, gradients included, is still compared in full.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.interception import Interceptor, base_name
from npu_testkit._verdict.rounding_noise import NOISE, typical_size

_POOLS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
_ORDERINGS = ("sort", "topk")
_RUNNING = ("cummax", "cummin")
_REDUCTIONS = ("max", "min", "argmax", "argmin", "kthvalue", "median", "nanmedian", "mode")
SELECTING = frozenset({*_POOLS, *_ORDERINGS, *_RUNNING, *_REDUCTIONS})

_SPREADS = 2
_NEAR = 4  # roundings by which computed values may differ and still count as tied


def _indices_of(operator: Any, result: Any) -> torch.Tensor | None:
    name = base_name(operator)
    if name in SELECTING and (name.startswith("arg") or isinstance(result, (tuple, list))):
        indices: torch.Tensor = result if name.startswith("arg") else result[1]
        return indices
    return None


class _Selection:
    """One call of an operator that returns indices."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], indices: torch.Tensor) -> None:
        self.name, self.operator, self.args, self.indices = base_name(operator), operator, args, indices
        arguments = operator._schema.arguments
        self.options = {argument.name: argument.default_value for argument in arguments}
        self.options.update(zip((argument.name for argument in arguments), args, strict=False), **kwargs)
        operand, dim = args[0], self.options.get("dim")
        if self.name in _POOLS:
            operand, dim = operand.flatten(-_POOLS[self.name]), -1
        elif dim is None or operand.dim() == 0:
            operand, dim = operand.flatten(), 0
        self.operand, self.dim = operand, dim % operand.dim()

    def _aligned(self, indices: torch.Tensor) -> torch.Tensor:
        shape = list(self.operand.shape)
        shape[self.dim] = -1
        return indices.reshape(shape)

    def values(self, indices: torch.Tensor) -> torch.Tensor:
        selected: torch.Tensor = self.operand.gather(self.dim, self._aligned(indices))
        return selected

    def accepts(self, indices: torch.Tensor, dtype: torch.dtype | None, disturbed: list[torch.Tensor]) -> bool:
        """Tell whether these indices are as right as the operator's own, for a device that computes in `dtype`.

        `disturbed` holds the operand as it came out of runs that rounded differently.
        """
        if indices.min() < 0 or indices.max() >= self.operand.shape[self.dim] or not self._reaches(indices):
            return False
        theirs, ours = self.values(indices), self.values(self.indices)
        if self.options.get("sorted") is False:
            theirs, ours = theirs.sort(self.dim).values, ours.sort(self.dim).values
        tied = (theirs == ours) | (theirs.isnan() & ours.isnan())
        if dtype and ours.is_floating_point() and not self._is_exact(dtype, disturbed):
            slack = _NEAR * NOISE[dtype] * (ours.abs() + typical_size(ours))
            for other in (
                other.reshape(self.operand.shape) for other in disturbed if other.shape == self.args[0].shape
            ):
                moved = (other - self.operand).abs().nan_to_num(0, 0, 0)
                reaches = [moved.gather(self.dim, self._aligned(each)) for each in (indices, self.indices)]
                slack = slack.maximum(_SPREADS * (reaches[0] + reaches[1]))
            tied |= ((theirs - ours).abs() <= slack) & ours.isfinite()
        elif self.options.get("stable"):
            return False
        return bool(tied.all())

    def _is_exact(self, dtype: torch.dtype, disturbed: list[torch.Tensor]) -> bool:
        """Tell whether every implementation has these very values to choose from."""
        versions = (self.args[0].to(dtype), *disturbed)
        return all(same_bits(version.to(self.operand.dtype), self.args[0], any_nan=True) for version in versions)

    def _reaches(self, indices: torch.Tensor) -> bool:
        """Tell whether the operator could have returned these positions, whatever they hold."""
        aligned = self._aligned(indices)
        if self.name in _ORDERINGS:
            return bool(aligned.sort(self.dim).values.diff(dim=self.dim).all())
        if self.name in _RUNNING:
            return bool((aligned.movedim(self.dim, -1) <= torch.arange(aligned.shape[self.dim])).all())
        if self.name in _POOLS:
            shape = self.args[0].shape
            space = shape[-_POOLS[self.name] :]
            for axis in torch.unravel_index(torch.arange(space.numel()), space):
                grid = axis.double().view(space).expand(shape)
                first, last = (sign * self.operator(sign * grid, *self.args[1:])[0] for sign in (-1, 1))
                if not ((first <= axis[indices]) & (axis[indices] <= last)).all():
                    return False
        return True


class IndexRecorder(Interceptor):
    """Collects the indices that a run's operators choose, returned or not, and what they choose from."""

    def __init__(self) -> None:
        super().__init__()
        self.indices: list[torch.Tensor] = []
        self.operands: list[torch.Tensor] = []

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if (indices := _indices_of(operator, result)) is not None:
            self.indices.append(indices.to("cpu", copy=True))
            self.operands.append(args[0].to("cpu", copy=True))
        return result


class TieBreaker(Interceptor):
    """Makes the reference choose as the device did, wherever that choice is valid.

    The first run under it decides which `candidates` are; later runs, in other precisions, just follow.
    """

    def __init__(
        self, candidates: Iterable[torch.Tensor], dtypes: Iterable[torch.dtype], disturbed: Sequence[IndexRecorder] = ()
    ) -> None:
        super().__init__()
        self._candidates = [candidate.long() for candidate in candidates]
        self._dtype = max((dtype for dtype in dtypes if dtype in NOISE), key=NOISE.__getitem__, default=None)
        self._disturbed = disturbed
        self._position = 0
        self.choices: list[torch.Tensor | None] = []
        self.changed_any = False

    def restart(self) -> None:
        self._position = 0

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        own = _indices_of(operator, result)
        if own is None or own.numel() == 0 or not own.is_cpu:
            return result
        selection = _Selection(operator, args, kwargs, own)
        if self._position == len(self.choices):
            fitting = (
                candidate.reshape(own.shape) for candidate in self._candidates if candidate.numel() == own.numel()
            )
            disturbed = [run.operands[self._position] for run in self._disturbed if self._position < len(run.operands)]
            self.choices.append(
                next((each for each in fitting if selection.accepts(each, self._dtype, disturbed)), None)
            )
        chosen = self.choices[self._position]
        self._position += 1
        if chosen is not None and chosen.shape == own.shape and not torch.equal(chosen, own):
            self.changed_any = True
            own.copy_(chosen)
            if own is not result:
                result[0].copy_(selection.values(chosen).reshape(own.shape))
        return result
