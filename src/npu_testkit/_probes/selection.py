"""The table of probes, and reading a user's choice from it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from npu_testkit._base import probe_settings
from npu_testkit._base.probe_settings import CLASSES
from npu_testkit._probes import formats, layouts, memory, opcheck, repeat, sizes, values
from npu_testkit._probes.variant import Probe, Variant

PROBES: dict[str, Probe] = {
    "layouts": layouts.probe,
    "formats": formats.probe,
    "sizes": sizes.probe,
    "values": values.probe,
    "memory": memory.probe,
    "repeat": repeat.probe,
    "opcheck": opcheck.probe,
}


class _Unset(tuple[Any, ...]):
    __slots__ = ()


PROJECT_DEFAULT = _Unset()
"""The default of `probes`. It is empty, but unlike a `()` that a user wrote, it lets the project's setting apply."""


def variant_name(probe: str, variant: Variant) -> str:
    return f"{probe}: {variant.description}"


def _names_one_variant(entry: str) -> bool:
    probe, colon, rest = entry.partition(": ")
    return bool(colon) and rest not in CLASSES[probe]


def _covers(entries: Collection[str], probe: str, variant: Variant, *, crossed: bool) -> bool:
    names = {"all", probe, f"{probe}: {variant.kind}", variant_name(probe, variant)}
    if crossed and variant.crossed:
        names |= {variant.crossed, variant.crossed.partition(":")[0]}
    return not names.isdisjoint(entries)


@dataclass(frozen=True)
class Selection:
    """Entries are "all", a probe, a class such as "sizes: empty", or one variant as a failure names it."""

    wanted: tuple[str, ...] = ()
    unwanted: tuple[str, ...] = ()
    may_refuse: tuple[str, ...] = ()
    by_default: bool = False

    @property
    def single_variants(self) -> dict[str, str]:
        """The entries that name one variant, each with its option."""
        options = {"probes": self.wanted, "skip_probes": self.unwanted, "may_refuse": self.may_refuse}
        return {entry: option for option, entries in options.items() for entry in entries if _names_one_variant(entry)}

    @property
    def probes(self) -> list[str]:
        named = {entry.partition(":")[0] for entry in self.wanted}
        return [name for name in PROBES if named & {name, "all"} and not {name, "all"} & set(self.unwanted)]

    @property
    def companions(self) -> list[str]:
        """The probes that others may be crossed with. A variant that is asked for by name may need any."""
        return list(PROBES) if any(map(_names_one_variant, self.wanted)) else self.probes

    def wants(self, probe: str, variant: Variant) -> bool:
        if variant.on_request and variant_name(probe, variant) not in self.wanted:
            return False
        is_wanted = _covers(self.wanted, probe, variant, crossed=False)
        return is_wanted and not self.skips(probe, variant)

    def skips(self, probe: str, variant: Variant) -> bool:
        return _covers(self.unwanted, probe, variant, crossed=True)

    def names(self, probe: str) -> bool:
        """Tell whether the probe is asked for by more than "all". A single variant may be crossed with it."""
        return any(entry.partition(":")[0] == probe or _names_one_variant(entry) for entry in self.wanted)

    def accepts_refusal(self, probe: str, variant: Variant) -> bool:
        return _covers(self.may_refuse, probe, variant, crossed=True)


def _entries(choice: object, option: str) -> tuple[str, ...]:
    if isinstance(choice, str):
        choice = [choice]
    if not isinstance(choice, Iterable):
        raise TypeError(f'{option} must be "all" or a list of names, not {type(choice).__name__} {choice!r}')
    entries = []
    for entry in choice:
        if not isinstance(entry, str):
            raise TypeError(f"{option} must hold names, not {type(entry).__name__} {entry!r}")
        probe, colon, rest = (part.strip() for part in entry.partition(":"))
        probe = probe.lower()
        if probe not in PROBES and (colon or probe != "all"):
            raise ValueError(f"{option} names an unknown probe {entry!r}; valid names are all, {', '.join(PROBES)}")
        entries.append(f"{probe}: {rest.lower() if rest.lower() in CLASSES[probe] else rest}" if colon else probe)
    return tuple(entries)


def select(probes: object, skip_probes: object, may_refuse: object) -> Selection:
    """A call's `probes` replace the project's. What it skips or may refuse adds to the project's lists."""
    by_default = probes is PROJECT_DEFAULT
    wanted = probe_settings.names_in(probe_settings.PROBES_VARIABLE) if by_default else _entries(probes, "probes")
    # What a call asks for by name runs, even if the project leaves it out.
    named = {name for entry in wanted if entry != "all" and not by_default for name in (entry, entry.partition(":")[0])}
    skipped = [entry for entry in probe_settings.names_in(probe_settings.SKIP_PROBES_VARIABLE) if entry not in named]
    return Selection(
        wanted,
        (*skipped, *_entries(skip_probes, "skip_probes")),
        (*probe_settings.names_in(probe_settings.MAY_REFUSE_VARIABLE), *_entries(may_refuse, "may_refuse")),
        by_default,
    )
