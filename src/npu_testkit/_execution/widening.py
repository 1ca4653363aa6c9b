"""Higher precision for a test that makes its own tensors, and so has no inputs to convert."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from npu_testkit._base.operands import map_tensors
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, family
from npu_testkit._execution.setting import NotApplicableError, Setting


class Widening(Interceptor):
    """Widens each tensor as soon as it is made or cast. So it is rounded once, and counts as an input.

    Args:
        seen: Gets the dtypes that were widened.
    """

    def __init__(self, setting: Setting, seen: set[torch.dtype]) -> None:
        super().__init__()
        self._setting, self._seen = setting, seen
        self._made_as = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.dtype]()

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args and isinstance(args[0], torch.Tensor) and is_dense(args[0]) else None
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in family(operator)
        if is_random and first is not None and first.dtype in self._setting.dtypes.values():
            if (dtype := self._made_as.get(first.untyped_storage())) is None:
                raise NotApplicableError("random numbers depend on the dtype, which is not known here")
            result = map_tensors(self._widened, operator(first.to(dtype), *args[1:], **kwargs))
            return first.copy_(result) if operator._schema.is_mutable else result
        result = operator(*args, **kwargs)
        if operator._schema.is_mutable or (operator.is_view and family(operator) != "lift_fresh"):
            return result
        if first is None and isinstance(result, torch.Tensor) and is_dense(result):
            self._made_as[result.untyped_storage()] = result.dtype
        return map_tensors(self._widened, result)

    def _widened(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in self._setting.dtypes or not is_dense(tensor):
            return tensor
        self._seen.add(tensor.dtype)
        wide = tensor.to(self._setting.dtypes[tensor.dtype])
        if self._setting.perturb and wide.numel():
            wide.copy_(self._setting.perturb(on_host(wide), tensor.dtype, False))
        self._made_as[wide.untyped_storage()] = tensor.dtype
        return wide
