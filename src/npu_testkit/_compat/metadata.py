"""The simulated torch_npu as `importlib.metadata` sees it. Libraries ask for its version before they import it."""

from __future__ import annotations

import importlib.metadata
import re
from pathlib import Path
from typing import Any


class Distribution(importlib.metadata.Distribution):
    def __init__(self, version: str) -> None:
        summary = "The simulated torch_npu of npu-testkit"
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch_npu\nVersion: {version}\nSummary: {summary}\n",
            "top_level.txt": "torch_npu\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def is_wanted(context: importlib.metadata.DistributionFinder.Context) -> bool:
    return context.name is None or re.sub(r"[-_.]+", "_", context.name.lower()) == "torch_npu"
