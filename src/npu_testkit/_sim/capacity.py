"""Running out of a card's memory before the host has tried to fill a result that large."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._sim import machine, usage

_WIDEST = 16  # bytes


def require_room(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Work out the size of the results on meta tensors, if the arguments could make them too large at all."""
    device, bound = None, 1
    for argument in (*args, *kwargs.values()):
        for each in argument if isinstance(argument, (list, tuple)) else (argument,):
            if isinstance(each, int):
                bound *= abs(each) or 1
            elif isinstance(each, torch.Tensor):
                bound *= each.numel() or 1
                device = each.device if each.device.type == "npu" else device
            elif isinstance(each, torch.device) and each.type == "npu":
                device = each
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
