"""What happens when a call breaks a limit: a warning at the user's line, an error, or an entry in a list."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from npu_testkit._base import allowing, current_run, settings, user_code
from npu_testkit._base.current_run import Finding
from npu_testkit._base.errors import PortabilityWarning, UnsupportedError
from npu_testkit._sim.limits.kinds import Limit
from npu_testkit._sim.unsafe import addresses

_native: Any = torch._C
_KEY = "npu_testkit.findings"
# These parts only read tensors, and run no code of the user's.
_READERS = (
    *(f"npu_testkit.{part}" for part in ("_compare", "_report", "_storage", "_layout", "_testing.assertions")),
    "torch._tensor_str",
)
_NO_FALL_BACK_VARIABLE = "TORCH_NPU_FALLBACK_CPU_DISABLE"


@contextlib.contextmanager
def collect_findings() -> Iterator[list[Finding]]:
    """Yield a list that gets the limits which this thread breaks in the block, or a backward pass that it starts.

    Those calls neither warn nor raise, and the run's own list of findings does not get them. Blocks nest: only the
    innermost list is filled. This needs no simulator, and on any other device the list stays empty.
    """
    outer = _collector()
    findings: list[Finding] = []
    _set_collector(findings)
    try:
        yield findings
    finally:
        _set_collector(outer)


def _collector() -> list[Finding] | None:
    # Unlike a ContextVar, torch's own thread-local state follows a backward pass into autograd's threads.
    return _native._get_obj_in_tls(_KEY)[0] if _native._is_key_in_tls(_KEY) else None


def _set_collector(findings: list[Finding] | None) -> None:
    if findings is None and hasattr(_native, "_remove_obj_from_tls"):
        _native._remove_obj_from_tls(_KEY)
        return
    holder = [findings]
    references = sys.getrefcount(holder)
    _native._stash_obj_in_tls(_KEY, holder)
    if sys.getrefcount(holder) == references:  # this torch took over our reference and made none of its own
        addresses.add_reference(holder)


def report(operator: str, limit: Limit, chip: str) -> None:
    """Deal with a call that breaks a limit of the chip. If this returns, the call goes ahead."""
    frame = _users_frame()
    if frame is None:
        return
    file, line = frame.f_code.co_filename, frame.f_lineno
    outcome = "falls back to the CPU" if limit.falls_back else "is refused" if limit.is_refusal else "may be refused"
    outcome = "has a known defect" if limit.deviates else outcome
    is_allowed = limit.is_refusal and "refusals" in allowing.allowed()
    facts = limit.text, limit.source, limit.advice, f"{file}:{line}", limit.falls_back
    finding = Finding(operator, *facts, outcome + ', which allow("refusals") accepts' * is_allowed, limit.deviates)
    if (collected := _collector()) is not None:
        if finding not in collected:
            collected.append(finding)
        return
    current_run.report_finding(finding)
    message = (
        f"{operator} {outcome} on a card: {limit.text}. Advice: {limit.advice}. "
        f"Source: {limit.source}. Found on the simulated {chip}."
    )
    if limit.is_refusal and not is_allowed:
        if limit.raises or settings.strict() or not current_run.lists_refusals:
            raise UnsupportedError(f"{message}\n{allowing.advice(['refusals'])}")
        current_run.has_hidden_a_refusal = True
    elif not is_allowed and (settings.strict() or (limit.falls_back and settings.read(_NO_FALL_BACK_VARIABLE) == "1")):
        raise UnsupportedError(message)
    shown = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, PortabilityWarning, file, line, user_code.module_of(frame), shown)


def _users_frame() -> FrameType | None:
    """Return the user's line behind the current operator, or None if the library itself is reading a tensor."""
    frames = list(user_code.stack())
    if torch._C._current_graph_task_id() != -1:  # autograd's own thread has no frame of the user's
        stacks = (list(user_code.stack(frame)) for frame in sys._current_frames().values())
        frames += next((s for s in stacks if any(f.f_code.co_name == "_engine_run_backward" for f in s)), [])
    for frame in frames:
        if user_code.module_of(frame).startswith(_READERS):
            return None
        if user_code.is_users_frame(frame):
            return frame
    return frames[-1]
