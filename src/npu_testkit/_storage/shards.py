"""Safetensors files that are written and read one tensor at a time, so that neither needs the whole in memory.

The safetensors library writes a file in one call and maps it to read. So the format is written here: room is kept for
the header, which may end in spaces, and it is filled in last.
"""

from __future__ import annotations

import json
import os
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch

from npu_testkit._storage.files import CODES, raw_bytes
from npu_testkit._storage.trees import dtype_name, parse_dtype

_LENGTH_BYTES = 8
_ROOM_FOR_AN_ENTRY = 1024  # with 64 dimensions, and the padding before it
_LARGEST_FILE = 2**31
_BLOCK = 2**20
_SAMPLES = 64


class StorageError(OSError):
    """A file of ours failed while a model ran, which says nothing about the model."""


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in an open file. `order` lists its dimensions from the largest stride to the smallest."""

    file: IO[bytes]
    offset: int
    dtype: torch.dtype
    shape: torch.Size
    order: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def load(self) -> torch.Tensor:
        """Return the values in new memory, laid out as they were."""
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        memory = np.empty(self.nbytes, np.uint8)
        self.file.seek(self.offset)
        if self.file.readinto(memory) != self.nbytes:  # type: ignore[attr-defined]
            raise StorageError(f"{self.file.name} was cut short while it was in use")
        values = torch.from_numpy(memory).view(self.dtype).view(self.shape)
        if list(self.order) == sorted(self.order):
            return values
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device="cpu").copy_(values)

    def entry(self) -> list[Any]:
        return [self.offset, dtype_name(self.dtype), list(self.shape), list(self.order)]

    @classmethod
    def from_entry(cls, file: IO[bytes], offset: int, dtype: str, shape: list[int], order: list[int]) -> StoredTensor:
        return cls(file, offset, parse_dtype(dtype), torch.Size(shape), tuple(order))


def dimension_order(tensor: torch.Tensor) -> tuple[int, ...]:
    dimensions = range(tensor.dim())
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tuple(dimensions)
    return tuple(sorted(dimensions, key=lambda dimension: -tensor.stride()[dimension]))


class ShardWriter:
    """Appends tensors to an empty file that is open for writing and reading."""

    def __init__(self, file: IO[bytes], header_bytes: int) -> None:
        self.file = file
        self._start = _LENGTH_BYTES + header_bytes
        self._entries: list[str] = []
        self._room, self._size, self._checksum = header_bytes, 0, 0

    @property
    def is_full(self) -> bool:
        return self._room < 2 * _ROOM_FOR_AN_ENTRY or self._size >= _LARGEST_FILE

    def add(self, name: str, tensor: torch.Tensor) -> StoredTensor:
        """Write a dense CPU tensor. A dtype that some safetensors release lacks is written as bytes."""
        if gap := -self._size % tensor.itemsize:  # readers that map the file need aligned values, and allow no holes
            self._append(f"padding before {name}", "U8", [gap], np.zeros(gap, np.uint8))
        stored = StoredTensor(self.file, self._start + self._size, tensor.dtype, tensor.shape, dimension_order(tensor))
        shape = list(tensor.shape) if tensor.dtype in CODES else [stored.nbytes]
        self._append(name, CODES.get(tensor.dtype, "U8"), shape, raw_bytes(tensor))
        return stored

    def finish(self) -> dict[str, int]:
        """Write the header. Return what `check` needs."""
        length = self._start - _LENGTH_BYTES
        header = length.to_bytes(_LENGTH_BYTES, "little") + f"{{{','.join(self._entries)}}}".encode().ljust(length)
        self.file.seek(0)
        self.file.write(header)
        self.file.flush()
        os.fsync(self.file.fileno())
        return {"size": self._start + self._size, "start": self._start, "crc32": zlib.crc32(header, self._checksum)}

    def _append(self, name: str, code: str, shape: list[int], data: Any) -> None:
        fields = {"dtype": code, "shape": shape, "data_offsets": [self._size, self._size + len(data)]}
        self._entries.append(json.dumps({name: fields}, separators=(",", ":"))[1:-1])
        self._room -= len(self._entries[-1]) + 1
        self.file.seek(self._start + self._size)
        self.file.write(data)
        self._size += len(data)
        self._checksum = zlib.crc32(data, self._checksum)


def check(file: IO[bytes], size: int, start: int, crc32: int) -> None:
    """Read a whole file, and raise ValueError unless it is what `finish` described."""
    if (found := os.fstat(file.fileno()).st_size) != size:
        raise ValueError(f"it is {'truncated' if found < size else 'too long'}: it has {found} bytes, not {size}")
    header, checksum = file.read(start), 0
    while block := file.read(_BLOCK):
        checksum = zlib.crc32(block, checksum)
    if zlib.crc32(header, checksum) != crc32:
        raise ValueError("its contents do not match its checksum")


class Scratch:
    """Keeps CPU tensors in a temporary file until it is closed."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(prefix="npu-testkit-"), 0  # noqa: SIM115
        self.add = Distinct(self._write).add

    def close(self) -> None:
        self._file.close()

    def _write(self, tensor: torch.Tensor) -> StoredTensor:
        stored = StoredTensor(self._file, self._size, tensor.dtype, tensor.shape, dimension_order(tensor))
        try:
            self._file.seek(self._size)
            self._size += self._file.write(raw_bytes(tensor).data)
        except OSError as error:
            raise StorageError(
                f"Cannot write in {tempfile.gettempdir()}: {error}; set TMPDIR to another folder"
            ) from error
        return stored


class Distinct:
    """Writes a tensor unless an equal one has been written."""

    def __init__(self, write: Callable[[torch.Tensor], StoredTensor]) -> None:
        self._write = write
        self._similar: dict[object, StoredTensor] = {}

    def add(self, tensor: torch.Tensor) -> StoredTensor:
        values = tensor.contiguous()
        sample = raw_bytes(values.view(-1)[:: values.numel() // _SAMPLES | 1]).tobytes()
        key = (tensor.dtype, tensor.shape, dimension_order(tensor), hash(sample))
        stored = self._similar.get(key)
        if stored is None or not np.array_equal(raw_bytes(stored.load()), raw_bytes(values)):
            stored = self._similar[key] = self._write(tensor)
        return stored
