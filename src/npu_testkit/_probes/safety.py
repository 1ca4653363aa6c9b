"""Rules under which the reference refuses a derived input that has no one right answer, or would cost too much."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._base.operands import tensors_in
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Proceed, family
from npu_testkit._execution.setting import NotApplicableError

TOO_COSTLY = "the reference would need too much time or memory"

_HUGE = 2**24
_SIZED_BY_VALUE = ("bincount", "repeat_interleave", "_local_scalar_dense")
_MOST_ELEMENTS = 2**25
_ELEMENTS_PER_CALL = 2**12  # what an operator costs, however small its tensors are


def refuse_huge_sizes(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Stop before a huge integer is taken for a size or a count."""
    if family(operator) in _SIZED_BY_VALUE:
        operand = args[0]
        if operand.dtype in (torch.int32, torch.int64) and operand.numel() and operand.max() >= _HUGE:
            raise NotApplicableError("the reference would use the integers as sizes")
    return proceed(*args, **kwargs)


def refuse_racing_writes(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """If an index names a cell twice, any of the values may be the one that stays."""
    result, name = proceed(*args, **kwargs), family(operator)
    if name == "scatter" and operator._overloadname == "src":
        ordered = args[2].sort(args[1]).values
        races = ordered.dim() and bool((ordered.diff(dim=args[1]) == 0).any())
    elif name in ("index_put", "_index_put_impl") and args[2].dim() and not (args[3:] and args[3]):
        counts = torch.zeros(args[0].shape, device="cpu")
        races = bool((torch.ops.aten.index_put(counts, args[1], counts.new_ones(()), True) > 1).any())
    elif name == "index_copy" or (name == "put" and not (args[3:] and args[3])):
        index = args[2] if name == "index_copy" else args[1]
        races = index.unique().numel() < index.numel()
    elif name.startswith("max_unpool"):
        races = bool((args[1].flatten(-len(args[2])).sort().values.diff() == 0).any())
    else:
        races = False
    if races:
        raise NotApplicableError("its indices would write one cell twice")
    return result


def _floats(*values: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(*values) if is_dense(each) and each.is_floating_point() and each.itemsize > 1]


def _makes_no_values(operator: Any) -> bool:
    return operator.is_view or "empty" in family(operator) or torch._C._current_graph_task_id() != -1


def refuse_leaving_the_domain(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A new NaN, such as the logarithm of a negative number, shows that the input is not meant to have such values."""
    if _makes_no_values(operator) or not (operands := _floats(args)):
        return proceed(*args, **kwargs)
    had_nan = any(each.isnan().any() for each in operands)
    result = proceed(*args, **kwargs)
    if not had_nan and any(each.isnan().any() for each in _floats(result)):
        raise NotApplicableError("the values are outside the domain of the reference")
    return result


class Budget:
    """Stops a run whose cost grows much faster than its input."""

    def __init__(self) -> None:
        self._spent = 0

    def __call__(self, operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = proceed(*args, **kwargs)
        self._spent += _ELEMENTS_PER_CALL + (0 if operator.is_view else sum(map(torch.numel, tensors_in(result))))
        if self._spent > _MOST_ELEMENTS:
            raise NotApplicableError(TOO_COSTLY)
        return result
