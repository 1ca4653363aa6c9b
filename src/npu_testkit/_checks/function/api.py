"""`assert_parity`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from npu_testkit._checks.function.engine import check
from npu_testkit._checks.function.options import name_of, read_function_options
from npu_testkit._checks.options import Port, read_arguments
from npu_testkit._compare.standard import Standards
from npu_testkit._execution.recorded import MARK
from npu_testkit._probes.roles import GivenRoles
from npu_testkit._probes.selection import PROJECT_DEFAULT

__unittest = True


def assert_parity(
    fn: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    standard: Standards | None = None,
    probes: str | Iterable[str] = PROJECT_DEFAULT,
    msg: str | None = None,
    skip_probes: str | Iterable[str] = (),
    gradients: bool = True,
    seed: int | None = None,
    allow_cpu_fallback: bool = False,
    allowances: str | Iterable[str] = "all",
    inputs: Callable[..., Any] | None = None,
    roles: GivenRoles | None = None,
    may_refuse: str | Iterable[str] = (),
    port: Port | None = None,
) -> None:
    """Assert that a function or module gives the same results on the device as on the CPU.

    `fn` runs on the device, and the reference on the CPU in wider dtypes. They must agree in what they return (values,
    dtypes, shapes, aliasing), in what they do to their inputs and buffers, and in all gradients, which a seeded random
    upstream gradient drives. Both work on copies, so nothing of yours changes, the random state included.

    Args:
        fn: A function, method or module.
        args: Its positional arguments, with tensors on any device, nested at will. One tensor may stand alone.
        kwargs: Its keyword arguments.
        reference: What the CPU runs in place of `fn`, with the same arguments.
        standard: A rule from `npu_testkit.standards`, in place of the default.
        probes: "all", or a list from "layouts", "formats", "sizes", "values", "memory", "repeat" and "opcheck". An
            entry may also be a class such as "sizes: empty", or one variant as a failure names it. The default is
            the project's `npu_probes` setting, or none.
        msg: Text to put at the start of a failure.
        skip_probes: Probes, classes or variants to leave out.
        gradients: False checks the forward pass alone, without autograd.
        seed: For upstream gradients and probes. The default is the `SEED` variable, or 666.
        allow_cpu_fallback: Accept operators that torch_npu hands to the CPU.
        allowances: "all", or the names of those that may pass a value which misses the standard; `()` for none.
        inputs: In place of `args`: a function that returns them. Its int defaults are the sizes that probes vary, and
            it raises ValueError to rule a size out.
        roles: By parameter name or position: "output" (poisoned before the call, and resized with the rest), "scratch"
            (never compared) or "fixed" (its values are never varied).
        may_refuse: Probes, classes or variants for which a clean exception from the kernel is acceptable.
        port: A context, such as `unittest.mock.patch(...)`, that is entered around the device's runs alone.

    Raises:
        MismatchError: The sides differ, or only the device raises. Its `save_reproducer` writes the failure down.
        TypeError: An argument is of a kind that cannot be used.
        ValueError: There is nothing to compare, the function draws random numbers on the device, or an option names a
            probe, variant or parameter that does not exist.

    Warns:
        WeakCheckWarning: The check passed, but part of it proved nothing.
    """
    given = dict(locals())
    __tracebackhide__ = True
    check_functions(fn, reference)
    args, kwargs = read_arguments(args, kwargs)
    if inputs is not None and args:
        raise TypeError("give either args or inputs, not both")
    entry_point = f"assert_parity({_spelling(fn, 'fn')}, {'args, ' * (inputs is None)}"
    entry_point += f"{'kwargs=' * (inputs is not None)}kwargs, " if kwargs else ""
    entry_point += f"reference={_spelling(reference, 'reference')}, " if reference is not None else ""
    options = read_function_options(entry_point, fn, given)
    args, made = options.inputs() if options.inputs else (args, {})
    check(fn, reference, (tuple(args), kwargs | made), options)


def check_functions(fn: object, reference: object) -> None:
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"the thing to check must be a function or a module, not {fn!r}")
    if reference is not None and (not callable(reference) or isinstance(reference, type)):
        raise TypeError(f"reference must be a function or a module, not {type(reference).__name__}")
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{name_of(fn)} is a coroutine or a generator, so calling it would run nothing")
    if getattr(fn, MARK, False):
        raise TypeError(f"{name_of(fn)} is a @golden function, which replays and does not run; give it as reference=")


def _spelling(function: object, stand_in: str) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and inspect.isfunction(function) else stand_in
