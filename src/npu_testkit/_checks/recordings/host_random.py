"""The state of Python's, numpy's and torch's CPU streams as JSON data. Models draw from them to skip layers or mask."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch


def current() -> dict[str, Any]:
    version, words, spare = random.getstate()
    numpy = np.random.get_state(legacy=False)
    state = {key: np.asarray(value).tolist() for key, value in numpy["state"].items()}
    return {
        "python": [version, list(words), spare],
        "numpy": {**numpy, "state": state},
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))
