"""Adapting Triton to the simulator as soon as it has been imported. Free of Triton."""

from __future__ import annotations


def install() -> None:
    """Adapt Triton now if it is loaded, and otherwise when it is. Call it only in a simulated run."""
