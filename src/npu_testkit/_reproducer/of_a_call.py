"""The reproducer of a failed check."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.record import AFTER, GRADIENT
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import UPSTREAM, NotApplicableError, Setting
from npu_testkit._probes import repeat
from npu_testkit._probes.attempt import is_memory_fault, reference_in_layout
from npu_testkit._probes.embedding import guarded
from npu_testkit._probes.search import Result
from npu_testkit._reproducer.writer import Expected, Reproducer, expecting
from npu_testkit._verdict.reference import Reference

_SIMULATED_ONLY = ("lanes", "order", "autotune")


def save(failure: Result, title: str, folder: Path) -> Path:
    """Raises ValueError if a script cannot show this failure."""
    variant = failure.variant
    if variant.case.is_test:
        raise ValueError("a @dual_test builds its own tensors, so it is its own reproducer; or give it inputs=")
    if variant.kind in _SIMULATED_ONLY or variant.trial:
        raise ValueError(f"a script cannot show this without npu-testkit: {variant.description}")
    case, placements = variant.case, dict(variant.setting.placements)
    poison = variant.poison
    with (
        preserved_random_state(),
        torch.inference_mode(False),
        torch.set_grad_enabled(case.gradients),
        backend().collect_findings(),
    ):
        reference = reference_in_layout(variant)
        if is_memory_fault(failure.outcome) and not variant.exotic:  # found between guard bands
            bare = [name for name, tensor in case.inputs.items() if name in case.shared and tensor.is_contiguous()]
            placements = dict.fromkeys(set(bare) - case.subject.resident, guarded(finite=False, before=0)) | placements
            poison = torch.nan if poison is None else poison
        known = dataclasses.replace(
            _expectations(failure, reference, title),
            upstream={path: _sent(values, placements) for path, values in reference.upstream.items()},
            on_host=[name for name in case.subject.resident if case.inputs[name].is_cpu],
            poison=poison,
            runs=repeat.RUNS if variant.bitwise else 1,
        )
        # The call is written down in the place of being made, with its tensors laid out as they were.
        run, scripts = Run(case, Setting(placements=placements), on_device=True), []
        function = run.function

        def write(*args: Any, **kwargs: Any) -> None:
            scripts.append(dataclasses.replace(known, function=function, args=args, kwargs=kwargs).save(folder))

        run.function = write
        run.forward()
    return scripts[0]


def _sent(values: torch.Tensor, placements: dict[str, Any]) -> torch.Tensor:
    with contextlib.suppress(KeyError, NotApplicableError):
        tensor: torch.Tensor = placements[UPSTREAM](values, backend().device).tensor
        return tensor
    return values


def _expectations(failure: Result, reference: Reference, title: str) -> Reproducer:
    """Values that passed are left out, since some allowance that the script lacks may have passed them."""
    case, outcome = reference.case, failure.outcome
    failed = {leaf.path for leaf in outcome.leaves if not leaf.passed}
    passed = {leaf.path for leaf in outcome.leaves if leaf.passed} - failed
    baseline = _baseline(reference)

    def expected(label: str, truth: torch.Tensor, dtype: torch.dtype) -> Expected:
        actual, mask = outcome.values.get(label), reference.native.undefined.get(label)
        if case.undefined and truth.is_floating_point():
            free = case.undefined(truth, truth.to(dtype) if actual is None else actual).expand(truth.shape)
            mask = free if mask is None else free | mask
        return expecting(truth, dtype, actual=actual, baseline=baseline.get(label), undefined=mask)

    values = {label: truth for label, truth in reference.expected.items() if label not in passed}
    return Reproducer(
        title,
        case.subject.function,
        (),
        outputs={
            path: expected(path, values[path], reference.dtype_of(path))
            for path in reference.native.results
            if path in values
        },
        after={
            name: expected(label, reference.expected.get(label, on_host(tensor)), tensor.dtype)
            for name, tensor in case.inputs.items()
            if (label := AFTER.format(name)) in failed or name in reference.changed
        },
        gradients={
            name: expected(label, values[label], tensor.dtype)
            for name, tensor in case.inputs.items()
            if (label := GRADIENT.format(name)) in values
        },
        aliases={
            path: output.aliases
            for path, output in reference.native.tensors.items()
            if outcome.record and path in failed and outcome.record.tensors.get(path, output).aliases != output.aliases
        },
    )


def _baseline(reference: Reference) -> dict[str, torch.Tensor]:
    """Return the CPU's values at the device's dtypes, gradients included."""
    if not reference.has_native or reference.case.is_recorded:
        return reference.native.values(reference.before)
    run = Run(reference.case, reference.setting, on_device=False)
    run.forward()
    with contextlib.suppress(RuntimeError):  # no backward kernel for that dtype
        run.backward(reference.upstream)
    return run.finish(reference.changed).values(reference.before)
