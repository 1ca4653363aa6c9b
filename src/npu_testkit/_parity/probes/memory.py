"""Poisoned allocations and guard bands: finds outputs never written, and reads and writes outside a tensor."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, base_name
from npu_testkit._execution.setting import Placed, Placement, Setting
from npu_testkit._parity.probes.embedding import BAND, embed, row_major, sentinel
from npu_testkit._parity.probes.variant import Subject, Variant

_ALLOCATING = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "empty_with_format"}
)
_FILLINGS = {"NaN": False, "large values": True}


class Poison(Interceptor):
    """Fills every uninitialised tensor that Python code asks for."""

    def __init__(self, *, finite: bool) -> None:
        super().__init__()
        self._finite = finite

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if base_name(operator) in _ALLOCATING and is_dense(result) and not result.is_meta:
            result.fill_(sentinel(result.dtype, finite=self._finite))
        return result


def guarded(*, finite: bool, before: int = BAND) -> Placement:
    def place(values: torch.Tensor, device: torch.device) -> Placed:
        return embed(values, device, row_major(values.shape), before, finite=finite)

    return place


def _soil_allocator(subject: Subject, finite: bool) -> None:
    """Native code allocates unseen, but a caching allocator hands it the blocks that were freed last."""
    results = [*subject.reference.native.results.values(), *subject.case.inputs.values()]
    soiled = [
        torch.full(
            (result.numel(),), sentinel(result.dtype, finite=finite), dtype=result.dtype, device=backend().device
        )
        for result in results
        if is_dense(result) and result.dtype in (torch.float16, torch.float32, torch.int32, torch.int64, torch.bfloat16)
    ]
    soiled.clear()


def probe(subject: Subject) -> Iterator[Variant]:
    for filling, finite in _FILLINGS.items():
        setting = Setting(
            context=functools.partial(Poison, finite=finite), start=functools.partial(_soil_allocator, subject, finite)
        )
        yield Variant(f"fresh allocations poisoned with {filling}", subject.case, setting, first=not finite)
    if names := [name for names in subject.targets.values() for name in names]:
        for filling, finite in _FILLINGS.items():
            setting = Setting(placements=dict.fromkeys(names, guarded(finite=finite)))
            yield Variant(f"guard bands of {filling} around the inputs", subject.case, setting, strided=True)
