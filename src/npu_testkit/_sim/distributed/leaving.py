"""Keeping a rank alive while its parent fetches the tensors that the rank has put on a multiprocessing queue.

Such a tensor is fetched from the sender. A process that has to shut a card down lives long enough, and programs rely
on that; a simulated one would often be gone.
"""

from __future__ import annotations

import functools
import multiprocessing.resource_sharer
import multiprocessing.util
import os
import threading
import time
from typing import Any

_LONGEST_WAIT = 3.0  # seconds
_STEP = 0.1
_AFTER_QUEUES_CLOSE = 5  # they close at priority 10, and the socket that serves tensors goes at 0


def _wait_for_fetches() -> None:
    sharer: Any = vars(multiprocessing.resource_sharer)["_resource_sharer"]
    deadline = time.monotonic() + _LONGEST_WAIT
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":
            thread.join(max(deadline - time.monotonic(), 0))
    while sharer._listener is not None and time.monotonic() < deadline:
        all_asked_for = not sharer._cache
        time.sleep(_STEP)  # also after the last request, which is still being answered
        if all_asked_for:
            return


@functools.cache
def _arrange(process_id: int) -> None:
    multiprocessing.util.Finalize(None, _wait_for_fetches, exitpriority=_AFTER_QUEUES_CLOSE)


def wait_at_exit() -> None:
    if multiprocessing.parent_process() is not None:
        _arrange(os.getpid())
