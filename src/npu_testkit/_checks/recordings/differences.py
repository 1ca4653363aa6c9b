"""How a run's start differs from a recording's. That is the usual cause of a divergence, so it is said first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from npu_testkit._checks.recordings.fingerprint import Fingerprint, sample_of
from npu_testkit._compare.message import some
from npu_testkit._verdict.distance import relative_error

Found = Iterator[tuple[str, str]]
"""What differs, as a heading that several things may share, and one of those things."""


def differences(own: Fingerprint, recorded: Fingerprint, names: Mapping[str, str]) -> tuple[str, ...]:
    """Return a line for each kind of difference. `names` gives the recording's name for each of the model's."""
    groups: dict[str, list[str]] = defaultdict(list)
    for heading, thing in (
        *_weights(own, recorded, names),
        *_inputs(own["inputs"], recorded["inputs"]),
        *_structure(own["modules"], recorded["modules"], names),
        *_changes("Switches", own["switches"], recorded["switches"]),
        *_changes("Versions", _releases(own["versions"]), _releases(recorded["versions"])),
    ):
        groups[heading].append(thing)
    return tuple(f"{heading}: {some(things)}" for heading, things in groups.items())


def _weights(own: Fingerprint, recorded: Fingerprint, names: Mapping[str, str]) -> Found:
    yield from _one_sided("Weights", own["weights"], recorded["weights"], names)
    for name, tensor in own["weights"].items():
        if names[name] in recorded["weights"]:
            yield from _tensor("Weights", name, tensor, recorded["weights"][names[name]])
    firsts: tuple[dict[str, str], dict[str, str]] = ({}, {})
    trained = set(own["trained"]), set(recorded["trained"])
    for name in (name for name in own["tied"] if names[name] in recorded["tied"]):
        here, there = firsts[0].setdefault(own["tied"][name], name), recorded["tied"][names[name]]
        if here != firsts[1].setdefault(there, name):
            yield "Weights that are tied on one side only", name
        if (name in trained[0]) != (names[name] in trained[1]):
            yield "Weights that are frozen on one side only", name


def _inputs(own: Mapping[str, Any], recorded: Mapping[str, Any]) -> Found:
    yield from _one_sided("Inputs", own, recorded, {path: path for path in own})
    for path in (path for path in own if path in recorded and own[path] != recorded[path]):
        if isinstance(own[path], dict) and isinstance(recorded[path], dict):
            yield from _tensor("Inputs", path, own[path], recorded[path])
        else:
            here, there = ("a tensor" if isinstance(side[path], dict) else side[path] for side in (own, recorded))
            yield "Inputs with other values", f"{path} ({_contrast(here, there)})"


def _structure(own: Mapping[str, Any], recorded: Mapping[str, Any], names: Mapping[str, str]) -> Found:
    yield from _one_sided("Modules", own, recorded, names)
    for name, (kind, settings) in own.items():
        if names[name] in recorded:
            other_kind, others = recorded[names[name]]
            if kind != other_kind:
                yield f"Modules whose class is {_contrast(kind, other_kind)}", name or "(model)"
            for key in (key for key in settings if others.get(key, settings[key]) != settings[key]):
                yield f"Modules whose {key} is {_contrast(settings[key], others[key])}", name or "(model)"


def _one_sided(what: str, own: Iterable[str], recorded: Mapping[str, Any], names: Mapping[str, str]) -> Found:
    paired = {names[name] for name in own}
    yield from ((f"{what} that the recording lacks", name) for name in own if names[name] not in recorded)
    yield from ((f"{what} that only the recording has", name) for name in recorded if name not in paired)


def _tensor(what: str, name: str, own: Mapping[str, Any], recorded: Mapping[str, Any]) -> Found:
    if own["shape"] != recorded["shape"]:
        yield f"{what} of another shape", f"{name} ({_contrast(own['shape'], recorded['shape'])})"
        return
    here, there = sample_of(own), sample_of(recorded)
    is_same = own["crc32"] == recorded["crc32"]
    if here.dtype != there.dtype:  # the checksums cannot agree, so the samples decide
        yield f"{what} whose dtype is {_contrast(own['dtype'], recorded['dtype'])}", name
        is_same = torch.equal(here.to(there.dtype), there) or torch.equal(here, there.to(here.dtype))
    if not is_same:
        error = relative_error(here, there) if here.is_floating_point() and there.is_floating_point() else 0
        yield f"{what} with other values", f"{name} (by about {error:.0e})" if error else name


def _changes(heading: str, own: Mapping[str, str], recorded: Mapping[str, str]) -> Found:
    for name in (name for name in own if recorded.get(name, own[name]) != own[name]):
        yield heading, f"{name} ({_contrast(own[name], recorded[name])})"


def _releases(versions: Mapping[str, str]) -> dict[str, str]:
    """Leave out a build's label, such as "+cu128", and what computes nothing."""
    return {name: text.partition("+")[0] for name, text in versions.items() if name not in ("npu-testkit", "Python")}


def _contrast(here: object, there: object) -> str:
    return f"{here} here, {there} in the recording"
