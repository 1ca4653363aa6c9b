"""The `port=` argument: a context that is entered around each of the device's runs, and around no other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

Port = contextlib.AbstractContextManager[Any] | Callable[[], contextlib.AbstractContextManager[Any]]


def port_factory(port: Port | None) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return a function that gives the context anew for each run.

    Raises:
        TypeError: `port` is neither a context manager nor a function. The returned function raises it too.
    """
    if port is None:
        return contextlib.nullcontext
    if isinstance(port, contextlib.AbstractContextManager):
        # What @contextmanager returns can be entered once only, but knows how to make another like itself.
        return getattr(port, "_recreate_cm", lambda: port)
    if not callable(port):
        raise TypeError(f"port must be a context manager or a function that returns one, not {type(port).__name__}")

    def make() -> contextlib.AbstractContextManager[Any]:
        context = port()
        if not isinstance(context, contextlib.AbstractContextManager):
            raise TypeError(
                f"port returned {type(context).__name__}, not a context manager. It must undo its patches on leaving, "
                "as unittest.mock.patch does, or the reference would run them too"
            )
        return context

    with make():  # a port that cannot be entered is the caller's mistake, and not a fault of the device
        return make
