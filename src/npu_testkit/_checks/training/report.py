"""What `compare_training` returns."""

from __future__ import annotations

import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any

from npu_testkit._checks.layers.table import aligned, number
from npu_testkit._checks.report import RunReport

__unittest = True

_HEADINGS = ("step", "update", "state", "reference loss", "device loss", "difference", "")
_LEGEND = (
    "Update and state: relative RMS error from the reference's state and gradients. Losses: each side on its own; "
    "never judged."
)


@dataclass(frozen=True)
class Step:
    """One optimizer step.

    Attributes:
        number: From 1.
        update_error: Of the change in the parameters, as relative RMS error; of several tensors, the worst.
        state_error: The same for the optimizer's state. None if it has none.
        reference_loss: Before the step.
        device_loss: The same when the device trains on its own values. None if that run did not get here.
        wrong: The first thing that is wrong in this step, such as "exp_avg_sq of fc.weight"; else None.
    """

    number: int
    update_error: float | None
    state_error: float | None
    reference_loss: float
    device_loss: float | None
    wrong: str | None


@dataclass(repr=False)
class TrainingReport(RunReport):
    """The error of each optimizer step, and both loss curves. It is true if it passed, and `str()` gives the table.

    Attributes:
        steps: One for each batch.
        notes: What was not compared, and what else bears on the verdict.
        weaknesses: The reasons why a pass is a weak check.
    """

    __module__ = "npu_testkit"
    _check = "compare_training"

    steps: tuple[Step, ...] = ()
    notes: tuple[str, ...] = ()
    _detail: str = ""

    @property
    def first_divergence(self) -> Step | None:
        """The first step that is wrong, if one is."""
        return next((step for step in self.steps if step.wrong), None)

    def _headline(self) -> str:
        if first := self.first_divergence:
            return f"first divergence: step {first.number}, {first.wrong}"
        return f"no divergence in {len(self.steps)} step(s){self._but()}"

    def _text(self, around: int | None, *, table: bool = True) -> str:
        lines = [f"compare_training: {self._headline()}", *textwrap.indent(self._detail, "  ").splitlines()]
        if table:
            first = self.first_divergence
            shown = [s for s in self.steps if not (around and first) or abs(s.number - first.number) <= around]
            lines += [*aligned([_HEADINGS, *map(_cells, shown)]), _LEGEND]
        return "\n".join([*lines, *self._remarks(self.notes)])

    def _record(self) -> dict[str, Any]:
        return self._common_record("training", self._text(None, table=False), steps=map(dataclasses.asdict, self.steps))


def _cells(step: Step) -> tuple[str, ...]:
    errors = ("-" if error is None else number(error) for error in (step.update_error, step.state_error))
    own = step.device_loss
    losses = ("-", "-") if own is None else (f"{own:.6g}", number(own - step.reference_loss))
    return (str(step.number), *errors, f"{step.reference_loss:.6g}", *losses, f"<- {step.wrong}" if step.wrong else "")
