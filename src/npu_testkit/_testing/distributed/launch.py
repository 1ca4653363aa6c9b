"""Starting the ranks, watching them, and stopping every one."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait

from npu_testkit._testing.distributed.messages import HEARTBEAT_SECONDS, Heartbeat, Outcome, Task

# Counted in heartbeats and not in seconds, so that a busy machine does not look like a deadlock.
_BEATS_OF_A_DEADLOCK = 12
_BEATS_AFTER_A_FAILURE = 4
_LONGEST_SILENCE = 10  # seconds; native code may hold the GIL, so that a rank cannot report
_LONGEST_START = 600


class Rank:
    def __init__(self, number: int, environment: Mapping[str, str]) -> None:
        self.number = number
        self.outcome: Outcome | None = None
        self.heartbeat = Heartbeat("")
        self.beats = self.beats_in_one_wait = 0
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.rank", str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def listen(self) -> None:
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self.stop()
            code = self.process.returncode
            cause = f"signal {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            last = f" It was last seen at\n{self.heartbeat.stack}" if self.heartbeat.stack else ""
            message = Outcome("failed", f"Its process ended with {cause}.{last}")
        if isinstance(message, Outcome):
            self.outcome = message
            return
        same_wait = message.wait is not None and message.wait == self.heartbeat.wait
        self.heartbeat, self.beats = message, self.beats + 1
        self.beats_in_one_wait = self.beats_in_one_wait + 1 if same_wait else 0

    def stop(self) -> None:
        if not self.connection.closed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.connection.close()


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return int(listener.getsockname()[1])


def run(task: Task, environments: Sequence[Mapping[str, str]]) -> tuple[list[Rank], str]:
    """Run the ranks to their end. Return them, and why they were stopped if no rank's outcome says that."""
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for number, environment in enumerate(environments):
            ranks.append(Rank(number, environment))
            cleanup.callback(ranks[-1].stop)
        for rank in ranks:
            with contextlib.suppress(OSError):  # it has died, which listening will find
                rank.connection.send(task)
        cause = _watch(ranks, task.seconds)
        if all(rank.outcome and rank.outcome.kind == "passed" for rank in ranks):
            _let_exit(ranks)
        return ranks, cause


def _let_exit(ranks: Sequence[Rank]) -> None:
    """Give exit handlers their turn, such as those that free a card or write coverage data."""
    for rank in ranks:
        with contextlib.suppress(OSError):
            rank.connection.send(None)
    for rank in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.process.wait(_LONGEST_SILENCE)


def _listen(ranks: Sequence[Rank]) -> list[Rank]:
    """Take in what has been reported, and return the ranks that are still running."""
    running = {rank.connection: rank for rank in ranks if rank.outcome is None}
    for connection in wait(list(running), HEARTBEAT_SECONDS):
        running[connection].listen()  # type: ignore[index]
    return [rank for rank in ranks if rank.outcome is None]


def _watch(ranks: Sequence[Rank], seconds: float) -> str:
    launched, begun = time.monotonic(), None
    while running := _listen(ranks):
        ended = {rank.outcome.kind for rank in ranks if rank.outcome}
        if "failed" in ended:
            _let_the_others_report(running)
            return ""
        if all(rank.beats_in_one_wait >= _BEATS_OF_A_DEADLOCK for rank in running):
            return "" if ended - {"passed"} else "The ranks are in a deadlock."  # they may wait for one that skipped
        if begun is None and any(rank.heartbeat.stack or rank.outcome for rank in ranks):
            begun = time.monotonic()
        if begun is not None and time.monotonic() - begun > seconds:
            return f"The ranks did not finish within {seconds:g} s; timeout= sets that limit."
        if begun is None and time.monotonic() - launched > max(_LONGEST_START, seconds):
            return "The ranks did not start in time."
    return ""


def _let_the_others_report(running: list[Rank]) -> None:
    enough = {rank: rank.beats + _BEATS_AFTER_A_FAILURE for rank in running}
    deadline = time.monotonic() + _LONGEST_SILENCE
    while any(rank.beats < enough[rank] for rank in running) and time.monotonic() < deadline:
        running = _listen(running)
