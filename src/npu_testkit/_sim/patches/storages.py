"""Storage methods that would reach for an allocator, which a Python backend cannot register, and crash the process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._sim import machine, memory
from npu_testkit._sim.memory import Memory

_Base: Any = torch._C.StorageBase


def _on_card(card: int, host: torch.UntypedStorage) -> torch.UntypedStorage:
    return memory.device_storage(Memory(card, host, memory.byte_geometry(host.nbytes())))


def _construct(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "npu":
        return _Base.__new__(cls, *args, **kwargs)
    return _on_card(
        machine.card_of(torch.device(device)), _Base.__new__(cls, *args, **kwargs | {"device": memory.HOST})
    )


def resize(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    held = memory.memory_of(storage)
    host = held.host.resize_(size)
    if size != storage.nbytes():
        held.reset(host, memory.byte_geometry(size))
    return memory.follow_host(storage)


def _resize_in_place(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if not memory.CAN_SWAP_BYTES and size != storage.nbytes():
        raise NotImplementedError(f"with torch {torch.__version__} the simulator cannot resize a storage in place")
    return resize(storage, size)


def _clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    held = memory.memory_of(storage)
    copy = Memory(held.card, held.host.clone(), held.geometry)
    copy.label, copy.blocks = held.label, held.blocks
    return memory.device_storage(copy)


def _through_host(name: str) -> Callable[..., Any]:
    def method(storage: torch.UntypedStorage, *args: Any) -> Any:
        host = memory.memory_of(storage).host
        result = getattr(host, name)(*args)
        return storage if result is host else result

    return method


def _write_file(storage: torch.UntypedStorage, *args: Any) -> None:
    # Where torch cannot swap bytes, a view keeps a storage that is shorter than the memory has since become.
    host: Any = memory.memory_of(storage).host
    host[: storage.nbytes()]._write_file(*args)


def _set_from_file(storage: torch.UntypedStorage, *args: Any) -> torch.UntypedStorage:
    """The legacy file format fills a storage after its tensors have been rebuilt, in whichever format they took."""
    held = memory.memory_of(storage)
    logical = held.blocks.unpack(held.host) if held.blocks else held.host
    logical._set_from_file(*args)
    if held.blocks:
        held.host.copy_(held.blocks.pack(logical))
    return storage


_DEVICE_METHODS: dict[str, Callable[..., Any]] = {
    "new": lambda storage: _on_card(storage.device.index, torch.UntypedStorage()),
    "clone": _clone,
    "resize_": _resize_in_place,
    **{name: _through_host(name) for name in ("resizable", "_byteswap")},
    "_write_file": _write_file,
    "_set_from_file": _set_from_file,
}


def _divert(name: str, for_device: Callable[..., Any]) -> None:
    original = getattr(torch.UntypedStorage, name)

    @functools.wraps(original)
    def method(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (for_device if storage.device.type == "npu" else original)(storage, *args, **kwargs)

    setattr(torch.UntypedStorage, name, method)


def install() -> None:
    torch.UntypedStorage.__new__ = staticmethod(_construct)  # type: ignore[method-assign]
    for name, method in _DEVICE_METHODS.items():
        _divert(name, method)
