"""The rows of a LayerReport as text."""

from __future__ import annotations

from collections.abc import Sequence

from npu_testkit._checks.layers.rows import Difference, Divergence, LayerRow

_HEADINGS = ("module", "type", "output", "drift", "input grad", "drift", "param grads", "drift", "")
_LEGEND = "Relative RMS error when fed the reference's inputs (* = wrong), and drift when the model runs on its own."


def table(rows: Sequence[LayerRow], first: Divergence | None, *, around: int | None = None) -> str:
    """Lay out all rows, or only those that lie within `around` rows of the first divergence."""
    marked = next((i for i, row in enumerate(rows) if first and (row.name, row.call) == (first.name, first.call)), None)
    start, end = 0, len(rows)
    if around is not None and marked is not None:
        start, end = max(marked - around, 0), min(marked + around + 1, end)
    grid = [_HEADINGS, *(_cells(rows[index], is_first=index == marked) for index in range(start, end))]
    lines = aligned(grid)
    if (start, end) != (0, len(rows)):
        lines.append(f"(rows {start + 1} to {end} of {len(rows)}; print the report to see all)")
    return "\n".join([*lines, _LEGEND])


def aligned(grid: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in grid]


def _cells(row: LayerRow, *, is_first: bool) -> tuple[str, ...]:
    name = (row.name or "(model)") + (f" #{row.call + 1}" if row.call else "")
    remark = "<- first divergence" if is_first else "" if row.ran_on == "both" else f"{row.ran_on} only"
    figures = [text for cell in (row.output, row.input_gradient, row.parameter_gradients) for text in _figures(cell)]
    return (name, row.module_type, *figures, remark)


def _figures(cell: Difference | None) -> tuple[str, str]:
    if cell is None:
        return "-", "-"
    return number(cell.error) + ("" if cell.passed else " *"), "-" if cell.drift is None else number(cell.drift)


def number(value: float) -> str:
    return f"{value:.1e}" if value else "0"
