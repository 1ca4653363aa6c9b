"""The table of probes, and reading a user's choice from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from npu_testkit._parity.probes import formats, layouts, memory, repeat, sizes, values
from npu_testkit._parity.probes.variant import Probe, Subject, Variant

PROBES: dict[str, Probe] = {
    "layouts": layouts.probe,
    "formats": formats.probe,
    "sizes": sizes.probe,
    "values": values.probe,
    "memory": memory.probe,
    "repeat": repeat.probe,
}


def variant_name(probe: str, variant: Variant) -> str:
    return f"{probe}: {variant.description}"


@dataclass(frozen=True)
class Selection:
    """Entries are "all", a probe's name, or one variant as a failure names it."""

    wanted: tuple[str, ...] = ()
    unwanted: tuple[str, ...] = ()

    @property
    def single_variants(self) -> list[str]:
        return [entry for entry in self.wanted if ":" in entry]

    @property
    def probes(self) -> list[str]:
        named = {entry.partition(":")[0] for entry in self.wanted}
        return [name for name in PROBES if named & {name, "all"} and not {name, "all"} & set(self.unwanted)]

    @property
    def companions(self) -> list[str]:
        """The probes that others may be crossed with. A variant that is asked for by name may need any."""
        return list(PROBES) if self.single_variants else self.probes

    def variants(self, probe: str, subject: Subject) -> Iterator[Variant]:
        for variant in PROBES[probe](subject):
            name = variant_name(probe, variant)
            if {"all", probe, name} & set(self.wanted) and name not in self.unwanted:
                yield variant


def _entries(choice: object, option: str) -> tuple[str, ...]:
    if isinstance(choice, str):
        choice = [choice]
    if not isinstance(choice, Iterable):
        raise TypeError(f'{option} must be "all" or a list of names, not {type(choice).__name__} {choice!r}')
    entries = []
    for entry in choice:
        if not isinstance(entry, str):
            raise TypeError(f"{option} must hold names, not {type(entry).__name__} {entry!r}")
        probe, colon, description = entry.partition(":")
        probe = probe.strip().lower()
        if probe not in PROBES and (colon or probe != "all"):
            raise ValueError(f"{option} names an unknown probe {entry!r}; valid names are all, {', '.join(PROBES)}")
        entries.append(f"{probe}: {description.strip()}" if colon else probe)
    return tuple(entries)


def select(probes: object, skip_probes: object) -> Selection:
    return Selection(_entries(probes, "probes"), _entries(skip_probes, "skip_probes"))
