"""What a `torch.library` operator declares: its mutations and aliases, and its fake kernel."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._library.utils import has_fake_kernel

from npu_testkit._base.operands import map_tensors
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import copy_tensors
from npu_testkit._execution.interception import Interceptor, Proceed
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import NotApplicableError, Setting
from npu_testkit._probes.allocations import BUILT_IN
from npu_testkit._probes.attempt import Attempts
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._verdict.contract import failure
from npu_testkit._verdict.trial import Outcome

Calls = dict[Any, list[tuple[list[Any], dict[str, Any]]]]

_OTHER_SIZE = 17  # a fake kernel may have the sizes of one example written into it
_TEXT_LENGTH = 600
_PROBLEMS = {
    "test_schema": "it mutates or aliases other than it declares",
    "test_faketensor": "its fake kernel differs from the real one",
}


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return copy_tensors([tensor], tensor.device, {})[0]


def _collect(calls: Calls, case: Case) -> None:
    """Add the first call of each custom operator, forward or backward, in a run on the device."""
    seen: set[Any] = set()

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if operator.namespace in BUILT_IN or operator.namespace.startswith("_") or operator in seen:
            return proceed(*args, **kwargs)
        seen.add(operator)
        before = map_tensors(_copy, (args, kwargs))
        result = proceed(*args, **kwargs)
        calls.setdefault(operator, []).append(before)
        return result

    with optional_run(on_device=True):
        run = Run(case, Setting(context=lambda: Interceptor(note)), on_device=True)
        run.forward()
        run.backward({path: torch.ones_like(run.record.results[path]) for path in run.outputs})


def _opcheck(operator: Any, calls: Calls, test: str) -> Outcome:
    for args, kwargs in calls[operator]:
        result = torch.library.opcheck(operator, tuple(args), kwargs, test_utils=test, raise_exception=False)[test]
        if result != "SUCCESS":
            text = " ".join(str(result).split())[:_TEXT_LENGTH]
            return Outcome((failure((operator.name(), f"{_PROBLEMS[test]} (torch.library.opcheck, {test}): {text}")),))
    return Outcome(())


def _other_sizes(subject: Subject) -> Iterator[Case]:
    for dimension in subject.sizing.dimensions:
        with contextlib.suppress(NotApplicableError):
            case = subject.sizing.resize(subject.cheap_case, {dimension: _OTHER_SIZE})
            if not Attempts(subject).run(Variant("", "", case)).error:
                yield case


def probe(subject: Subject) -> Iterator[Variant]:
    calls: Calls = {}
    _collect(calls, case := subject.cheap_case)
    for other in _other_sizes(subject) if calls else ():
        _collect(calls, other)
    for operator in calls:
        trial = functools.partial(_opcheck, operator, calls, "test_schema")
        yield Variant("schema", f"the declared mutations of {operator.name()}", case, trial=trial)
        trial = functools.partial(_opcheck, operator, calls, "test_faketensor")
        skipped = "" if has_fake_kernel(operator) else "it has no fake kernel, which only torch.compile needs"
        yield Variant("fake", f"the fake kernel of {operator.name()}", case, trial=trial, skipped=skipped)
