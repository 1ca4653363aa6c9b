"""One run of a function on the device, held to the contract and then given to the judge."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.record import AFTER, GRADIENT, STORED_GRADIENT, Record, Values
from npu_testkit._execution.running import Run, catching, optional_run
from npu_testkit._execution.setting import NotApplicableError, Setting
from npu_testkit._verdict import contract
from npu_testkit._verdict.evidence import Value, updated_input
from npu_testkit._verdict.judge import judge as judge_values, look
from npu_testkit._verdict.reference import Reference, returned_gradients
from npu_testkit._verdict.saved_statistics import conform_statistics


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
    record: Record | None = None
    values: Values = dataclasses.field(default_factory=dict)
    error: Exception | None = None
    fallbacks: tuple[str, ...] = ()
    draws: bool = False

    @property
    def passed(self) -> bool:
        return all(leaf.passed for leaf in self.leaves)


def try_on_device(
    reference: Reference, setting: Setting, *, aliasing: bool = True, accepted: Values | None = None, judge: bool = True
) -> Outcome:
    """Run and judge. An exception from the device is a failure, since the reference accepted this input.

    Values with the same bits as the `accepted` ones need no second look. Without `judge`, no value gets one.
    """
    case = reference.case
    with catching(on_device=True) as errors, backend().cpu_fallbacks() as fallbacks:
        record, problems = _run_on_device(reference, setting)
    for error in errors:
        if isinstance(error, NotApplicableError):
            raise error
        return Outcome((contract.failure(("", contract.raised(error, ", and the reference did not"))),), error=error)
    draws = setting.restarts_random and case.random_state.device_drew()
    actual, leaves = {} if problems else record.values(reference.before), {}
    if not problems:
        problems += contract.effect_problems(case, record, reference.native, reference.best)
        if aliasing and reference.has_native:
            problems += contract.aliasing_problems(case, record, reference.native)
        problems += contract.gradient_problems(case, record, reference.best)
        leaves = {label: LeafComparison(label, passed=True) for label in actual if label in (accepted or ())}
        is_known = accepted and all(key in accepted and same_bits(actual[key], accepted[key]) for key in actual)
        if judge and not is_known:
            # Where each side draws its own random numbers, no allowance can help.
            rules = dataclasses.replace(case.rules, allowances=frozenset()) if draws and reference.draws else case.rules
            values = dict(_values(actual, reference))
            if case.is_test and not all(look(value, rules) for value in values.values()):
                for path in returned_gradients(case)[1]:
                    values[path] = dataclasses.replace(values[path], is_gradient=True)
            leaves = judge_values(values, _Reruns(reference, setting), rules)
    found = {path: contract.failure((path, problem)) for path, problem in problems}
    every = (*found.values(), *(leaf for label, leaf in leaves.items() if label not in found or not leaf.passed))
    return Outcome(every, record, actual, fallbacks=tuple(fallbacks), draws=draws)


def judge_again(reference: Reference, actual: Values) -> tuple[LeafComparison, ...]:
    """Judge the values of a further call on the same inputs."""
    missing = (contract.failure((path, "it is missing")) for path in reference.native.results if path not in actual)
    leaves = judge_values(dict(_values(actual, reference)), _Reruns(reference, Setting()), reference.case.rules)
    return *missing, *leaves.values()


def _run_on_device(reference: Reference, setting: Setting) -> tuple[Record, list[contract.Problem]]:
    """Run forward and, if the outputs have the right structure, backward."""
    run = Run(reference.case, setting, on_device=True)
    run.forward()
    parts = reference.case, run.record, reference.native, reference.dtype_of
    if problems := list(contract.structure_problems(*parts)):
        conform_statistics(run.record, reference)
        problems = list(contract.structure_problems(*parts))
    if not problems and reference.backward_applies:
        # If the reference gives no gradient at all, the device's must still be found, to be reported.
        run.backward(reference.upstream or reference.upstream_for(run.record))
    return run.finish(), problems


def _values(actual: Values, reference: Reference) -> Iterator[tuple[str, Value]]:
    case, best = reference.case, reference.best
    native = reference.native.values(reference.before) if reference.has_native else {}
    before = {AFTER.format(name): values for name, values in reference.before.items()}
    gradients = {*map(GRADIENT.format, best.gradients), *map(STORED_GRADIENT.format, best.stored_gradients)}
    for label, truth in reference.expected.items():
        if label in actual:
            start = updated_input(truth, case.inputs.values()) if label in best.results else before.get(label)
            facts = native.get(label), start, label in gradients, None, case.undefined
            mask, usual = reference.native.undefined.get(label), reference.usual.get(label, 0.0)
            yield label, Value(label, actual[label], truth, *facts, mask=mask, is_cpus_own=case.is_test, usual=usual)


class _Reruns:
    """The judge's further runs of a function. They keep the settings of the first ones."""

    def __init__(self, reference: Reference, device_setting: Setting) -> None:
        self._reference, self._device_setting = reference, device_setting
        case = reference.case
        self.dtypes = {tensor.dtype for tensor in case.inputs.values()} | reference.best.widened
        self.wide, self.same_code = reference.wide, case.is_same_code
        self.draws = reference.draws and not case.is_test  # a test draws in its own dtypes in every run

    def on_cpu(self, setting: Setting, wanted: Collection[str]) -> Values | None:
        is_golden = self._reference.case.is_recorded  # which can be neither watched nor perturbed
        return None if is_golden else self._run(self._reference.setting, setting, wanted, on_device=False)

    def on_device(self, setting: Setting, wanted: Collection[str]) -> Values | None:
        return None if several_ranks() else self._run(self._device_setting, setting, wanted, on_device=True)

    def _run(self, first: Setting, setting: Setting, wanted: Collection[str], *, on_device: bool) -> Values | None:
        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with first.context(), setting.context():
                yield

        reference = self._reference
        both = dataclasses.replace(first, dtypes=setting.dtypes, context=context, perturb=setting.perturb)
        with optional_run(on_device=on_device):
            run = Run(reference.case, both, on_device=on_device)
            run.forward()
            if not reference.native.results.keys() >= set(wanted):
                run.backward(reference.upstream)
            values = run.finish(reference.changed).values(reference.before)
            return {label: values[label] for label in wanted if label in values}
        return None
