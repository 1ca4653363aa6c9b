"""Checks that would pass without proving anything."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison, Weakness
from npu_testkit._device.selection import backend
from npu_testkit._execution.graph import leaves_behind
from npu_testkit._execution.interception import Trace
from npu_testkit._execution.running import Run, Setting
from npu_testkit._execution.tensor_hooks import unrun_hooks
from npu_testkit._verdict.contract import is_opaque
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome


def refuse_empty_reference(reference: Reference, name: str) -> None:
    """Raise if there is nothing to compare, or if the CPU side was not one."""
    case, device = reference.case, backend().device
    if not reference.expected or (case.is_test and not reference.native.results):
        raise ValueError(
            f"{name} returns nothing to compare: return the tensors that must agree"
            + ("" if case.is_test else ", or change an argument in place")
        )
    outputs = reference.native.output_tensors()
    strays = [path for path, tensor in outputs.items() if tensor.device.type == device.type != "cpu"]
    if strays and case.reference.function is case.subject.function:
        advice = "use its `device` parameter" if case.is_test else "follow its arguments' device, or give reference="
        raise ValueError(
            f"{name} returns {strays[0]} on {device} on the CPU side too, so the device would be compared with itself; "
            f"make it {advice}"
        )


def refuse_idle_device(reference: Reference, run: Run, name: str) -> None:
    """Raise if the device side never used the device."""
    case, device = reference.case, backend().device
    handed = [tensor for name, tensor in run.inputs.items() if name not in case.subject.resident and not case.is_test]
    if any(tensor.device.type == device.type for tensor in (*run.output_tensors().values(), *handed)):
        return
    trace = Trace()
    Run(case, Setting(context=lambda: trace), on_device=True)
    if device.type not in trace.devices:
        advice = "put its tensors on `device`" if case.is_test else "pass its tensors as arguments"
        raise ValueError(f"{name} ran no operator on {device}, so the CPU would be compared with itself; {advice}")


def weak_leaf(path: str, kind: str, text: str) -> LeafComparison:
    return LeafComparison(path, passed=True, weaknesses=(Weakness(kind, text),))


def weaknesses(reference: Reference, outcome: Outcome) -> Iterator[LeafComparison]:
    """Yield a leaf for each reason why the pass of the plain input is hollow."""
    case, run = reference.case, outcome.run
    assert run is not None
    inputs = [tensor for tensor in case.inputs.values() if not tensor.is_nested]
    for label, value in reference.expected.items():
        if value.numel() and value[(0,) * value.dim()].isnan() and value.isnan().all():
            yield weak_leaf(label, "nothing_compared", "every value is NaN on both sides, so nothing was compared")
    if not any(value.numel() for value in reference.expected.values()) and all(tensor.numel() for tensor in inputs):
        yield weak_leaf("", "nothing_compared", "every result is empty, so no value was compared")
    for path, output in reference.native.outputs.items():
        if path not in reference.native.results and is_opaque(output):
            yield weak_leaf(path, "nothing_compared", f"a {type(output).__name__} cannot be compared, and was left out")
    if unmatched := [name for name, grad in run.gradients.items() if grad is not None and name not in case.shared]:
        text = f"the reference has no counterpart of {', '.join(unmatched[:4])}, whose gradient was not checked"
        yield weak_leaf("", "nothing_compared", text)
    for path in run.differentiable() if reference.upstream else ():
        if path not in reference.upstream:
            text = "it requires grad only on the device, so the gradient through it was not checked"
            yield weak_leaf(path, "nothing_compared", text)
    for name in run.replaced if case.is_recorded else ():
        yield weak_leaf(name, "nothing_compared", "a new tensor is assigned to it, which a golden does not record")
    if reference.backward_applies and (outside := _outside_leaves(reference, run)):
        text = (
            f"it uses a tensor of shape {tuple(outside[0].shape)} that requires grad and could not be copied, "
            "so its gradient was not checked; pass it as an argument"
        )
        yield weak_leaf("", "nothing_compared", text)
    has_backward = reference.upstream or case.is_test or reference.runs_own_backward
    if case.gradients and has_backward and (text := unrun_hooks(case.subject.tensors)):
        yield weak_leaf("", "nothing_compared", text)
    if case.standard is not None:
        yield from _standard_weaknesses(reference, outcome)


def _outside_leaves(reference: Reference, run: Run) -> list[torch.Tensor]:
    """Each run has its own inputs, so a leaf that two runs have in common came from somewhere else."""
    ours, theirs = (leaves_behind(each.output_tensors().values()) for each in (run, reference.native))
    return [leaf for key, leaf in ours.items() if key in theirs]


def _standard_weaknesses(reference: Reference, outcome: Outcome) -> Iterator[LeafComparison]:
    """The default standard needs neither of these: it refuses zeros, and its allowances are part of it."""
    standard = reference.case.standard
    for leaf in outcome.leaves:
        if leaf.by_baseline:
            text = "it misses the given standard, and passed only because the CPU at the device's precision does too"
            yield weak_leaf(leaf.path, "loose_tolerance", text)
        elif (expected := reference.expected.get(leaf.path)) is not None and (expected != 0).any():
            zeros = torch.zeros_like(outcome.values[leaf.path])
            if standard and not standard._needs_baseline and evaluate(zeros, expected, standard=standard).passed:
                yield weak_leaf(
                    leaf.path, "zeros_would_pass", "all zeros would have passed too: the standard is too wide"
                )
