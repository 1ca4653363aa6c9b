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
        is_terminal = shown and sys.stderr is not None and sys.stderr.isatty()
        options = {"leave": False, "delay": _DELAY_SECONDS, "mininterval": _REFRESH_SECONDS, "miniters": 1}
        self._bar: Any = _Bar(desc=title, total=expected_steps or None, unit="", **options) if is_terminal else None

    def start(self, label: str, steps: int | None = None) -> None:
        if (bar := self._bar) is not None:
            self._expected = bar.n if self._runs == 1 else self._expected
            self._runs += 1
            # Not `reset`, which draws at once and so ignores the delay.
            bar.n, bar.last_print_n, bar.total = 0, 0, steps or self._expected or None
            bar.set_description_str(f"{self._title}: {label}", refresh=False)

    def tick(self) -> None:
        if (bar := self._bar) is not None:
            bar.total = bar.total and max(bar.total, bar.n + 1)
            bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
