"""Running the trials in a child process, which is replaced when an operator kills it, hangs or breaks the device."""

from __future__ import annotations

import contextlib
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import sys
import warnings
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from tqdm import tqdm

from npu_testkit._base import current_run
from npu_testkit._base.errors import DeviceError
from npu_testkit._base.version import __version__
from npu_testkit._device import loading
from npu_testkit._sim.limits import survey
from npu_testkit._sim.limits.survey import Result, Survey

_SECONDS_TO_START = 600


@dataclass(frozen=True)
class Plan:
    """What a child sends first: its survey, still without results, and the operator and dtype of every trial."""

    survey: Survey
    trials: list[tuple[str, str]]


def _software(backend: Any) -> dict[str, str]:
    versions = {"npu-testkit": __version__, "python": platform.python_version()}
    versions["torch"] = importlib.metadata.version("torch")
    if backend.info.is_torch_npu:
        versions["torch_npu"] = importlib.import_module("torch_npu").__version__
        versions["cann"] = str(backend.cann_version() or "unknown")
    return versions


def _work(pipe: Connection, start: int, only: Collection[str], variables: Mapping[str, str]) -> None:
    """Send a plan or the reason why there is none; then a result for each trial from `start` on."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    os.environ.update(variables)
    warnings.simplefilter("ignore")
    current_run.announce_device = False
    try:
        loading.import_torch()
        import torch

        from npu_testkit._cli.survey import cases, trial
        from npu_testkit._device import selection

        backend = selection.backend()
        if backend.info.kind == "other":
            raise DeviceError(f"a survey needs an Ascend device, and the device is {backend.info.describe()}")
        short_names = {case.name.replace("torch_npu.", "").replace("aten::", ""): case for case in cases.CASES}
        chosen = [case for short, case in short_names.items() if not only or short in only or case.name in only]
        if unknown := set(only) - short_names.keys() - {case.name for case in cases.CASES}:
            raise ValueError(f"the survey has no {', '.join(sorted(unknown))}; it has {' '.join(sorted(short_names))}")
    except (DeviceError, ValueError) as error:
        pipe.send(str(error))
        return
    torch.npu.conv.allow_hf32 = False  # type: ignore[attr-defined]  # the default standard is for full precision
    truths = ((case, name, trial.truth_of(case, getattr(torch, name))) for case in chosen for name in survey.DTYPES)
    trials = [(case, name, truth) for case, name, truth in truths if truth is not None]
    empty = Survey(backend.info.name, backend.info.imitates_a_card, _software(backend), {})
    pipe.send(Plan(empty, [(case.name, name) for case, name, _ in trials]))
    for case, name, truth in trials[start:]:
        result = trial.attempt(case, getattr(torch, name), truth, backend)
        if not backend.computes():  # after an error in its queue, a card drops all later work without a word
            pipe.send(Result(survey.CRASHED, message=f"the device stopped working. {result.message or ''}".strip()))
            return
        pipe.send(result)


def _messages(start: int, only: Collection[str], variables: Mapping[str, str], seconds: float) -> Generator[Any]:
    """Yield what one child sends. A child that dies or hangs gives one last result that says so."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_work, args=(sender, start, only, variables), daemon=True)
    child.start()
    sender.close()
    patience: float = _SECONDS_TO_START
    try:
        while receiver.poll(patience):
            yield receiver.recv()
            patience = seconds
        yield Result(survey.CRASHED, message=f"no answer after {patience:g} seconds")
    except EOFError:
        child.join()
        yield Result(survey.CRASHED, message=f"the process ended with code {child.exitcode}")
    finally:
        child.kill()
        child.join()


def take(title: str, only: Collection[str], variables: Mapping[str, str], seconds: float, into: list[Survey]) -> None:
    """Put a survey in the list as soon as it has a result, and go on filling it. `variables` are set for the device.

    Raises:
        DeviceError: The device cannot start, at first or after a crash.
    """
    done, total = 0, None
    with tqdm(desc=title, unit=" trials", mininterval=0.2 if sys.stderr.isatty() else 10) as bar:
        while done != total:
            with contextlib.closing(_messages(done, only, variables, seconds)) as messages:
                plan = next(messages)
                if not isinstance(plan, Plan):
                    raise DeviceError(plan if isinstance(plan, str) else f"the device did not start: {plan.message}")
                total = len(plan.trials)
                for (operator, dtype), result in zip(plan.trials[done:], messages, strict=False):
                    if not into:
                        into.append(plan.survey)
                        bar.reset(total)
                    into[0].results.setdefault(operator, {})[dtype] = result
                    done += 1
                    bar.set_postfix_str(operator, refresh=False)
                    bar.update()
                    if result.outcome == survey.CRASHED:
                        break
