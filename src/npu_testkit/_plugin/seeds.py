"""Seeding the tests that use the library, so that their inputs depend on neither order nor worker count."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Generator
from typing import Any

import pytest

from npu_testkit import _settings
from npu_testkit._device import loading


class Seeder:
    """Seeds each test once, before its own fixtures, so that a fixture which sets another seed keeps the last word."""

    def __init__(self, uses_library: Callable[[pytest.Item], bool]) -> None:
        self._uses_library = uses_library
        self._item: pytest.Item | None = None
        self._seeded = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item, self._seeded = (item if self._uses_library(item) else None), False

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._seed_once()
        elif self._item is not None and not self._seeded:
            # Whichever test comes first sets a shared fixture up, so it draws from a stream of its own.
            _seed(f"fixture {fixturedef.argname} {request.param_index}")
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        self._seed_once()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> None:
        if self._item is not None and pyfuncitem.config.getoption("randomly_reset_seed", False):
            _seed(f"{_case_id(pyfuncitem) or ''} call")  # pytest-randomly has just replaced every seed with its own

    def _seed_once(self) -> None:
        if self._item is not None and not self._seeded:
            self._seeded = True
            _seed(_case_id(self._item))


def _case_id(item: pytest.Item) -> str | None:
    """Return the name of a plain function's case under `@cases`; not the node id, which varies with the root folder."""
    return item.name if "_npu_testkit_plugin" in getattr(item, "fixturenames", ()) else None


def _seed(stream: str | None) -> None:
    loading.import_torch()
    seed = importlib.import_module("npu_testkit._runners.case_ids").seed_for(stream) if stream else _settings.seed()
    importlib.import_module("npu_testkit._runners.seeding").seed_everything(seed)
