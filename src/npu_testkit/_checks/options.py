"""The options that every check has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base import settings
from npu_testkit._compare.api import choose_standard
from npu_testkit._execution.case import Rules
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.setting import Context
from npu_testkit._verdict.evidence import choose_allowances

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Port = contextlib.AbstractContextManager[Any] | Context
"""A context that is entered around each of the device's runs, and around no other."""


@dataclass(frozen=True)
class Options:
    rules: Rules
    seed: int
    port: Context
    gradients: bool
    allow_cpu_fallback: bool


def read_options(given: Mapping[str, Any]) -> Options:
    """Check the keywords of an entry point, and fill in the project's defaults as they are now."""
    flags = {"gradients": given.get("gradients", True), "allow_cpu_fallback": given["allow_cpu_fallback"]}
    check_flags(**flags)
    rules = Rules(choose_standard(given["standard"]), choose_allowances(given["allowances"]))
    return Options(rules, read_seed(given["seed"]), _port_factory(given.get("port")), **flags)


@contextlib.contextmanager
def checking(options: Options) -> Iterator[dict[str, Any]]:
    """Set autograd up for a check, and put the random streams back after it. Yield the fields of its cases."""
    with preserved_random_state() as state, torch.inference_mode(False), torch.set_grad_enabled(options.gradients):
        fields = {"rules": options.rules, "seed": options.seed, "gradients": options.gradients, "port": options.port}
        yield {"random_state": state, **fields}


def read_seed(seed: object) -> int:
    if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
        raise TypeError(f"seed must be a whole number, not {seed!r}")
    return settings.seed() if seed is None else seed


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")


def read_arguments(args: object, kwargs: object) -> Arguments:
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of positional arguments, not {type(args).__name__}")
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise TypeError(f"kwargs must be a dict from names to values, not {type(kwargs).__name__}")
    return tuple(args), dict(kwargs or {})


def _port_factory(port: Port | None) -> Context:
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
