"""The legacy constructors: torch.npu.FloatTensor and its kin."""

from __future__ import annotations

from typing import Any

import torch


class _TensorType(type):
    dtype: torch.dtype
    layout, is_sparse = torch.strided, False

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and (instance.device.type, instance.dtype) == ("npu", cls.dtype)

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        device = torch.device("npu" if kwargs.get("device") is None else kwargs["device"])
        if device.type != "npu":
            raise RuntimeError(f"{cls.__name__} makes tensors on the npu, not on {device}")
        return torch.empty(0, dtype=cls.dtype, device=device).new(*args, **kwargs)


def _tensor_type(kind: str) -> _TensorType:
    namespace = {"dtype": getattr(torch, f"{kind}Tensor").dtype, "__module__": "torch.npu"}
    # Tensor.type() goes by the class's own name, so that has to be the qualified one.
    return _TensorType(f"torch.npu.{kind}Tensor", (), namespace)


TYPES = {
    f"{kind}Tensor": _tensor_type(kind)
    for kind in ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")
}
