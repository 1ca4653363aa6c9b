"""Making `tensor.to("npu")` go to the current card.

torch asks the device guard for a missing index, and the guard of a Python backend always answers 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._sim import machine, memory, tracing

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_KEYS = [f"{kind}{device}" for kind in ("", "Autograd", "Sparse", "SparseCsr") for device in ("CPU", "PrivateUse1")]

libraries: list[torch.library.Library] = []


def _with_index(value: Any) -> Any:
    is_npu = isinstance(value, torch.device) and value.type == "npu"
    return memory.DEVICES[machine.card_of(value)] if is_npu else value


def _filling_in_the_index(operator: Any) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        options = {name: _with_index(value) for name, value in kwargs.items()}
        return operator._op_dk(_COMPOSITE, *map(_with_index, args), **options)

    tracing.hide(kernel)
    return kernel


def install() -> None:
    if machine.count == 1:
        return  # the guard is right, and host tensors need not pay for a Python kernel
    library = torch.library.Library("aten", "IMPL")
    libraries.append(library)
    for operator in (torch.ops.aten.to.device, torch.ops.aten.to.dtype_layout):
        for key in _KEYS:
            library.impl(operator, _filling_in_the_index(operator), key)
