"""The `_foreach_` kernels that round after each step in fp16. op-plugin's tests show which: `_foreach_add` does not."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim import tracing
from npu_testkit._sim.signature import Signature, find_operator

_BY_TORCH = torch._C.DispatchKey.CompositeExplicitAutograd
_FORMS = ("Scalar", "ScalarList", "Tensor")
# Each operator's overloads, and its term before the scalar is applied.
_TERMS: dict[str, tuple[tuple[str, ...], Callable[..., Tensor]]] = {
    "_foreach_sub": (("List",), torch.neg),
    "_foreach_addcmul": (_FORMS, torch.mul),
    "_foreach_addcdiv": (_FORMS, torch.div),
}
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def _kernel(qualified_name: str, term: Callable[..., Tensor]) -> Callable[..., Any]:
    read_signature = functools.cache(lambda: Signature(find_operator(qualified_name)))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        signature = read_signature()
        call = signature.bind(args, kwargs)
        scalars = call.pop(signature.names[-1], 1)
        targets, *operands = lists = list(call.values())
        if isinstance(scalars, Tensor) and scalars.is_cpu:
            scalars = scalars.tolist()
        scalars = scalars if isinstance(scalars, list) else [scalars] * len(targets)
        stepwise = all(len(each) == len(targets) for each in (scalars, *operands)) and all(
            tensor.dtype == torch.float16 for tensors in lists for tensor in tensors
        )
        if not stepwise or not all(isinstance(scalar, int | float) for scalar in scalars):
            return signature.operator._op_dk(_BY_TORCH, *args, **kwargs)
        add = Tensor.add_ if signature.written else Tensor.add
        rows = zip(targets, scalars, *operands, strict=True)
        results = [add(target, term(*factors) * scalar) for target, scalar, *factors in rows]
        return None if signature.written else results

    return kernel


def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name, (overloads, term) in _TERMS.items():
        for qualified_name in (f"aten::{name}{suffix}.{overload}" for suffix in ("", "_") for overload in overloads):
            kernel = _kernel(qualified_name, term)
            tracing.hide(kernel)
            library.m.impl(qualified_name, "PrivateUse1", kernel, False)  # type: ignore[union-attr]
