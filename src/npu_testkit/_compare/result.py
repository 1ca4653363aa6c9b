"""The outcome of a comparison, as data. It holds no tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from typing_extensions import Self

from npu_testkit._base import current_run
from npu_testkit._compare import message as wording
from npu_testkit._compare.report import Report

_RECORDED_LEAVES = 50
_FAILURES = {
    **dict.fromkeys(("outlier", "unequal_integers", "cpu_is_wrong"), "outliers"),
    **dict.fromkeys(("left_out", "self_comparison", "unpaired_parameters", "unpaired_state"), "unchecked"),
}

Number = bool | int | float | complex


class Weakness(NamedTuple):
    """A reason why a check that passed would also have passed wrong data."""

    kind: str
    text: str

    @property
    def allowed_by(self) -> str | None:
        """The kind of `allow` without which it is a failure; None if it is only a warning."""
        return _FAILURES.get(self.kind)


@dataclass(frozen=True, slots=True)
class LeafComparison:
    """What was found for one tensor, number or other value. A figure that was not measured is None.

    Attributes:
        path: Where the value lies in its containers, such as `[0]['logits']`; empty at the top.
        passed: The verdict.
        problem: One line on what is wrong; empty after a pass.
        shape: The shape of the first side.
        dtypes: The dtypes of the two sides.
        size: How many elements were compared.
        mismatched: How many of them are off.
        worst_index: The index of the element that is furthest over its limit.
        worst_actual: That element on the first side.
        worst_expected: That element on the second side.
        limit_used: The share of the limit that was used: 1 is at the limit.
        max_abs_error: The largest absolute error where both sides are finite.
        max_rel_error: The largest such error as a share of the second side's value, where that is not zero.
        passing_tolerance: Keyword arguments with which the check would have passed; None if there are none.
        rule: The rule that was applied, with its figures.
        pattern: A name for the pattern in the errors, if there is a clear one.
        reading: That pattern in words.
        notes: Further lines of explanation.
        weaknesses: Why the check is weak; each has a `kind` and a `text`.
        names: What messages call the two sides.
        allowance: The name of the allowance that passed it, if it missed the standard; or "baseline".
    """

    path: str
    passed: bool
    problem: str = ""
    shape: tuple[int, ...] | None = None
    dtypes: tuple[str, str] | None = None
    size: int | None = None
    mismatched: int | None = None
    worst_index: tuple[int, ...] | None = None
    worst_actual: Number | None = None
    worst_expected: Number | None = None
    limit_used: float | None = None
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    passing_tolerance: dict[str, float] | None = None
    rule: str = ""
    pattern: str | None = None
    reading: str = ""
    notes: tuple[str, ...] = ()
    weaknesses: tuple[Weakness, ...] = ()
    names: tuple[str, str] = ("actual", "expected")
    _error_map: dict[str, Any] | None = field(default=None, repr=False)
    _histogram: dict[str, Any] | None = field(default=None, repr=False)
    allowance: str | None = None
    _missed_default: bool = field(default=False, repr=False, compare=False)


_RECORDED_FIELDS = [f for f in dataclasses.fields(LeafComparison) if f.compare]


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """The outcome of comparing two values. It is true if they agree, and `str()` gives the report.

    Attributes:
        leaves: The outcome for each tensor, number or other value, in order.
        title: What made the comparison.
        notes: Lines about the comparison as a whole.
        message: The caller's own message.
        location: The file and line of the call, where that is known.
    """

    __module__ = "npu_testkit"

    leaves: tuple[LeafComparison, ...]
    title: str = ""
    notes: tuple[str, ...] = ()
    message: str | None = None
    location: str | None = field(default=None, compare=False)
    _notice: str | None = field(default_factory=current_run.simulation_notice)
    _advice: str = ""
    _same_operators: bool = False  # both sides ran the same stock operators on the simulator, so no kernel was tested

    @property
    def passed(self) -> bool:
        """Whether every leaf passed."""
        return all(leaf.passed for leaf in self.leaves)

    @property
    def failures(self) -> tuple[LeafComparison, ...]:
        """The leaves that did not pass."""
        return tuple(leaf for leaf in self.leaves if not leaf.passed)

    @property
    def weaknesses(self) -> tuple[Weakness, ...]:
        """The reasons why the check of some leaf is weak."""
        return tuple(weakness for leaf in self.leaves for weakness in leaf.weaknesses)

    @property
    def limit_used(self) -> float | None:
        """The largest share of its limit that any leaf used."""
        return max((leaf.limit_used for leaf in self.leaves if leaf.limit_used is not None), default=None)

    def __str__(self) -> str:
        text = wording.report(self.leaves, self.title, self.message, self.notes, self._notice)
        return "\n".join(filter(None, (text, self._advice)))

    def __repr__(self) -> str:
        return f"<Comparison: {wording.summary(self.leaves)}>"

    def _first_failure(self) -> Comparison | None:
        return None if self.passed else self

    def _failed(self, problems: Mapping[Weakness, str], advice: str) -> Self:
        def failed(leaf: LeafComparison) -> LeafComparison:
            problem = next((problems[each] for each in leaf.weaknesses if each in problems), "")
            return dataclasses.replace(leaf, passed=not problem, problem=problem)

        return dataclasses.replace(self, leaves=tuple(map(failed, self.leaves)), _advice=advice)

    def _warning(self) -> str:
        heading = ": ".join(part for part in (self.message, self.title or "the check") if part)
        return f"{heading} passed, but " + "\n".join(wording.weakness_lines(self.leaves))

    def _record(self) -> dict[str, Any]:
        """Return the outcome as strict JSON of bounded size."""
        shown = sorted(self.leaves, key=lambda leaf: (leaf.passed, -(leaf.limit_used or 0)))[:_RECORDED_LEAVES]
        weaknesses = [{**jsonable(weakness), "path": leaf.path} for leaf in self.leaves for weakness in leaf.weaknesses]
        record = {
            "kind": "comparison",
            "title": self.title,
            "passed": self.passed,
            "message": self.message,
            "text": str(self),
            "notice": self._notice,
            "same_operators": self._same_operators,
            "location": self.location,
            "limit_used": self.limit_used,
            "weaknesses": weaknesses[:_RECORDED_LEAVES],
            "leaf_count": len(self.leaves),
            "leaves": [{f.name.lstrip("_"): getattr(leaf, f.name) for f in _RECORDED_FIELDS} for leaf in shown],
        }
        return {key: jsonable(value) for key, value in record.items()}


def jsonable(value: Any) -> Any:
    if isinstance(value, Weakness):
        return value._asdict() | {"allowed_by": value.allowed_by}
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [jsonable(item) for item in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
