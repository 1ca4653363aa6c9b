"""Saving tensors with their formats: as plain values that any torch can load, with a note of the format."""

from __future__ import annotations

import functools
from typing import Any

import torch

from npu_testkit._layout.ids import PLAIN, Format
from npu_testkit._sim import memory
from npu_testkit._sim.rules import formats


def install() -> None:
    reduce: Any = torch.Tensor._reduce_ex_internal
    read_notes: Any = torch._utils.get_tensor_metadata
    apply_notes: Any = torch._utils.set_tensor_metadata

    @functools.wraps(reduce)
    def reduce_unpacked(tensor: torch.Tensor, protocol: int) -> Any:
        ours = type(tensor) is torch.Tensor and tensor.device.type == "npu" and tensor.layout == torch.strided
        if ours and (held := memory.memory_of(tensor.untyped_storage())).label is not None:
            # The file keeps no shape for a storage, so only a tensor that has that shape can restore the format.
            whole = memory.geometry_of(tensor) == held.geometry
            plain = formats.recast(tensor, Format.ND) if held.blocks else tensor.detach()
            tensor = plain.requires_grad_(tensor.requires_grad)
            if whole:
                tensor._saved_format = held.label  # type: ignore[attr-defined]
        return reduce(tensor, protocol)

    def notes_with_format(tensor: torch.Tensor) -> dict[str, bool]:
        notes: dict[str, bool] = read_notes(tensor)
        return notes | {tensor._saved_format.name: True} if hasattr(tensor, "_saved_format") else notes

    def restore_format(tensor: torch.Tensor, notes: dict[str, bool]) -> None:
        apply_notes(tensor, notes)
        for name in notes.keys() & Format.__members__.keys():
            if tensor.device.type != "npu":
                continue
            if Format[name] in PLAIN:
                memory.memory_of(tensor.untyped_storage()).label = Format[name]
            else:
                formats.reformat_storage(tensor, formats.permitted(Format[name]))

    torch.Tensor._reduce_ex_internal = reduce_unpacked  # type: ignore[method-assign]
    torch._utils.get_tensor_metadata = notes_with_format
    torch._utils.set_tensor_metadata = restore_format
