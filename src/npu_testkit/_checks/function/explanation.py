"""The lines of a parity failure that say where to look."""

from __future__ import annotations

import torch

from npu_testkit._base import user_code
from npu_testkit._compare.message import some
from npu_testkit._execution import known_defects
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.case import Case
from npu_testkit._probes.search import Result
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome


def random_numbers(name: str, *, is_test: bool) -> str:
    way_out = "Draw them on the CPU and move them with .to(device)" if is_test else "Pass them in as arguments"
    return (
        f"{name} draws random numbers on the device, whose stream differs from the CPU's, so its results cannot be "
        f"compared. {way_out}, and switch dropout off with .eval()."
    )


def shapes(case: Case) -> str:
    names = [name for name in case.inputs if name.startswith("argument") or name in case.values]
    return some([f"{name} {tuple(case.inputs[name].shape)}" for name in names if not case.inputs[name].is_nested])


def plain_failure(
    reference: Reference, outcome: Outcome, smaller: Result | None, seed: int, *, probing: bool
) -> tuple[str, ...]:
    case, lines = reference.case, []
    if outcome.error and (place := user_code.place_of(outcome.error)):
        lines.append(f"raised at {place}")
    lines += known_defects.of_case(case)
    if outcome.draws:
        lines.append("the device side draws random numbers, and the reference does not")
    if outcome.fallbacks:
        lines.append(f"CPU fallback: torch_npu ran {', '.join(outcome.fallbacks)} on the CPU")
    if isinstance(outcome.error, RuntimeError) and case.subject.resident:
        staying = some(sorted(case.subject.resident))
        lines.append(f"arguments, parameters and buffers move to the device, but these stay where they are: {staying}")
    theirs = case.reference.tensors
    if unlike := [name for name in case.shared if not _same_values(theirs[name], case.subject.tensors[name])]:
        lines.append(f"the reference starts from other values of {some(unlike)}: load the same state_dict")
    if any("missing" in leaf.problem for leaf in outcome.leaves):
        lines.append("gradients=False checks the forward pass alone")
    if smaller:
        lines.append(f"smallest failing shape found: {shapes(smaller.variant.case)}")
    lines.append(f"the plain input fails{', so the probes were not run' if probing else ''}; seed={seed}")
    return tuple(lines)


def _same_values(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours is theirs or same_bits(ours.detach().cpu().to(theirs.dtype), theirs)
