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
    return [allowance(leaf["path"] or "the value", leaf) for leaf in record["leaves"] if leaf["allowance"]]


def allowance(where: str, leaf: Mapping[str, Any]) -> dict[str, str]:
    parts = [f"largest error {float(leaf['max_abs_error']):.3g}"] if leaf["max_abs_error"] else []
    parts += [f"{float(leaf['limit_used']):.3g} times the limit"] if leaf["limit_used"] else []
    parts += [f"{leaf['mismatched']} of {leaf['size']} elements off"] if leaf["mismatched"] else []
    return {"where": where, "allowance": leaf["allowance"], "error": ", ".join(parts) or "error not measured"}
