"""Running out of a card's memory before the host has tried to fill a result that large."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._sim import machine, usage

_WIDEST = 16  # bytes


def require_room(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Work out the size of the results on meta tensors, if the arguments could make them too large at all."""
    leaves = pytree.tree_leaves((args, kwargs))
    devices = (each.device if isinstance(each, torch.Tensor) else each for each in reversed(leaves))
    device = next((each for each in devices if isinstance(each, torch.device) and each.type == "npu"), None)
    sizes = (each.numel() if isinstance(each, torch.Tensor) else each for each in leaves)
    bound = math.prod(max(abs(each), 1) for each in sizes if isinstance(each, int))
    if device is None or (card := usage.of_card[machine.card_of(device)]).has_room(bound * _WIDEST):
        return
    try:
        with torch._C._DisableTorchDispatch():
            args, kwargs = map_tensors(lambda each: torch.empty_like(each, device="meta"), (args, kwargs))
            results = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except (RuntimeError, TypeError, IndexError, ValueError):  # the call's own error will say more
        return
    given = tensors_in(args, kwargs)
    card.require_room(sum(each.nbytes for each in tensors_in(results) if not any(each is x for x in given)))
