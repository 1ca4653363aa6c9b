"""The stored format: a safetensors file whose metadata holds a JSON document about a list of tensors."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import math
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from npu_testkit._base.files import write_atomically
from npu_testkit._base.version import __version__
from npu_testkit._storage.trees import dtype_name, parse_dtype

FORMAT_VERSION = 1

# Every safetensors release knows these. Other dtypes are stored as bytes.
CODES = {torch.bool: "BOOL", torch.uint8: "U8", torch.bfloat16: "BF16"}
CODES |= {dtype: f"I{8 * dtype.itemsize}" for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}
CODES |= {dtype: f"F{8 * dtype.itemsize}" for dtype in (torch.float16, torch.float32, torch.float64)}


@dataclass(frozen=True)
class Archive:
    document: dict[str, Any]
    tensors: list[torch.Tensor]


def require_safetensors() -> Any:
    try:
        importlib.import_module("safetensors.torch")
        return importlib.import_module("safetensors")
    except ImportError as error:
        raise ImportError("Storing tensors needs safetensors: install npu-testkit with its [golden] extra") from error


def host_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values, dense and contiguous on the CPU. They may share its memory."""
    host = tensor.detach().cpu()
    return host.to_dense().resolve_conj().resolve_neg().contiguous()


def raw_bytes(tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
    host = host_values(tensor)
    # Not reshape(-1), which keeps any stride that a tensor of one element or none happens to have.
    return host.as_strided((host.numel(),), (1,)).view(torch.uint8).numpy()


def save(path: Path, kind: str, archive: Archive, device: str, *, named_by_us: bool = False) -> None:
    """Write a file. `kind` says what it is for, and `device` where its values were computed."""
    safetensors = require_safetensors()
    hosts = [host_values(tensor) for tensor in archive.tensors]
    stored = {
        str(index): host.clone() if host.dtype in CODES else torch.from_numpy(raw_bytes(host).copy())
        for index, host in enumerate(hosts)
    }
    metadata = {
        "format": f"npu-testkit {kind}",
        "format_version": str(FORMAT_VERSION),
        "device": device,
        "npu_testkit": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "document": json.dumps(archive.document),
        "tensors": json.dumps([[dtype_name(host.dtype), list(host.shape)] for host in hosts]),
    }
    metadata["sha256"] = _checksum(metadata, hosts)
    write_atomically(path, safetensors.torch.save(stored, metadata), b"" if named_by_us else pattern_of(kind))


def pattern_of(kind: str) -> bytes:
    """Return how a safetensors file of this kind starts."""
    return rb'.{8}\{.*"format":"npu-testkit %s"' % kind.encode()


def load(path: Path, kind: str) -> Archive:
    """Read a file that `save` wrote.

    Raises:
        ValueError: It is truncated, damaged, foreign or from a later version. The message names it.
    """
    safetensors = require_safetensors()
    with naming(path):
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                check_format(metadata, kind, FORMAT_VERSION)
                layouts = enumerate(json.loads(metadata["tensors"]))
                tensors = [_restore(file.get_tensor(str(index)), *layout) for index, layout in layouts]
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is truncated, or not a safetensors file ({error})") from error
        if metadata["sha256"] != _checksum(metadata, tensors):
            raise ValueError("its contents do not match its checksum")
        return Archive(json.loads(metadata["document"]), tensors)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn what goes wrong in reading a file into a ValueError that names it."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(f"Cannot read {path}: it is truncated, or not JSON ({error})") from error
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        cause = str(error) if type(error) is ValueError else f"it is damaged ({error!r})"
        raise ValueError(f"Cannot read {path}: {cause}") from error


def check_format(header: dict[str, Any], kind: str, version: int) -> None:
    if header.get("format") != f"npu-testkit {kind}":
        raise ValueError(f"it is not an npu-testkit {kind} file")
    if str(found := header.get("format_version")) != str(version):
        raise ValueError(f"it has format version {found}, and this release reads {version}; upgrade npu-testkit")


def _restore(stored: torch.Tensor, name: str, shape: list[int]) -> torch.Tensor:
    dtype = parse_dtype(name)
    return stored.clone().view(dtype).reshape(shape) if math.prod(shape) else torch.empty(shape, dtype=dtype)


def _checksum(metadata: dict[str, str], tensors: Sequence[torch.Tensor]) -> str:
    digest = hashlib.sha256((metadata["document"] + metadata["tensors"]).encode())
    for tensor in tensors:
        digest.update(raw_bytes(tensor).data)
    return digest.hexdigest()
