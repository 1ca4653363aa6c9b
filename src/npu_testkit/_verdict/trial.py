"""One run on the device, judged against the reference."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from npu_testkit._base import current_run
from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.running import NEVER_CAUGHT, Context, NotApplicableError, Run, Setting
from npu_testkit._verdict import agreement, contract
from npu_testkit._verdict.agreement import Leaves
from npu_testkit._verdict.chains import by_formula
from npu_testkit._verdict.factors import without_scaled
from npu_testkit._verdict.reference import Reference, Values, values_of
from npu_testkit._verdict.saved_statistics import conform_statistics
from npu_testkit._verdict.ties import IndexRecorder, TieBreaker

_DISTURBED_RUNS = 6
_ERROR_LENGTH = 600


@dataclass(frozen=True)
class Outcome:
    """What a trial found.

    Attributes:
        values: What the device computed.
        error: What the device raised.
        fallbacks: The operators that the device handed to the CPU.
        draws: The device drew from its own random stream.
    """

    leaves: tuple[LeafComparison, ...]
    run: Run | None = None
    values: Values = dataclasses.field(default_factory=dict)
    error: Exception | None = None
    fallbacks: tuple[str, ...] = ()
    draws: bool = False

    @property
    def passed(self) -> bool:
        return all(leaf.passed for leaf in self.leaves)


def run_on_device(reference: Reference, setting: Setting) -> tuple[Run, list[contract.Problem]]:
    """Run forward and, if the outputs have the right structure, backward."""
    run = Run(reference.case, setting, on_device=True)
    if problems := list(contract.structure_problems(run, reference)):
        conform_statistics(run, reference)
        problems = list(contract.structure_problems(run, reference))
    if not problems and reference.backward_applies:
        # If the reference gives no gradient at all, the device's must still be found, to be reported.
        run.backward(reference.upstream or reference.upstream_for(run))
    return run, problems


def try_on_device(
    reference: Reference, setting: Setting, *, aliasing: bool = True, accepted: Values | None = None, judge: bool = True
) -> Outcome:
    """Run and judge. An exception from the device is a failure, since the reference accepted this input.

    Values with the same bits as the `accepted` ones need no second look. Without `judge`, no value gets one.
    """
    case = reference.case
    try:
        with backend().cpu_fallbacks() as fallbacks:
            run, problems = run_on_device(reference, setting)
            actual = {} if problems else values_of(run, reference.changed)
    except (*NEVER_CAUGHT, NotApplicableError):
        raise
    except Exception as error:
        text = f"the device raised {type(error).__name__}, and the reference did not: {str(error)[:_ERROR_LENGTH]}"
        return Outcome((contract.failure(("", text)),), error=error)
    draws = setting.restarts_random and case.random_state.device_drew()
    leaves: Leaves = {}
    if not problems:
        problems += contract.effect_problems(run, reference, aliasing=aliasing)
        problems += contract.gradient_problems(run, reference)
        known = accepted or _agreed_unmeasured(reference)
        same = [label for label, value in actual.items() if label in known and same_bits(value, known[label])]
        leaves = {label: LeafComparison(label, passed=True) for label in same}
        if judge:
            leaves |= agreement.by_standard(
                {label: actual[label] for label in actual if label not in leaves}, reference
            )
        if not (draws and reference.draws):
            leaves = _with_allowances(leaves, actual, reference, setting)
    found = {path: contract.failure((path, problem)) for path, problem in problems}
    every = (*found.values(), *(leaf for label, leaf in leaves.items() if label not in found or not leaf.passed))
    return Outcome(every, run, actual, fallbacks=tuple(fallbacks), draws=draws)


def _agreed_unmeasured(reference: Reference) -> Values:
    """The CPU's own bits pass the default standard by its baseline. Only a report needs to know by how much."""
    return reference.native.results if reference.case.standard is None and not current_run.observers else {}


def _with_allowances(leaves: Leaves, actual: Values, reference: Reference, setting: Setting) -> Leaves:
    if all(leaf.passed for leaf in leaves.values()) or not reference.is_repeatable:
        return leaves
    before = leaves
    leaves = agreement.by_baseline(leaves, actual, reference)
    if all(leaf.passed for leaf in leaves.values()):
        return without_scaled(leaves, before, actual, reference)
    breaker = _tie_breaker(actual, reference, setting)
    if breaker.changed_any:

        @contextlib.contextmanager
        def following(context: Context = reference.setting.context) -> Iterator[None]:
            with context(), breaker:
                yield

        steered = dataclasses.replace(reference.setting, context=following, start=breaker.restart)
        reference = Reference(reference.case, steered)
        leaves = agreement.by_baseline(agreement.by_standard(actual, reference), actual, reference)
    if reference.case.standard is not None:
        return leaves
    leaves = by_formula(leaves, actual, reference, setting)
    leaves = agreement.by_spread(leaves, actual, reference, chooses_indices=bool(breaker.choices))
    return without_scaled(leaves, before, actual, reference)


def _tie_breaker(actual: Values, reference: Reference, setting: Setting) -> TieBreaker:
    """Find the choices among tied values that the device made and the reference could have made."""
    dtypes = [tensor.dtype for tensor in (*reference.case.inputs.values(), *actual.values())]
    returned = [value for value in actual.values() if value.dtype in (torch.int32, torch.int64)]
    breaker = TieBreaker(returned, dtypes)
    reference.rerun(lambda: breaker, wide=True)
    if any(choice is None for choice in breaker.choices):
        recorder = IndexRecorder()
        with contextlib.suppress(Exception):  # without its inner choices, the device just gets no allowance for them
            run_on_device(reference, dataclasses.replace(setting, context=lambda: recorder))
        disturbed = [IndexRecorder() for _ in range(_DISTURBED_RUNS)]
        for index, watcher in enumerate(disturbed):
            reference.noisy_run(index // 2, (-1) ** index, watcher)
        breaker = TieBreaker([*returned, *recorder.indices], dtypes, disturbed)
        reference.rerun(lambda: breaker, wide=True)
    return breaker
