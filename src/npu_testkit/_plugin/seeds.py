"""Seeding the tests that use the library, so that their inputs depend on neither order nor worker count."""

from __future__ import annotations

import importlib
import random
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from npu_testkit._base import settings
from npu_testkit._device import loading


class Seeder:
    """Seeds each test once, before its own fixtures, so that a fixture which sets another seed keeps the last word."""

    def __init__(self, uses_library: Callable[[pytest.Item], bool]) -> None:
        self._uses_library = uses_library
        self._item: pytest.Item | None = None
        self._seeded = False
        self._states: tuple[Any, Any] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item, self._seeded, self._states = (item if self._uses_library(item) else None), False, None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._seed_once()
        elif self._item is not None and not self._seeded:
            # Whichever test comes first sets a shared fixture up, so it draws from a stream of its own.
            _seed(f"fixture {fixturedef.argname} {request.param_index}")
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        self._seed_once()
        if self._item is not None and item.config.getoption("randomly_reset_seed", False):
            self._states = random.getstate(), sys.modules["numpy"].random.get_state()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self) -> None:
        if self._states is not None:  # pytest-randomly has just put its own seed in both streams
            random.setstate(self._states[0])
            sys.modules["numpy"].random.set_state(self._states[1])

    def _seed_once(self) -> None:
        if self._item is not None and not self._seeded:
            self._seeded = True
            _seed(_case_id(self._item))


def _case_id(item: pytest.Item) -> str | None:
    """Return the name of a plain function's case under `@cases`; not the node id, which varies with the root folder."""
    return item.name if "_npu_testkit_plugin" in getattr(item, "fixturenames", ()) else None


def _seed(stream: str | None) -> None:
    loading.import_torch()
    seed = importlib.import_module("npu_testkit._testing.case_ids").seed_for(stream) if stream else settings.seed()
    importlib.import_module("npu_testkit._testing.seeding").seed_everything(seed)
