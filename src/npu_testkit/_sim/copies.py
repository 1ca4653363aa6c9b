"""The operators that cross between host and device, or that handle storage itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from npu_testkit._base import user_code
from npu_testkit._layout.ids import BASE_OF, Format
from npu_testkit._sim import memory, nested, queue, state
from npu_testkit._sim.memory import Memory
from npu_testkit._sim.ordering import races, timelines
from npu_testkit._sim.patches import storages
from npu_testkit._sim.rules import placement, precision
from npu_testkit._sim.signature import Signature
from npu_testkit._sim.transfer import Transfer
from npu_testkit._sim.unsafe import pinning

aten = torch.ops.aten
_TO_COPY = Signature(aten._to_copy.default)
_copy_on_host = aten._to_copy.default._op


def _called_by_torch() -> bool:
    """Tell whether torch's own Python code wants a cast: it unscales gradients in float64, for one."""
    modules = map(user_code.module_of, user_code.stack())
    module = next((each for each in modules if not each.startswith(("npu_testkit._sim", "torch._ops"))), "")
    return module.startswith("torch.") and module != "torch.nn.modules.module"  # module.double() is the user's wish


def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    pinned = options.get("non_blocking") and (options.get("device") or tensor.device).type == "cpu"
    options |= {"non_blocking": False, "pin_memory": None}
    dtype = options.get("dtype") or tensor.dtype
    if dtype == torch.float64 != tensor.dtype and options.get("device") is None and not _called_by_torch():
        state.warn_once("Device do not support double dtype now, dtype cast replace with float.")
        dtype = options["dtype"] = torch.float32
    transfer = Transfer()
    on_card = not tensor.is_cpu and tensor.device.type == "npu"
    card = placement.card_of_result(options, tensor.get_device() if on_card else None)
    if card is None:
        moved: torch.Tensor = _copy_on_host(transfer.read(tensor), **options)
        return pinning.mark(moved) if pinned and moved.layout == torch.strided else moved
    placement.refuse_channels_last(_TO_COPY, {"self": tensor, **options})
    source = transfer.read(tensor) if on_card else tensor
    copy: torch.Tensor = _copy_on_host(source, **options)
    if dtype != tensor.dtype and not tensor.is_cpu:
        copy = precision.narrow(copy, dtype)
    placement.refuse_complex_under_jit([copy])
    return transfer.to_device(copy, card)


def _copy_(target: torch.Tensor, source: torch.Tensor | complex, non_blocking: bool = False) -> torch.Tensor:
    transfer = Transfer()
    values = transfer.read(source) if isinstance(source, torch.Tensor) else source
    if isinstance(values, torch.Tensor) and state.switches.saturate and values.dtype != target.dtype:
        values = values if target.is_cpu else precision.narrow(values, target.dtype)
    alias = None if target.is_cpu or not queue.is_dense(target) else memory.plain_alias(target)
    (transfer.write(target) if alias is None else alias).copy_(values)  # type: ignore[arg-type]
    transfer.finish()
    return target


def _set_storage(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int] = ()
) -> torch.Tensor:
    if storage.device != tensor.device:
        raise RuntimeError(f"Attempted to set the storage of a tensor on {tensor.device} to one on {storage.device}")
    # A meta tensor checks the arguments, and fills in contiguous strides.
    shaped = torch.empty(0, dtype=tensor.dtype, device="meta")
    geometry = memory.geometry_of(shaped.set_(shaped.untyped_storage(), offset, size, stride))
    if memory.bytes_needed(geometry) > storage.nbytes():
        storage = storages.resize(storage, memory.bytes_needed(geometry))
    held = memory.memory_of(storage)
    if held.geometry == memory.byte_geometry(storage.nbytes()) and held.label is None and held.alias is None:
        held.geometry = geometry  # the first tensor over a bare storage gives it its shape
    return memory.point(tensor, storage, geometry)


def _set_whole_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """Without sizes there is no logical tensor to speak of, so this shows a blocked storage's raw bytes."""
    if storage.device == tensor.device and (held := memory.memory_of(storage)).blocks:
        storage = memory.device_storage(Memory(held.card, held.host, memory.byte_geometry(storage.nbytes())))
    return _set_storage(tensor, storage, 0, (storage.nbytes() // tensor.dtype.itemsize,))


def _set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {tensor.dtype}")
    return _set_storage(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


def _set_empty(tensor: torch.Tensor) -> torch.Tensor:
    return _set_tensor(tensor, tensor.new_empty(0))


_native_as_strided = aten.as_strided.default._handle.redispatch_boxed


def _as_strided(tensor: torch.Tensor, size: Sequence[int], *rest: Any) -> torch.Tensor:
    if blocks := memory.memory_of(tensor.untyped_storage()).blocks:
        base = BASE_OF[blocks.format]
        if (base == Format.NCHW and len(size) > 4) or (base == Format.NCDHW and len(size) != 5):
            state.warn_once(
                "On a card this view of a tensor in an internal format is a copy in the base format, because its "
                "rank does not fit, and writes to it are lost. The simulator keeps it a view."
            )
    return _native_as_strided(memory.CPU_KEYS, tensor, size, *rest)  # type: ignore[no-any-return]


def _record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    timeline = timelines.of_stream(stream.device_index, stream.stream_id)
    races.record_stream(memory.memory_of(tensor.untyped_storage()), timeline.clocked)


def _zero_tensor(size: Sequence[int], **options: Any) -> torch.Tensor:
    return torch.zeros(size, dtype=options.get("dtype"), device=options["device"])


def can_share_parameter(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """As on a card, `.data =` may cross between host and device, and between inference and normal tensors."""
    plain = not any(torch._C._dispatch_keys(t).has(torch._C.DispatchKey.Python) for t in (tensor, other))
    if plain and tensor.layout == other.layout and {tensor.device.type, other.device.type} <= {"npu", "cpu"}:
        return True
    return bool(aten._has_compatible_shallow_copy_type.default.decompose(tensor, other))


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_to_copy": _to_copy,
    "aten::copy_": _copy_,
    "aten::_copy_from": lambda source, target, non_blocking=False: _copy_(target, source),
    "aten::set_": _set_empty,
    "aten::set_.source_Storage": _set_whole_storage,
    "aten::set_.source_Storage_storage_offset": _set_storage,
    "aten::set_.source_Tensor": _set_tensor,
    "aten::as_strided": _as_strided,
    "aten::_nested_view_from_buffer": nested.view_of_buffer,
    "aten::_efficientzerotensor": _zero_tensor,
    "aten::_lazy_clone": torch.clone,
    "aten::record_stream": _record_stream,
}
