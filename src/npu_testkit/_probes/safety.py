"""Keeping derived inputs harmless: the reference refuses those that have no one answer, are unsafe, or too costly."""

from __future__ import annotations

import contextlib
import faulthandler
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from npu_testkit._base import operators
from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._execution.copying import is_dense, is_plain
from npu_testkit._execution.interception import Proceed, family
from npu_testkit._execution.setting import NotApplicableError

T = TypeVar("T")

_SAFE_TAGS = {torch.Tag.pointwise, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_HUGE = 2**24
_SIZED_BY_VALUE = ("bincount", "repeat_interleave", "_local_scalar_dense")
_ROOM = 2**14  # elements after an operand, beside as many as the largest one has
_MOST_ELEMENTS = 2**26
_ELEMENTS_PER_CALL = 2**12  # what an operator costs, however small its tensors are


class OverrunError(NotApplicableError):
    """An operator goes past the end of an operand."""


def refuse_huge_sizes(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Stop before a huge integer is taken for a size or a count."""
    if family(operator) in _SIZED_BY_VALUE:
        operand = args[0]
        if operand.dtype in (torch.int32, torch.int64) and operand.numel() and operand.max() >= _HUGE:
            raise NotApplicableError("the reference would use the integers as sizes")
    return proceed(*args, **kwargs)


def refuse_crashing_on_nan(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if family(operator) in operators.CRASHING_ON_NAN and not args[0].isfinite().all():
        raise NotApplicableError(f"{family(operator)} may crash on a NaN or an infinity")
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


def refuse_overruns(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Some operators trust the shapes that they are given. Try each first with room after its operands."""
    if family(operator) in operators.CRASHING_AT_OTHER_SIZES:
        raise OverrunError(f"{family(operator)} does not check the shapes that it is given")
    is_safe = operator.is_view or "empty" in family(operator) or not _SAFE_TAGS.isdisjoint(operator.tags)
    operands = [] if is_safe else tensors_in(args, kwargs)
    if len(operands) > 1 and all(type(each) in _ORDINARY and each.is_cpu and is_plain(each) for each in operands):
        first, second = (_with_room(filling, proceed, args, kwargs) for filling in (0, 1))
        if not all(torch.allclose(a, b, 1e-2, 0, True) for a, b in zip(first, second, strict=True)):
            raise OverrunError("the reference reads past the end of a tensor")
    return proceed(*args, **kwargs)


def _with_room(filling: int, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    room, bands = _ROOM + max(map(torch.numel, tensors_in(args, kwargs))), []

    def place(tensor: torch.Tensor) -> torch.Tensor:
        buffer = tensor.new_full((tensor.numel() + room,), filling)
        bands.append(buffer[tensor.numel() :])
        return buffer[: tensor.numel()].view(tensor.shape).copy_(tensor) if tensor.is_contiguous() else tensor.clone()

    result = proceed(*map_tensors(place, args), **map_tensors(place, kwargs))
    if any((band != filling).any() for band in bands):
        raise OverrunError("the reference writes past the end of a tensor")
    return _floats(result)[:1]  # further results may hold cells that are never written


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
        self._spent += _ELEMENTS_PER_CALL + (0 if operator.is_view else _cost(operator, args, kwargs))
        if self._spent > _MOST_ELEMENTS:
            raise NotApplicableError("the reference would need too much time or memory")
        return proceed(*args, **kwargs)


def _cost(operator: Any, args: list[Any], kwargs: dict[str, Any]) -> int:
    if paired := operators.PAIRWISE.get(family(operator)):
        return int(args[0].numel() * (args[paired[0]].shape[paired[1]] if args[0].dim() else 1))
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # the size may depend on the values
        if torch.Tag.pointwise in operator.tags:
            return math.prod(np.broadcast_shapes(*(each.shape for each in tensors_in(args))))
        args, kwargs = map_tensors(lambda each: torch.empty_like(each, device="meta"), (args, kwargs))
        result = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        return sum(map(torch.numel, tensors_in(result)))
    return sum(map(torch.numel, tensors_in(args)))


def run_named(name: str, function: Callable[..., T], *args: Any) -> T:
    """Call a function under a frame of this name, which the stack dump of a crash or an interrupt then shows."""

    def frame() -> T:
        return function(*args)

    frame.__code__ = frame.__code__.replace(co_name=f"<npu-testkit probe {name!r}>")
    with contextlib.ExitStack() as stack:
        if not faulthandler.is_enabled():
            faulthandler.enable(2, all_threads=False)
            stack.callback(faulthandler.disable)
        return frame()
