"""A whole check: the plain input, the probes, and the verdict in words."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from npu_testkit._base.errors import MismatchError
from npu_testkit._checks.function import explanation, summary
from npu_testkit._checks.function.input_functions import GivenSizes
from npu_testkit._checks.function.options import FunctionOptions
from npu_testkit._checks.function.placed_inputs import with_placed_inputs
from npu_testkit._checks.options import Arguments, checking
from npu_testkit._compare.api import assert_passes
from npu_testkit._compare.result import Comparison, LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case, align, describe_call
from npu_testkit._execution.precision import lacks_kernel
from npu_testkit._execution.running import catching, let_through
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.staying import with_less_moved
from npu_testkit._probes import roles
from npu_testkit._probes.dimensions import DerivedSizes
from npu_testkit._probes.search import Result, Search, failed
from npu_testkit._probes.selection import Selection
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._reproducer import of_a_call
from npu_testkit._reproducer.writer import in_new_folder
from npu_testkit._sim.limits import reporting
from npu_testkit._sim.limits.kinds import Limit
from npu_testkit._sim.triton import switches
from npu_testkit._verdict import weak_checks
from npu_testkit._verdict.contract import failure, fallback_problem
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import try_on_device

__unittest = True


class Checked(NamedTuple):
    """`smallest` is the failure that a reproducer shows, and `values` are the device's, if they passed."""

    reference: Reference
    comparison: Comparison
    cause: Exception | None = None
    smallest: Result | None = None
    values: Mapping[str, torch.Tensor] = MappingProxyType({})


def check(
    fn: Callable[..., Any],
    reference: Callable[..., Any] | None,
    arguments: Arguments,
    options: FunctionOptions,
    *,
    is_test: bool = False,
) -> Checked:
    """Run a check and give its verdict. Return what passed. A test builds its own tensors."""
    __tracebackhide__ = True
    subject = describe_call(fn, *arguments, places=not is_test)
    other = subject if reference is None else describe_call(reference, *arguments)
    with checking(options) as fields, switches.switched(configuration=0):
        case = Case(subject, align(other, subject), is_test=is_test, **fields)
        is_varied = options.selection.probes or options.selection.single_variants or options.roles
        probed = with_placed_inputs(case) if is_test and is_varied else case
        verdict = _examine(probed, options)
        if probed is not case and verdict.comparison.passed:  # what was taken for an input may have been a result
            as_written = _examine(case, dataclasses.replace(options, selection=Selection(), roles={}))
            verdict = verdict if as_written.comparison.passed else as_written
    comparison, smallest = verdict.comparison, verdict.smallest
    save = functools.partial(of_a_call.save, smallest, str(comparison).partition("\n")[0]) if smallest else None
    if save and (line := in_new_folder(options.name, save)):
        comparison = dataclasses.replace(comparison, notes=(line, *comparison.notes))
    try:
        assert_passes(comparison, options.msg)
    except MismatchError as mismatch:
        mismatch._reproducer = save
        raise mismatch.with_traceback(None) from verdict.cause
    return verdict


def _plain_reference(case: Case) -> Reference:
    __tracebackhide__ = True
    try:
        return Reference(case)
    except Exception as error:
        let_through(error)
        if case.reference.captured and not case.is_test:  # it may need what it captured to stay where it is
            bare = describe_call(case.reference.function, case.reference.args, case.reference.kwargs, captures=False)
            with catching(on_device=False):
                return Reference(dataclasses.replace(case, reference=align(bare, case.subject)))
        note = "npu-testkit: this was raised on the CPU side of the check."
        if lacks_kernel(error) and case.is_same_code and not case.is_test:
            note += " A function that runs only on the device needs reference=, a function that runs on the CPU."
        vars(error).setdefault("__notes__", []).append(note)
        raise


def _search(case: Case, options: FunctionOptions, known_roles: roles.Roles) -> Search:
    """Run the reference, the variant that must come first, and the plain input."""
    __tracebackhide__ = True
    reference = _plain_reference(case)
    if not reference.expected and "output" in known_roles.values():  # the poison of a bool may be the very answer
        reference = _plain_reference(roles.poisoned(case, known_roles, finite=not backend().saturates()))
    weak_checks.refuse_empty_reference(reference, options.name)
    options.rules.standard._check_paths(reference.expected)
    sizing = (
        GivenSizes(options.inputs, reference.case, options.roles)
        if options.inputs
        else DerivedSizes(reference, known_roles)
    )
    search = Search(Subject(reference, options.selection.companions, known_roles, sizing), options.selection)
    search.run_first()
    if search.is_unsafe:
        return search
    with switches.watch() as search.subject.launches:
        plain = search.attempts.plain = try_on_device(reference, Setting())
    if plain.error and (less_moved := with_less_moved(reference.case)):
        with catching(on_device=False):
            if not (second := _search(less_moved, options, known_roles)).attempts.plain.error:
                return second
    return search


def _examine(case: Case, options: FunctionOptions) -> Checked:
    __tracebackhide__ = True
    known_roles = roles.resolve(options.roles, case)
    search = _search(roles.with_roles(case, known_roles), options, known_roles)
    plain, reference = search.attempts.plain, search.subject.reference
    title, probing = f"parity of {options.name}", bool(options.selection.probes)
    if not plain.passed:
        if plain.draws and reference.draws:
            raise ValueError(explanation.random_numbers(options.name, is_test=reference.case.is_test))
        found = failed("", Variant("", "", reference.case), plain)
        smaller = search.shrink(found) if probing else None
        notes = explanation.plain_failure(reference, plain, smaller, options.seed, probing=probing)
        return Checked(reference, Comparison(plain.leaves, title, notes), plain.error, smaller or found)
    if plain.record:
        weak_checks.refuse_idle_device(reference.case, plain.record, options.name)
        if plain.fallbacks and not options.allow_cpu_fallback:
            leaves = (*plain.leaves, failure(fallback_problem(plain.fallbacks)))
            return Checked(reference, Comparison(leaves, title, (f"seed={options.seed}",)))
        search.run_rest()
    skipped = tuple(summary.skipped_lines(search))
    for note in skipped:
        print(f"npu-testkit: {title}: {note}", file=sys.stderr)
    for defect, description in search.attempts.defects.items():
        limit = Limit(f"with {description}, {defect.limit}", defect.source, defect.advice, deviates=True)
        reporting.report(defect.operator, limit, backend().info.name)
    if search.failures:
        first = search.failures[0]
        smaller = search.shrink(first)
        notes = summary.failure_notes(search, smaller, options.entry_point, options.seed)
        comparison = Comparison(first.outcome.leaves, f"{title}: {summary.headline(search)}", notes)
        return Checked(reference, comparison, first.outcome.error, smaller or first)
    leaves = (*plain.leaves, *weak_checks.weaknesses(reference, plain), *_idle_probes(search))
    if search.fallbacks and not options.allow_cpu_fallback:
        leaves += (failure(fallback_problem(list(search.fallbacks))),)
    same_operators = weak_checks.ran_same_operators(reference.case)
    return Checked(reference, Comparison(leaves, title, skipped, _same_operators=same_operators), values=plain.values)


def _idle_probes(search: Search) -> Iterator[LeafComparison]:
    """A probe that the call asked for by name must have tried something. Under "all", being listed is enough."""
    selection = search.selection
    for probe in () if selection.by_default or "all" in selection.wanted else selection.probes:
        if not summary.has_tried(search, probe):
            text = f"the probe {probe} tried nothing: {summary.why_idle(search, probe)}"
            yield weak_checks.weak_leaf("", "left_out", text)
