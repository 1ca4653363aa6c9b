"""Wording an outcome, in one screen at most."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, Context
from typing import Any

_LEAVES_IN_FULL = 2
_LEAVES_IN_BRIEF = 6
_LINES_OF_PATHS = 5
_WIDTH = 120


def round_up(value: float) -> float:
    """Round a tolerance up to two digits, so that the figure shown passes even if fp32 arithmetic found it."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(value * (1 + 1e-6)))


def count_of(count: int, size: int) -> str:
    """Word how many elements are off."""
    if size == 1:
        return "the value is off"
    return f"{count} of {size} elements {'is' if count == 1 else 'are'} off ({100 * count / size:.3g}%)"


def differ(what: str, names: tuple[str, str], first: object, second: object) -> str:
    return f"{what}: {names[0]} is {first}, {names[1]} is {second}"


def numbers(first: complex, second: complex) -> tuple[str, str]:
    """Write two numbers with enough digits to tell them apart."""
    if isinstance(first, int) or isinstance(second, int):
        return str(first), str(second)
    digits = next((n for n in range(6, 17) if f"{first:.{n - 1}g}" != f"{second:.{n - 1}g}"), 17)
    return f"{first:.{digits}g}", f"{second:.{digits}g}"


def summary(leaves: Sequence[Any]) -> str:
    failures = [leaf for leaf in leaves if not leaf.passed]
    if not failures:
        used = [leaf.limit_used for leaf in leaves if leaf.limit_used is not None]
        return f"passed, using {100 * max(used):.3g}% of the limit" if used else "passed"
    if len(leaves) == 1:
        return f"{failures[0].path}: {failures[0].problem}".removeprefix(": ")
    return f"{len(failures)} of {len(leaves)} values {'differs' if len(failures) == 1 else 'differ'}"


def report(leaves: Sequence[Any], title: str, message: str | None, notes: Sequence[str], notice: str | None) -> str:
    failures = [leaf for leaf in leaves if not leaf.passed]
    lines = [": ".join(part for part in (message, title, summary(leaves)) if part)]
    if len(leaves) == 1 and failures:
        lines += _details(failures[0], "  ")
    else:
        lines += _listing(failures)
    if not failures:
        lines += weakness_lines(leaves)
    return "\n".join([*lines, *notes, *([notice] if notice else [])])


def weakness_lines(leaves: Sequence[Any]) -> list[str]:
    lines = [f"{leaf.path}: {weakness.text}".removeprefix(": ") for leaf in leaves for weakness in leaf.weaknesses]
    hidden = len(lines) - _LEAVES_IN_BRIEF
    return [*lines[:_LEAVES_IN_BRIEF], f"and {hidden} more"] if hidden > 0 else lines


def _listing(failures: Sequence[Any]) -> list[str]:
    lines = []
    named = _LEAVES_IN_FULL + _LEAVES_IN_BRIEF
    for place, leaf in enumerate(failures[:named]):
        heading = f"  {leaf.path or 'at the top'}: {leaf.problem}"
        if place < _LEAVES_IN_FULL:
            lines += [heading, *_details(leaf, "    ")]
        else:
            lines.append(heading + (f"; worst{_worst(leaf)}" if leaf.worst_index is not None else ""))
    if rest := failures[named:]:
        paths = ", ".join(leaf.path for leaf in rest[: _WIDTH * _LINES_OF_PATHS])
        lines += textwrap.wrap(
            f"and {len(rest)} more: {paths}",
            _WIDTH,
            initial_indent="  ",
            subsequent_indent="    ",
            max_lines=_LINES_OF_PATHS,
            placeholder=" ... (all are in the comparison's .failures)",
        )
    return lines


def _worst(leaf: Any) -> str:
    first, second = numbers(leaf.worst_actual, leaf.worst_expected)
    place = f" at index {leaf.worst_index}" if leaf.worst_index else ""
    return f"{place}: {leaf.names[0]} {first}, {leaf.names[1]} {second}"


def _details(leaf: Any, indent: str) -> list[str]:
    lines = []
    if leaf.worst_index is not None:
        over = leaf.mismatched != 0 and leaf.limit_used is not None and 1 < leaf.limit_used < math.inf
        lines.append(f"worst{_worst(leaf)}" + (f" ({leaf.limit_used:.3g} times the limit)" if over else ""))
    if leaf.reading:
        lines.append(f"pattern: {leaf.reading}")
    if leaf.rule:
        lines.append(f"rule: {leaf.rule}; {' against '.join(dict.fromkeys(leaf.dtypes))}, shape {leaf.shape}")
    if leaf.max_abs_error:
        line = f"largest error: {leaf.max_abs_error:.3g} absolute"
        line += f", {leaf.max_rel_error:.3g} relative" if leaf.max_rel_error else ""
        if leaf.passing_tolerance:
            line += "; would pass with " + ", ".join(f"{k}={v:g}" for k, v in leaf.passing_tolerance.items())
        lines.append(line)
    lines += leaf.notes
    lines += [weakness.text for weakness in leaf.weaknesses if weakness.text != leaf.problem]
    return [indent + line for line in lines]


def some(names: Iterable[str], separator: str = ", ", *, limit: int = 4) -> str:
    """List the first few names, and count the rest."""
    names = list(dict.fromkeys(names))
    return separator.join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
