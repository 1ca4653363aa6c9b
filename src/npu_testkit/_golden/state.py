"""Digests, by name, of everything that can be reached from some values."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from npu_testkit._golden.fingerprint import Fingerprinter, Met, digest, plain_digest
from npu_testkit._golden.overlooked import Overlooked, UndescribableError

_LIBRARY_DEPTH = 4  # library objects inside each other; beyond it lies the library's machinery, not a setting


class State(Fingerprinter):
    """Continues where the key stopped.

    Args:
        key: What digested the call.
        left_out: Names that do not count, beside those that `key` ignores.
    """

    def __init__(self, key: Fingerprinter, left_out: Collection[str] = (), *, structure_only: bool = False) -> None:
        super().__init__(key.package, {*key.ignore, *left_out}, structure_only=structure_only)
        self.digests: dict[str, str] = {}
        self.unknown: dict[str, str] = {}  # what cannot be described, and why
        self._surfaces: dict[str, set[object]] = collections.defaultdict(set)  # a value, without its parts
        self._overlooked = Overlooked(key)

    def add_overlooked(self, met: Iterable[Met]) -> State:
        """Add what the key's digests of these values left out."""
        return self._add(self._overlooked.global_hooks(), met)

    def add_whole(self, met: Met) -> State:
        return self._add([met], ())

    def changed_from(self, before: State) -> set[str]:
        """Name the innermost things that differ: a counter, not the object that holds it."""
        names = {key for key in {*self._surfaces, *before._surfaces} if self._surfaces[key] != before._surfaces[key]}
        return {name for name in names if name.rpartition(".")[0] not in names}

    def value(self, value: Any, path: str, *, captured: bool = False, attributes: Sequence[str] = ()) -> str:
        if (name := _name(path)) in self.ignore:
            self.ignored.append(value)
            return ""
        found = super().value(value, path, captured=True, attributes=attributes)
        if isinstance(value, torch.Tensor | np.ndarray | set) or plain_digest(value, True) is not None:
            self._surfaces[name].add(found)
        elif isinstance(value, list | Mapping):
            self._surfaces[name].add(len(value))
        else:
            has_all_read = isinstance(value, nn.Module | SimpleNamespace) or self.is_users(type(value))
            self._surfaces[name].add(len(getattr(value, "__dict__", ())) if has_all_read else None)
        return found

    def _add(self, whole: Iterable[Met], digested: Iterable[Met]) -> State:
        pending = collections.deque((met, 0) for met in digested)
        pending += [(met, 0) for part in whole for met in self._digest(part)]
        done = set()
        while pending:
            met, depth = pending.popleft()
            identity = (id(met.value), tuple(met.attributes), met.read, id(met.owner))
            if identity in done:
                continue
            done.add(identity)
            depth += met.read == "class only" and not self.is_users(type(met.value))
            try:
                for part in self._overlooked.parts(met):
                    if depth > _LIBRARY_DEPTH:
                        raise UndescribableError("too deep inside a library's objects")
                    pending += [(inner, depth) for inner in self._digest(part)]
            except Exception as error:  # reading a foreign object can fail in any way
                self.unknown[_name(met.path)] = str(error)
        return self

    def _digest(self, part: Met) -> list[Met]:
        """Digest a part, and return the values that were met in it."""
        name, start = _name(part.path), len(self.met)
        try:
            if found := self.value(part.value, part.path, attributes=part.attributes):
                self.digests[name] = digest(self.digests.get(name), found)[:20]
        except (TypeError, ValueError) as error:
            self.unknown[name] = str(error).removeprefix("golden: ")
        return self.met[start:]


def _name(path: str) -> str:
    """Spell a path with dots, and without the addresses and module names that the keys of a dict may show."""
    path = re.sub(r"<[^>]*>|\['_modules'\]|^argument ", "", path)
    return ".".join(re.findall(r"\w+", path))
