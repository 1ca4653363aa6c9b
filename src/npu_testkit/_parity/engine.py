"""A whole check: the plain input, the probes, and the verdict in words."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from npu_testkit._base.errors import MismatchError
from npu_testkit._compare.api import conclude
from npu_testkit._compare.result import Comparison, LeafComparison
from npu_testkit._execution.case import Call, Case, Rules, align, describe_call
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.running import NEVER_CAUGHT
from npu_testkit._execution.setting import Setting
from npu_testkit._parity import explanation
from npu_testkit._parity.probes.search import Search
from npu_testkit._parity.probes.selection import Selection
from npu_testkit._parity.probes.variant import Subject, Variant
from npu_testkit._verdict import weak_checks
from npu_testkit._verdict.contract import failure, fallback_problem
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import try_on_device

__unittest = True


@dataclass(frozen=True)
class Options:
    """What a user chose. `entry_point` is how the check was asked for, as the line that reruns a case must spell it."""

    entry_point: str
    name: str
    seed: int
    rules: Rules = dataclasses.field(default_factory=Rules)
    selection: Selection = dataclasses.field(default_factory=Selection)
    gradients: bool = True
    allow_cpu_fallback: bool = False
    msg: str | None = None


def check(
    subject: Call, reference: Call, options: Options, *, as_probed: Callable[[Case], Case] | None = None
) -> Reference:
    """Run a check and give its verdict. After a pass, return the reference's runs.

    `as_probed` marks a test that builds its own tensors, and gives the same case with those tensors as its inputs.
    """
    __tracebackhide__ = True
    with (
        preserved_random_state() as random_state,
        torch.inference_mode(False),
        torch.set_grad_enabled(options.gradients),
    ):
        case = Case(
            subject,
            align(reference, subject),
            random_state,
            options.seed,
            options.rules,
            options.gradients,
            is_test=as_probed is not None,
        )
        probed = as_probed(case) if as_probed and options.selection.probes else case
        runs = _plain_reference(probed)
        comparison, cause = _examine(runs, options)
        if probed is not case and comparison.passed:  # a tensor that was taken for an input may have been a result
            as_written = _examine(_plain_reference(case), dataclasses.replace(options, selection=Selection()))
            if not as_written[0].passed:
                comparison, cause = as_written
    try:
        conclude(comparison, options.msg)
    except MismatchError as mismatch:
        raise mismatch.with_traceback(None) from cause
    return runs


def _uncaptured(call: Call) -> Call:
    return describe_call(call.function, call.args, call.kwargs, captures=False)


def _plain_reference(case: Case) -> Reference:
    __tracebackhide__ = True
    try:
        return Reference(case)
    except NEVER_CAUGHT:
        raise
    except Exception as error:
        if case.reference.captured and not case.is_test:  # it may need what it captured to stay where it is
            with contextlib.suppress(Exception):
                return Reference(dataclasses.replace(case, reference=align(_uncaptured(case.reference), case.subject)))
        note = "npu-testkit: this was raised on the CPU side of the check."
        if isinstance(error, (NotImplementedError, RuntimeError)) and "CPU" in str(error) and not case.is_test:
            note += " A function that runs only on the device needs reference=, a function that runs on the CPU."
        vars(error).setdefault("__notes__", []).append(note)
        raise


def _plain_outcome(reference: Reference, options: Options) -> Search:
    search = Search(Subject(reference, options.selection.companions), options.selection)
    search.run_first()
    search.plain = try_on_device(reference, Setting())
    if search.plain.error and (case := reference.case.with_less_moved(search.plain.error)):
        with contextlib.suppress(Exception):
            if not (second := _plain_outcome(Reference(case), options)).plain.error:
                return second
    return search


def _examine(reference: Reference, options: Options) -> tuple[Comparison, Exception | None]:
    __tracebackhide__ = True
    weak_checks.refuse_empty_reference(reference, options.name)
    options.rules.standard._check_paths(reference.expected)
    search = _plain_outcome(reference, options)
    plain, reference = search.plain, search.subject.reference
    title = f"parity of {options.name}"
    if not plain.passed:
        if plain.draws and reference.draws:
            raise ValueError(explanation.random_numbers(options.name, is_test=reference.case.is_test))
        smaller = search.shrink(Variant("", reference.case), plain) if options.selection.probes else None
        notes = explanation.plain_failure(
            reference, plain, smaller, options.seed, probing=bool(options.selection.probes)
        )
        return Comparison(plain.leaves, title, notes), plain.error
    assert plain.record is not None
    weak_checks.refuse_idle_device(reference.case, plain.record, options.name)
    if plain.fallbacks and not options.allow_cpu_fallback:
        return Comparison(
            (*plain.leaves, failure(fallback_problem(plain.fallbacks))), title, (f"seed={options.seed}",)
        ), None
    search.run_rest()
    _refuse_unknown_variants(search)
    if search.findings:
        first = search.findings[0]
        smaller = search.shrink(first.variant, first.outcome)
        notes = explanation.probe_failure(search, smaller, options.entry_point, options.seed)
        return Comparison(first.outcome.leaves, f"{title}: {explanation.headline(search)}", notes), first.outcome.error
    leaves = (*plain.leaves, *weak_checks.weaknesses(reference, plain), *_idle_probes(search))
    if search.fallbacks and not options.allow_cpu_fallback:
        leaves += (failure(fallback_problem(list(search.fallbacks))),)
    notes = tuple(explanation.skipped_lines(search))
    for note in notes:
        print(f"npu-testkit: {title}: {note}", file=sys.stderr)
    return Comparison(leaves, title, notes, _same_operators=weak_checks.ran_same_operators(reference.case)), None


def _refuse_unknown_variants(search: Search) -> None:
    tried = {f"{finding.probe}: {finding.variant.description}" for finding in search.findings}
    tried |= {f"{probe}: {name}" for probe, names in search.passed.items() for name in names}
    tried |= {f"{probe}: {name}" for (probe, _), names in search.skipped.items() for name in names}
    if unknown := [name for name in search.selection.single_variants if name not in tried]:
        raise ValueError(f"probes names the variant {unknown[0]!r}, which these arguments do not have")


def _idle_probes(search: Search) -> Iterator[LeafComparison]:
    """A probe that was asked for by name must have tried something. Under "all", being listed is enough."""
    for probe in search.selection.probes:
        if probe not in search.passed and "all" not in search.selection.wanted:
            reasons = [reason for (name, reason) in search.skipped if name == probe] or ["no input suits it"]
            yield weak_checks.weak_leaf(
                "", "nothing_compared", f"the probe {probe} tried nothing: {'; '.join(reasons)}"
            )
