"""Wrapping tests so that unittest, pytest and other decorators still recognise them."""

from __future__ import annotations

import functools
import inspect
import unittest
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar, cast

Test = Callable[..., Any]
Target = TypeVar("Target", bound=Test)

CONDITIONS = "_npu_testkit_conditions"
"""The attribute in which a test or class lists its `reason` functions, so that pytest can try them before fixtures."""


def wrap(test: Test, prepare: Callable[[], Mapping[str, object] | None]) -> Test:
    """Return a test that calls `prepare` first. What that returns is passed on as keyword arguments."""
    if inspect.iscoroutinefunction(test):

        @functools.wraps(test)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            extra = prepare() or {}
            return await test(*args, **kwargs, **extra)

        return awaiting

    @functools.wraps(test)
    def calling(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        extra = prepare() or {}
        return test(*args, **kwargs, **extra)

    return calling


def rename(test: Test, name: str, bound: Container[str]) -> Test:
    """Name a generated test, and hide the parameters that it binds, which pytest would take for fixtures."""
    signature = inspect.signature(test)
    kept = [parameter for parameter in signature.parameters.values() if parameter.name not in bound]
    vars(test)["__signature__"] = signature.replace(parameters=kept)
    test.__name__ = name
    test.__qualname__ = f"{test.__qualname__.rpartition('.')[0]}.{name}".lstrip(".")
    return test


def remove(owner: type, name: str) -> None:
    """Take a test out of a class. A base class keeps its own, and loaders pass over what is not callable."""
    if name in vars(owner):
        delattr(owner, name)
    if hasattr(owner, name):
        setattr(owner, name, None)


def skip_when(reason: Callable[[], str | None], target: Target) -> Target:
    """Make a test, or each test of a class, skip if `reason` gives one. It is asked when the test runs, not before."""

    def condition() -> None:
        if text := reason():
            raise unittest.SkipTest(text)

    guarded: Any = target
    if isinstance(guarded, staticmethod | classmethod):
        return cast("Target", type(guarded)(skip_when(reason, guarded.__func__)))
    if isinstance(guarded, type):
        _guard_class(guarded, condition)
    elif callable(guarded):
        guarded = wrap(guarded, condition)
    else:
        raise TypeError(f"only a test function or class can be decorated, not {type(target).__name__} {target!r}")
    setattr(guarded, CONDITIONS, (*getattr(guarded, CONDITIONS, ()), reason))
    return cast("Target", guarded)


def _guard_class(owner: type[Any], condition: Callable[[], None]) -> None:
    name = "setUpClass" if issubclass(owner, unittest.TestCase) else "setup_class"
    own = vars(owner).get(name)

    def set_up(cls: type[Any]) -> None:
        condition()
        if own is not None:
            getattr(own, "__func__", own)(*(() if isinstance(own, staticmethod) else (cls,)))
        elif inherited := getattr(super(owner, cls), name, None):
            inherited(*(() if inspect.ismethod(inherited) else (cls,)))

    setattr(owner, name, classmethod(set_up))
    # unittest reports a skip in setUpClass once for the class, and a subclass may override it. Guard the tests too.
    for attribute in dir(owner):
        if attribute.startswith("test") and inspect.isfunction(test := inspect.getattr_static(owner, attribute)):
            setattr(owner, attribute, wrap(test, condition))
