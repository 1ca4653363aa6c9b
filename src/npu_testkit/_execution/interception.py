"""Seeing each operator that a run calls, forward and backward."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode
from typing_extensions import Self

from npu_testkit._base.operands import tensors_in

Proceed = Callable[..., Any]
Rule = Callable[[Any, Proceed, list[Any], dict[str, Any]], Any]
"""Is given an operator, the function that computes it, and its arguments. Returns the result."""
_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]


def _restore(flags: dict[str, bool]) -> None:
    """torch keeps these for all threads. An interrupt, or modes of two threads, leave them on, and compiling off."""
    vars(_python_dispatch).update(flags)
    if tell_compiler := getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
        tell_compiler(flags["_is_in_any_mode_without_ignore_compile_internals"])


class _EagerStance:
    """Keeps torch.compile eager while any thread is in a mode.

    A compiled function that is first called under a mode stays uncompiled for good, and so would go unchecked.
    """

    def __init__(self) -> None:
        self._lock, self._depths = threading.Lock(), dict[int, int]()
        self._undo, self._is_eager = contextlib.ExitStack(), False

    @property
    def depth(self) -> int:
        return self._depths.get(threading.get_ident(), 0)

    def set_depth(self, depth: int) -> None:
        with self._lock:
            if depth and not any(self._depths.values()):
                self._undo.callback(_restore, {name: getattr(_python_dispatch, name) for name in _MODE_FLAGS})
            self._depths[threading.get_ident()] = depth
            if not any(self._depths.values()):
                self._is_eager = False
                self._undo.close()
            elif depth and not self._is_eager and "torch._dynamo" in sys.modules:
                self._undo.enter_context(torch.compiler.set_stance("force_eager"))
                self._is_eager = True


_eager = _EagerStance()


class Interceptor(TorchDispatchMode):
    """A context in which every operator goes through `call`: by default through the rules, the first outermost."""

    def __init__(self, *rules: Rule) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._rules = rules

    def __enter__(self) -> Self:
        _eager.set_depth(_eager.depth + 1)
        super().__enter__()  # type: ignore[no-untyped-call, unused-ignore]
        return self

    def __exit__(self, *failure: object) -> None:
        try:
            super().__exit__(*failure)  # type: ignore[no-untyped-call, unused-ignore]
        finally:
            _eager.set_depth(_eager.depth - 1)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operator imports torch's compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        proceed: Proceed = operator
        for rule in reversed(self._rules):
            proceed = functools.partial(_apply, rule, operator, proceed)
        return proceed(*args, **kwargs)


def _apply(rule: Rule, operator: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
    return rule(operator, proceed, list(args), kwargs)


@contextlib.contextmanager
def leaving_no_mode() -> Iterator[None]:
    """An interrupt that lands while a mode is entered or left would leave it active for the rest of the process."""
    dispatch, function = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
    depths = dispatch(), function(), _eager.depth
    try:
        yield
    finally:
        while dispatch() > depths[0]:
            _pop_mode()  # type: ignore[no-untyped-call, unused-ignore]
        while function() > depths[1]:
            torch._C._pop_torch_function_stack()
        _eager.set_depth(depths[2])


def base_name(operator: Any) -> str:
    """Return "add" for `aten.add.Tensor`, and "add_" for its in-place form."""
    return str(operator.overloadpacket.__name__)


def family(operator: Any) -> str:
    """Return the name under which `_base.operators` lists an operator and its in-place form."""
    return base_name(operator).removesuffix("_") if operator.namespace == "aten" else ""


class Trace(Interceptor):
    """Records which operators a run calls, and on which kinds of device."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: set[str] = set()
        self.devices: set[str] = set()

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        self.operators.add(f"{operator.namespace}::{base_name(operator)}")
        self.devices.update(tensor.device.type for tensor in tensors_in(args, result))
        return result
