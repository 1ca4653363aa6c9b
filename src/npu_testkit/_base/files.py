"""Writing a file so that a failure keeps the earlier one, and a mistake keeps the user's."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import uuid
import zlib
from pathlib import Path

_HEAD_BYTES = 2**20
_MACHINE = f"{zlib.crc32(platform.node().encode()):08x}"


def require_ours(path: str | os.PathLike[str], ours: bytes) -> None:
    """Raise FileExistsError if a file is there, and does not start with the pattern of the files that we write."""
    if (target := Path(path).expanduser()).is_file() and target.stat().st_size:
        with target.open("rb") as file:
            if not re.match(ours, file.read(_HEAD_BYTES), re.DOTALL):
                raise FileExistsError(f"{path} is not such a file of npu-testkit's, and was kept; give another path")


def write_atomically(path: str | os.PathLike[str], content: bytes, ours: bytes) -> None:
    """Leave `path` either as it was or complete, even if the process dies or others write it too.

    Its folder is made if need be. A link stays a link, and an earlier file's permissions are kept. `ours` is as for
    `require_ours`; it is empty for a name that only this library would choose.
    """
    target = Path(path).expanduser()
    if target.is_fifo() or target.is_char_device():  # such as /dev/stdout, which must not be replaced
        target.write_bytes(content)
        return
    require_ours(path, ours)
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    partial = target.with_name(f".{_MACHINE}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # there is no earlier file, or the file system has no permissions
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove what killed writers on this machine have left."""
    for partial in folder.glob(f".{_MACHINE}-*-*.partial") if os.name == "posix" else ():
        with contextlib.suppress(OSError, ValueError):
            try:
                os.kill(int(partial.name.split("-")[1]), 0)  # no signal: it only asks whether the process is there
            except ProcessLookupError:
                partial.unlink()
