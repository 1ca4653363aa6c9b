"""Who last read and wrote each block of memory, and the error when two of them are in no order."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from npu_testkit._base import allowing, current_run, user_code
from npu_testkit._base.errors import RaceError, WeakCheckWarning
from npu_testkit._sim.ordering import footprints, timelines
from npu_testkit._sim.ordering.footprints import Footprint
from npu_testkit._sim.ordering.timelines import Timeline, clock
from npu_testkit._sim.triton import switches

Stamp = tuple[int, str, CodeType, int]
"""When some work was submitted, its name, and the user's code object and instruction that submitted it."""
Access = tuple[Timeline, bool, Footprint]
"""Where it ran, whether it wrote, and which part it touched."""

_MOST_PARTS = 256
_SMALL, _SMALLEST_LARGE_SEGMENT = 1 << 20, 20 << 20  # the caching allocator's two pools
_is_users: dict[str, bool] = {}


@dataclass
class _Loan:
    """A block that other streams than its allocator's have used. It outlives the block.

    Attributes:
        users: The latest use by each of them. `uses` counts them all.
        targets: For the uses that were copies to the host, where they went.
    """

    home: Timeline
    size: int
    users: dict[Timeline, Stamp] = field(default_factory=dict)
    uses: int = 0
    targets: list[weakref.ref[Any]] = field(default_factory=list)
    recorded: set[Timeline] = field(default_factory=set)

    def still_used_by(self) -> list[Timeline]:
        if self.uses == len(self.targets) and not any(target() is not None for target in self.targets):
            return []  # whatever those copies read, nobody is left to see it
        waiters = self.home, *self.recorded
        return [user for user, at in self.users.items() if not any(each.follows(user, at[0]) for each in waiters)]

    def could_hold(self, size: int) -> bool:
        return size <= _SMALL if self.size <= _SMALL else _SMALL < size <= max(self.size, _SMALLEST_LARGE_SEGMENT)


class Tracked:
    """Something that work reads and writes.

    Attributes:
        read: The last read of all of it on its card's default stream; `write` is the last such write.
        parts: Every other access that may not have ended.
        home: The stream on which it was allocated, if that is not the default one.
        tenants: The freed blocks that a card's allocator may have given to it.
    """

    card = 0
    read: Stamp | None = None
    write: Stamp | None = None
    parts: dict[Access, Stamp] | None = None
    home: Timeline | None = None
    loan: _Loan | None = None
    tenants: list[_Loan] | None = None

    def describe(self) -> str:
        raise NotImplementedError

    def block_size(self) -> int:
        """Return the bytes that it has from a card's caching allocator."""
        return 0


_loans: dict[weakref.ref[Tracked], _Loan] = {}
_returned: list[weakref.ref[Tracked]] = []


def stamp(name: str, depth: int = 1) -> Stamp:
    """Every operator calls this, so it leaves the line number to be worked out when it is needed."""
    try:
        frame = sys._getframe(depth)
    except ValueError:  # one of torch's own threads, which no Python code has started
        frame = sys._getframe()
    while True:
        code = frame.f_code
        if (is_users := _is_users.get(code.co_filename)) is None:
            is_users = _is_users[code.co_filename] = user_code.is_users_frame(frame)
        if is_users or (outer := frame.f_back) is None:
            return clock.now, name, code, frame.f_lasti
        frame = outer


