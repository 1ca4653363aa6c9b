"""Device tensors whose bytes live in host storages, and the way between the two."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._layout import blocking
from npu_testkit._layout.ids import BASE_OF, Format
from npu_testkit._sim import machine, unfilled, usage
from npu_testkit._sim.ordering import races, timelines
from npu_testkit._sim.ordering.footprints import Geometry as Geometry, bytes_needed as bytes_needed
from npu_testkit._sim.ordering.races import Stamp, Tracked
from npu_testkit._sim.unsafe import addresses

DEVICES = [torch.device("npu", card) for card in range(machine.MOST_CARDS)]
HOST = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
CAN_SWAP_BYTES = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

_DEFAULT_FORMAT_BY_RANK = {4: Format.NCHW, 5: Format.NCDHW}
_storage_over: Any = torch._C._construct_storage_from_data_pointer
_bare_tensor = torch._C._acc.create_empty_tensor  # always on card 0
_FIRST_CARD, _record_on_first_card = DEVICES[0], usage.of_card[0].record
_crowded = timelines.crowded
# These kernels of the CPU only edit metadata, so they serve device tensors too.
_view_as_dtype = torch.ops.aten.view.dtype._handle.redispatch_boxed
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


@dataclass(frozen=True)
class Blocks:
    """The row-major tensor that a storage holds in an internal format. Strides and offsets address that tensor."""

    format: Format
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, format: Format, shape: Sequence[int], dtype: torch.dtype) -> Blocks:
        # torch_npu keeps the format on a tensor of too high a rank; fold the extra axes so that no value is lost.
        rank = {Format.NCHW: 4, Format.NCDHW: 5}.get(BASE_OF[format], len(shape))
        folded = (*shape[: rank - 1], math.prod(shape[rank - 1 :])) if len(shape) > rank else tuple(shape)
        return cls(format, folded, dtype)

    @property
    def logical_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def unpack(self, stored: torch.UntypedStorage) -> torch.UntypedStorage:
        return blocking.unpack(flat(stored, self.dtype), self.format, self.shape).untyped_storage()

    def pack(self, logical: torch.UntypedStorage) -> torch.UntypedStorage:
        values = flat(logical, self.dtype)[: math.prod(self.shape)].view(self.shape)
        return blocking.pack(values, self.format).untyped_storage()


class Memory(Tracked):
    """What stands behind one device storage. It is an attribute of that storage, so it lives as long as any view.

    Attributes:
        card: The index of the card that it is on.
        host: The bytes.
        geometry: That of the tensor for which the storage was allocated.
        alias: That tensor on the host, kept because making it again costs more than a small operator.
        label: The storage format, once it differs from the default for the rank.
        blocks: Set when the format is an internal one.
        twin: What recorded work holds in its place: the same bytes, which do not count as allocated.
        original: For such a twin, the memory that it stands for.
    """

    label: Format | None = None
    blocks: Blocks | None = None
    twin: Memory | None = None
    original: weakref.ref[Memory] | None = None

    def __init__(
        self,
        card: int,
        host: torch.UntypedStorage,
        geometry: Geometry,
        alias: torch.Tensor | None = None,
        write: Stamp | None = None,
    ) -> None:
        self.card = card
        self.host = host
        self.geometry = geometry
        self.alias = alias
        self.write = write

    def describe(self) -> str:
        return f"a tensor of shape {list(self.geometry[1])} ({str(self.geometry[0]).removeprefix('torch.')})"

    def block_size(self) -> int:
        return 0 if self.original else self.host.nbytes()

    @property
    def tracked(self) -> Memory:
        """Where its reads and writes are noted."""
        original = self.original and self.original()
        return original if original and original.twin is self else self

    @property
    def is_in_use(self) -> bool:
        """It is no twin, or its original is still there."""
        return self.original is None or self.tracked is not self

    @property
    def is_freed(self) -> bool:
        """What was allocated in a capture stays in the graph's pool."""
        return not (self.is_in_use or (self.home and self.home.capture))

    @property
    def format(self) -> Format:
        return default_format(len(self.geometry[1])) if self.label is None else self.label

    def reset(self, host: torch.UntypedStorage, geometry: Geometry) -> None:
        self.host, self.geometry, self.alias, self.label, self.blocks = host, geometry, None, None, None
        self.twin = None


def default_format(rank: int) -> Format:
    return _DEFAULT_FORMAT_BY_RANK.get(rank, Format.ND)


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def byte_geometry(size: int) -> Geometry:
    return torch.uint8, (size,), (1,), 0


def host_view(storage: torch.UntypedStorage, geometry: Geometry) -> torch.Tensor:
    dtype, sizes, strides, offset = geometry
    if not storage.data_ptr() and storage.device.type == "meta":
        raise RuntimeError(unfilled.NO_VALUES)
    if bytes_needed(geometry) > storage.nbytes():
        raise RuntimeError(f"a tensor of shape {list(sizes)} does not fit its storage of {storage.nbytes()} bytes")
    return torch.empty(0, dtype=dtype, device=HOST).set_(storage, offset, sizes, strides)


def flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return host_view(storage, (dtype, (storage.nbytes() // dtype.itemsize,), (1,), 0))


def memory_of(storage: torch.UntypedStorage) -> Memory:
    memory: Memory | None = getattr(storage, "_npu_memory", None)
    if memory is None:
        # torch made this storage over bytes of ours, by DLPack or by slicing, and keeps them alive for it.
        size = storage.nbytes()
        memory = Memory(storage.device.index, _storage_over(storage.data_ptr(), HOST, size), byte_geometry(size))
        storage._npu_memory = memory  # type: ignore[attr-defined]
    return memory


def storage_of(memory: Memory, address: int = 0) -> torch.UntypedStorage:
    storage = _storage_over(address or memory.host.data_ptr(), DEVICES[memory.card], memory.host.nbytes())
    storage._npu_memory = memory
    return storage  # type: ignore[no-any-return]


def device_storage(memory: Memory) -> torch.UntypedStorage:
    """Return a new device storage for the memory, and count it as allocated."""
    usage.of_card[memory.card].record(memory, memory.host.nbytes())
    memory.twin = None
    if timelines.crowded or memory.home:
        races.allocate(memory)
    return storage_of(memory)


def point(tensor: torch.Tensor, storage: torch.UntypedStorage, geometry: Geometry) -> torch.Tensor:
    _set_storage(CPU_KEYS, tensor, storage, geometry[3], geometry[1], geometry[2])
    return tensor


def _tensor_on(card: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor to `point` at a storage of the card. Only DLPack lets Python choose a tensor's device index."""
    if card == 0:
        return _bare_tensor((), dtype)
    capsule = torch._C._to_dlpack(torch.empty(dtype.itemsize, dtype=torch.uint8, device=HOST))
    addresses.set_card(capsule, card)
    # DLPack lacks some dtypes, so it carries bytes.
    return _view_as_dtype(CPU_KEYS, torch._C._from_dlpack(capsule), dtype)  # type: ignore[no-any-return]


def device_view(storage: torch.UntypedStorage, geometry: Geometry) -> torch.Tensor:
    return point(_tensor_on(storage.device.index, geometry[0]), storage, geometry)


def by_address(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor over the same bytes that does not keep them allocated, as a graph holds its operands."""
    held = memory_of(tensor.untyped_storage())
    if held.original is None and held.twin is None:
        twin = held.twin = Memory(held.card, held.host, held.geometry)
        twin.label, twin.blocks, twin.home, twin.original = held.label, held.blocks, held.home, weakref.ref(held)
    view = device_view(storage_of(held.twin or held), geometry_of(tensor))
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def poison(host: torch.Tensor) -> None:
    """Fill a host tensor with what cannot pass for its values: NaN, or other integers."""
    with torch._C._DisableTorchDispatch(), torch._C._InferenceMode(True):
        cells = host_view(host.untyped_storage(), geometry_of(host))  # its own version stays as it is
        if host.is_floating_point() or host.is_complex():
            cells.copy_(torch.full((), torch.nan, device=HOST))
        else:
            cells.copy_(cells == 0 if host.dtype == torch.bool else (~cells.long()).to(host.dtype))


def adopt(host: torch.Tensor, card: int, write: Stamp | None = None) -> torch.Tensor:
    """Return a device tensor that takes over a host tensor's bytes. Nothing else may use the host tensor after."""
    host = host.resolve_conj().resolve_neg() if host.is_conj() or host.is_neg() else host
    if host.storage_offset() or not host.is_contiguous() or _crowded:
        return _adopt_with_any_strides(host, card, write)
    return adopt_packed(host, card, write)


def _adopt_with_any_strides(host: torch.Tensor, card: int, write: Stamp | None) -> torch.Tensor:
    held = Memory(card, host.untyped_storage(), geometry_of(host), host, write)
    return device_view(device_storage(held), held.geometry)


def adopt_packed(host: torch.Tensor, card: int, write: Stamp | None) -> torch.Tensor:
    """Do as `adopt`, for a plain contiguous tensor without an offset, while only default streams have work."""
    dtype, shape = host.dtype, host.shape
    tensor = _bare_tensor(shape, dtype)
    strides = tensor.stride()
    # The strides of a dimension without a second element may be any.
    if card or not CAN_SWAP_BYTES or ((1 in shape or 0 in shape) and strides != host.stride()):
        return _adopt_with_any_strides(host, card, write)
    # Giving the bare tensor's storage the bytes is much cheaper than `point`.
    stored, storage = host.untyped_storage(), tensor.untyped_storage()
    size = stored.nbytes()
    storage._swap_data_ptr_(_storage_over(stored.data_ptr(), _FIRST_CARD, size))  # type: ignore[attr-defined]
    held = storage._npu_memory = Memory(0, stored, (dtype, shape, strides, 0), host, write)  # type: ignore[attr-defined]
    _record_on_first_card(held, size)
    return tensor


def follow_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Return a device storage that covers the host bytes after they have moved: the same one where torch allows."""
    memory = memory_of(storage)
    if (storage.data_ptr(), storage.nbytes()) == (memory.host.data_ptr(), memory.host.nbytes()):
        return storage
    usage.of_card[memory.card].forget(memory)
    moved = device_storage(memory)
    if not CAN_SWAP_BYTES:
        return moved
    # A swap needs equal sizes or one empty side.
    for replacement in (_storage_over(0, storage.device, 0), moved):
        storage._swap_data_ptr_(replacement)  # type: ignore[attr-defined]
    return storage


def plain_alias(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a device tensor's host alias the quick way, or None if it needs a `Transfer`."""
    memory = getattr(tensor.untyped_storage(), "_npu_memory", None)
    if memory is None or tensor.is_conj() or tensor.is_neg():
        return None
    alias: torch.Tensor | None = memory.alias
    if alias is None:
        return None
    geometry = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    if geometry == memory.geometry:
        return alias
    return alias.as_strided(*geometry[1:]) if geometry[0] is memory.geometry[0] else None
