"""Matrix products of quantised operands, alone and in groups."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from npu_testkit._sim.operators import activations, dtypes
from npu_testkit._sim.operators.catalogue import operator
from npu_testkit._sim.operators.packing import npu_trans_quant_param, unpack_int4, unpack_scale, unpack_weight
from npu_testkit._sim.operators.quantizing import quantize, quantize_rows
from npu_testkit._sim.operators.support import (
    given,
    has_rank,
    has_shape,
    not_modelled,
    not_negative,
    one_of,
    plus,
    refuse,
    require,
    running_to_sizes,
    same_dtype,
    times,
    unwritten,
    wide,
)

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: torch.relu,
    2: lambda x: activations.gelu(x, "tanh"),
    4: activations.fast_gelu,
    5: functional.silu,
}


def _finish(values: Tensor, dtype: torch.dtype) -> Tensor:
    return quantize(values) if dtype == torch.int8 else values.to(dtype)


def _along_depth(table: Tensor, depth: int, group_size: int = 0) -> Tensor:
    """Repeat a table of [group, column] for each row of a weight."""
    table = torch.atleast_2d(wide(table))
    if len(table) == 1:
        return table
    group_size = group_size or depth // len(table)
    require(group_size and len(table) == -(-depth // group_size), f"{len(table)} groups do not fit a depth of {depth}")
    return table.repeat_interleave(group_size, 0)[:depth]


def _dequantized_weight(x: Tensor, weight: Tensor, scale: Tensor, offset: Tensor | None, group_size: int = 0) -> Tensor:
    """Return the weight as the matrix unit receives it, which is in x's dtype."""
    if weight.is_floating_point() or not (x.is_floating_point() and scale.is_floating_point()):
        raise not_modelled(f"weight quantisation with x {x.dtype}, weight {weight.dtype} and scale {scale.dtype}")
    depth = x.shape[-1]
    working = torch.float32 if x.dtype == torch.bfloat16 else x.dtype  # as in the vendor's references
    values = unpack_weight(weight, depth).to(working)
    if offset is not None:
        values = values + _along_depth(offset, depth, group_size).to(working).expand_as(values)
    return wide((values * _along_depth(scale, depth, group_size).to(working).expand_as(values)).to(x.dtype))


