"""Trying the variants, and closing in on the smallest shape that fails."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from npu_testkit._base import user_code
from npu_testkit._base.errors import DeviceError
from npu_testkit._base.probe_settings import CLASSES
from npu_testkit._base.progress import Progress
from npu_testkit._execution.collectives import refuse_collectives, several_ranks
from npu_testkit._execution.recorded import GoldenError
from npu_testkit._execution.running import watch
from npu_testkit._execution.setting import NotApplicableError
from npu_testkit._probes import memory, repeat
from npu_testkit._probes.attempt import Attempts, is_memory_fault, is_refusal
from npu_testkit._probes.resizing import Dimension
from npu_testkit._probes.safety import Budget, run_named
from npu_testkit._probes.selection import PROBES, Selection, variant_name
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._sim.triton import switches
from npu_testkit._verdict.contract import failure
from npu_testkit._verdict.trial import Outcome

Status = Literal["wrong", "refused", "passed", "accepted", "skipped"]

_WRONG_PER_CLASS = 2  # a wrong result takes many runs to judge, and a third of one class says nothing new
_SHRINKING_ATTEMPTS = 24
_SMALLER = (1, 2, 3, 4, 8, 16, 17, 32, 33, 65, 129)


class _InThisThread:
    """Stands in a warning filter for the pattern of the message, and matches in the thread that made it alone."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _message: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A warning about an input that a probe made is not the user's concern, and must not turn into an error.

    `catch_warnings` would not do: in two threads, each would restore the other's filters.
    """
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _InThisThread(), Warning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@dataclass(frozen=True)
class Result:
    """What came of one variant. "accepted" is a refusal that `may_refuse` covers.

    Attributes:
        cause: Why it was skipped, or where it was refused.
        outcome: Kept for a failure.
    """

    probe: str
    variant: Variant
    status: Status
    cause: str = ""
    outcome: Outcome = Outcome(())  # noqa: RUF009


def failed(probe: str, variant: Variant, outcome: Outcome) -> Result:
    if not is_refusal(outcome):
        return Result(probe, variant, "wrong", str(outcome.error or ""), outcome)
    assert outcome.error
    place = user_code.place_of(outcome.error)
    return Result(probe, variant, "refused", type(outcome.error).__name__ + f" at {place}" * bool(place), outcome)


def _unless_blocked(probe: str, variant: Variant) -> Variant:
    if "formats: internal" not in (variant.crossed, f"{probe}: {variant.kind}"):
        return variant
    reason = 'a Triton kernel reads the stored bytes; name "formats" if this one must take internal formats'
    return dataclasses.replace(variant, skipped=reason)


class Search:
    """The probing of one check."""

    def __init__(self, subject: Subject, selection: Selection) -> None:
        self.subject, self.selection = subject, selection
        self.attempts = Attempts(subject)
        self.results: list[Result] = []
        self.fallbacks: dict[str, None] = {}

    @property
    def failures(self) -> list[Result]:
        """Wrong results first. A grid that is too large comes last: it is often intended, and would hide them."""
        found = [result for status in ("wrong", "refused") for result in self.results if result.status == status]
        return sorted(found, key=lambda result: result.variant.kind == "grid")

    @property
    def is_unsafe(self) -> bool:
        """The plain input makes the kernel write outside its tensors, so it must not run without guard bands."""
        return any(result.variant.first and is_memory_fault(result.outcome) for result in self.results)

    @_quietly()
    def run_first(self) -> None:
        if several_ranks() and self.selection.probes:
            # Ranks try different variants, so a function that communicates is refused before the first.
            upstream = self.subject.reference.upstream
            watch(self.subject.case, refuse_collectives("probe"), on_device=True, upstream=upstream)
        if self.selection.wants("memory", variant := memory.first_variant(self.subject)):
            self._run([("memory", variant)])

    @_quietly()
    def run_rest(self) -> None:
        """Raises ValueError if the selection names a variant that does not exist."""
        selection, named = self.selection, self.selection.single_variants
        probes = dict.fromkeys([*selection.probes, *(entry.partition(":")[0] for entry in named)])
        variants = [(probe, variant) for probe in probes for variant in PROBES[probe](self.subject)]
        names = {variant_name(*pair) for pair in variants}
        for entry, option in named.items():
            if entry not in names:
                probe = entry.partition(":")[0]
                raise ValueError(
                    f"{option} names the variant {entry!r}, which these arguments do not have; "
                    f"the classes of {probe} are {', '.join(CLASSES[probe])}"
                )
        chosen = [pair for pair in variants if selection.wants(*pair) and not pair[1].first]
        if not any(variant.kind == "autotune" for _, variant in chosen):
            tuning = (("repeat", variant) for variant in repeat.tuning(self.subject))
            chosen += [pair for pair in tuning if not selection.skips(*pair)]
        if self.subject.launches.kernels and not selection.names("formats"):
            chosen = [(probe, _unless_blocked(probe, variant)) for probe, variant in chosen]
        if chosen:  # even a hidden progress bar is costly for a plain check
            # Crossed variants come last: they add nothing if either half fails by itself.
            self._run(sorted(chosen, key=lambda pair: bool(pair[1].crossed)))

    def _run(self, variants: Sequence[tuple[str, Variant]]) -> None:
        with contextlib.closing(Progress("probes", len(variants), shown=len(variants) > 1)) as progress:
            for probe, variant in variants:
                if not self._is_implied(probe, variant):
                    self.results.append(run_named(variant_name(probe, variant), self._explained, probe, variant))
                progress.tick()

    def _explained(self, probe: str, variant: Variant) -> Result:
        result = self._result(probe, variant)
        if result.status != "wrong" or not variant.at_line:
            return result
        with switches.watch() as seen:
            self._result(probe, variant)
        parts = [variant.at_line(line) for line in sorted(seen.undefined)]
        guilty = [part for part in parts if len(parts) > 1 and self._result(probe, part).status == "wrong"]
        remark = "\n".join(part.remark for part in guilty or parts)
        return dataclasses.replace(result, variant=dataclasses.replace(result.variant, remark=remark))

    def _is_implied(self, probe: str, variant: Variant) -> bool:
        """Tell whether a variant's failure would say nothing new."""
        failures = self.failures
        alike = (each for each in failures if (each.probe, each.variant.kind) == (probe, variant.kind))
        return sum(each.status == "wrong" for each in alike) >= _WRONG_PER_CLASS or any(
            each.variant.description == variant.description
            or f"{each.probe}: {each.variant.kind}" == variant.crossed
            or (variant.crossed and each.variant.case is variant.case and not each.variant.crossed)
            for each in failures
        )

    def _result(self, probe: str, variant: Variant) -> Result:
        try:
            outcome = self.attempts.run(variant)
        except NotApplicableError as reason:
            return Result(probe, variant, "skipped", str(reason))
        except DeviceError:
            print(f"npu-testkit: the device stopped in the probe {variant_name(probe, variant)!r}", file=sys.stderr)
            raise
        self.fallbacks.update(dict.fromkeys(outcome.fallbacks))
        if outcome.passed:
            return Result(probe, variant, "passed")
        if is_refusal(outcome) and self.subject.reference.upstream and variant.case.gradients:
            # If only the backward pass refused, that must not hide a wrong forward pass.
            forward = dataclasses.replace(variant, case=variant.case.with_values({}, gradients=False))
            with contextlib.suppress(NotApplicableError):
                if not (alone := self.attempts.run(forward)).passed and not alone.error:
                    return failed(probe, forward, alone)
        if is_refusal(outcome) and self.selection.accepts_refusal(probe, variant):
            if not (changed := self.attempts.changed_by_refusal(variant)):
                return Result(probe, variant, "accepted")
            problem = f"the device changed it, and then raised {type(outcome.error).__name__}: that is no clean refusal"
            outcome = Outcome((failure((changed, problem)),))
        return failed(probe, variant, outcome)

    @_quietly()
    def shrink(self, first: Result) -> Result | None:
        """Return the same failure on a smaller case, if a bounded search finds one."""
        variant, sizing = first.variant, self.subject.sizing
        if variant.bitwise or variant.trial or variant.case.is_recorded or several_ranks():
            return None

        paths = {leaf.path for leaf in first.outcome.leaves if not leaf.passed}
        sizes: dict[Dimension, int] = {}
        smallest, budget, dimensions = None, _SHRINKING_ATTEMPTS, sizing.dimensions
        for dimension in dimensions:
            for size in [size for size in _SMALLER if size < sizing.size_in(variant.case, dimension)][:budget]:
                budget -= 1
                with contextlib.suppress(NotApplicableError, GoldenError):
                    case = sizing.resize(variant.case, tried := {**sizes, dimension: size})
                    rules = tuple(rule for rule in variant.rules if not isinstance(rule, Budget))
                    smaller = dataclasses.replace(variant, case=case, rules=rules)
                    name = f"sizes: {sizing.describe(case, list(tried))}"
                    found = failed(first.probe, smaller, run_named(name, self.attempts.run, smaller))
                    is_same = found.status == first.status and (found.status == "wrong" or found.cause == first.cause)
                    if is_same and paths & {leaf.path for leaf in found.outcome.leaves if not leaf.passed}:
                        sizes, smallest = tried, found
                        break
        return smallest
