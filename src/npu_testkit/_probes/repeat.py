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
    if not (case.is_test or case.is_recorded):
        description = "a second call on other values, before the first one's results are used"
        yield Variant("calls", description, subject.cheap_case, Setting(calls_again=True))
        if subject.reference.upstream:
            description = "a second backward pass (retain_graph=True), which needs the saved tensors as they were"
            yield Variant("backward", description, subject.cheap_case, Setting(retains_graph=True))
    # These are held to the reference and not to the first run's bits: atomics and block sizes change the rounding.
    if subject.launches.programs > 1:
        reason = "the result may depend on what an atomic operation returns"
        yield Variant("order", f"Triton programs run in reverse order ({reason})", case, _switched(reverse=True))
    yield from tuning(subject)


def _switched(**values: object) -> Setting:
    return Setting(context=functools.partial(switches.switched, **values))


def tuning(subject: Subject) -> Iterator[Variant]:
    """The plain run is a later call with the first configuration. A card makes these too, so every check does."""
    case, count = subject.case, subject.launches.configurations
    for index in range(1, count):
        description = f"Triton autotune configuration {index} (counted from 0)"
        yield Variant("autotune", description, case, _switched(configuration=index))
    if count:
        cure = "a kernel that adds to an argument needs reset_to_zero, and one that changes it needs restore_value"
        description = f"the first call, in which Triton's tuner runs the kernel several times ({cure})"
        yield Variant("autotune", description, case, _switched(configuration="tune"))
