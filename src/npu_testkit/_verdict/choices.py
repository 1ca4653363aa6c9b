"""The places where a run decides something: steps such as floor and ReLU, and selections such as top-k.

A small change of the operand makes the result jump there. So a perturbed run is made to decide as the truth did, and
the truth can be made to decide as the device did.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Proceed, Rule, family
from npu_testkit._execution.sampling import typical_size
from npu_testkit._verdict import measures
from npu_testkit._verdict.evidence import Noise
from npu_testkit._verdict.selections import Selection
from npu_testkit._verdict.thresholds import GROSS, MASK, OPERATOR_NOISE, ROUNDING, UNCERTAINTY


@dataclass(eq=False)
class Choice:
    """One operand that decides something.

    Attributes:
        position: How many came before it in the run.
        side: Which of its operator's operands it is.
        selection: The call, if it returns indices.
        steered: The indices, or the operand of a step, that the truth uses in place of its own.
        moves: How the operand differed in perturbed runs, by what those moved.
    """

    position: int
    name: str
    side: int
    operand: torch.Tensor
    selection: Selection | None = None
    steered: torch.Tensor | None = None
    moves: dict[str, list[torch.Tensor]] = field(default_factory=dict)

    @property
    def decision(self) -> torch.Tensor:
        own = self.selection.indices if self.selection else self.operand
        return own if self.steered is None else self.steered

    def is_like(self, other: Choice) -> bool:
        return (self.name, self.side, self.decision.shape) == (other.name, other.side, other.decision.shape)

    def uncertainty(self, dtype: torch.dtype) -> torch.Tensor | None:
        """Return how far a device that computes in `dtype` may have each element; None if nothing moves it."""
        inputs, tables, written = (measures.deviation(self.moves.get(source, ())) for source in Noise._fields[1:])
        if not (noise := inputs.hypot(tables)).any():
            return None
        sizes = measures.finite(self.operand).abs()
        noise = noise.maximum(measures.pooled(noise, sizes <= MASK * measures.typical(self.operand)))
        if self.selection:  # scores are often stored in between, and one doubtful row in thousands would fail them all
            noise = noise.hypot(written.minimum(OPERATOR_NOISE["narrow"] * noise))
        uncertainty = (UNCERTAINTY * noise + 2 * ROUNDING[dtype] * sizes).minimum(GROSS * (sizes + typical_size(sizes)))
        return uncertainty.to(self.operand.dtype)


Decide = Callable[[Choice], torch.Tensor | None]
"""Returns the indices, or the operand of a step, to go on with; None keeps the run's own."""


def _step_operands(name: str, kwargs: dict[str, Any]) -> tuple[int, ...]:
    if name == "_to_copy":  # a cast to integers or to 8-bit floats
        dtype = kwargs.get("dtype") or torch.bool
        return () if dtype in ROUNDING or dtype.is_complex or dtype == torch.bool else (0,)
    return (0, 1) if name == "div" and kwargs.get("rounding_mode") else operators.STEPS.get(name, ())


def choosing(decide: Decide) -> Rule:
    """Return a rule, for one run, that shows each choice to `decide`."""
    positions = itertools.count()
    before_relu: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def rule(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = family(operator)
        # Its backward sees only the result, which hides how near 0 a value was.
        if name == "relu" and is_dense(args[0]):
            before, result = args[0].clone(), proceed(*args, **kwargs)
            before_relu[result.data_ptr()] = before, result
            return result
        for side in _step_operands(name, kwargs):
            own = args[side] if side < len(args) else None
            if isinstance(own, torch.Tensor) and own.dtype in ROUNDING and is_dense(own) and own.numel():
                before = before_relu.get(own.data_ptr(), (own,))[0] if name == "threshold_backward" else own
                used = decide(Choice(next(positions), name, side, before.to("cpu", copy=True).view(own.shape)))
                if used is not None:
                    args[side] = own.copy_(used) if operator._schema.is_mutable and not side else used.to(own.dtype)
        result = proceed(*args, **kwargs)
        if name in operators.SELECTIONS and (name.startswith("arg") or isinstance(result, (tuple, list))):
            own, operand = result if name.startswith("arg") else result[1], args[0].to("cpu", copy=True)
            if own.numel():
                selection = Selection(operator, [operand, *args[1:]], kwargs, own.to("cpu", copy=True))
                if (used := decide(Choice(next(positions), name, 0, operand, selection))) is not None:
                    own.copy_(used)
                    if own is not result:
                        result[0].copy_(selection.select(operand, used).reshape(own.shape))
        return result

    return rule
