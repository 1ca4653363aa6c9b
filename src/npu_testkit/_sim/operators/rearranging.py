"""Operators that move, select or convert elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators import dtypes
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.support import (
    has_rank,
    not_modelled,
    not_negative,
    one_of,
    refuse,
    require,
    same_dtype,
    same_shape,
)


def _fresh(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)


@operator(on_device=True)
def npu_transpose(self: Tensor, perm: Sequence[int], require_contiguous: bool = True) -> Tensor:
    refuse(**{"require_contiguous=False for a strided input": not (require_contiguous or self.is_contiguous())})
    not_negative(perm=perm)
    return _fresh(self.permute(list(perm)))


@operator(differentiable=True, on_device=True)
def npu_confusion_transpose(self: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool) -> Tensor:
    not_negative(perm=perm, shape=shape)
    self = self.flatten().view(self.shape)  # which makes its gradient contiguous, as the kernel's is
    return _fresh(
        self.permute(list(perm)).reshape(shape) if transpose_first else self.reshape(shape).permute(list(perm))
    )


@operator(differentiable=True, on_device=True)
def npu_dtype_cast(self: Tensor, dtype: int, input_dtype: int | None = None) -> Tensor:
    target = dtypes.decode(dtype)
    refuse(input_dtype=dtypes.decode(input_dtype, self.dtype) != self.dtype)
    if target == dtypes.INT4:
        raise not_modelled("a cast to int4")
    return self.to(target)


@operator(on_device=True, mutates=("self",))
def npu_dtype_cast_(self: Tensor, src: Tensor) -> Tensor:
    return self.copy_(src)


@operator(on_device=True, mutates=("self",))
def copy_memory_(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    same_dtype(self=self, src=src)
    same_shape(self=self, src=src)
    return self.copy_(src, non_blocking)


@operator(on_device=True)
def npu_broadcast(self: Tensor, size: Sequence[int]) -> Tensor:
    return _fresh(self.expand(size))


@operator(on_device=True)
def npu_reshape(self: Tensor, shape: Sequence[int], can_refresh: bool = False) -> Tensor:
    refuse(can_refresh=can_refresh)
    not_negative(shape=shape)
    return _fresh(self.reshape(shape))


@operator(on_device=True)
def npu_slice(self: Tensor, offsets: Sequence[int], size: Sequence[int]) -> Tensor:
    require(len(offsets) == len(size) == self.dim(), f"offsets and size must each have {self.dim()} entries")
    not_negative(size=size)
    for dim, (start, length) in enumerate(zip(offsets, size, strict=True)):
        self = self.narrow(dim, start, length)
    return _fresh(self)


@operator(on_device=True)
def npu_indexing(
    self: Tensor,
    begin: Sequence[int],
    end: Sequence[int],
    strides: Sequence[int],
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    refuse(begin_mask=begin_mask != 0, end_mask=end_mask != 0, ellipsis_mask=ellipsis_mask != 0)
    refuse(new_axis_mask=new_axis_mask != 0, shrink_axis_mask=shrink_axis_mask != 0)
    refuse(**{"strides below 1": min(strides, default=1) < 1})
    require(len(begin) == len(end) == len(strides) == self.dim(), "begin, end and strides must each match the rank")
    fits = all(0 <= first <= last <= size for first, last, size in zip(begin, end, self.shape, strict=True))
    require(fits, f"{list(begin)} to {list(end)} must lie within the shape {list(self.shape)}")
    return _fresh(self[tuple(map(slice, begin, end, strides))])


@operator(on_device=True)
def npu_pad(input: Tensor, paddings: Sequence[int]) -> Tensor:
    """Pad with zeros. Unlike torch's, the (before, after) pairs start at the first dimension."""
    require(len(paddings) == 2 * input.dim(), f"paddings must have {2 * input.dim()} entries, not {len(paddings)}")
    return functional.pad(input, [paddings[2 * dim + side] for dim in range(input.dim())[::-1] for side in (0, 1)])


@operator()
def npu_one_hot(
    self: Tensor, num_classes: int = -1, depth: int = 1, on_value: float = 1, off_value: float = 0
) -> Tensor:
    """`depth` is the number of classes. Despite its name, `num_classes` is the position of the new axis."""
    refuse(num_classes=num_classes not in (-1, self.dim()))
    hot = self.unsqueeze(-1) == torch.arange(depth)
    return torch.where(hot, float(on_value), float(off_value)).float()


@operator(differentiable=True, on_device=True)
def npu_max(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = self.max(dim, keepdim)
    return values, indices.int()


@operator(differentiable=True, on_device=True)
def npu_min(self: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, indices = self.min(dim, keepdim)
    return values, indices.int()


@operator(on_device=True)
def npu_sort_v2(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    return self.sort(dim=dim, descending=descending).values


@operator(differentiable=True, on_device=True)
def npu_gather_sparse_index(input: Tensor, index: Tensor) -> Tensor:
    has_rank("input", input, 2)
    return functional.embedding(index, input)


@operator(mutates=("self",))
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    same_dtype(self=self, updates=updates)
    require(indices.ge(0).all(), "indices holds a negative number, for which a card's result is not defined")
    return self.index_put_(indices.long().unbind(-1), updates)


@operator()
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return npu_scatter_nd_update_(self.clone(), indices, updates)


@operator(mutates=("self",))
def scatter_update_(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Write each batch entry's update along `axis`, from that entry's own start."""
    same_dtype(self=self, updates=updates)
    refuse(**{"indices of more than one dimension": indices.dim() > 1})
    require(axis % self.dim(), "axis must not be the batch dimension")
    require(indices.numel() == len(updates), f"indices has {indices.numel()} entries for {len(updates)} updates")
    for entry, start in enumerate(indices.flatten().tolist()):
        self.narrow(axis, start, updates.shape[axis])[entry] = updates[entry]
    return self


@operator()
def scatter_update(self: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(self.clone(), indices, updates, axis)


@operator()
def npu_masked_fill_range(self: Tensor, start: Tensor, end: Tensor, value: Tensor, axis: int = -1) -> Tensor:
    """Fill [start[i, j], end[i, j]) along `axis` with value[i]. Along the last axis, j is the batch entry."""
    has_rank("self", self, 1, 2, 3)
    has_rank("start", start, 2)
    same_dtype(self=self, value=value)
    one_of("axis", axis, range(-self.dim(), self.dim()))
    result = self.clone()
    per_entry = self.dim() > 1 and axis % self.dim() == self.dim() - 1
    for starts, ends, filler in zip(start.tolist(), end.tolist(), value, strict=True):
        for entry, (first, last) in enumerate(zip(starts, ends, strict=True)):
            (result[entry].movedim(-1, 0) if per_entry else result.movedim(axis, 0))[first:last] = filler
    return result


@operator(on_device=True)
def npu_prefetch(self: Tensor, dependency: Tensor | None, max_size: int, offset: int = 0) -> None:
    """Warm a cache, which changes no value."""
    require(
        max_size > 0 and offset >= 0, f"max_size must be positive and offset not negative, not {max_size}, {offset}"
    )
    require(offset < self.nbytes, f"offset {offset} lies outside the tensor's {self.nbytes} bytes")


@operator(on_device=True)
def npu_alloc_float_status(self: Tensor) -> Tensor:
    return self.new_zeros(8, dtype=torch.float32)
