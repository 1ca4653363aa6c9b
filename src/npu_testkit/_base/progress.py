"""A progress bar for long runs in a terminal. Elsewhere it writes nothing."""

from __future__ import annotations

import sys
from typing import Any

from tqdm import tqdm

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


class _Bar(tqdm):  # type: ignore[misc, type-arg, unused-ignore]
    monitor_interval = 0  # no thread, which would make a later fork unsafe


class Progress:
    """Counts the steps of one run after another. Unless it is told, it takes each run to be as long as the first."""

    def __init__(self, title: str, expected_steps: int, *, shown: bool = True) -> None:
        self._title, self._expected, self._runs = title, expected_steps, 0
        options = {"leave": False, "delay": _DELAY_SECONDS, "mininterval": _REFRESH_SECONDS, "miniters": 1}
        is_hidden = not (shown and sys.stderr and sys.stderr.isatty())
        self._bar: Any = _Bar(desc=title, total=expected_steps or None, unit="", disable=is_hidden, **options)
        self.close = self._bar.close

    def start(self, label: str, steps: int | None = None) -> None:
        bar = self._bar
        self._expected = bar.n if self._runs == 1 else self._expected
        self._runs += 1
        # Not `reset`, which draws at once and so ignores the delay.
        bar.n, bar.last_print_n, bar.total = 0, 0, steps or self._expected or None
        bar.set_description_str(f"{self._title}: {label}", refresh=False)

    def tick(self) -> None:
        self._bar.total = self._bar.total and max(self._bar.total, self._bar.n + 1)
        self._bar.update()
