"""Writing a file so that a failure keeps the earlier one."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Leave `path` either as it was or complete, even if the process dies or others write it too.

    Its folder is made if need be. A link stays a link, and an earlier file's permissions are kept.
    """
    target = Path(path)
    if target.is_fifo() or target.is_char_device():  # such as /dev/stdout, which must not be replaced
        target.write_bytes(content)
        return
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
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
