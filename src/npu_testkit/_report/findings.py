"""Portability findings by operator: the list that the audit, the HTML page and the command line all give."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable

from npu_testkit._base.current_run import Finding

_LOCATIONS_SHOWN = 5


def by_operator(findings: Iterable[Finding]) -> dict[str, dict[Finding, list[str]]]:
    """Return each operator's limits, with the places that broke each. What a card refuses comes first."""
    places: dict[Finding, set[str]] = collections.defaultdict(set)
    for finding in findings:
        places[dataclasses.replace(finding, location="")].add(finding.location)
    operators: dict[str, dict[Finding, list[str]]] = {}
    for limit in sorted(places, key=lambda limit: (not limit.is_refused, dataclasses.astuple(limit))):
        operators.setdefault(limit.operator, {})[limit] = sorted(filter(None, places[limit]), key=file_and_line)
    return operators


def total(findings: Iterable[Finding]) -> str:
    operators = by_operator(findings)
    return f"{sum(map(len, operators.values()))} portability finding(s) in {len(operators)} operator(s)"


def lines(findings: Iterable[Finding]) -> list[str]:
    """Return the list as text. It is empty if there is no finding."""
    text = []
    for operator, limits in by_operator(findings).items():
        text.append(operator)
        for limit, places in limits.items():
            more = f", and {len(places) - _LOCATIONS_SHOWN} more" if len(places) > _LOCATIONS_SHOWN else ""
            details = {
                "at": ", ".join(places[:_LOCATIONS_SHOWN]) + more,
                "advice": limit.advice,
                "source": limit.source,
            }
            text.append(f"  {limit.outcome}: {limit.limit}")
            text += [f"    {label}: {detail}" for label, detail in details.items() if detail]
    return text


def file_and_line(location: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), location)
