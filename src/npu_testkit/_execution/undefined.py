"""The parts of a result that a reference leaves undefined."""

from __future__ import annotations

import torch

_MARK = "_npu_testkit_undefined"


def undefined(tensor: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
    """Mark part of a reference's result as undefined, such as the rows of padding, and return the tensor.

    The device may give anything there, and no gradient is sent into it. Mark the very tensor that the reference
    returns, or the argument that it writes to: a tensor that is computed from it has no mark.

    Args:
        tensor: A result of the reference.
        where: A bool tensor that broadcasts to its shape, true where the result is undefined.

    Raises:
        TypeError: `tensor` is no tensor, or `where` is no bool tensor.
        ValueError: `where` does not broadcast to the tensor's shape.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"undefined marks a tensor, not {type(tensor).__name__}")
    if not isinstance(where, torch.Tensor) or where.dtype != torch.bool:
        raise TypeError(f"where must be a bool tensor, not {getattr(where, 'dtype', type(where).__name__)}")
    try:
        mask = where.cpu().expand(tensor.shape)
    except RuntimeError:
        raise ValueError(f"where has shape {tuple(where.shape)}, which does not fit {tuple(tensor.shape)}") from None
    earlier = mask_of(tensor)
    setattr(tensor, _MARK, mask.clone() if earlier is None else mask | earlier)
    return tensor


def mask_of(value: object) -> torch.Tensor | None:
    """Return a CPU mask of what `undefined` marked in a tensor."""
    return getattr(value, _MARK, None)
