"""The same call again, compared bit for bit: finds nondeterminism."""

from __future__ import annotations

from collections.abc import Iterator

from npu_testkit._execution.setting import Setting
from npu_testkit._parity.probes.variant import Subject, Variant

_RUNS = 5


def probe(subject: Subject) -> Iterator[Variant]:
    # A kernel that draws random numbers when its reference does not is nondeterministic, so the streams move on.
    setting = Setting(restarts_random=subject.reference.draws)
    for _ in range(_RUNS - 1):
        yield Variant("repeated runs", subject.case, setting, bitwise=True)