def place(at: Stamp) -> str:
    _, _, code, instruction = at
    line = next((line for start, stop, line in code.co_lines() if start <= instruction < stop), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"


def note(tracked: Tracked, access: Access, at: Stamp) -> None:
    timeline, writes, part = access
    if part is None and timeline is timelines.defaults[tracked.card]:
        setattr(tracked, "write" if writes else "read", at)
        return
    if (parts := tracked.parts) is None:
        parts = tracked.parts = {}
    elif len(parts) >= _MOST_PARTS:
        open_ones = [each for each in list(parts.items()) if each[1][0] > each[0][0].done]
        parts = tracked.parts = dict(sorted(open_ones, key=lambda each: each[1][0])[-_MOST_PARTS // 2 :])
    parts[access] = at


def _conflicts(timeline: Timeline, earlier: Access, time: int, writes: bool) -> bool:
    other, wrote, _ = earlier
    if timeline.follows(other, time):
        return False
    if other.capture is not timeline.capture:  # captured work runs later; but its results do not exist yet
        return wrote and timeline.capture is None
    return writes or wrote


def check(tracked: Tracked, access: Access, at: Stamp) -> None:
    timeline, writes, part = access
    default = timelines.defaults[tracked.card]
    whole = [((default, True, None), tracked.write), ((default, False, None), tracked.read)]
    for earlier, then in (*whole, *list((tracked.parts or {}).items())):
        if then and _conflicts(timeline, earlier, then[0], writes) and footprints.overlap(earlier[2], part):
            _report(f"A race on {tracked.describe()}:", _line(earlier, then), _line(access, at), _cure(earlier, access))
            return


def touch(tracked: Tracked, access: Access, at: Stamp) -> None:
    """Check an access against the earlier ones, and note it."""
    timeline, writes, _ = access
    if timelines.crowded:
        check(tracked, access, at)
        if writes and tracked.tenants:
            _check_tenants(tracked, access, at)
        is_home = timeline is (tracked.home or timelines.defaults[tracked.card])
        # torch_npu itself keeps the tensors of a collective from being reused.
        if not (is_home or timeline.is_collective) and (loan := _loan_of(tracked, timeline)):
            loan.users[timeline] = at
            loan.uses += 1
    note(tracked, access, at)


def _loan_of(tracked: Tracked, user: Timeline) -> _Loan | None:
    home = tracked.home or timelines.defaults[tracked.card]
    if tracked.loan is None and tracked.block_size() and home.capture is user.capture:
        tracked.loan = _loans[weakref.ref(tracked, _returned.append)] = _Loan(home, tracked.block_size())
    return tracked.loan


def note_target(tracked: Tracked, timeline: Timeline, target: object) -> None:
    """Say that the access just noted was a copy into this storage of the host."""
    if (loan := tracked.loan) and timeline in loan.users and len(loan.targets) < _MOST_PARTS:
        loan.targets.append(weakref.ref(target))


def record_stream(tracked: Tracked, timeline: Timeline) -> None:
    if loan := _loan_of(tracked, timeline):
        loan.recorded.add(timeline)


def allocate(tracked: Tracked) -> None:
    """Note that it has a new block. If it had one before, that one is free."""
    if tracked.loan is not None:
        _returned.append(weakref.ref(tracked))
        _give_back()
    tracked.read = tracked.write = tracked.parts = tracked.loan = tracked.tenants = None
    home = tracked.home = timelines.chosen.timelines[tracked.card].clocked
    _give_back()
    if home.freed:
        home.freed = [loan for loan in home.freed if loan.still_used_by()][-_MOST_PARTS:]
        tracked.tenants = [loan for loan in home.freed if loan.could_hold(tracked.block_size())]


def allocate_unwritten(tracked: Tracked, freed_at: int) -> None:
    """Its block may be one that unfinished work of the same stream has just used. Another stream must wait for that."""
    home = tracked.home or timelines.defaults[tracked.card]
    if home.latest and min(freed_at, home.latest[0]) > home.done:
        time, _, code, instruction = home.latest
        note(tracked, (home, False, None), (time, "earlier work, whose freed block it may have,", code, instruction))


def _give_back() -> None:
    while _returned:
        if (loan := _loans.pop(_returned.pop(), None)) and loan.still_used_by():
            loan.home.freed.append(loan)


def _check_tenants(tracked: Tracked, access: Access, at: Stamp) -> None:
    tenants, tracked.tenants = tracked.tenants or [], None
    for loan in tenants:
        for user in loan.still_used_by():
            if not access[0].follows(user, (then := loan.users[user])[0]):
                loan.users = {}  # one report for each block
                return _report(
                    f"A race on a block of memory that was freed, and that a card may reuse for {tracked.describe()}:",
                    f"used by {then[1]} on {user.name}, at {place(then)}",
                    _line(access, at),
                    f"The block was allocated on {loan.home.name}, whose allocator knows nothing of the other stream. "
                    f"Call record_stream on the freed tensor with {user.name}, or keep it until a wait for that one.",
                )
    return None


def _line(access: Access, at: Stamp) -> str:
    timeline, writes, _ = access
    verb = "written" if writes else "used" if timeline is timelines.HOST else "read"
    return f"{verb} by {at[1]} on {timeline.name}, at {place(at)}"


def _cure(earlier: Access, later: Access) -> str:
    first, second = earlier[0], later[0]
    if first.capture is not second.capture:
        return "The second stream is no part of the capture. Call wait_stream on it with the capturing stream."
    if first.is_collective:
        return f"Call wait() on the work that the collective returned, while {second.name} is the current stream."
    if second is timelines.HOST:
        return f"The host has not waited. Call synchronize() on {first.name}, or on an event recorded behind the copy."
    waiter = "the current stream" if second.is_collective else second.name
    return f"Between the two, call wait_stream on {waiter} with {first.name}, or have it wait for an event of that one."


def _report(what: str, first: str, second: str, cure: str) -> None:
    report(f"{what}\n  {first}\n  {second}\n{cure}")


def report(text: str) -> None:
    try:
        allowing.raise_or_warn("races", text, RaceError, WeakCheckWarning)
    except RaceError as error:
        switches.noted(error)
        raise
    outcome, location = 'a race, which allow("races") accepts', place(stamp(""))
    current_run.report_finding(
        current_run.Finding("races", " ".join(text.split()), "", "", location, outcome=outcome, deviates=True)
    )
