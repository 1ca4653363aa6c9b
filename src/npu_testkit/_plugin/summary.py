"""The end of a run: the closing line, the audit and the HTML report, merged over all workers."""

from __future__ import annotations

import collections
import dataclasses
import json
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from npu_testkit._base import current_run
from npu_testkit._device import loading
from npu_testkit._plugin.audit import Audit
from npu_testkit._plugin.options import Options
from npu_testkit._plugin.watch import FACTS, Facts
from npu_testkit._report import findings, page, passes

_IMPORT_ADVICE = {
    "Failed to load the backend extension: torch_npu": (
        f"{loading.FAILED_IMPORT_ADVICE} Under pytest, --npu-device=sim is enough."
    ),
    "No module named 'torch_npu'": "To import torch_npu without a card, add --npu-compat.",
}
_ENDINGS = {
    "hardware": "ran on hardware",
    "simulated": "simulated",
    "no card": "on torch_npu with no card",
    "skipped": "skipped",
    "other": "on another device",
    "unused": "did not use the device",
    "prevented": "not run because the device had stopped",
}


class Summary:
    def __init__(self, options: Options, audit: Audit | None) -> None:
        self._options = options
        self._audit = audit
        self._in_use = options.any_given
        self._counts: collections.Counter[str] = collections.Counter()
        self._skipped: set[str] = set()
        self._devices: set[current_run.DeviceInfo] = set()
        self._checks: collections.Counter[str] = collections.Counter()
        self._records: list[dict[str, Any]] = []
        self._findings: set[current_run.Finding] = set()
        self._tallies: dict[str, set[str]] = {}
        self._notes: list[str] = []
        self._printed = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._counts["skipped"] += report.skipped
        for symptom, advice in _IMPORT_ADVICE.items() if report.failed else ():
            if symptom in report.longreprtext and advice not in self._notes:
                self._in_use = True
                self._notes.append(advice)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "teardown":
            is_subtest = hasattr(report, "context")
            if report.skipped and not is_subtest and not hasattr(report, "wasxfail"):
                self._skipped.add(report.nodeid)
            return
        self._in_use |= hasattr(report, FACTS)
        facts = Facts(**json.loads(getattr(report, FACTS, "{}")))
        device = current_run.DeviceInfo(**facts.device) if facts.device else None
        if device:
            self._devices.add(device)
        if facts.fatal_error:
            self._notes.append(facts.fatal_error)
        if report.nodeid in self._skipped:
            self._skipped.remove(report.nodeid)
            self._counts["skipped"] += 1
        elif facts.prevented:
            self._counts["prevented"] += 1
        else:
            self._counts[device.kind if device and facts.used_device else "unused"] += 1
        self._checks.update(facts.checks)
        self._records += [{"test": report.nodeid, "record": record} for record in facts.records]
        self._findings.update(current_run.Finding(**fields) for fields in facts.findings)
        for what, names in facts.tallies.items():
            self._tallies.setdefault(what, set()).update(names)
        if self._audit:
            self._audit.add(report.nodeid, facts.weaknesses, facts.allowances)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        self._findings.update(current_run.findings)  # those made while importing, if no test ran to send them
        if config.option.collectonly:
            self._in_use = False
        elif self._options.report:
            self._write_report(session, self._options.report)
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        if terminal is None:
            sys.stderr.writelines(f"{line}\n" for line in self._closing_lines())
        elif config.getoption("no_summary", False) or session.exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            self._print(terminal)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, object, object]:
        result = yield
        self._print(terminalreporter)
        return result

    def _print(self, terminal: Any) -> None:
        if self._printed:  # whether --no-summary silences the summary hook depends on pytest's version
            return
        self._printed = True
        if self._audit:
            sections = {
                "audit": self._audit.table(),
                "portability findings": findings.lines(self._findings),
                "Triton masks that were never false": self._untested_masks(),
            }
            for title, lines in sections.items():
                if lines:
                    terminal.section(f"npu-testkit {title}")
                    terminal.write_line("\n".join(lines))
        for line in self._closing_lines():
            terminal.write_line(line)

    def _write_report(self, session: pytest.Session, path: Path) -> None:
        checks = sorted(self._records, key=lambda check: check["test"])  # workers finish in any order
        devices = [dataclasses.asdict(device) for device in sorted(self._devices, key=dataclasses.astuple)]
        try:
            page.write(
                path,
                checks,
                devices=devices,
                findings=self._findings,
                tallies=self._tally_phrases(),
                masks=self._untested_masks(),
            )
        except OSError as error:
            self._notes.append(f"cannot write the report to {path}: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        else:
            self._notes.append(f"report written to {path}")

    def _closing_lines(self) -> list[str]:
        if not self._in_use:
            return []
        shown = (kind for kind in _ENDINGS if self._counts[kind] or kind in ("hardware", "simulated", "skipped"))
        parts = [f"{self._counts[kind]} {_ENDINGS[kind]}" for kind in shown]
        devices = sorted({device.describe() for device in self._devices})
        last = "; ".join(filter(None, map(", ".join, (parts, self._tally_phrases()))))
        return [f"npu-testkit: {line}" for line in (*self._notes, *self._cautions(), *devices, last)]

    def _cautions(self) -> Iterator[str]:
        checks = self._checks
        if checks["allowed"]:
            yield f"{checks['allowed']} of {checks['all']} checks missed their standard and passed by an allowance"
        if checks["same operators"]:
            yield f"{checks['same operators']} of {checks['all']} checks {passes.SAME_OPERATORS}"
        if self._findings:
            yield findings.total(self._findings) + ("" if self._audit else "; --npu-audit lists them")

    def _untested_masks(self) -> list[str]:
        seen, false = (self._tallies.get(what, set()) for what in (current_run.MASKS, current_run.FALSE_MASKS))
        return sorted(seen - false, key=findings.file_and_line)

    def _tally_phrases(self) -> list[str]:
        counts = {what: len(names) for what, names in sorted(self._tallies.items())}
        masks, _ = (counts.pop(what, 0) for what in (current_run.MASKS, current_run.FALSE_MASKS))
        untested = [f"{len(self._untested_masks())} of {masks} Triton masks never false"] * bool(self._untested_masks())
        return [*(f"{count} {what}" for what, count in counts.items()), *untested]
