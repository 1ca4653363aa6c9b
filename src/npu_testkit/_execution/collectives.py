"""Keeping collectives out of the runs that ranks make a different number of times, where they would wait for ever."""

from __future__ import annotations

import contextlib
from typing import Any, Literal

import torch

from npu_testkit._execution.interception import Interceptor

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_GROUP_NAMES = ("hcom", "group_ep")  # the parameters by which torch_npu's fused operators are given a group
_ADVICE = {
    "reference": (
        "The CPU side of this check calls the collective {name}. Each rank runs that side as often as its own result "
        "needs, so it must not communicate. Give reference= a function that computes this rank's result by itself, "
        "from the inputs of all ranks."
    ),
    "probe": (
        "The function calls the collective {name}, so it cannot be probed: each rank would run it a different number "
        "of times. Check it without probes."
    ),
}


class CollectiveError(ValueError):
    """A check would have run a collective on some ranks only."""


def several_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def refuse_collectives(run: Literal["reference", "probe"]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which a collective raises CollectiveError before it starts, if there are several ranks."""
    return _Refusal(_ADVICE[run]) if several_ranks() else contextlib.nullcontext()


class _Refusal(Interceptor):
    def __init__(self, advice: str) -> None:
        super().__init__()
        self._advice = advice

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor goes first, so that its collectives are seen too
        if func.namespace in _NAMESPACES or any(each.name in _GROUP_NAMES for each in func._schema.arguments):
            raise CollectiveError(self._advice.format(name=func.name()))
        return func(*args, **(kwargs or {}))
