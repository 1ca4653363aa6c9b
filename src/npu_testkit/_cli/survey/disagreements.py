"""Where a card's survey and the simulator's differ, in Markdown for a bug report."""

from __future__ import annotations

import collections

from npu_testkit._sim.limits import survey
from npu_testkit._sim.limits.survey import Result, Survey

_UNKNOWN = Result("not known")


def _table(title: str, columns: str, rows: dict[tuple[str, ...], list[str]]) -> list[str]:
    lines = [f"### {title}", ""]
    if not rows:
        return [*lines, "None.", ""]
    lines += [f"| Operator | Dtypes | {columns} |", "|---" * (3 + columns.count("|")) + "|"]
    for (operator, *cells), dtypes in rows.items():
        cleaned = [" ".join(cell.replace("|", "/").split()) for cell in cells]
        lines.append(f"| {' | '.join([f'`{operator}`', ', '.join(dtypes), *cleaned])} |")
    return [*lines, ""]


def report(found: Survey, simulated: Survey | None) -> str:
    """`simulated` is a survey of the simulator for the same chip, or None if there can be none."""
    outcomes: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    errors: dict[tuple[str, ...], list[str]] = collections.defaultdict(list)
    for operator, row in found.results.items():
        for dtype, result in row.items():
            expected = simulated.results.get(operator, {}).get(dtype, _UNKNOWN) if simulated else _UNKNOWN
            if expected is not _UNKNOWN and result.outcome != expected.outcome:
                outcomes[operator, result.outcome, expected.outcome, result.message or ""].append(dtype)
            # What the simulator misses too is known, such as fp32 operands that a chip rounds to fp16.
            if result.passes is False and expected.passes is not False:
                steps = "not finite" if result.steps is None else f"{result.steps:g}"
                errors[operator, steps, result.message or ""].append(dtype)
    software = ", ".join(f"{name} {version}" for name, version in found.software.items())
    counts = collections.Counter(result.outcome for row in found.results.values() for result in row.values())
    listed = ", ".join(f"{outcome}: {counts[outcome]}" for outcome in survey.OUTCOMES)
    total = f"{counts.total()} trials of {len(found.results)} operators ({listed})"
    lines = [f"## Survey of {found.describe()}", "", software, "", total, ""]
    if found.simulated:
        lines += ["This survey was computed on the CPU, and says nothing about Ascend's kernels.", ""]
    if simulated:
        lines += _table("Differences from npu-testkit's tables", "Survey | Tables | Message", outcomes)
    lines += _table("Results outside the default tolerance", "Rounding steps | Message", errors)
    return "\n".join(lines).rstrip()
