"""Tied values may share a gradient in any way, but the shares must add up: none of it lost, none counted twice."""

from __future__ import annotations

import torch

from npu_testkit._verdict.reference import Values
from npu_testkit._verdict.rounding_noise import NOISE, typical_size

_VISIBLE = 2.0**-10  # a relative change of a gradient that no nudge causes, except across a kink
_ROUNDINGS = 8


def shares_add_up(actual: Values, expected: Values, nudged: list[Values]) -> bool:
    """Tell whether the gradients at the kinks have the right total, if every run beside the input agrees on one."""
    columns, noise = [], NOISE[torch.float16]  # HF32 has the same
    for label, wanted in expected.items():
        versions = [run.get(label, wanted) for run in (actual, *nudged)]
        if versions[0].dtype not in NOISE or versions[0].shape != wanted.shape:
            continue
        rows = torch.stack([each.double().flatten() for each in (wanted, *versions)])
        moves = (rows[2:] - rows[0]).abs() > _VISIBLE * (rows[0].abs() + typical_size(wanted))
        columns.append(rows[:, moves.any(0) & rows.isfinite().all(0)])
        noise = max(noise, NOISE[versions[0].dtype])
    if not columns or not nudged:
        return True
    rows = torch.cat(columns, dim=1)
    gaps, size = (rows.sum(1) - rows[0].sum()).abs(), rows.norm(dim=1).max()
    return bool((gaps[2:] > _VISIBLE * size).any() or gaps[1] <= _ROUNDINGS * noise * size)
