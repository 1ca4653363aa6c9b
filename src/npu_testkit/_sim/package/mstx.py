"""`torch.npu.mstx`: marks and ranges, which appear in the trace of a running profiler."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function

from npu_testkit._sim.npu.streams import Stream

_ids = itertools.count(1)
_open: dict[int, record_function] = {}
_stacks: dict[tuple[int, str], list[int]] = {}


def _stack(domain: str) -> list[int]:
    return _stacks.setdefault((threading.get_ident(), domain), [])


def _are_valid(stream: object = None, **texts: object) -> bool:
    wrong = {name: text for name, text in texts.items() if not (text and isinstance(text, str))}
    if stream and not isinstance(stream, Stream):
        wrong["stream"] = stream
    for name, value in wrong.items():
        warnings.warn(f"Invalid {name} for mstx: {value!r}, so nothing is marked", stacklevel=3)
    return not wrong


class annotate(contextlib.AbstractContextManager["annotate"]):
    """A range around a block or a function."""

    def __init__(self, message: str = "", stream: object = None, domain: str = "default") -> None:
        self.message, self.stream, self.domain, self.range_id = message, stream, domain, 0

    def __enter__(self) -> annotate:
        self.range_id = mstx.range_start(self.message, self.stream, self.domain)
        return self

    def __exit__(self, *failure: object) -> None:
        mstx.range_end(self.range_id)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def annotated(*args: Any, **kwargs: Any) -> Any:
            with annotate(self.message or function.__name__, self.stream, self.domain):
                return function(*args, **kwargs)

        return annotated


class mstx:
    """As in torch_npu, a bad argument gives a warning and never an error."""

    annotate = annotate

    @staticmethod
    def mstx_range(message: str, stream: object = None, domain: str = "default") -> Callable[..., Any]:
        """Return a decorator. Unlike `annotate`, it cannot start a `with` block."""
        return annotate(message, stream, domain).__call__

    @staticmethod
    def mark(message: str, stream: object = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain))

    @staticmethod
    def range_start(message: str, stream: object = None, domain: str = "default") -> int:
        """Open a range and return its id, or 0 if it cannot be opened."""
        if not _are_valid(stream, message=message, domain=domain):
            return 0
        range_id = next(_ids)
        _open[range_id] = record_function(message).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if not isinstance(range_id, int):
            warnings.warn(f"Invalid id for mstx.range_end: {range_id!r}; give what range_start returned", stacklevel=2)
        elif range_id in _open:
            _open.pop(range_id).__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: object = None, domain: str = "default") -> int:
        """Open a nested range and return its depth, or -1 if it cannot be opened."""
        if not (range_id := mstx.range_start(message, stream, domain)):
            return -1
        _stack(domain).append(range_id)
        return len(_stack(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Close the innermost range and return its depth, or -1 if none is open."""
        if not (_are_valid(domain=domain) and (stack := _stack(domain))):
            return -1
        mstx.range_end(stack.pop())
        return len(stack)
