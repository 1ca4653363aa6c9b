"""Exact equality, under which a NaN equals itself."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

_GLANCE, _SMALL = 256, 2**15
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def on_host(tensor: torch.Tensor, *, copy: bool = False) -> torch.Tensor:
    """Return a tensor's values as an ordinary dense CPU tensor."""
    values = tensor.detach()
    if copy or not values.is_cpu:
        values = values.to("cpu", copy=copy)
    if values._is_zerotensor():  # some derivatives return zeros that have no memory
        return values.clone()
    if values.is_nested:
        padded: torch.Tensor = torch.nested.to_padded_tensor(values, 0)
        return padded
    if values.is_quantized:
        return values.dequantize()
    if values.layout != torch.strided:
        return values.to_dense()
    return values.resolve_conj().resolve_neg() if values.is_conj() or values.is_neg() else values


def is_numeric_array(value: object) -> bool:
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc"


def from_array(array: Any) -> torch.Tensor:
    """Return a copy of a numeric array, whatever its strides and byte order."""
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's bits."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return values.view(_INTEGERS[values.itemsize])


def _are_equal(ours: np.ndarray[Any, Any], theirs: np.ndarray[Any, Any]) -> bool:
    """numpy compares several times faster than torch.equal, and a difference nearly always shows at the start."""
    if ours.size <= _SMALL:
        return ours.tobytes() == theirs.tobytes()
    return ours.flat[:_GLANCE].tobytes() == theirs.flat[:_GLANCE].tobytes() and np.array_equal(ours, theirs)


def same_bits(first: torch.Tensor, second: torch.Tensor, *, any_nan: bool = False) -> bool:
    """With `any_nan`, NaNs are the same whatever their sign and payload, which arithmetic on one may change."""
    if first.dtype != second.dtype:
        return False
    ours, theirs = as_integers(on_host(first)).numpy(), as_integers(on_host(second)).numpy()
    if ours.shape == theirs.shape and _are_equal(ours, theirs):
        return True
    if not (any_nan and first.is_floating_point() and ours.shape == theirs.shape):
        return False
    if not math.isnan(on_host(first).flatten()[int((ours != theirs).argmax())].item()):
        return False
    return bool(((ours == theirs) | (on_host(first).isnan() & on_host(second).isnan()).numpy()).all())


def differs(after: torch.Tensor, before: torch.Tensor) -> bool:
    """Tell whether a call changed a tensor. A mere cast, as in `self.table = self.table.to(x.dtype)`, is no change."""
    cast = before if after.dtype == before.dtype else on_host(before).to(after.dtype)
    return not same_bits(after, cast, any_nan=True)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a tensor other values, unseen by autograd. Its strides, format and aliases stay, as do bugs tied to them."""
    target = tensor.data
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if stride == 0 and size > 1:
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values.to(tensor.dtype))
