"""Checks that would pass without proving anything, or less than they seem to."""

from __future__ import annotations

import cmath
from collections.abc import Iterator

import torch

from npu_testkit._base import current_run
from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison, Weakness
from npu_testkit._compare.standards.linear import Default
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.interception import Trace
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import watch
from npu_testkit._execution.tensor_hooks import unrun_hooks
from npu_testkit._verdict.contract import is_opaque
from npu_testkit._verdict.measures import is_inexact
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome

_MOVING = {"aten::_to_copy", "aten::copy_", "aten::detach", "aten::clone", "aten::lift_fresh", "aten::alias"}


def refuse_empty_reference(reference: Reference, name: str) -> None:
    """Raise if there is nothing to compare, or if the CPU side was not one."""
    case, device = reference.case, backend().device
    if not reference.expected or (case.is_test and not reference.native.results):
        raise ValueError(
            f"{name} returns nothing to compare: return the tensors that must agree"
            + ("" if case.is_test else ", or change an argument in place")
        )
    strays = [path for path, output in reference.native.tensors.items() if output.device.type == device.type != "cpu"]
    if strays and case.is_same_code:
        advice = "use its `device` parameter" if case.is_test else "follow its arguments' device, or give reference="
        raise ValueError(
            f"{name} returns {strays[0]} on {device} on the CPU side too, so the device would be compared with itself; "
            f"make it {advice}"
        )


def _trace(case: Case, *, on_device: bool) -> Trace:
    watch(case, trace := Trace(), on_device=on_device)
    return trace


def refuse_idle_device(case: Case, record: Record, name: str) -> None:
    """Raise if the device side never used the device."""
    device = backend().device
    was_handed = not case.is_test and case.inputs.keys() - case.subject.resident
    if was_handed or several_ranks() or any(output.device.type == device.type for output in record.tensors.values()):
        return
    if device.type not in _trace(case, on_device=True).devices:
        advice = "put its tensors on `device`" if case.is_test else "pass its tensors as arguments"
        raise ValueError(f"{name} ran no operator on {device}, so the CPU would be compared with itself; {advice}")


def ran_same_operators(case: Case) -> bool:
    """Tell a report whether the simulator ran the same stock operators as the CPU, and so tested no kernel."""
    if not current_run.observers or backend().info.kind != "simulated" or case.is_recorded or several_ranks():
        return False
    ours, theirs = (_trace(case, on_device=on_device).operators - _MOVING for on_device in (True, False))
    return ours == theirs and all(name.startswith("aten::") for name in ours)


def lacks_numbers(value: torch.Tensor) -> str:
    """Return what to say of a result that is all NaN or infinite, which most wrong kernels would give too."""
    if not is_inexact(value) or not value.numel() or cmath.isfinite(value[(0,) * value.dim()].item()):
        return ""
    kind = "NaN" if value.isnan().all() else "infinite or NaN"
    has_numbers = (value if value.is_complex() else value.double()).isfinite().any()
    return "" if has_numbers else f"every value is {kind} on both sides, so nothing was compared"


def weak_leaf(path: str, kind: str, text: str) -> LeafComparison:
    return LeafComparison(path, passed=True, weaknesses=(Weakness(kind, text),))


def weaknesses(reference: Reference, outcome: Outcome) -> Iterator[LeafComparison]:
    """Yield a leaf for each reason why the pass of the plain input is weak."""
    assert outcome.record is not None
    yield from (weak_leaf(path, "left_out", text) for path, text in _left_out(reference, outcome.record))
    inputs = [tensor for tensor in reference.case.inputs.values() if not tensor.is_nested]
    if not any(value.numel() for value in reference.expected.values()) and all(tensor.numel() for tensor in inputs):
        yield weak_leaf("", "nothing_compared", "every result is empty, so no value was compared")
    for label, mask in reference.native.undefined.items():
        if mask.numel() and mask.all():
            yield weak_leaf(label, "nothing_compared", "the reference marks all of it as undefined")
    for label, actual in outcome.values.items():
        standard, expected = reference.case.rules.standard._at(label), reference.expected.get(label)
        if text := lacks_numbers(actual):
            yield weak_leaf(label, "nothing_compared", text)
        elif expected is None or isinstance(standard, Default) or standard._needs_baseline:  # the default refuses zeros
            continue
        elif (expected != 0).any() and evaluate(torch.zeros_like(actual), expected, standard=standard).passed:
            yield weak_leaf(label, "zeros_would_pass", "all zeros would have passed too: the standard is too wide")


def _left_out(reference: Reference, record: Record) -> Iterator[tuple[str, str]]:
    case = reference.case
    # The count of allocations is cheap, but includes those of other threads.
    if reference.allocated and backend().device.type in _trace(case, on_device=False).devices - {"cpu"}:
        yield "", "it computes on the device on the CPU side too; follow the arguments' device, or give reference="
    for path, output in reference.native.others.items():
        if is_opaque(output):
            yield path, f"a {type(output).__name__} cannot be compared, and was left out"
    if unmatched := [name for name, grad in record.gradients.items() if grad is not None and name not in case.shared]:
        yield "", f"the reference has no counterpart of {', '.join(unmatched[:4])}, whose gradient was not checked"
    for path, form in record.tensors.items() if reference.upstream else ():
        if form.differentiable and path not in reference.upstream:
            yield path, "it requires grad only on the device, so the gradient through it was not checked"
    for name in record.replaced if case.is_recorded else ():
        yield name, "a new tensor is assigned to it, which a golden does not record"
    # Each run has its own inputs, so a leaf that two runs have in common came from somewhere else.
    outside = [leaf for key, leaf in record.outside_leaves.items() if key in reference.native.outside_leaves]
    if reference.backward_applies and outside:
        text = f"it uses a tensor of shape {tuple(outside[0].shape)} that requires grad and could not be copied"
        yield "", f"{text}, so its gradient was not checked; pass it as an argument"
    has_backward = reference.upstream or case.is_test or reference.runs_own_backward
    if case.gradients and has_backward and (text := unrun_hooks(case.subject.tensors)):
        yield "", text
