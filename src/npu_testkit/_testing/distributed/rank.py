"""The program of one rank: `python -m` this module, with the number of its connection's file descriptor."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
import unittest
import warnings
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from npu_testkit._base import current_run
from npu_testkit._device import loading
from npu_testkit._testing.distributed import registry
from npu_testkit._testing.distributed.messages import HEARTBEAT_SECONDS, Heartbeat, Outcome, Source, Task

_sending = threading.Lock()
_test_has_begun = threading.Event()


def _send(connection: Connection, message: Heartbeat | Outcome) -> None:
    with _sending:
        connection.send(message)


def _heartbeat() -> Heartbeat:
    if not _test_has_begun.is_set():
        return Heartbeat("")
    main = threading.main_thread()
    stack = _as_text(traceback.extract_stack(sys._current_frames()[main.ident or 0]))
    hccl: Any = sys.modules.get("npu_testkit._sim.distributed.work")
    job = hccl and hccl.awaited_by(main)
    return Heartbeat(stack, job.description, None if hccl.transfers else job.number) if job else Heartbeat(stack)


def _report_until_released(connection: Connection, store: str) -> None:
    try:
        while not connection.poll(HEARTBEAT_SECONDS):
            _send(connection, _heartbeat())
        connection.recv()  # all ranks have passed, and may exit in good order
    except (EOFError, OSError):  # the parent was killed
        shutil.rmtree(Path(store).parent, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # this process leads a group, which holds all that it has started


def _as_text(frames: list[traceback.FrameSummary]) -> str:
    """Format a stack without the frames that run the test, or that wait for a collective."""
    library = Path(__file__).parents[2]
    folders = library / "_testing", library / "_sim" / "distributed", Path(unittest.__file__).parent
    hidden = (*map(str, folders), threading.__file__, "<frozen")
    return "".join(traceback.format_list([frame for frame in frames if not frame.filename.startswith(hidden)]))


def _load(source: Source) -> None:
    """Run a module's file under the parent's name for it, so that the arguments' pickle finds its classes."""
    if getattr(sys.modules.get(source.name), "__file__", None) == source.file:
        return
    with contextlib.suppress(ImportError, ValueError):  # pytest may have made the package's name up
        importlib.import_module(source.name.rpartition(".")[0])
    name = "__mp_main__" if source.name == "__main__" else source.name  # a script must not run its tests again
    spec: Any = importlib.util.spec_from_file_location(name, source.file)
    module = sys.modules[name] = sys.modules[source.name] = importlib.util.module_from_spec(spec)
    text = Path(source.file).read_bytes()
    tree = ast.parse(text, source.file)
    if source.has_pytest_asserts:
        importlib.import_module("_pytest.assertion.rewrite").rewrite_asserts(tree, text, source.file)
    exec(compile(tree, source.file, "exec", dont_inherit=True), vars(module))


def _outcome_of(error: BaseException) -> Outcome:
    pytest = sys.modules.get("pytest")
    if isinstance(error, unittest.SkipTest) or (pytest and isinstance(error, pytest.skip.Exception)):
        return Outcome("skipped", str(error))
    if pytest and isinstance(error, pytest.xfail.Exception):
        return Outcome("xfailed", str(error))
    report = traceback.TracebackException.from_exception(error)
    own = f"Traceback (most recent call last):\n{_as_text(report.stack)}"
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    before = f"{_outcome_of(earlier).text}\nThat error led to this one:\n\n" if earlier else ""
    return Outcome("failed", before + own + "".join(report.format_exception_only()))


class _Result(unittest.TestResult):
    """Reports the first failure at once, since tearDown may wait for the other ranks."""

    def __init__(self, finish: Callable[[Outcome], None]) -> None:
        super().__init__()
        self._finish = finish

    def addError(self, test: object, err: Any) -> None:
        self._finish(_outcome_of(err[1]))

    addFailure = addExpectedFailure = addError  # the parent knows whether one is expected

    def addSubTest(self, test: object, subtest: object, err: Any) -> None:
        if err is not None:
            self._finish(Outcome("failed", f"In {subtest}:\n{_outcome_of(err[1]).text}"))

    def addSkip(self, test: object, reason: str) -> None:
        if not hasattr(test, "test_case"):  # a skipped subtest ends nothing
            self._finish(Outcome("skipped", reason))


def _run(task: Task, finish: Callable[[Outcome], None]) -> None:
    loading.import_torch()
    import torch

    from npu_testkit._device.selection import backend
    from npu_testkit._testing.distributed import group
    from npu_testkit._testing.seeding import seed_everything

    for source in task.modules:
        _load(source)
    device = backend().device
    test, (case, args, kwargs) = registry.find(task.test), pickle.loads(task.call)
    name = task.backend or torch.distributed.get_default_backend_for_device(device)
    # The parent's limit must end first, because only the parent can say where every rank is.
    group.join(name, task.world_size, int(os.environ["RANK"]), task.store, timedelta(seconds=task.seconds + 300))
    _test_has_begun.set()

    def call(*own: object) -> None:
        seed_everything(task.seed)
        test(*own, *args, **kwargs)
        backend().synchronize()

    if case is None:
        call()
        return
    kind, method = case
    instance = kind(method)
    setattr(instance, method, functools.partial(call, instance))
    unittest.TestSuite([instance]).run(_Result(finish))


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    task: Task = connection.recv()
    watcher = threading.Thread(target=_report_until_released, args=(connection, task.store), daemon=True)
    watcher.start()
    sys.path[:] = task.path
    current_run.announce_device = False
    checks: list[bytes] = []
    if task.observed:
        current_run.observers.append(lambda check: checks.append(pickle.dumps(check)))

    def finish(outcome: Outcome) -> None:
        """Report, and wait for the parent: leaving now would fail the others before they can say where they are."""
        outcome.checks = checks
        for each in caught:
            with contextlib.suppress(pickle.PicklingError, AttributeError):  # a category that has no name
                outcome.warned.append((pickle.dumps(each.category), str(each.message), each.filename, each.lineno))
        sys.stdout.flush()
        sys.stderr.flush()
        _send(connection, outcome)
        watcher.join()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            _run(task, finish)
        except BaseException as error:
            finish(_outcome_of(error))
        finish(Outcome())
    if sys.modules["torch"].distributed.is_initialized():
        sys.modules["torch"].distributed.destroy_process_group()


if __name__ == "__main__":
    main()
