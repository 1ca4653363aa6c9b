"""`allow`: the one way to accept what would otherwise fail."""

from __future__ import annotations

import functools
import inspect
import os
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from npu_testkit._base import settings, user_code

T = TypeVar("T")

VARIABLE = "NPU_TESTKIT_ALLOW"
KINDS = ("outliers", "unchecked", "refusals", "races")

ALLOWED_BY_CLASS = "__npu_testkit_allow__"  # the pytest plugin reads it, for fixtures
_TEST_METHODS = ("test", "setup", "teardown")
_entered: list[str] = []  # for all threads, since autograd and data loaders have their own


def parse(text: str, source: str) -> str:
    """Return the kinds in a setting, with commas between them."""
    return ",".join(settings.parse_choice(kind, KINDS, source) for kind in settings.entries(text))


def allowed() -> set[str]:
    return {*_entered, *parse(os.environ.get(VARIABLE, ""), VARIABLE).split(",")} - {""}


def advice(kinds: Iterable[str]) -> str:
    """Return the line with which a failure ends."""
    names = ", ".join(f'"{kind}"' for kind in KINDS if kind in set(kinds))
    return f"To accept this, decorate the test or use a with block: npu_testkit.allow({names})"


def raise_or_warn(kind: str, text: str, error: type[Exception], warning: type[Warning]) -> None:
    """For what is found outside a check, and so has no report."""
    if kind not in allowed():
        raise error(f"{text}\n{advice([kind])}")
    warnings.warn(f"{text} (allowed: {kind})", warning, stacklevel=user_code.caller()[1])


class allow:
    """Turn some failures into warnings, inside a `with` block, or for a function or a class of tests.

    It holds for every thread and for the ranks of a `@distributed_test`, also in strict mode. `NPU_TESTKIT_ALLOW`
    does the same for a whole run. The audit and the report list each use.

    | Kind | Accepts |
    |---|---|
    | `"outliers"` | Values that were seen to be wrong, and that the stated tolerance lets pass |
    | `"unchecked"` | A check that left out something that it was asked to check |
    | `"refusals"` | A call that a card refuses. The simulator runs it |
    | `"races"` | A race between streams, or between the programs of a kernel |

    Raises:
        TypeError: No kind is given.
        ValueError: A kind is not one of these.
    """

    __module__ = "npu_testkit"

    def __init__(self, *kinds: str) -> None:
        if not (kinds and all(isinstance(kind, str) and kind.strip() for kind in kinds)):
            raise TypeError(f'allow takes one or more of {", ".join(KINDS)}, as in allow("outliers")')
        self._kinds = parse(",".join(kinds), "the kind given to allow").split(",")

    def __enter__(self) -> None:
        _entered.extend(self._kinds)

    def __exit__(self, *_: object) -> None:
        for kind in self._kinds:
            _entered.remove(kind)

    def __call__(self, target: T) -> T:
        return self._wrap(target)  # type: ignore[no-any-return]

    def _wrap(self, target: Any) -> Any:
        if isinstance(target, staticmethod | classmethod):
            return type(target)(self._wrap(target.__func__))
        if isinstance(target, type):
            setattr(target, ALLOWED_BY_CLASS, (*getattr(target, ALLOWED_BY_CLASS, ()), *self._kinds))
            for name in dir(target):
                member = inspect.getattr_static(target, name)
                is_own = name in vars(target) and not name.startswith("__")
                if (is_own or name.lower().startswith(_TEST_METHODS)) and _runs_at_once(member):
                    setattr(target, name, self._wrap(member))
            return target
        if not _runs_at_once(target):
            raise TypeError(f"allow decorates a class, or a function without yield, not {target!r}; use a with block")

        def calling(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self:
                return target(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await target(*args, **kwargs)

        return functools.wraps(target)(awaiting if inspect.iscoroutinefunction(target) else calling)


def _runs_at_once(member: object) -> bool:
    function = getattr(member, "__func__", member)
    is_lazy = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return inspect.isfunction(function) and not is_lazy
