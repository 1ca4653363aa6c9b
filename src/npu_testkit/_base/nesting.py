"""The one limit on how deep containers may be nested, for every walker in the library."""

from __future__ import annotations

# A walker may take four Python frames for each level: 600 of the interpreter's default 1000, with room for the caller.
DEEPEST = 150


def check_depth(depth: int) -> None:
    """Refuse to enter a container that already lies inside `depth` others, if that is too many."""
    if depth >= DEEPEST:
        raise ValueError(f"containers are nested more than {DEEPEST} deep, which is the limit; flatten the structure")
