"""What a call leaves behind by assignment, as in `self.mean = ...` or `cache.append(key)`, and in numpy arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from npu_testkit._base import walker
from npu_testkit._execution.bits import is_numeric_array


def _attributes(module: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    inner = ((f"{name}." * bool(name), walker.stored_tensors(each)) for name, each in module.named_modules())
    return {prefix + name + path: tensor for name, held in inner for path, tensor in held.items()}


class Watch:
    """The places where a call's state lies, noted before the call. A module's are its tensors."""

    def __init__(self, arguments: Mapping[str, object], owners: object) -> None:
        self._arguments, self._modules = arguments, walker.outermost_modules(owners)
        self._before = self._places()
        self._arrays = {place: held.tobytes() for place, held in self._before.items() if isinstance(held, np.ndarray)}

    def _places(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for index, module in enumerate(self._modules):
            owner = f"module {index}'s " * bool(index)
            found.update(walker.registered(module, f"{owner}buffer ") | _attributes(module, f"{owner}attribute "))
        for root, argument in self._arguments.items():
            for place, held in walker.walk(argument, root, into_modules=False):
                if isinstance(held, torch.nn.Module):
                    found.update(walker.registered(held, f"{place}.") | _attributes(held, f"{place}."))
                elif isinstance(held, torch.Tensor) or (isinstance(held, np.ndarray) and is_numeric_array(held)):
                    found[place] = held
        return found

    def changes(self, inputs: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the tensors that took the place of inputs, by the input's name, and what else is new, by place."""
        after = self._places()
        kept = {id(held) for held in after.values()}
        dropped = {id(tensor): name for name, tensor in inputs.items() if id(tensor) not in kept}
        successors, others = {}, {}
        for place, held in after.items():
            before: Any = self._before.get(place)
            if held is before and (place not in self._arrays or held.tobytes() == self._arrays[place]):
                continue
            if id(before) in dropped and isinstance(held, torch.Tensor):
                successors[dropped[id(before)]] = held
            elif "._" not in place:  # a private attribute is its owner's business
                others[place] = held
        return successors, others
