"""What the process of a test and its ranks tell each other. It loads no torch: a rank reads its task first."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

HEARTBEAT_SECONDS = 0.25


class Source(NamedTuple):
    """A module that a rank loads."""

    name: str
    file: str
    has_pytest_asserts: bool


@dataclass(frozen=True)
class Task:
    """What every rank is to run.

    Attributes:
        modules: The conftest files, then the modules of the test and its class.
        test: The test's key among the decorated functions.
        call: A pickle of the arguments, which can be opened only once the modules are loaded.
        store: The file at which the ranks meet.
        observed: Whether an audit or a report wants to see each check.
    """

    path: list[str]
    modules: list[Source]
    test: tuple[str, str, int]
    call: bytes
    world_size: int
    backend: str | None
    store: str
    seconds: float
    seed: int
    observed: bool


class Heartbeat(NamedTuple):
    """Where a rank is.

    Attributes:
        stack: Empty until the test has begun.
        collective: The simulated collective that it waits in, if it does.
        wait: A number that stays the same for as long as this wait lasts and no data moves; else None.
    """

    stack: str
    collective: str = ""
    wait: int | None = None


@dataclass
class Outcome:
    """How a rank's run ended. `text` is the traceback, or the reason for a skip."""

    kind: Literal["passed", "failed", "skipped", "xfailed"] = "passed"
    text: str = ""
    warned: list[tuple[bytes, str, str, int]] = field(default_factory=list)
    checks: list[bytes] = field(default_factory=list)
