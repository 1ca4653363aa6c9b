"""The simulated machine's cards: how many this process sees, and which one each thread has chosen."""

from __future__ import annotations

import os
import threading
from pathlib import Path

import torch

from npu_testkit._base import settings
from npu_testkit._base.errors import DeviceError

MOST_CARDS = 64
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"

count = 1
"""The number of visible cards. They are numbered from 0. It is set when the simulator starts."""


class _Choice(threading.local):
    card = 0


chosen = _Choice()
"""`chosen.card` is what "npu" without an index means. As on a real machine, a new thread starts with card 0."""


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit()


def count_from_environment() -> int:
    """Return how many cards are visible. Unless its size is given, the machine has every card listed as visible."""
    size, listed = settings.read(settings.DEVICE_COUNT_VARIABLE), settings.read(settings.VISIBLE_CARDS_VARIABLE)
    if size and not (_is_number(size) and 1 <= int(size) <= MOST_CARDS):
        raise ValueError(
            f"{settings.DEVICE_COUNT_VARIABLE} is {os.environ[settings.DEVICE_COUNT_VARIABLE]!r}; "
            f"valid values are whole numbers from 1 to {MOST_CARDS}"
        )
    if not listed:
        return int(size or 1)
    entries = [entry.strip() for entry in listed.rstrip(",").split(",")]
    if not all(map(_is_number, entries)) or len({*map(int, entries)}) < len(entries):
        raise ValueError(
            f"{settings.VISIBLE_CARDS_VARIABLE} is {os.environ[settings.VISIBLE_CARDS_VARIABLE]!r}; "
            "valid values are different card numbers with commas between them, such as 0,1"
        )
    # The driver reads the list as far as the first card that does not exist.
    visible = next(
        (place for place, entry in enumerate(entries) if int(entry) >= int(size or MOST_CARDS)), len(entries)
    )
    if not visible:
        raise DeviceError(
            f"No simulated card is visible: {settings.VISIBLE_CARDS_VARIABLE} begins with card {entries[0]}, and the "
            f"machine has {size or MOST_CARDS}. Change that variable or {settings.DEVICE_COUNT_VARIABLE}."
        )
    return visible


def host_memory() -> int:
    """Return the most bytes that this process can get: the machine's, unless a container or a ulimit allows less."""
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    texts = (file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.exists())
    limits += [int(text) for text in texts if _is_number(text)]
    return min(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(each for each in limits if each > 0), 1 << 62
    )


def require(card: int) -> int:
    if not 0 <= card < count:
        has = "one card, npu:0" if count == 1 else f"{count} cards, npu:0 to npu:{count - 1}"
        raise RuntimeError(
            f"invalid device npu:{card}: the simulator has {has}. Set {settings.DEVICE_COUNT_VARIABLE} for more."
        )
    return card


def card_of(device: torch.device) -> int:
    """Return the card that an npu device means."""
    return chosen.card if device.index is None else require(device.index)
