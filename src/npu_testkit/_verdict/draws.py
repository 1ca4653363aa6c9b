"""Gathering evidence on a result that depends on random numbers, which no two devices share."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.case import Rules
from npu_testkit._execution.setting import Setting
from npu_testkit._verdict.decide import decide_draws
from npu_testkit._verdict.evidence import Value
from npu_testkit._verdict.judge import judge
from npu_testkit._verdict.subject import Results, Subject
from npu_testkit._verdict.thresholds import DRAW_COUNTS


def judge_draws(actual: Mapping[str, torch.Tensor], subject: Subject, rules: Rules) -> dict[str, LeafComparison] | None:
    """Draw again on both sides, as often as it takes. None means that the CPU cannot run the call."""
    (few, many), leaves = DRAW_COUNTS, dict[str, LeafComparison]()
    on_cpu: list[Results | None] = []
    on_device: list[Results | None] = [actual]
    for cpu_count, device_count in ((few, 1), (many, many)):
        if not (wanted := [label for label in actual if label not in leaves or not leaves[label].passed]):
            break
        on_cpu += (subject.on_cpu(Setting(), wanted) for _ in range(cpu_count - len(on_cpu)))
        on_device += (subject.on_device(Setting(), wanted) for _ in range(device_count - len(on_device)))
        if not all(on_cpu):
            return None
        for label in wanted:
            ours, theirs = ([run[label] for run in runs if run and label in run] for runs in (on_device, on_cpu))
            is_fixed = all(same_bits(each, side[0], any_nan=True) for side in (ours, theirs) for each in side)
            if is_fixed or not ours[0].numel() or ours[0].shape != theirs[0].shape:
                leaves |= judge({label: Value(label, ours[0], theirs[0], theirs[0])}, subject, rules)
            else:
                verdict = decide_draws(ours, theirs)
                leaves[label] = LeafComparison(label, verdict.passed, verdict.problem)
    return leaves
