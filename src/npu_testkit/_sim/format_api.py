"""torch_npu's format functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, SupportsIndex, TypeVar

import torch
from torch._subclasses import fake_tensor

from npu_testkit._layout.ids import BASE_OF, NZ_BLOCK_WIDTHS, PLAIN, Format
from npu_testkit._sim import machine, memory, state, tracing
from npu_testkit._sim.rules import formats

__all__ = ["empty_with_format", "get_npu_format", "get_storage_size", "npu_format_cast", "npu_format_cast_"]

_OPTIONS = "*, int? customize_dtype=None, int? input_dtype=None"
_FACTORY = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"
_SCHEMAS = (
    f"npu_format_cast(Tensor input, int acl_format, {_OPTIONS}) -> Tensor",
    f"npu_format_cast.Tensor(Tensor input, Tensor dst, {_OPTIONS}) -> Tensor",
    f"npu_format_cast_.acl_format(Tensor(a!) input, int acl_format, {_OPTIONS}) -> Tensor(a!)",
    f"npu_format_cast_(Tensor(a!) input, Tensor src, {_OPTIONS}) -> Tensor(a!)",
    "get_npu_format(Tensor input) -> int",
    "get_storage_size(Tensor input) -> int",
    f"empty_with_format(int[] size, *, {_FACTORY}, int acl_format=2, int? base_addr_aligned_kb=None) -> Tensor",
)
_library = torch.library.Library("npu", "FRAGMENT")
_Given = ParamSpec("_Given")
_Result = TypeVar("_Result")


def _as_operator(function: Callable[_Given, _Result]) -> Callable[_Given, _Result]:
    """The real ones are operators, for which torch raises RuntimeError if the arguments fit no schema."""

    @functools.wraps(function)
    def operator(*args: _Given.args, **kwargs: _Given.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except TypeError as error:
            raise RuntimeError(f"npu::{function.__name__}: {error}") from None

    return operator


def _memory(tensor: torch.Tensor) -> memory.Memory:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor.device.type != "npu":
        raise NotImplementedError("Expected NPU tensor, please check whether the input tensor device is correct.")
    if fake_tensor.is_fake(tensor):  # it has no storage to ask; torch.compile takes this error for a graph break
        raise fake_tensor.UnsupportedOperatorException(torch.ops.npu.get_npu_format.default)
    return memory.memory_of(tensor.untyped_storage())


def _known(number: int) -> Format:
    if not isinstance(number, SupportsIndex):
        raise TypeError(f"acl_format must be a Format or its id, not {type(number).__name__}")
    if number not in BASE_OF:
        raise RuntimeError(f"unknown format type:{number:d}")
    return Format(number)


def _either(acl_format: Any, tensor: Any, name: str) -> Any:
    if (acl_format is None) == (tensor is None):
        raise TypeError(f"give either acl_format or {name}")
    return acl_format if tensor is None else tensor


class _Recast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, request: Format) -> torch.Tensor:
        return formats.recast(tensor, request)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


@_as_operator
def get_npu_format(tensor: torch.Tensor) -> Format:
    return _memory(tensor).format


@_as_operator
def get_storage_size(input: torch.Tensor) -> int:
    """Return the number of elements in the padded storage."""
    return _memory(input).host.nbytes() // input.dtype.itemsize


@_as_operator
def npu_format_cast(
    input: torch.Tensor,
    acl_format: Any = None,
    *,
    dst: Any = None,
    customize_dtype: Any = None,
    input_dtype: Any = None,
) -> torch.Tensor:
    """Return `input` in a format: the one named, or that of a tensor."""
    acl_format = _either(acl_format, dst, "dst")
    if customize_dtype is not None or input_dtype is not None:
        raise NotImplementedError("the simulator does not model npu_format_cast's customize_dtype and input_dtype")
    held = _memory(input)
    current = held.format
    request = get_npu_format(acl_format) if isinstance(acl_format, torch.Tensor) else _known(acl_format)
    if request == current:
        return input
    if request in PLAIN and current in PLAIN:
        held.label = request  # no data moves, so every view of the storage changes label
        return input
    if current not in PLAIN and request not in PLAIN and BASE_OF[current] != BASE_OF[request]:
        raise RuntimeError(f"unsupported cast from {current} to {request}")
    if not state.chip.family.internal_formats and (request == Format.FRACTAL_NZ or request in NZ_BLOCK_WIDTHS):
        request = Format.FRACTAL_NZ  # this chip takes NZ weights whatever the switch says
    else:
        request = formats.permitted(request)
    return _Recast.apply(input, request)  # type: ignore[no-any-return,no-untyped-call]


@_as_operator
def npu_format_cast_(input: torch.Tensor, acl_format: Any = None, *, src: Any = None, **options: Any) -> torch.Tensor:
    """Give `input` a format; or, given a tensor, give `input` that tensor's values."""
    acl_format = _either(acl_format, src, "src")
    if isinstance(acl_format, torch.Tensor):
        return input.copy_(npu_format_cast(acl_format, get_npu_format(acl_format), **options))
    cast = npu_format_cast(input.detach(), acl_format, **options)
    return memory.point(input, cast.untyped_storage(), memory.geometry_of(cast))


@_as_operator
def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | str | None = None,
    pin_memory: bool | None = None,
    acl_format: int = Format.ND,
    base_addr_aligned_kb: int | None = None,
) -> torch.Tensor:
    if layout not in (None, torch.strided) or pin_memory or base_addr_aligned_kb is not None:
        raise NotImplementedError("the simulator does not model layout, pin_memory and base_addr_aligned_kb")
    if device is None or torch.device(device).type != "npu":
        raise RuntimeError(f"empty_with_format needs an NPU device, not {device}")
    card = machine.card_of(torch.device(device))
    format = formats.allocated(_known(acl_format), len(size))
    return formats.adopt_as(torch.empty(size, dtype=dtype, device=memory.HOST), format, card)


def install() -> None:
    for name in __all__:
        tracing.break_graph_at(globals()[name])
    for schema in _SCHEMAS:
        name = schema.partition("(")[0]
        _library.define(schema)
        _library.impl(name, globals()[name.partition(".")[0]], "CompositeImplicitAutograd")
