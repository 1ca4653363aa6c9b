"""Which storage format a tensor gets, and putting it there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_testkit._base.operands import tensors_in
from npu_testkit._layout.ids import BASE_OF, PLAIN, Format
from npu_testkit._sim import memory, state
from npu_testkit._sim.memory import Blocks, Memory
from npu_testkit._sim.signature import Arguments, Signature
from npu_testkit._sim.transfer import Transfer


def format_of(tensor: torch.Tensor) -> Format:
    return memory.memory_of(tensor.untyped_storage()).format


def permitted(request: Format) -> Format:
    """Swap an internal format for its base where the switch forbids it."""
    if request in PLAIN or state.switches.allow_internal_format:
        return request
    state.warn_once(
        "Cannot create tensor with internal format while allow_internal_format=False, "
        "tensor will be created with base format."
    )
    return BASE_OF[request]


def allocated(request: Format, rank: int) -> Format:
    """Return the format that a new storage of this rank gets when `request` is asked for."""
    base = BASE_OF[request]
    if base == Format.ND and request != Format.ND and rank < 2:
        state.warn_once("Cannot create tensor with NZ format while dim < 2, tensor will be created with ND format.")
        return Format.ND
    if rank == 0:
        return Format.ND
    if request in (Format.ND, Format.NCHW):
        return Format.NCHW if rank == 4 else Format.ND
    if request == Format.NCDHW:
        return memory.default_format(rank)
    if (request == Format.NHWC and rank != 4) or (base == Format.NCDHW and rank < 5):
        raise RuntimeError(f"dim ({rank}) cannot convert to {request}")
    return request


def store(logical: torch.UntypedStorage, geometry: memory.Geometry, format: Format, card: int) -> torch.UntypedStorage:
    """Return a device storage that takes over the bytes of a row-major host tensor, in the format."""
    blocks = None if format in PLAIN else Blocks.of(format, geometry[1], geometry[0])
    held = Memory(card, blocks.pack(logical) if blocks else logical, geometry)
    held.label, held.blocks = format, blocks
    return memory.device_storage(held)


def adopt_as(host: torch.Tensor, format: Format, card: int) -> torch.Tensor:
    host = host.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    geometry = memory.geometry_of(host)
    return memory.device_view(store(host.untyped_storage(), geometry, format, card), geometry)


def _holds_row_major_tensor(held: Memory, dtype: torch.dtype) -> bool:
    born_dtype, sizes, strides, offset = held.geometry
    size = held.blocks.logical_bytes if held.blocks else held.host.nbytes()
    contiguous = torch._prims_common.make_contiguous_strides_for(tuple(sizes))
    row_major = all(size == 1 or a == b for size, a, b in zip(sizes, strides, contiguous, strict=True))
    return born_dtype == dtype and offset == 0 and row_major and size == memory.bytes_needed(held.geometry)


def recast(tensor: torch.Tensor, request: Format) -> torch.Tensor:
    """Return a view like `tensor` of a copy of its whole storage, in the format allocated for `request`."""
    held = memory.memory_of(tensor.untyped_storage())
    if not _holds_row_major_tensor(held, tensor.dtype) or tensor.is_conj() or tensor.is_neg():
        return adopt_as(Transfer().read(tensor), allocated(request, tensor.dim()), held.card)
    format = allocated(request, len(held.geometry[1]))
    logical = held.blocks.unpack(held.host) if held.blocks else held.host.clone()
    return memory.device_view(store(logical, held.geometry, format, held.card), memory.geometry_of(tensor))


def reformat_storage(tensor: torch.Tensor, request: Format) -> None:
    """Change the format of the tensor's own storage, which stays the same object for whoever else holds it."""
    cast, held = recast(tensor, request), memory.memory_of(tensor.untyped_storage())
    new = memory.memory_of(cast.untyped_storage())
    held.reset(new.host, new.geometry)
    held.label, held.blocks = new.label, new.blocks
    memory.point(tensor, memory.follow_host(tensor.untyped_storage()), memory.geometry_of(cast))


