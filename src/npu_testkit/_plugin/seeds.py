"""Seeding the tests that use the library, so that their inputs depend on neither order nor worker count."""

from __future__ import annotations

import random
import sys
from collections.abc import Generator
from typing import Any

import pytest

from npu_testkit._base import settings
from npu_testkit._device import loading
from npu_testkit._plugin.usage import Usage


class Seeder:
    """Seeds each test once, before its own fixtures, so that a fixture which sets another seed keeps the last word."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._item: pytest.Item | None = None
        self._seeded = False
        self._states: tuple[Any, Any] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item, self._seeded, self._states = (item if self._usage.of(item) else None), False, None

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
            # A plain function's case under `@cases` goes by its name: the node id varies with the root folder.
            _seed(self._item.name if "_npu_testkit_plugin" in getattr(self._item, "fixturenames", ()) else None)


def _seed(stream: str | None) -> None:
    seeding = loading.load("_testing.seeding")
    seeding.seed_everything(seeding.seed_for(stream) if stream else settings.seed())