def _integer_product(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply int8 or packed int4 operands exactly."""
    if x.is_floating_point() or weight.is_floating_point():
        raise not_modelled(f"a quantised product of {x.dtype} and {weight.dtype}")
    one_of("the operands' dtypes", (x.dtype, weight.dtype), [(torch.int8,) * 2, (torch.int32,) * 2])
    x = unpack_int4(x) if x.dtype == torch.int32 else x
    return x.double() @ unpack_weight(weight, x.shape[-1]).double()


def _int4_product_by_groups(
    x: Tensor, weight: Tensor, scale: Tensor, correction: Tensor | None, group_size: int = 0
) -> Tensor:
    """Multiply by an int4 weight whose scale changes along the depth.

    For an int4 x the correction is the weight's zero point. An int8 x is split into two int4 halves, which takes 8
    from every element; the correction is then what the caller has worked out to put that back.
    """
    values = wide(unpack_int4(x)) if x.dtype == torch.int32 else wide(x) - 8
    depth = values.shape[-1]
    columns, scales = wide(unpack_weight(weight, depth)), _along_depth(unpack_scale(scale)[0], depth, group_size)
    if x.dtype == torch.int8:
        return values @ (columns * scales) + given("the correction for an int4 weight", correction)
    if correction is not None:
        columns = columns - _along_depth(correction, depth, group_size)
    return values @ (columns * scales)


def _has_groups(x: Tensor, weight: Tensor, scale: Tensor | None) -> bool:
    by_rows = scale is not None and scale.dim() == 2 and len(scale) > 1
    return weight.dtype == torch.int32 and (x.dtype == torch.int8 or by_rows)


def _column(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.reshape(-1, 1)


def _scaled_product(
    x: Tensor, weight: Tensor, scale: Tensor | None, token_scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """An integer bias joins the accumulator, and a float one the scaled result."""
    sums = _integer_product(x, weight)
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias, None
    if dtype == torch.int32:
        require(token_scale is None and bias is None, "an int32 result takes no scale per token and no float bias")
        return sums
    factor, offset = unpack_scale(given("scale", scale))
    require(factor.numel() in (1, sums.shape[-1]), f"scale has {factor.numel()} values for {sums.shape[-1]} columns")
    result = plus(times(sums.float() * factor.flatten(), _column(token_scale)), bias)
    return plus(result, offset if dtype == torch.int8 else None)


@operator()
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
) -> Tensor:
    dtype = dtypes.decode(output_dtype)
    one_of("output_dtype", dtype, (torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32))
    has_rank("x1", x1, 2, 3, 4, 5, 6)
    has_rank("x2", x2, 2, 3, 4, 5, 6)
    require(len(group_sizes or ()) in (0, 3), f"group_sizes must have 3 entries, not {group_sizes}")
    not_negative(group_sizes=group_sizes or ())
    *other_groups, depth_group = group_sizes or [0]
    if _has_groups(x1, x2, scale):
        refuse(bias=bias, group_sizes=max(other_groups, default=0) > 1)
        return _finish(
            times(_int4_product_by_groups(x1, x2, scale, offset, depth_group), _column(pertoken_scale)), dtype
        )
    refuse(group_sizes=any(group_sizes or ()), offset=offset is not None and dtype == torch.int32)
    if scale.dtype == torch.float32 and pertoken_scale is None and dtype not in (torch.bfloat16, torch.int32):
        scale = npu_trans_quant_param(scale)  # as torch_npu does, which cuts it
    return _finish(plus(_scaled_product(x1, x2, scale, pertoken_scale, bias, dtype), offset), dtype)


@operator()
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> Tensor:
    refuse(weight_dtype=weight_dtype)
    one_of("inner_precise", inner_precise, (0, 1))  # 1 permits less precision, and does not demand it
    has_rank("x", x, 2)
    has_rank("weight", weight, 2)
    require(
        antiquant_group_size % 32 == 0 and 0 <= antiquant_group_size < max(x.shape[1], 1),
        f"antiquant_group_size must be 0, or a multiple of 32 below the depth {x.shape[1]}, not {antiquant_group_size}",
    )
    y = plus(wide(x) @ _dequantized_weight(x, weight, antiquant_scale, antiquant_offset, antiquant_group_size), bias)
    if quant_scale is None and quant_offset is None:
        return y.to(x.dtype)
    factor, packed_offset = unpack_scale(given("quant_scale", quant_scale))
    return quantize(plus(plus(y * factor, packed_offset), quant_offset))


def _groups(group_list: Tensor | Sequence[int], kind: int, total: int) -> list[tuple[int, int]]:
    """Return the weight's number and the size of each group, in the order of x."""
    entries: list[Any] = group_list.tolist() if isinstance(group_list, Tensor) else list(group_list)
    numbers = [entry[0] for entry in entries] if kind == 2 else range(len(entries))
    if kind:
        entries = list(itertools.accumulate(entry[1] if kind == 2 else entry for entry in entries))
    return list(zip(numbers, running_to_sizes(entries, total, "group_list"), strict=True))


def _cut(tensor: Tensor, groups: list[tuple[int, int]], dim: int = 0) -> list[Tensor]:
    sizes = [size for _, size in groups]
    return list(tensor.narrow(dim, 0, sum(sizes)).split(sizes, dim))


@operator()
def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    *,
    bias: list[Tensor] | None = None,
    scale: list[Tensor] | None = None,
    antiquant_scale: list[Tensor] | None = None,
    antiquant_offset: list[Tensor] | None = None,
    per_token_scale: list[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,  # a hint for speed only
    output_dtype: int | None = None,
) -> list[Tensor]:
    require(x and weight, "x and weight must each hold a tensor")
    if group_type is None and isinstance(group_list, Sequence):
        group_type = 0
    one_of("group_type", group_type, (-1, 0, 2))
    one_of("split_item", split_item or 0, (0, 1, 2, 3))
    one_of("group_list_type", group_list_type or 0, (0, 1, 2))
    one_of("act_type", act_type or 0, _ACTIVATIONS)
    dtype, activate = dtypes.decode(output_dtype, x[0].dtype), _ACTIVATIONS[act_type or 0]
    stacked, joined = len(weight) == 1 and weight[0].dim() == 3, split_item in (2, 3)
    weights = list(weight[0]) if stacked else weight
    require(not (stacked and isinstance(group_list, Sequence)), "a stacked weight takes a tensor for group_list")

    groups = [(number, len(part)) for number, part in enumerate(x)]
    parts, token_scales = x, per_token_scale
    if group_type == -1:
        require(group_list is None, "group_type -1 takes no group_list")
    elif group_type == 2:
        refuse(**{"group_type=2 with several inputs": len(x) > 1, "per_token_scale with group_type=2": per_token_scale})
        groups = _groups(given("group_list", group_list), group_list_type or 0, x[0].shape[1])
        parts, weights = _cut(x[0], groups, 1), _cut(weight[0], groups) if len(weight) == 1 else weight
    elif len(x) == 1:
        has_rank("x", x[0], 2)
        groups = _groups(given("group_list", group_list), group_list_type or 0, len(x[0]))
        parts, token_scales = _cut(x[0], groups), per_token_scale and _cut(per_token_scale[0], groups)
    elif group_list is not None:
        listed = _groups(group_list, group_list_type or 0, sum(map(len, x)))
        require(listed == groups, "group_list must agree with the number of rows in each x")
    require(len(groups) == len(weights), f"there are {len(groups)} groups, but {len(weights)} weights")

    def of_group(tensors: list[Tensor] | None, number: int) -> Tensor | None:
        return (tensors[0] if stacked else tensors)[number] if tensors else None

    def product(part: Tensor, number: int, token_scale: Tensor | None) -> Tensor:
        matrix, term, factor = weights[number], of_group(bias, number), of_group(scale, number)
        if not part.is_floating_point():
            require(not (antiquant_scale or antiquant_offset), "an integer x takes scale, not antiquant_scale")
            if _has_groups(part, matrix, factor):
                return times(_int4_product_by_groups(part, matrix, given("scale", factor), term), _column(token_scale))
            return _scaled_product(part, matrix, factor, token_scale, term, dtype)
        refuse(**{"scale with a float x": factor, "per_token_scale with a float x": token_scale})
        if antiquant_scale or antiquant_offset:
            factor = given("antiquant_scale", of_group(antiquant_scale, number))
            return plus(
                wide(part) @ _dequantized_weight(part, matrix, factor, of_group(antiquant_offset, number)), term
            )
        same_dtype(x=part, weight=matrix)
        return plus(wide(part) @ wide(matrix), term)

    results = [
        _finish(activate(product(part, number, token_scales[position] if token_scales else None)), dtype)
        for position, (part, (number, _)) in enumerate(zip(parts, groups, strict=True))
    ]
    if not joined:
        return results
    if group_type == 2:
        return [torch.stack(results)]
    rows = torch.cat(results)
    return [torch.cat([rows, unwritten(rows.new_empty(sum(map(len, x)) - len(rows), rows.shape[1]))])]


@operator()
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: list[Tensor],
    weight_scale: list[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    dequant_dtype: int | None = 6,  # the stand-in always works in fp32
    quant_dtype: int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    require(len(weight) == len(weight_scale) == 1, "weight and weight_scale must each hold one tensor")
    one_of("group_list_type", group_list_type or 0, (0, 1))
    experts, scales = weight[0], weight_scale[0]
    refuse(**{"int4 operands": torch.int32 in (x.dtype, experts.dtype)})
    require(x.dtype.itemsize == experts.dtype.itemsize == 1, f"x and weight must have 8-bit dtypes, not {x.dtype}")
    has_rank("x", x, 2)
    has_rank("weight", experts, 3, 5)
    has_shape("x_scale", x_scale, len(x))
    if experts.dim() == 5:  # [expert, column block, row block, row, column]
        experts = experts.permute(0, 2, 3, 1, 4).flatten(3).flatten(1, 2)
    has_shape("weight_scale", scales, None, experts.shape[-1])
    sizes = running_to_sizes((group_list.cumsum(0) if group_list_type else group_list).tolist(), len(x), "group_list")
    require(len(sizes) == len(experts) == len(scales), "group_list, weight and weight_scale must have as many groups")
    groups = zip(x[: sum(sizes)].split(sizes), experts, scales, strict=True)
    products = torch.cat([(rows.double() @ expert.double()).float() * scale.float() for rows, expert, scale in groups])
    padded = functional.pad(products, (0, 0, 0, len(x) - len(products)))
    # The manual gives 0 for int8, and the schema 1.
    return quantize_rows(activations.swiglu(padded * x_scale.unsqueeze(-1)), dtypes.decode(quant_dtype or None))
