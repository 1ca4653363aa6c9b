"""What the probes found, in words: a line for each, and the line to paste if it is intended."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

import torch

from npu_testkit._base.errors import RaceError
from npu_testkit._checks.function.explanation import shapes
from npu_testkit._compare.message import some
from npu_testkit._probes.search import Result, Search
from npu_testkit._probes.selection import variant_name

_NAMED = 3
_IDLE = {"opcheck": "the call uses no custom operator"}


def headline(search: Search) -> str:
    first, *others = search.failures
    if search.is_unsafe:
        return (
            "the plain input fails"
            if isinstance(first.outcome.error, RaceError)
            else "the plain input fails with guard bands around the kernel's allocations"
        )
    return f"plain input passes; fails only with {first.variant.description}{' or as listed below' if others else ''}"


def _by_cause(results: Iterable[Result], status: str) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for result in results:
        if result.status == status:
            groups.setdefault(result.cause, []).append(result.variant.description)
    return groups


def has_tried(search: Search, probe: str) -> bool:
    """A plain format is only a label on the same bytes, so it does not make up for the internal ones."""
    own = [result for result in search.results if result.probe == probe]
    counted = [result for result in own if result.variant.kind != "plain"] or own
    return any(result.status != "skipped" for result in counted)


def why_idle(search: Search, probe: str) -> str:
    reasons = _by_cause((result for result in search.results if result.probe == probe), "skipped")
    return "; ".join(reasons) or _IDLE.get(probe, "no input suits it")


def _table(search: Search) -> Iterator[str]:
    """Yield wrong results, then refusals, then the other probes. Variants that fail from one cause share a line."""
    failures, probes = search.failures, search.selection.probes
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in failures:
        cause = result.cause if result.status == "refused" else result.probe
        groups.setdefault((result.status, cause), []).append(result)
    shown = set()
    for (status, cause), results in groups.items():
        first = results[0]
        for probe in dict.fromkeys(result.probe for result in results):
            names = some([each.variant.description for each in results if each.probe == probe], "; ", limit=_NAMED)
            detail = "" if status == "wrong" else f": {cause}" if probe == first.probe else ": the same cause"
            if status == "wrong" and first is not failures[0] and first.cause not in ("", failures[0].cause):
                detail = f": {first.cause.splitlines()[0]}"
            shown.add(probe)
            yield f"  {probe:<8} {status:<8} {names}{detail}"
    for probe in (probe for probe in probes if probe not in shown):
        statuses = [result.status for result in search.results if result.probe == probe]
        if has_tried(search, probe):
            words = {"passed": "passed", "accepted": "refused as may_refuse allows", "skipped": "skipped"}
            counts = ", ".join(f"{statuses.count(key)} {word}" for key, word in words.items() if key in statuses)
            yield f"  {probe:<8} passed   {counts}"
        else:
            yield f"  {probe:<8} skipped  {'memory is not safe' if search.is_unsafe else why_idle(search, probe)}"


def _covering(search: Search, status: str) -> list[str]:
    """Return the fewest names that cover these failures: a probe if most of its classes failed, else the classes."""
    names = []
    for probe in dict.fromkeys(result.probe for result in search.results):
        own = [result for result in search.results if result.probe == probe and result.status != "skipped"]
        failing = dict.fromkeys(result.variant.kind for result in own if result.status == status)
        tried = {result.variant.kind for result in own} - {"plain"}
        is_whole = probe in ("layouts", "formats") and 2 * len(failing) > len(tried)
        names += [probe] if is_whole else [f"{probe}: {kind}" for kind in failing]
    return names


def _line_to_paste(search: Search) -> str:
    selection, keywords = search.selection, []
    for option, status, given in (
        ("skip_probes", "wrong", selection.unwanted),
        ("may_refuse", "refused", selection.may_refuse),
    ):
        if names := _covering(search, status):
            keywords.append(f"{option}={json.dumps(list(dict.fromkeys([*given, *names])))}")
    return f"if that is intended, add: {', '.join(keywords)}"


def failure_notes(search: Search, smaller: Result | None, entry_point: str, seed: int) -> tuple[str, ...]:
    first = search.failures[0]
    if search.is_unsafe and isinstance(first.outcome.error, RaceError):
        return (f"the probes were not run; seed={seed}",)
    lines = [
        *dict.fromkeys(filter(None, (each.variant.remark for each in search.failures))),
        "probes:",
        *_table(search),
    ]
    if smaller or (first.probe == "sizes" and not first.variant.trial):
        lines.append(f"smallest failing shape found: {shapes((smaller or first).variant.case)}")
    if first.variant.bitwise:
        lines.append(f"torch.use_deterministic_algorithms is {torch.are_deterministic_algorithms_enabled()}")
    name = json.dumps(variant_name(first.probe, first.variant))
    lines.append(f"rerun just this case: {entry_point}probes=[{name}], seed={seed})")
    return tuple(lines) if search.is_unsafe else (*lines, _line_to_paste(search))


def skipped_lines(search: Search) -> Iterator[str]:
    for probe in search.selection.probes:
        own = [result for result in search.results if result.probe == probe]
        for reason, names in _by_cause(own, "skipped").items():
            yield f"skipped [{probe}] because {reason}: {some(names, '; ')}"
        if not own and probe not in _IDLE and not search.is_unsafe:
            yield f"skipped [{probe}] because {why_idle(search, probe)}"
