"""The same call again: finds nondeterminism, and results that depend on how a Triton launch is scheduled."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from npu_testkit._execution.setting import Setting
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._sim.triton import switches

RUNS = 5


def probe(subject: Subject) -> Iterator[Variant]:
    case = subject.case
    # A kernel that draws random numbers when its reference does not is nondeterministic, so the streams move on.
    setting = Setting(restarts_random=subject.reference.draws)
    for _ in range(RUNS - 1):
        yield Variant("runs", "repeated runs", case, setting, bitwise=True)
    # These are held to the reference and not to the first run's bits: atomics and block sizes change the rounding.
    if subject.launches.programs > 1:
        reason = "two programs may write one cell, or one may read what another writes"
        setting = Setting(context=switches.reversed_programs)
        yield Variant("order", f"Triton programs run in reverse order ({reason})", case, setting)
    for index in range(1, subject.launches.configurations):
        setting = Setting(context=functools.partial(switches.configuration, index))
        yield Variant("autotune", f"Triton autotune configuration {index} (counted from 0)", case, setting)
