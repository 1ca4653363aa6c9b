"""The pytest plugin. It is loaded into every project's runs, so it imports no torch until it is used."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pytest

from npu_testkit._base import current_run, settings
from npu_testkit._base.errors import DeviceError
from npu_testkit._device import loading
from npu_testkit._plugin import options, workers
from npu_testkit._plugin.audit import Audit
from npu_testkit._plugin.seeds import Seeder
from npu_testkit._plugin.summary import Summary
from npu_testkit._plugin.usage import Usage
from npu_testkit._plugin.watch import Watcher, claim_card
from npu_testkit._report import page
from npu_testkit._testing import hidden

if TYPE_CHECKING:
    import torch

_OPTIONS = pytest.StashKey[options.Options]()
_USAGE = pytest.StashKey[Usage]()


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Now, because a conftest.py may import torch or torch_npu.
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    chosen = config.stash.get(_OPTIONS, None) or _start(config, config.option)
    is_worker = hasattr(config, "workerinput")
    usage = config.stash[_USAGE] = Usage(config.rootpath, by_all=chosen.any_given)
    watcher, audit = Watcher(chosen, usage, is_worker=is_worker), Audit() if chosen.audit else None
    for part in (watcher, Seeder(usage), audit, None if is_worker else Summary(chosen, audit)):
        if part is not None:
            config.pluginmanager.register(part, f"npu_testkit_{type(part).__name__.lower()}")
    if chosen.audit or chosen.report:  # only then, since a check that is watched does more work
        current_run.observers.append(watcher.observe)
        config.add_cleanup(lambda: current_run.observers.remove(watcher.observe))
    if chosen.report and not is_worker:
        with _as_usage_error(ImportError):
            page.require()


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    runs_tests = not (config.pluginmanager.has_plugin("dsession") or config.option.collectonly)
    chosen = config.stash[_OPTIONS]
    if runs_tests and (chosen.compat or (chosen.any_given and settings.device_choice().startswith("npu"))):
        # A worker's error would be reported as a crash; there each test meets it instead.
        with contextlib.suppress(DeviceError) if hasattr(config, "workerinput") else _as_usage_error(DeviceError):
            claim_card()


@pytest.hookimpl(tryfirst=True)
def pytest_make_collect_report(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module) and hidden.hidden_tests(collector.path):
        try:
            module = collector.obj
        except (Exception, pytest.skip.Exception):  # collecting meets that again, and reports it
            return
        if collector.config.stash[_USAGE].of_module(module):
            hidden.revive(module)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs: Sequence[object]) -> None:
    workers.prepare(specs)


@pytest.fixture
def npu_device() -> torch.device:
    """The device under test: an Ascend card, the simulator, or what --npu-device names."""
    loading.import_torch()
    from npu_testkit._device.selection import device

    return device()


@pytest.fixture
def _npu_testkit_plugin() -> None:
    """Requested by the functions under `@cases`, which must not run without the seeds that this plugin gives them."""


def _start(config: pytest.Config, arguments: argparse.Namespace) -> options.Options:
    workers.take_slot()
    patch = pytest.MonkeyPatch()
    patch.setattr(current_run, "announce_device", False)  # the closing lines say it
    config.add_cleanup(patch.undo)
    with _as_usage_error(ValueError, FileExistsError, DeviceError):
        chosen = config.stash[_OPTIONS] = options.apply(config, arguments, patch)
        loading.keep_torch_npu_out_of_simulated_runs()
        if chosen.compat and not (arguments.help or arguments.version):
            loading.load("_compat.importer").install()
    return chosen


@contextlib.contextmanager
def _as_usage_error(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise pytest.UsageError(f"npu-testkit: {error}") from None
