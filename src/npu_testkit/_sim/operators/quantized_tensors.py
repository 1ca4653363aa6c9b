"""torch's quantized tensors on the device. As on a card, they can be made, read, viewed and moved, and little else."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_SUPPORTED = frozenset(
    """_to_copy _unsafe_view alias as_strided clone dequantize detach int_repr permute q_per_channel_axis
    q_per_channel_scales q_per_channel_zero_points q_scale q_zero_point qscheme select slice t transpose view""".split()
)


class QuantizedTensor(Tensor):
    """Stands for a quantized CPU tensor, since torch gives Python no way to make one on another device."""

    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator.overloadpacket.__name__ not in _SUPPORTED:
            raise NotImplementedError(f"{operator.name()} does not take a quantized tensor on the npu; dequantize it")
        tensor, options = args[0], dict(kwargs or {})
        device = torch.device(options.pop("device", None) or tensor.device)
        if operator is torch.ops.aten._to_copy.default:
            result = tensor.host.clone()
        else:
            result = operator(tensor.host, *args[1:], **options)

        def place(host: Tensor) -> Tensor:
            return to_device(host, device) if host.is_quantized and device.type == "npu" else host.to(device)

        return pytree.tree_map_only(Tensor, place, result)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{repr(self.host)[:-1]}, device='{self.device}')"


def to_device(host: Tensor, device: torch.device) -> Tensor:
    wrapper: QuantizedTensor = Tensor._make_wrapper_subclass(
        QuantizedTensor, host.shape, host.stride(), dtype=host.dtype, device=device
    )
    wrapper.host = host
    return wrapper
