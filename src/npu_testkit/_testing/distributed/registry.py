"""The decorated functions. A rank finds its test here after it has loaded the module, however the test was renamed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

Key = tuple[str, str, int]

_tests: dict[Key, Callable[..., Any]] = {}


def add(test: Callable[..., Any]) -> Key:
    function = inspect.unwrap(test)
    # A loop may decorate one definition several times. The count starts again whenever the module is loaded again.
    counts = function.__globals__.setdefault("__npu_testkit_distributed_tests__", {})
    count = counts[function.__qualname__] = counts.get(function.__qualname__, 0) + 1
    key = function.__globals__.get("__file__", ""), function.__qualname__, count
    _tests[key] = test
    return key


def find(key: Key) -> Callable[..., Any]:
    if key not in _tests:
        raise LookupError(
            f"A rank loaded {key[0]} and did not find {key[1]}. A distributed test must be defined when its module is "
            "imported, and not inside another test or under `if __name__ == '__main__'`."
        )
    return _tests[key]
