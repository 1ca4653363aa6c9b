"""Watching each test in the process that runs it. What it learns travels on the test's last report."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from npu_testkit._base import allowing, current_run, settings
from npu_testkit._base.errors import DeviceError
from npu_testkit._device import loading
from npu_testkit._plugin.options import Options
from npu_testkit._plugin.usage import Usage
from npu_testkit._report import passes
from npu_testkit._testing.wrapping import CONDITIONS

if TYPE_CHECKING:
    from npu_testkit._device.backend import Backend

FACTS = "npu_testkit_facts"
"""The report's attribute. xdist sends a report's attributes to the controller, from any machine."""


@dataclasses.dataclass
class Facts:
    """What one test did. Findings and tallies are those that this process has not sent before."""

    device: dict[str, Any] | None = None
    used_device: bool = False
    fatal_error: str | None = None
    """The error after which the device no longer computed, if this test met it."""
    prevented: bool = False
    weaknesses: list[tuple[str | None, str]] = dataclasses.field(default_factory=list)
    allowances: list[dict[str, str]] = dataclasses.field(default_factory=list)
    checks: dict[str, int] = dataclasses.field(default_factory=collections.Counter)
    records: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    findings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tallies: dict[str, list[str]] = dataclasses.field(default_factory=dict)


class Watcher:
    def __init__(self, options: Options, usage: Usage, *, is_worker: bool) -> None:
        self._options = options
        self._usage = usage
        self._card_pending = is_worker
        self._facts = Facts()
        self._allocations: int | None = 0
        self._fatal_test: str | None = None
        self._sent_findings: set[current_run.Finding] = set()
        self._sent_tallies: dict[str, set[str]] = {}

    def observe(self, result: Any) -> None:
        facts, record = self._facts, result._record()
        allowances = passes.allowances(record)
        facts.checks["all"] += 1
        facts.checks["allowed"] += bool(allowances)
        facts.checks["same operators"] += bool(record.get("same_operators"))
        if self._options.audit:
            line = f"{Path(location).name}: " if (location := record.get("location")) else ""
            for each in result.weaknesses if result.passed or settings.strict() else ():
                facts.weaknesses.append((each.allowed_by if result.passed else None, f"{line}{each.text}"))
            facts.allowances += [value | {"where": f"{line}{value['where']}"} for value in allowances]
        if self._options.report:
            facts.records.append(record)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        self._facts = Facts()
        if self._card_pending and self._usage.of(item):
            self._card_pending = False
            with contextlib.suppress(DeviceError):  # a test that needs the device will meet the error itself
                claim_card()
        self._allocations = _allocations()
        kinds = getattr(getattr(item, "cls", None), allowing.ALLOWED_BY_CLASS, ())
        with allowing.allow(*kinds) if kinds else contextlib.nullcontext():
            return (yield from _synchronized())

    @pytest.hookimpl(specname="pytest_runtest_setup")
    def pytest_try_conditions(self, item: pytest.Item) -> None:
        """Skip before the fixtures, which may need what is missing, but after pytest's own skip marks."""
        for owner in (getattr(item, "cls", None), getattr(item, "function", None)):
            for condition in getattr(owner, "__dict__", {}).get(CONDITIONS, ()):
                if reason := condition():
                    raise pytest.skip.Exception(reason, _use_item_location=True)
        if (device := _started_backend()) and device.fatal_error is not None:
            self._facts.prevented = True
            where = f" in {self._fatal_test}" if self._fatal_test else ""
            reason = (
                f"Not run: {device.device} stopped computing{where}. Its first error was {_brief(device.fatal_error)}"
            )
            pytest.fail(reason, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        result = yield
        if fixturedef.scope != "function":  # what a shared fixture allocates is not the first test's doing
            self._allocations = _allocations()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        requests = current_run.device_requests
        try:
            return (yield from _synchronized())
        finally:
            allocations = _allocations()
            asked = current_run.device_requests != requests or "npu_device" in getattr(item, "fixturenames", ())
            # Asking for a card is not running on it, so on hardware only the allocator's count is believed.
            on_hardware = current_run.device_info is not None and current_run.device_info.is_torch_npu
            allocated = allocations is not None and allocations != (self._allocations or 0)
            self._facts.used_device = allocated or (asked and (allocations is None or not on_hardware))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        return (yield from _synchronized())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._check_device(item, report, call.excinfo.value if call.excinfo else None)
        if report.failed and (notice := current_run.simulation_notice()) and notice not in report.longreprtext:
            if add_section := getattr(report.longrepr, "addsection", None):
                add_section("npu-testkit", notice)
            else:
                report.sections.append(("npu-testkit", notice))
        if report.when == "teardown" and (current_run.device_info or self._usage.of(item)):
            self._facts.device = dataclasses.asdict(current_run.device_info) if current_run.device_info else None
            self._add_findings_and_tallies()
            setattr(report, FACTS, json.dumps(vars(self._facts)))
        return report

    def _check_device(self, item: pytest.Item, report: pytest.TestReport, error: BaseException | None) -> None:
        """After an error in queued work a card drops all later work in silence. Find out whether this was one."""
        device = _started_backend()
        if device is None or self._facts.prevented:
            return
        if isinstance(error, RuntimeError) or self._facts.used_device:
            with contextlib.suppress(DeviceError):  # the test keeps its own error
                device.require_alive(error or RuntimeError("one that the test caught"))
        if device.fatal_error is not None and self._fatal_test is None:
            self._fatal_test = item.nodeid
            self._facts.fatal_error = (
                f"{device.device} stopped computing in {item.nodeid}: {_brief(device.fatal_error)}"
            )
            if report.passed:
                report.outcome, report.longrepr = "failed", self._facts.fatal_error

    def _add_findings_and_tallies(self) -> None:
        findings = set(current_run.findings) - self._sent_findings
        self._sent_findings |= findings
        self._facts.findings = [dataclasses.asdict(finding) for finding in findings]
        for what, names in list(current_run.tallies.items()):
            self._facts.tallies[what] = list(names - self._sent_tallies.setdefault(what, set()))
            self._sent_tallies[what].update(self._facts.tallies[what])


def claim_card() -> None:
    """Select this process's card now, so that a plain `.npu()` lands on it too."""
    if loading.wants_ascend_hardware():
        loading.import_torch()
        from npu_testkit._device.selection import backend

        backend()


def _started_backend() -> Backend | None:
    if current_run.device_info is None:
        return None
    from npu_testkit._device.selection import started_backend

    return started_backend()


def _brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _allocations() -> int | None:
    """Return how many allocations the device has made so far, or None if it does not say."""
    return device.allocations() if (device := _started_backend()) else None


def _synchronized() -> Generator[None, object, object]:
    """Run a phase of a test, then wait for the device, so that an error in queued work fails this test."""
    __tracebackhide__ = True
    interrupted = False
    try:
        return (yield)
    except KeyboardInterrupt:
        interrupted = True  # perhaps because the device hangs
        raise
    finally:
        if not interrupted and (device := _started_backend()) and device.fatal_error is None:
            device.synchronize()
