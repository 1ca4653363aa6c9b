"""A directory of goldens, and what each mode does about an entry."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from npu_testkit._base import allowing, current_run, settings
from npu_testkit._base.user_code import is_interruption
from npu_testkit._compare.api import assert_passes
from npu_testkit._compare.message import some
from npu_testkit._compare.result import Comparison
from npu_testkit._execution.recorded import GoldenError
from npu_testkit._golden.dependencies import Dependencies, disagreements
from npu_testkit._golden.fingerprint import digest
from npu_testkit._golden.key import Key
from npu_testkit._storage import files
from npu_testkit._storage.files import Archive
from npu_testkit._verdict.weak_checks import weak_leaf

MODE_VARIABLE = "NPU_TESTKIT_GOLDEN"
MODES = ("auto", "record", "replay")
_KIND = "golden"
_SUFFIX = ".safetensors"
_ADVICE = f"Record it with {MODE_VARIABLE}=record on a machine that can run the reference."
_ALLOW = allowing.advice(["unchecked"])


def mode_from_environment() -> str:
    return settings.parse_choice(os.environ.get(MODE_VARIABLE, "").strip() or "auto", MODES, MODE_VARIABLE)


@dataclass(frozen=True)
class _Found:
    path: Path
    entry: Archive
    changed: list[str]
    unchecked: dict[str, str]

    @property
    def is_current(self) -> bool:
        return not self.changed and _is_accepted(self.unchecked)


@dataclass(frozen=True)
class Store:
    directory: Path
    mode: str

    def fetch(self, key: Key, dependencies: Dependencies, run: Callable[[], Archive], call: str) -> Archive:
        """Return the entry under `key`, from disk or from `run` as the mode says. `call` describes it to people."""
        found = None if self.mode == "record" else self._find(key, dependencies)
        is_current = found is not None and found.is_current
        if found and is_current and (self.mode == "replay" or "raised" not in found.entry.document):
            _warn_of(found.unchecked, call)
            if "raised" in found.entry.document:
                raise _recorded_error(found.path, *found.entry.document["raised"])
            return found.entry
        stale = None if self.mode == "record" or is_current else self._staleness(key, found)
        if self.mode == "replay":
            missing = f"is missing: there is no {self.directory / key.prefix}*{_SUFFIX}. {self._neighbours(key)}"
            problem = f"is stale: {stale}" if stale else missing
            raise GoldenError(
                f"The golden for {call} {problem}\n{_ADVICE}" + f"\n{_ALLOW}" * bool(found and not found.changed)
            )
        try:
            entry = run()
        except GoldenError:
            raise
        except Exception as error:
            # A parity check tries inputs that the reference may refuse, and must hear the same when replaying.
            if self.mode == "record" and not (is_interruption(error) or self._replaced(key, dependencies)):
                self._save(key, dependencies, call, Archive({"raised": [type(error).__name__, str(error)]}, []))
            raise
        saved = self._load(self._save(key, dependencies, call, entry), key)  # to return just what replaying will
        if stale and key.name != "<lambda>":
            warnings.warn(f"Recorded {call} again, since its golden was stale: {stale}", stacklevel=4)
        _warn_of(dependencies.compare(saved.document["depends"])[1], call)
        return saved

    def _find(self, key: Key, dependencies: Dependencies) -> _Found | None:
        """Return the current entry under this key, or else the nearest stale one."""
        entries, errors = {}, []
        for path in sorted(self.directory.glob(f"{key.prefix}*{_SUFFIX}")):
            try:
                entries[path] = self._load(path, key)
            except GoldenError as error:  # noqa: PERF203
                errors.append(error)
        found = [
            _Found(path, entry, *dependencies.compare(entry.document["depends"]))
            for path, entry in entries.items()
            if "depends" in entry.document
        ]
        current = [one for one in found if not one.changed]
        if len(current) > 1 and (open_facts := disagreements([one.entry.document["depends"] for one in current])):
            return replace(current[0], changed=[f"{name} (not loaded here, so it may have)" for name in open_facts])
        if errors and not current:
            raise errors[0]
        if entries and not found:  # from a release that stored only the key
            return _Found(*entries.popitem(), [], dependencies.beyond_key())
        return min(found, key=lambda one: (len(one.changed), len(one.unchecked)), default=None)

    def _replaced(self, key: Key, dependencies: Dependencies) -> Path | None:
        """Return the file that would be replayed now, which a new recording must replace."""
        with contextlib.suppress(GoldenError):
            if (found := self._find(key, dependencies)) and not found.changed:
                return found.path
        return None

    def _save(self, key: Key, dependencies: Dependencies, call: str, entry: Archive) -> Path:
        if not _is_accepted((depends := dependencies.record())["unknown"]):
            raise GoldenError(f"{call} was not recorded. {_unchecked(depends['unknown'])}\n{_ALLOW}")
        # Calls that differ only in what they depend on, such as a settings object, each keep their own file.
        variant = f"-{digest(depends)[:8]}" if any(depends.values()) else ""
        path = self._replaced(key, dependencies) or self.directory / f"{key.prefix}{variant}{_SUFFIX}"
        document = entry.document | {"call": call, "arguments": key.arguments, "source": key.source, "depends": depends}
        try:
            files.save(path, _KIND, Archive(document, entry.tensors), _describe_devices(entry), named_by_us=True)
        except OSError as error:
            raise GoldenError(f"Cannot write the golden {path}: {error}") from error
        return path

    def _load(self, path: Path, key: Key) -> Archive:
        try:
            entry = files.load(path, _KIND)
        except ValueError as error:
            raise GoldenError(f"{error}\n{_ADVICE}") from error
        except OSError as error:
            raise GoldenError(f"Cannot read {path}: {error}") from error
        if (entry.document.get("arguments"), entry.document.get("source")) != (key.arguments, key.source):
            raise GoldenError(f"{path} holds the golden of another call, {entry.document.get('call')}.\n{_ADVICE}")
        return entry

    def _staleness(self, key: Key, found: _Found | None) -> str | None:
        """Say what has changed, if these arguments were recorded for another version of the reference."""
        if found and not found.changed:
            return f"{found.path} cannot be shown to be fresh. {_unchecked(found.unchecked)}"
        if found:
            return f"{some(found.changed)} changed since {found.path} was recorded."
        earlier = max(self.directory.glob(f"{key.stem}-*{_SUFFIX}"), key=os.path.getmtime, default=None)
        if earlier is None:
            return None
        changed = ["the reference"]
        with contextlib.suppress(ValueError, OSError):
            before = files.load(earlier, _KIND).document["source"]
            changed = sorted(name for name in {*before, *key.source} if before.get(name) != key.source.get(name))
        return f"{some(changed)} changed since {earlier} was recorded."

    def _neighbours(self, key: Key) -> str:
        count = len(list(self.directory.glob(f"{key.stem.rpartition('-')[0]}-*{_SUFFIX}")))
        if not count:
            return "Nothing has been recorded there for this function."
        return (
            f"{count} other call(s) of it are recorded. Arguments, and the variables that it closes over, must match "
            "bit for bit: check that they are seeded."
        )


def _is_accepted(unchecked: dict[str, str]) -> bool:
    return not unchecked or "unchecked" in allowing.allowed()


def _unchecked(unchecked: dict[str, str]) -> str:
    return (
        f"It would be replayed even after a change to {some([f'{name} ({why})' for name, why in unchecked.items()])}. "
        "Pass what matters as an argument, and name what does not affect the result in ignore=."
    )


def _warn_of(unchecked: dict[str, str], call: str) -> None:
    if unchecked:
        assert_passes(Comparison((weak_leaf("", "left_out", _unchecked(unchecked)),), f"the golden for {call}"))


def _recorded_error(path: Path, name: str, message: str) -> Exception:
    known = (TypeError, ValueError, IndexError, NotImplementedError, ZeroDivisionError, OverflowError)
    kind = next((kind for kind in known if kind.__name__ == name), RuntimeError)
    return kind(f"{message} ({name}, raised by the reference when {path.name} was recorded)")


def _describe_devices(entry: Archive) -> str:
    devices = {tensor.device for tensor in entry.tensors} or {torch.device("cpu")}
    if torch.cuda.is_initialized():  # a reference usually brings its results back to the CPU itself
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return ", ".join(sorted(map(_describe_device, devices)))


def _describe_device(device: torch.device) -> str:
    if current_run.device_info and torch.device(current_run.device_info.device).type == device.type != "cpu":
        return current_run.device_info.describe()
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
