"""Poison and guard bands: finds outputs never written, and reads and writes outside a tensor."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.setting import UPSTREAM, Setting
from npu_testkit._probes.allocations import Allocations
from npu_testkit._probes.embedding import guarded, sentinel
from npu_testkit._probes.roles import poisoned
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._sim.triton import switches

_FILLINGS = {False: "NaN", True: "large values"}
_ON_A_CARD = (
    "Triton leaves them undefined. Huawei's compiler fills them with 0, unless the load has care_padding=False. "
    "Say what they must hold with other=."
)


def _soil_allocator(subject: Subject, finite: bool) -> None:
    """Native code allocates unseen, but a caching allocator hands it the blocks that were freed last."""
    if backend().info.kind == "simulated":
        return
    results = [*subject.reference.native.results.values(), *subject.case.inputs.values()]
    soiled = [
        result.new_full((result.numel(),), sentinel(result.dtype, finite=finite), device=backend().device)
        for result in results
        if is_dense(result) and result.dtype in (torch.float16, torch.float32, torch.int32, torch.int64, torch.bfloat16)
    ]
    soiled.clear()


def _allocations(subject: Subject, case: Case, *, finite: bool) -> Variant:
    context, start = functools.partial(Allocations, finite), functools.partial(_soil_allocator, subject, finite)
    description, poison = f"fresh allocations poisoned with {_FILLINGS[finite]}", sentinel(torch.float16, finite=finite)
    setting = Setting(context=context, start=start)
    return Variant("allocations", description, case, setting, poison=poison, first=not finite)


def first_variant(subject: Subject) -> Variant:
    return _allocations(subject, subject.case, finite=False)


def _guardable(subject: Subject) -> list[str]:
    return [*subject.placeable, *[UPSTREAM] * (UPSTREAM in subject.targets)]


def around_everything(subject: Subject, case: Case) -> Variant:
    """Return the variant with NaN beyond each input and in fresh allocations, for `sizes` to cross with a tail."""
    placements = dict.fromkeys(_guardable(subject), guarded(finite=False, before=0))
    setting = Setting(placements=placements, context=functools.partial(Allocations, False))
    return Variant("", "NaN beyond each input and in fresh allocations", case, setting, poison=torch.nan)


def _lanes(case: Case, finite: bool, line: str) -> Variant:
    poison = functools.partial(sentinel, finite=finite)
    setting = Setting(context=functools.partial(switches.switched, poison=poison, poisoned_line=line))
    description = f"masked-off lanes of Triton loads without `other` set to {_FILLINGS[finite]}"
    remark = f"undefined lanes reach the result from {line}\n{_ON_A_CARD}" if line else ""
    return Variant("lanes", description, case, setting, remark=remark, at_line=functools.partial(_lanes, case, finite))


def undefined_lanes(case: Case) -> list[Variant]:
    return [_lanes(case, finite, "") for finite in _FILLINGS]


def probe(subject: Subject) -> Iterator[Variant]:
    case = subject.cheap_case
    yield first_variant(subject)
    yield _allocations(subject, case, finite=True)
    for finite, filling in _FILLINGS.items():
        if names := _guardable(subject):
            setting = Setting(placements=dict.fromkeys(names, guarded(finite=finite)))
            description = f"guard bands of {filling} around the inputs"
            yield Variant("inputs", description, case if finite else subject.case, setting)
    if subject.launches.undefined:
        yield from undefined_lanes(case)
    if "output" in subject.roles.values():  # the plain input has NaN in them
        description = "output arguments poisoned with large values"
        yield Variant("outputs", description, poisoned(case, subject.roles, finite=True))
