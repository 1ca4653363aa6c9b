"""One operator's tensors on their way to the host and back."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._base.operands import map_tensors
from npu_testkit._sim import memory, nested, sparse
from npu_testkit._sim.memory import Memory
from npu_testkit._sim.operators import quantized_tensors


class Transfer:
    """Gives host aliases for device tensors, and afterwards carries what was done to them back."""

    def __init__(self) -> None:
        # Views of one blocked storage share one unpacked copy, so that they still alias each other.
        self._unpacked: dict[Memory, torch.UntypedStorage] = {}
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def met_internal_format(self) -> bool:
        return bool(self._unpacked)

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        if tensor.layout != torch.strided:
            return sparse.to_host(tensor, self.read)
        if tensor.is_nested:
            return nested.to_host(tensor, self.read)
        alias = memory.plain_alias(tensor)
        return self._new_alias(tensor) if alias is None else alias

    def write(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        alias = (
            self._new_alias(tensor) if tensor.layout == torch.strided and not tensor.is_nested else self.read(tensor)
        )
        self._written.append((tensor, alias))
        return alias

    def finish(self) -> None:
        for tensor, alias in self._written:
            if tensor.is_nested:
                continue  # its alias shares its bytes, and cannot be resized
            if tensor.layout == torch.strided:
                self._carry_back(tensor, alias)
            else:
                sparse.assign(tensor, sparse.to_device(alias, tensor.get_device()))

    def results_to_device(self, results: Any, card: int) -> Any:
        if isinstance(results, torch.Tensor):
            return self.to_device(results, card)
        return map_tensors(lambda result: self.to_device(result, card), results)

    def to_device(self, result: torch.Tensor, card: int) -> torch.Tensor:
        for tensor, alias in self._written:
            if result is alias:
                return tensor
        if result.is_quantized:
            return quantized_tensors.to_device(result, memory.DEVICES[card])
        if result.is_nested:
            return nested.to_device(result, card)
        return memory.adopt(result, card) if result.layout == torch.strided else sparse.to_device(result, card)

    def _new_alias(self, tensor: torch.Tensor) -> torch.Tensor:
        held, geometry = memory.memory_of(tensor.untyped_storage()), memory.geometry_of(tensor)
        storage = held.host
        if held.blocks:
            if held not in self._unpacked:
                self._unpacked[held] = held.blocks.unpack(held.host)
            storage = self._unpacked[held]
            # A view may reach into the padding: torch's `select_scatter` clones the whole storage through one.
            if (filled := storage.nbytes()) < memory.bytes_needed(geometry):
                storage.resize_(held.host.nbytes())[filled:].fill_(0)
        alias = memory.host_view(storage, geometry)
        if tensor.is_conj():
            torch._C._set_conj(alias, True)
        if tensor.is_neg():
            torch._C._set_neg(alias, True)
        return alias

    def _carry_back(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        storage, host, geometry = tensor.untyped_storage(), alias.untyped_storage(), memory.geometry_of(alias)
        held = memory.memory_of(storage)
        if held.blocks and host is self._unpacked.get(held):
            fits = max(held.blocks.logical_bytes, memory.bytes_needed(memory.geometry_of(tensor)))
            if memory.bytes_needed(geometry) <= fits:
                held.host.copy_(held.blocks.pack(host))
            else:
                held.reset(host, geometry)
        elif host is not held.host:
            storage = memory.device_storage(Memory(held.card, host, geometry))
        elif host.nbytes() != storage.nbytes():
            held.reset(host, geometry)
        storage = memory.follow_host(storage)
        if storage is not tensor.untyped_storage() or geometry != memory.geometry_of(tensor):
            memory.point(tensor, storage, geometry)
        if alias.is_conj() != tensor.is_conj():
            torch._C._set_conj(tensor, alias.is_conj())
