"""A folder of safetensors files, and an index that names them and holds a JSON document about their tensors.

Each writing gives its files new names and replaces the index last, in one step. So the folder holds the earlier
contents whole until it holds the new ones whole.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from npu_testkit._base.files import require_ours, write_atomically
from npu_testkit._storage import shards
from npu_testkit._storage.files import check_format, naming
from npu_testkit._storage.shards import ShardWriter, StoredTensor

INDEX = "npu-testkit.json"

_SHARD = re.compile(r"[0-9a-f]{12}-\d{5}\.safetensors")
_HEADER_BYTES = (2**14, 2**17, 2**20)  # for one file after another, so that a small folder stays small


class FolderWriter:
    """`add` writes a dense CPU tensor at once. One that equals an earlier one is stored once."""

    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        self._path, self._files, self._prefix = path, files, uuid.uuid4().hex[:12]
        self._shards: list[ShardWriter] = []
        self._numbers: dict[StoredTensor, int] = {}
        self.add = shards.Distinct(self._write).add

    def _write(self, tensor: torch.Tensor) -> StoredTensor:
        if not self._shards or self._shards[-1].is_full:
            count = len(self._shards)
            file = self._files.enter_context((self._path / f"{self._prefix}-{count:05}.safetensors").open("xb+"))
            self._shards.append(ShardWriter(file, _HEADER_BYTES[min(count, len(_HEADER_BYTES) - 1)]))
        stored = self._shards[-1].add(str(len(self._numbers)), tensor)
        self._numbers[stored] = len(self._numbers)
        return stored

    def number_of(self, tensor: StoredTensor) -> int:
        """Return the tensor's position in `Folder.tensors`, which is also its name in its file."""
        return self._numbers[tensor]

    def commit(self, kind: str, version: int, document: dict[str, Any]) -> None:
        """Make this the folder's contents."""
        positions = {shard.file: position for position, shard in enumerate(self._shards)}
        contents = {
            "files": [{"name": Path(shard.file.name).name, **shard.finish()} for shard in self._shards],
            "tensors": [[positions[tensor.file], *tensor.entry()] for tensor in self._numbers],
            "document": document,
        }
        header = {"format": f"npu-testkit {kind}", "format_version": version, "sha256": _checksum(contents)}
        write_atomically(self._path / INDEX, json.dumps(header | contents, separators=(",", ":")).encode(), b"")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[FolderWriter]:
    """Yield a writer. Afterwards the folder holds what was last committed, and any files that are not ours.

    Raises:
        OSError: `path` is a file, or another process is writing there.
    """
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"Cannot write to {path}: it is a file, and a folder is needed")
    if not (path.is_dir() and _shard_names(path)):  # beside our files, it is a damaged index of ours
        require_ours(path / INDEX, rb'\{"format":"npu-testkit ')
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        _remove_unlisted(path)
        try:
            with contextlib.ExitStack() as files:
                yield FolderWriter(path, files)
        finally:
            _remove_unlisted(path)


@dataclass(frozen=True)
class Folder:
    """What was committed. `unfinished` tells whether a later writing has begun and not ended."""

    document: dict[str, Any]
    tensors: list[StoredTensor]
    unfinished: bool


@contextlib.contextmanager
def reading(path: Path, kind: str, version: int) -> Iterator[Folder]:
    """Check every byte, and yield the contents. The tensors can be loaded until the block ends.

    Raises:
        FileNotFoundError: Nothing is at `path`.
        ValueError: It is half-written, truncated, damaged, foreign or from a later version. The message names the file.
    """
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no {kind} at that path")
    if not (path / INDEX).is_file():
        cause = f"it is not an npu-testkit {kind}, which is a folder that holds {INDEX}"
        if path.is_dir() and _shard_names(path):
            cause = f"it is half-written: {INDEX} is missing, so the writing or the copying did not finish"
        elif path.is_dir() and not any(path.iterdir()):
            cause = f"the folder is empty, so no {kind} was written there, or its writing did not finish"
        raise ValueError(f"Cannot read {path}: {cause}")
    with contextlib.ExitStack() as stack:
        with naming(path / INDEX):
            index = json.loads((path / INDEX).read_bytes())
            check_format(index, kind, version)
            if index["sha256"] != _checksum({part: index[part] for part in ("files", "tensors", "document")}):
                raise ValueError("its contents do not match its checksum")
            listed = {entry.pop("name"): entry for entry in index["files"]}
            if not all(map(_SHARD.fullmatch, listed)):
                raise ValueError("it names a file that npu-testkit does not write")
        files = []
        for name, entry in listed.items():
            with naming(path / name):
                if not (path / name).is_file():
                    raise ValueError("it is missing; copy the whole folder")
                files.append(stack.enter_context((path / name).open("rb")))
                shards.check(files[-1], **entry)
        with naming(path / INDEX):
            tensors = [StoredTensor.from_entry(files[position], *entry) for position, *entry in index["tensors"]]
        yield Folder(index["document"], tensors, bool(_shard_names(path) - listed.keys()))


def _checksum(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def _shard_names(path: Path) -> set[str]:
    return {file.name for file in path.iterdir() if _SHARD.fullmatch(file.name)}


def _remove_unlisted(path: Path) -> None:
    try:
        listed = {entry["name"] for entry in json.loads((path / INDEX).read_bytes())["files"]}
    except FileNotFoundError:
        listed = set()
    except (ValueError, LookupError, TypeError):  # what an unreadable index names is not known, so all of it stays
        return
    for name in _shard_names(path) - listed:
        with contextlib.suppress(OSError):  # on Windows, a reader may hold it
            (path / name).unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"Cannot write to {path}: another process is writing there; give each its own path") from None
        except OSError:  # some network file systems have no locks
            pass
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough if the model has forked workers meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