def _keeps_format_when_cloned(view: torch.Tensor) -> bool:
    """It is a run of its storage's first axis or, in NZ, of its matrices."""
    held = memory.memory_of(view.untyped_storage())
    shape, stored = tuple(view.shape), tuple(held.geometry[1])
    is_rows = len(shape) == len(stored) and shape[1:] == stored[1:]
    is_matrices = held.format == Format.FRACTAL_NZ and shape[-2:] == stored[-2:]
    return view.is_contiguous() and (is_rows or is_matrices)


def inherited(signature: Signature, arguments: Arguments) -> Format | None:
    """Return the format that a result takes from the operands, when one is internal or JIT compilation is on."""
    copies_layout = signature.name == "clone" or signature.name.endswith("_like")
    if not (signature.pointwise or copies_layout):
        return None
    operands = tensors_in(*map(arguments.get, signature.inputs))
    formats = [format_of(t) for t in operands if t.dim() and not t.is_cpu and t.layout == torch.strided]
    if not formats or operands[0].is_nested:
        return None
    if not copies_layout and not state.chip.family.internal_formats:
        raise RuntimeError(f"{signature.name}: elementwise operators on this chip do not support internal format")
    if signature.name == "clone" and not _keeps_format_when_cloned(operands[0]):
        return None
    return permitted(formats[0])


def adopt_inheriting(host: torch.Tensor, format: Format, card: int) -> torch.Tensor:
    # A view may have a rank that its storage's format does not fit.
    rank, base = host.dim(), BASE_OF[format]
    fits = {Format.NHWC: rank == 4, Format.NCDHW: rank == 5, Format.ND: rank >= 2, Format.NCHW: rank <= 4}[base]
    return adopt_as(host, allocated(format, rank), card) if fits else memory.adopt(host, card)


def _of_convolution(*formats: Format) -> Callable[[Arguments], Sequence[Format]]:
    def choose(arguments: Arguments) -> Sequence[Format]:
        input = arguments["input"]
        is_blocked = input.dtype == torch.float16 and state.switches.allow_internal_format
        return () if input.dim() > 4 else formats if is_blocked else [Format.NCHW] * len(formats)

    return choose


_OF_OLDER_KERNELS: dict[str, Callable[[Arguments], Sequence[Format]]] = {
    "convolution": _of_convolution(Format.NC1HWC0),
    "convolution_backward": _of_convolution(Format.NC1HWC0, Format.FRACTAL_Z, Format.ND),
    "max_pool3d_with_indices": lambda call: (
        [permitted(Format.NDC1HWC0) if call["self"].dim() == 5 else Format.NCDHW] * 2
    ),
}


def of_older_kernel(signature: Signature) -> Callable[[Arguments], Sequence[Format]] | None:
    """For a few operators the first generation has only an older kernel, which chooses the formats of its results."""
    choose = None if signature.outs else _OF_OLDER_KERNELS.get(signature.name)
    return choose and (lambda arguments: choose(arguments) if state.chip.family.jit_by_default else ())


def adopt_each(hosts: Any, formats: Sequence[Format], card: int) -> Any:
    def adopt(host: torch.Tensor | None, format: Format) -> torch.Tensor | None:
        if host is None or host.dim() < 3:
            return host if host is None else memory.adopt(host, card)
        if host.dim() == (5 if BASE_OF[format] == Format.NCDHW else 4):
            return adopt_as(host, format, card)
        stored = adopt_as(host.unsqueeze(0 if host.dim() == 4 else 2), format, card).untyped_storage()
        return memory.device_view(stored, memory.geometry_of(host.contiguous()))

    return adopt(hosts, formats[0]) if isinstance(hosts, torch.Tensor) else tuple(map(adopt, hosts, formats))
