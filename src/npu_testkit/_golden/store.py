"""A directory of goldens, and what each mode does about an entry."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from npu_testkit._base import current_run, settings
from npu_testkit._execution.recorded import GoldenError
from npu_testkit._golden.key import Key
from npu_testkit._storage import files
from npu_testkit._storage.files import Archive

MODE_VARIABLE = "NPU_TESTKIT_GOLDEN"
MODES = ("auto", "record", "replay")
_KIND = "golden"
_ADVICE = f"Record it with {MODE_VARIABLE}=record on a machine that can run the reference."


def mode_from_environment() -> str:
    return settings.parse_choice(os.environ.get(MODE_VARIABLE, "").strip() or "auto", MODES, MODE_VARIABLE)


@dataclass(frozen=True)
class Store:
    directory: Path
    mode: str

    def fetch(self, key: Key, run: Callable[[], Archive], call: str) -> Archive:
        """Return the entry under `key`, from disk or from `run` as the mode says. `call` describes it to people."""
        path = self.directory / key.filename
        if self.mode != "record" and path.exists():
            entry = self._load(path, key)
            if "raised" not in entry.document:
                return entry
            if self.mode == "replay":
                raise _recorded_error(path, *entry.document["raised"])
        stale = self._staleness(key) if self.mode != "record" and not path.exists() else None
        if self.mode == "replay":
            problem = f"is stale: {stale}" if stale else f"is missing: there is no {path}. {self._neighbours(key)}"
            raise GoldenError(f"The golden for {call} {problem}\n{_ADVICE}")
        try:
            entry = run()
        except GoldenError:
            raise
        except Exception as error:
            # A parity check tries inputs that the reference may refuse, and must hear the same when replaying.
            if self.mode == "record" and not path.exists():
                self._save(path, key, call, Archive({"raised": [type(error).__name__, str(error)]}, []))
            raise
        self._save(path, key, call, entry)
        if stale and key.name != "<lambda>":
            warnings.warn(f"Recorded {call} again, since its golden was stale: {stale}", stacklevel=4)
        return self._load(path, key)  # so that recording returns exactly what replaying will

    def _save(self, path: Path, key: Key, call: str, entry: Archive) -> None:
        document = entry.document | {"call": call, "arguments": key.arguments, "source": key.source}
        try:
            files.save(path, _KIND, Archive(document, entry.tensors), _describe_devices(entry))
        except OSError as error:
            raise GoldenError(f"Cannot write the golden {path}: {error}") from error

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

    def _staleness(self, key: Key) -> str | None:
        """Say what has changed, if these arguments were recorded for another version of the reference."""
        earlier = max(self.directory.glob(f"{key.stem}-*.safetensors"), key=os.path.getmtime, default=None)
        if earlier is None:
            return None
        changed = ["the reference"]
        with contextlib.suppress(ValueError, OSError):
            before = files.load(earlier, _KIND).document["source"]
            changed = sorted(name for name in {*before, *key.source} if before.get(name) != key.source.get(name))
        return f"{', '.join(changed)} changed since {earlier} was recorded."

    def _neighbours(self, key: Key) -> str:
        count = len(list(self.directory.glob(f"{key.stem.rpartition('-')[0]}-*.safetensors")))
        if not count:
            return "Nothing has been recorded there for this function."
        return (
            f"{count} other call(s) of it are recorded. Arguments, and the variables that it closes over, must match "
            "bit for bit: check that they are seeded."
        )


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
