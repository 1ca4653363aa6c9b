"""The decorators that run a function or a test on both sides."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypedDict, TypeVar, overload

import torch
from typing_extensions import Unpack

from npu_testkit._checks.function import api
from npu_testkit._checks.function.engine import check
from npu_testkit._checks.function.options import FunctionOptions, name_of, read_function_options
from npu_testkit._checks.function.placed_inputs import DEVICE
from npu_testkit._checks.function.real_call import call_on_device
from npu_testkit._checks.options import Port
from npu_testkit._compare.standard import Standards
from npu_testkit._device.selection import device
from npu_testkit._execution.case import THIS_SIDE, describe_call
from npu_testkit._execution.running import running_side
from npu_testkit._probes.roles import GivenRoles

__unittest = True

P = ParamSpec("P")
R = TypeVar("R")
Test = Callable[..., Any]

_references_in_use = contextvars.ContextVar[tuple[int, ...]]("references_in_use", default=())


@contextlib.contextmanager
def _using(reference: object) -> Iterator[None]:
    """A reference may be written in terms of the function that it stands for, which must then run as it is."""
    token = _references_in_use.set((*_references_in_use.get(), id(reference)))
    try:
        yield
    finally:
        _references_in_use.reset(token)


class TestKeywords(TypedDict, total=False):
    """The keywords of `assert_parity`, which holds their defaults, as far as a test takes them."""

    standard: Standards | None
    probes: str | Iterable[str]
    msg: str | None
    skip_probes: str | Iterable[str]
    seed: int | None
    allow_cpu_fallback: bool
    allowances: str | Iterable[str]
    inputs: Callable[..., Any] | None
    roles: GivenRoles | None
    may_refuse: str | Iterable[str]
    port: Port | None


class Keywords(TestKeywords, total=False):
    reference: Callable[..., Any] | None
    gradients: bool


def _show_keywords(decorator: Callable[..., Any], names: Collection[str]) -> None:
    """Give a decorator the signature that `help` shows, and that its keywords are checked against."""
    keywords = (each for name, each in inspect.signature(api.assert_parity).parameters.items() if name in names)
    first, _ = inspect.signature(decorator).parameters.values()
    vars(decorator)["__signature__"] = inspect.Signature([first, *keywords])


def _with_defaults(decorator: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(decorator).bind(**keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


@overload
def dual_execution(fn: Callable[P, R], /, **keywords: Unpack[Keywords]) -> Callable[P, R]: ...
@overload
def dual_execution(**keywords: Unpack[Keywords]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def dual_execution(
    fn: Callable[P, R] | None = None, /, **keywords: Unpack[Keywords]
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """Check every call of a function, method or module as `assert_parity` does, with the same options.

    A call that passes is then made for real on the device, and its result is checked and returned. Arguments that are
    elsewhere are copied there for it, and changes in place are copied back. Under `torch.no_grad()` only the forward
    pass is checked. The reference of a method is given `self` too. `inputs` makes the arguments for the other sizes.

    Raises:
        MismatchError: From a call whose sides differ.
    """
    given = _with_defaults(dual_execution, keywords)
    reference, gradients = given["reference"], given["gradients"]

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        if isinstance(fn, (staticmethod, classmethod)):
            return type(fn)(decorate(fn.__func__))
        api.check_functions(fn, reference)
        entry_point = "@dual_execution(" + "reference=..., " * (reference is not None)
        read_function_options(entry_point, fn, given)  # so that a mistake shows at once

        def as_reference(*args: P.args, **kwargs: P.kwargs) -> R:
            if reference is None or id(reference) in _references_in_use.get():
                return fn(*args, **kwargs)
            with _using(reference):
                result: R = reference(*args, **kwargs)
            return result

        @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            __tracebackhide__ = True
            if side := running_side.get():  # part of a larger check, which is running one side
                return as_reference(*args, **kwargs) if side == "reference" else fn(*args, **kwargs)
            options = read_function_options(entry_point, fn, given)
            now = dataclasses.replace(options, gradients=gradients and torch.is_grad_enabled())
            with _using(reference):
                runs = check(fn, reference, (args, kwargs), now)
                result: R = call_on_device(describe_call(fn, args, kwargs), runs, now)
            return result

        return checked

    return decorate if fn is None else decorate(fn)


@overload
def dual_test(test: Test, /) -> Callable[..., None]: ...
@overload
def dual_test(**keywords: Unpack[TestKeywords]) -> Callable[[Test], Callable[..., None]]: ...
def dual_test(
    test: Test | None = None, /, **keywords: Unpack[TestKeywords]
) -> Callable[..., None] | Callable[[Test], Callable[..., None]]:
    """Run a test that has a `device` parameter on the CPU and on the device, and compare what it returns.

    Both runs start from the same random state, so tensors and modules that the test makes on the CPU and then moves
    are equal. To have gradients compared, return them. Probes vary the tensors that the test puts on `device`. The
    options are those of `assert_parity`. What `inputs` returns goes to the test's last parameters, on the right device;
    the test is then checked as `assert_parity` checks a function.

    Raises:
        TypeError: The test has no `device` parameter.
        ValueError: From a test that returns nothing to compare, or never uses the device.
        MismatchError: From a test whose sides differ.
    """
    given = _with_defaults(dual_test, keywords)

    def decorate(test: Test) -> Callable[..., None]:
        if isinstance(test, (staticmethod, classmethod)):
            return type(test)(decorate(test.__func__))
        api.check_functions(test, None)
        signature = inspect.signature(test)
        if DEVICE not in signature.parameters:
            raise TypeError(f"@dual_test needs a parameter named device, and {name_of(test)}{signature} has none")
        filled = _filled_by(read_function_options("@dual_test(", test, given), signature)
        names, parameters = list(signature.parameters), signature.parameters.values()
        shown = signature.replace(parameters=[each for each in parameters if each.name not in (DEVICE, *filled)])
        before = min(names.index(name) for name in (DEVICE, *filled))

        @functools.wraps(test)
        def checked(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            options = read_function_options("@dual_test(", test, given)
            if DEVICE in kwargs:
                raise TypeError(f"@dual_test gives {options.name} its device; leave that argument out")
            device()
            # Arguments after `device` go by name, since it does.
            later = [name for name in names[before:] if name in shown.parameters]
            kwargs = {**dict(zip(later, args[before:], strict=False)), **kwargs, DEVICE: THIS_SIDE}
            if options.inputs:
                options.inputs.names = filled
                kwargs |= options.inputs()[1]
            check(test, None, (args[:before], kwargs), options, is_test=not options.inputs)

        vars(checked)["__signature__"] = shown
        return checked

    return decorate if test is None else decorate(test)


def _filled_by(options: FunctionOptions, signature: inspect.Signature) -> list[str]:
    """Return the parameters of a test that get what its `inputs` function returns. Fixtures come before them."""
    if not options.inputs:
        return []
    args, kwargs = options.inputs()
    free = [name for name in signature.parameters if name not in (DEVICE, "self", "cls")]
    if len(args) > len(free) or not kwargs.keys() <= set(free):
        raise TypeError(f"{options.name}{signature} has no parameters for all that its inputs function returns")
    return list(kwargs) or free[len(free) - len(args) :]


_show_keywords(dual_execution, Keywords.__optional_keys__)
_show_keywords(dual_test, TestKeywords.__optional_keys__)
