"""`@distributed_test`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import sys
import tempfile
import unittest
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import torch

from npu_testkit._base import allowing, current_run, settings
from npu_testkit._device.backend import Backend
from npu_testkit._device.selection import backend as device_under_test
from npu_testkit._sim.distributed import loopback
from npu_testkit._sim.machine import MOST_CARDS
from npu_testkit._testing.distributed import launch, registry
from npu_testkit._testing.distributed.messages import Source, Task
from npu_testkit._testing.wrapping import Target, skip_when


@overload
def distributed_test(world_size: Target, /) -> Target: ...
@overload
def distributed_test(
    world_size: int = 2, *, backend: str | None = None, timeout: float = 300
) -> Callable[[Target], Target]: ...
def distributed_test(world_size: Any = 2, *, backend: str | None = None, timeout: float = 300) -> Any:
    """Run a test on several ranks, each in a new process, inside a process group.

    Rank r has card r as the device under test. The simulator provides as many cards as are needed; on hardware with
    too few, the test is skipped. The test fails with each failing rank's traceback, and says where the others were.

    Each rank loads the test's module again and gets a pickled copy of the arguments. A `unittest.TestCase` is set up
    again in each rank. Put this decorator below those that make cases or skip, and above all others.

    Examples:
        >>> @nt.distributed_test(world_size=2)
        ... def test_sum():
        ...     total = torch.ones(1, device=nt.device())
        ...     torch.distributed.all_reduce(total)
        ...     assert total.item() == 2

    Args:
        world_size: The number of ranks.
        backend: As for `init_process_group`. By default the device's own, which is "hccl" for an NPU.
        timeout: The seconds that the test may take once the ranks have started.

    Raises:
        TypeError: An option has the wrong type, or the test is not a plain function or method.
        ValueError: `world_size` or `timeout` is not positive, or `world_size` is above 64.
    """
    if callable(world_size):
        return distributed_test(2, backend=backend, timeout=timeout)(world_size)
    for name, value, kind in (("world_size", world_size, int), ("timeout", timeout, int | float)):
        if not isinstance(value, kind) or isinstance(value, bool):
            raise TypeError(f"{name} must be {'an int' if kind is int else 'a number'}, not {value!r}")
        if not 0 < value < float("inf"):
            raise ValueError(f"{name} must be positive and finite, not {value}")
    if world_size > MOST_CARDS:
        raise ValueError(f"world_size is {world_size}, and the limit is {MOST_CARDS}: each rank is a process here")
    if not isinstance(backend, str | None):
        raise TypeError(f"backend must be a name such as 'hccl', not {backend!r}")

    def too_few_cards() -> str | None:
        device = device_under_test()
        if device.info.kind == "simulated" or device.device.type == "cpu" or device.device_count() >= world_size:
            return None
        return f"needs {world_size} devices, and sees {device.device_count()}"

    def decorate(test: Any) -> Any:
        lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if not inspect.isfunction(test) or any(is_lazy(inspect.unwrap(test)) for is_lazy in lazy):
            raise TypeError(f"distributed_test takes a plain test function or method, not {test!r}")
        key = registry.add(test)

        @functools.wraps(test)
        def on_ranks(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            device = device_under_test()
            with tempfile.TemporaryDirectory(prefix="npu-testkit-") as folder, _cards_reserved(device):
                task = Task(
                    path=list(sys.path),
                    modules=_sources(test, args),
                    test=key,
                    call=_pickled_call(args, kwargs),
                    world_size=world_size,
                    backend=backend,
                    store=str(Path(folder, "store")),
                    seconds=timeout,
                    seed=torch.initial_seed(),
                    observed=bool(current_run.observers),
                )
                ranks, cause = launch.run(task, _environments(device, world_size))
            _conclude(ranks, cause)

        return skip_when(too_few_cards, on_ranks)

    return decorate


@contextlib.contextmanager
def _cards_reserved(device: Backend) -> Iterator[None]:
    """Take turns on real cards, since the ranks of every xdist worker would use the same ones."""
    import fcntl

    with Path(__file__).open("rb") as lock:
        if device.info.kind != "simulated" and device.device.type != "cpu":
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _sources(test: Callable[..., Any], args: Sequence[object]) -> list[Source]:
    namespaces = [inspect.unwrap(test).__globals__]
    if "__file__" not in namespaces[0]:
        raise ValueError(f"{test.__qualname__} must be defined in a file, because each rank loads it from there")
    if args and inspect.isfunction(getattr(type(args[0]), test.__name__, None)):  # a subclass may be elsewhere
        namespaces.append(vars(sys.modules[type(args[0]).__module__]))
    folders = Path(namespaces[-1]["__file__"]).parents
    conftests = [vars(module) for name, module in list(sys.modules.items()) if name.rpartition(".")[2] == "conftest"]
    above = [each for each in conftests if Path(each.get("__file__") or "").parent in folders]
    return [Source(each["__name__"], each["__file__"], "@pytest_ar" in each) for each in (*above, *namespaces)]


def _pickled_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    case = None
    if args and isinstance(args[0], unittest.TestCase):
        case, args = (type(args[0]), args[0]._testMethodName), args[1:]
    try:
        return pickle.dumps((case, args, kwargs))
    except Exception as error:
        names = [name for name, value in kwargs.items() if not _can_pickle(value)]
        what = f"The argument {names[0]!r}" if names else "The test's class or an argument"
        raise TypeError(f"{what} cannot be pickled, so it cannot be sent to the ranks: {error}") from None


def _can_pickle(value: object) -> bool:
    with contextlib.suppress(Exception):
        return bool(pickle.dumps(value))
    return False


def _environments(device: Backend, world_size: int) -> list[dict[str, str]]:
    interface = loopback.interface()
    shared = {loopback.INTERFACE_VARIABLE: interface, "HCCL_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}
    shared |= os.environ
    shared |= {"MASTER_ADDR": loopback.ADDRESS, "MASTER_PORT": str(launch.free_port(loopback.ADDRESS))}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    shared[allowing.VARIABLE] = ",".join(sorted(allowing.allowed()))
    kind = "sim" if device.info.kind == "simulated" else device.device.type
    if kind == "sim" and device.device_count() < world_size:
        shared.pop(settings.VISIBLE_CARDS_VARIABLE, None)
        shared[settings.DEVICE_COUNT_VARIABLE] = str(world_size)
    return [
        shared
        | dict.fromkeys(("RANK", "LOCAL_RANK", settings.CARD_VARIABLE), str(rank))
        | {settings.DEVICE_VARIABLE: kind if kind in ("sim", "cpu") else f"{kind}:{rank}"}
        for rank in range(world_size)
    ]


def _conclude(ranks: Sequence[launch.Rank], cause: str) -> None:
    __tracebackhide__ = True
    outcomes = [rank.outcome for rank in ranks if rank.outcome]
    for outcome in outcomes:
        for check in outcome.checks:
            current_run.notify(pickle.loads(check))
    reasons = {outcome.kind: outcome.text for outcome in reversed(outcomes)}
    if cause or "failed" in reasons:
        failed_first = sorted(ranks, key=lambda rank: not (rank.outcome and rank.outcome.kind == "failed"))
        parts = [cause, *(_describe(rank, len(ranks)) for rank in failed_first)]
        notice = current_run.simulation_notice() or ""
        raise AssertionError("\n\n".join(filter(None, [*parts, "" if notice in "".join(parts) else notice])))
    for category, text, file, line in dict.fromkeys(each for outcome in outcomes for each in outcome.warned):
        warnings.warn_explicit(text, pickle.loads(category), file, line)
    if "xfailed" in reasons:
        sys.modules["pytest"].xfail(reasons["xfailed"])
    if "skipped" in reasons:
        raise unittest.SkipTest(reasons["skipped"])


def _describe(rank: launch.Rank, world_size: int) -> str:
    name, outcome, heartbeat = f"Rank {rank.number} of {world_size}", rank.outcome, rank.heartbeat
    if outcome is not None:
        ending = {"passed": "had finished the test.", "failed": "failed:\n"}.get(outcome.kind, f"{outcome.kind}: ")
        return f"{name} {ending}{outcome.text}".rstrip()
    if not heartbeat.stack:
        return f"{name} had not begun the test."
    doing = f"waited in {heartbeat.collective}" if heartbeat.collective else "was stopped"
    return f"{name} {doing}, at\n{heartbeat.stack}".rstrip()
