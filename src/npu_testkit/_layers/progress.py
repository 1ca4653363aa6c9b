"""A progress bar for long runs in a terminal. Elsewhere it writes nothing."""

from __future__ import annotations

import shutil
import sys
import time

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.1
_CELLS = 24


class Progress:
    """Counts the steps of one run after another. Each run is taken to be as long as the one before."""

    def __init__(self, expected_steps: int) -> None:
        self._stream = sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None
        self._next_drawing = time.monotonic() + _DELAY_SECONDS
        self._total, self._done, self._label, self._width = max(expected_steps, 1), 0, "", 0

    def start(self, label: str) -> None:
        self._total, self._done, self._label = self._done or self._total, 0, label

    def tick(self) -> None:
        self._done += 1
        if self._stream is not None and time.monotonic() >= self._next_drawing:
            self._next_drawing = time.monotonic() + _REFRESH_SECONDS
            share = min(self._done / self._total, 0.99)
            line = f"compare_layers [{'#' * round(share * _CELLS):<{_CELLS}}] {share:4.0%} {self._label}"
            self._draw(line[: shutil.get_terminal_size().columns - 1])

    def close(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(f"\r{line:<{self._width}}\r", end="", file=self._stream, flush=True)
        self._width = len(line)
