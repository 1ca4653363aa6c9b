"""Conditions, loops, assertions, hints and synchronisation."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NoReturn

import numpy as np
import triton.language as tl
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.interpreter import TensorHandle

from npu_testkit._sim.triton import program
from npu_testkit._sim.triton.builder import to_tensor
from npu_testkit._sim.triton.language.registry import provides
from npu_testkit._sim.triton.values import Value, integer, numbers_of, plain, stored_dtype, wrap

_MOST_DRY_ROUNDS = 4096
NOT_MODELLED = "copy copy_from_ub_to_l1 custom div_rz fixpipe gather_out_to_ub index_put scatter_ub_to_out".split()


class BlockConditionError(ValueError):
    """A whole block was the condition of an `if` or a `while`."""


def truth(condition: Value) -> bool:
    if not isinstance(condition, tl.tensor):
        return bool(plain(condition))
    if condition.handle.data.size != 1:
        raise BlockConditionError(f"a condition must be one value, and this is {condition.type}; use tl.where")
    return bool(numbers_of(condition).item())


def goes_on(condition: Value) -> bool:
    """Test a `while` loop. In a dry run every load gives zero, so the loop might never end."""
    if program.current.is_dry:
        program.current.rounds += 1
    return program.current.rounds < _MOST_DRY_ROUNDS and truth(condition)


@provides("static_range")
def static_range(arg1: Value, arg2: Value = None, step: Value = None) -> range:
    if any(isinstance(bound, tl.tensor) for bound in (arg1, arg2, step)):
        raise TypeError("static_range's arguments must be of type tl.constexpr")
    return range(*_bounds(arg1, arg2, step))


def _bounds(arg1: Value, arg2: Value, step: Value) -> tuple[Value, Value, Value]:
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return start, end, 1 if step is None else step


@provides("range", "parallel")
def loop(arg1: Value, arg2: Value = None, step: Value = None, *hints: object, **named_hints: object) -> Iterator[Value]:
    """The loop variable is a tensor, as in compiled code: it has `.to`, and wraps at 32 bits."""
    bounds = list(map(to_tensor, _bounds(arg1, arg2, step)))
    if not all(bound.dtype.is_int() for bound in bounds):
        raise TypeError(f"a loop's bounds must be integers, and are {', '.join(str(bound.dtype) for bound in bounds)}")
    dtype = max((bound.dtype for bound in bounds), key=lambda dtype: dtype.primitive_bitwidth)
    stored = stored_dtype(dtype)
    start, end, stride = map(integer, bounds)
    values = range(start, end, stride or int(program.current.is_dry))
    for value in (values[0], values[-1]) if program.current.is_dry and len(values) > 2 else values:
        yield wrap(TensorHandle(np.array([value], stored), dtype), block=False)


@provides("static_assert")
def static_assert(cond: Value, msg: str = "") -> None:
    if not truth(cond):
        raise CompileTimeAssertionFailure(None, None, f"static_assert failed: {msg}{program.kernel_lines()}")


@provides("device_assert")
def device_assert(cond: Value, msg: str = "", mask: Value = None) -> None:
    holds = numbers_of(plain(cond)).astype(bool) | ~numbers_of(True if mask is None else mask)
    if not (holds.all() or program.current.is_dry):
        raise program.fault(f"assertion failed: {msg}".removesuffix(": "))


@provides("assume")
def assume(cond: Value) -> None:
    device_assert(cond, "the condition of tl.assume is false")


@provides("static_print")
def static_print(*values: Value, sep: str = " ", end: str = "\n", file: object = None, flush: bool = False) -> None:
    if not any(program.current.id):
        print(*values, sep=sep, end=end)


@provides("device_print")
def device_print(prefix: str, *args: Value, hex: bool = False) -> None:
    if program.current.is_dry:
        return
    with np.printoptions(formatter={"int": "{:#x}".format} if hex else None):
        print(f"pid {program.current.id} {prefix}", *map(numbers_of, args))


@provides("multiple_of", "max_contiguous", "max_constancy")
def hinted(input: Value, values: Value) -> Value:
    return input


@provides("compile_hint", "multibuffer", "debug_barrier", "sync_block_set", "sync_block_wait")
def no_effect(*args: object, **kwargs: object) -> None:
    """Hints change no value. A program's cube and vector parts run in the order of its source, so neither waits."""


@provides("scope")
def scope(core_mode: str, **hints: object) -> AbstractContextManager[None]:
    if core_mode not in ("cube", "vector"):
        raise ValueError(f"core_mode is {core_mode!r}; valid values are cube, vector")
    return contextlib.nullcontext()


@provides("sync_block_all")
def sync_block_all(mode: str, event_id: int) -> None:
    if math.prod(program.current.grid) > 1 and not program.current.is_dry:
        raise program.not_modelled("`sync_block_all` between several programs, which it runs one after another")


def refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise program.not_modelled(f"Triton's `{name}`")


for _name in NOT_MODELLED:
    provides(_name)(functools.partial(refuse, _name))
