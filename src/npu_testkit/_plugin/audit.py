"""The table of tests that prove less than they seem to."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from npu_testkit._base.errors import WeakCheckWarning
from npu_testkit._testing.hidden import hidden_tests

_OUTPUT = "npu_testkit_hidden"
_VALUES_SHOWN = 5  # for each test and allowance; a model can need one in every layer


class Audit:
    def __init__(self) -> None:
        self._hidden: set[tuple[str, str]] = set()
        self._weak: dict[str, list[str]] = collections.defaultdict(list)
        self._accepted: list[tuple[str, str, str]] = []
        self._warned: dict[str, list[str]] = collections.defaultdict(list)
        self._allowed: dict[tuple[str, str], list[str]] = collections.defaultdict(list)

    def add(self, test: str, weaknesses: list[tuple[str | None, str]], allowances: list[dict[str, str]]) -> None:
        for kind, text in weaknesses:
            if kind:
                self._accepted.append(("allowed", test, f"{kind}: {_summarize([text])}"))
            else:
                self._weak[test].append(text)
        for value in allowances:
            self._allowed[test, value["allowance"]].append(f"{value['where']}: {value['error']}")

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            file = collector.nodeid or Path(collector.path).name
            self._hidden.update((f"{file}::{each.name}", each.describe()) for each in hidden_tests(collector.path))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, nodeid: str) -> None:
        # Verdicts arrive whatever the warning filters say. This adds the weak checks that have no verdict behind them.
        if issubclass(warning_message.category, WeakCheckWarning):
            self._warned[nodeid or warning_message.filename].append(str(warning_message.message))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_OUTPUT] = sorted(self._hidden)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._hidden.update(map(tuple, getattr(node, "workeroutput", {}).get(_OUTPUT, ())))

    def table(self) -> list[str]:
        accepting = {test for _, test, _ in self._accepted}
        weak = {**{test: texts for test, texts in self._warned.items() if test not in accepting}, **self._weak}
        rows = [("weak", test, _summarize(reasons)) for test, reasons in sorted(weak.items())]
        rows += [("hidden", test, where) for test, where in sorted(self._hidden)]
        rows += [*sorted(set(self._accepted)), *self._allowance_rows()]
        total = f"{len(weak)} with a weak check, {len(self._hidden)} hidden by a later definition"
        if accepting:
            total += f", {len(accepting)} that used allow"
        if self._allowed:
            total += f", {len({test for test, _ in self._allowed})} that needed an allowance"
        if not rows:
            return [total]
        width = max(len(test) for _, test, _ in rows)
        return [*(f"{kind:9}  {test:{width}}  {why}" for kind, test, why in [("finding", "test", "why"), *rows]), total]

    def _allowance_rows(self) -> Iterator[tuple[str, str, str]]:
        for (test, allowance), values in sorted(self._allowed.items()):
            distinct = list(dict.fromkeys(values))
            for value in distinct[:_VALUES_SHOWN]:
                yield "allowance", test, f"{value}; passed by {allowance!r}"
            if rest := distinct[_VALUES_SHOWN:]:
                yield "allowance", test, f"{len(rest)} more passed by {allowance!r}; --npu-report lists them"


def _summarize(reasons: list[str]) -> str:
    first = " ".join(reasons[0].split())
    return first if len(reasons) == 1 else f"{first} (and {len(reasons) - 1} more)"
