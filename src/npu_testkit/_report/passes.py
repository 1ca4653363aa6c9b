"""What a passing check proved, read from its record: the allowances that it needed, and whether it tested a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

SAME_OPERATORS = (
    "ran the same stock operators on both sides, on the simulator: they tested placement and dtypes, but no kernel"
)


def allowances(record: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return `where`, `allowance` and `error` for each value that missed its standard, in a check that passed."""
    if not record["passed"]:
        return []
    if record["kind"] != "comparison":
        return list(record.get("allowances", ()))
    return [
        {"where": leaf["path"] or "the value", "allowance": leaf["allowance"], "error": _error(leaf)}
        for leaf in record["leaves"]
        if leaf["allowance"]
    ]


def _error(leaf: Mapping[str, Any]) -> str:
    parts = []
    if leaf["max_abs_error"] is not None:
        parts.append(f"largest error {float(leaf['max_abs_error']):.3g}")
    if leaf["limit_used"] is not None:
        parts.append(f"{float(leaf['limit_used']):.3g} times the limit")
    if leaf["mismatched"]:
        parts.append(f"{leaf['mismatched']} of {leaf['size']} elements off")
    return ", ".join(parts) or "error not measured"
