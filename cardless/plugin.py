"""Skips each test in which a kernel was not computed, even if the test caught the error or a child process met it."""

import collections
import os
import tempfile

import pytest

from cardless import LOG_VARIABLE, NOTICE

_REASON = "the stand-in runtime does not compute "
_LOG = pytest.StashKey()
_MISSING = pytest.StashKey()
MOST_SKIPPED = 0.1


def pytest_configure(config):
    log = config.stash[_LOG] = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
    patch = pytest.MonkeyPatch()
    patch.setenv(LOG_VARIABLE, log.name)
    config.add_cleanup(log.close)
    config.add_cleanup(patch.undo)


def pytest_collection_finish(session):
    if missing := session.config.stash[_LOG].read():
        raise pytest.UsageError(f"{_REASON}what a test file runs as it is imported: {missing}")


def pytest_report_header():
    return NOTICE


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """A fixture that is shared would hand its value to later tests, in which the kernel is not called again."""
    log = request.config.stash[_LOG]
    before = os.fstat(log.fileno()).st_size
    value = yield
    if os.fstat(log.fileno()).st_size > before:
        request.config.stash.setdefault(_MISSING, {})[fixturedef.argname] = log.read()
    return value


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    used = getattr(item, "fixturenames", ()) if report.when == "setup" else ()
    of_fixtures = "".join(item.config.stash.get(_MISSING, {}).get(name, "") for name in used)
    if missing := dict.fromkeys((item.config.stash[_LOG].read() + of_fixtures).splitlines()):
        report.outcome, report.longrepr = "skipped", (*item.location[:2], _REASON + ", ".join(missing))
        vars(report).pop("wasxfail", None)
    return report


def _counts(reporter):
    reasons = (str(each.longrepr[2]) for each in reporter.stats.get("skipped", ()))
    kernels = collections.Counter(each.partition(_REASON)[2].partition(", ")[0] for each in reasons if _REASON in each)
    return kernels, kernels.total() + sum(len(reporter.stats.get(each, ())) for each in ("passed", "failed"))


def pytest_sessionfinish(session):
    if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
        kernels, tests = _counts(reporter)
        if kernels.total() > MOST_SKIPPED * tests:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    kernels, tests = _counts(terminalreporter)
    for kernel, count in kernels.most_common():
        terminalreporter.line(f"{count:4} skipped for {kernel}")
    share = f"{kernels.total()} of {tests} tests were skipped for a kernel; more than {MOST_SKIPPED:.0%} fails the run"
    terminalreporter.line(f"{NOTICE}\n{share}")
