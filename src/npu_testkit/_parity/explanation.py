"""The lines of a parity failure that say where to look."""

from __future__ import annotations

import json
from collections.abc import Iterator

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.case import Case
from npu_testkit._parity.probes.search import Search
from npu_testkit._parity.probes.selection import variant_name
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome

_NAMED = 4


def _some(names: list[str], separator: str = "; ") -> str:
    names = list(dict.fromkeys(names))
    more = f"{separator}and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return separator.join(names[:_NAMED]) + more


def random_numbers(name: str, *, is_test: bool) -> str:
    way_out = (
        "Draw them on the CPU and move them with .to(device)" if is_test else "Pass the random values in as arguments"
    )
    return (
        f"{name} draws random numbers on the device, whose stream differs from the CPU's, so its results cannot be "
        f"compared. {way_out}, and switch dropout off with .eval()."
    )


def _shapes(case: Case) -> str:
    names = [name for name in case.inputs if name.startswith("argument") or name in case.values]
    return _some(
        [f"{name} {tuple(case.inputs[name].shape)}" for name in names if not case.inputs[name].is_nested], ", "
    )


def plain_failure(
    reference: Reference, outcome: Outcome, smaller: Case | None, seed: int, *, probing: bool
) -> tuple[str, ...]:
    case, lines = reference.case, []
    if outcome.draws:
        lines.append("the device side draws random numbers, and the reference does not")
    if outcome.fallbacks:
        lines.append(f"CPU fallback: torch_npu ran {', '.join(outcome.fallbacks)} on the CPU")
    if outcome.error and "same device" in str(outcome.error) and case.subject.resident:
        staying = _some(sorted(case.subject.resident), ", ")
        lines.append(f"arguments, parameters and buffers move to the device, but these stay where they are: {staying}")
    theirs = case.reference.tensors
    if unlike := [name for name in case.shared if not _same_values(theirs[name], case.subject.tensors[name])]:
        lines.append(f"the reference starts from other values of {_some(unlike, ', ')}: load the same state_dict")
    if any("missing" in leaf.problem for leaf in outcome.leaves):
        lines.append("gradients=False checks the forward pass alone")
    if smaller:
        lines.append(f"smallest failing shape found: {_shapes(smaller)}")
    lines.append(f"the plain input fails{', so the probes were not run' if probing else ''}; seed={seed}")
    return tuple(lines)


def _same_values(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours is theirs or same_bits(ours.detach().cpu().to(theirs.dtype), theirs)


def headline(search: Search) -> str:
    first, *others = search.findings
    return f"plain input passes; fails only with {first.variant.description}{' or as listed below' if others else ''}"


def probe_failure(search: Search, smaller: Case | None, entry_point: str, seed: int) -> tuple[str, ...]:
    first, *others = search.findings
    lines = [f"probe: {first.probe}"]
    if others:
        more = " (stopped there)" if search.cut_short else ""
        lines.append(
            f"also fails with {_some([f'{other.variant.description} [{other.probe}]' for other in others])}{more}"
        )
    if smaller or first.probe == "sizes":
        lines.append(f"smallest failing shape found: {_shapes(smaller or first.variant.case)}")
    if first.probe == "repeat":
        lines.append(f"torch.use_deterministic_algorithms is {torch.are_deterministic_algorithms_enabled()}")
    if first.probe == "values" and backend().saturates():
        lines.append("this device is in saturation mode: it turns an overflow into the largest value, and NaN into 0")
    lines += skipped_lines(search)
    name = json.dumps(variant_name(first.probe, first.variant))
    lines.append(f"rerun just this case: {entry_point}probes=[{name}], seed={seed})")
    return tuple(lines)


def skipped_lines(search: Search) -> Iterator[str]:
    for (probe, reason), names in search.skipped.items():
        yield f"skipped [{probe}] because {reason}: {_some(names)}"
    for probe in search.selection.probes:
        seen = {*search.passed, *(name for name, _ in search.skipped), *(finding.probe for finding in search.findings)}
        if probe not in seen:
            yield f"skipped [{probe}] because no input suits it"
