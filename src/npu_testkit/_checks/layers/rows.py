"""The parts of a LayerReport, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Difference:
    """How far the device is from the reference, as relative RMS error; of several tensors, the worst.

    Attributes:
        error: When the module is fed the reference's inputs: its own error.
        drift: When the whole model runs on its own values: all error so far. None if that run did not get here.
        passed: Whether `error` is within what rounding explains. Drift is never judged.
    """

    error: float
    drift: float | None
    passed: bool


@dataclass(frozen=True)
class LayerRow:
    """One call of a module. A container's errors are those of its own code, between the calls of its children.

    Attributes:
        name: As in `named_modules()`; empty for the model itself.
        call: Which call of this module it is, from 0.
        module_type: The name of its class.
        depth: How many calls enclose it.
        ran_on: "both", or the only side that made this call. Such a call counts as part of its caller.
        output: Its outputs, and what it changes in place. None where there was nothing to compare, as below.
        input_gradient: Its share of the gradients of its inputs.
        parameter_gradients: Its share of the gradients of its own parameters.
    """

    name: str
    call: int
    module_type: str
    depth: int
    ran_on: Literal["both", "reference", "device"] = "both"
    output: Difference | None = None
    input_gradient: Difference | None = None
    parameter_gradients: Difference | None = None

    @property
    def passed(self) -> bool:
        """Whether nothing in this row is wrong."""
        cells = (self.output, self.input_gradient, self.parameter_gradients)
        return all(cell.passed for cell in cells if cell is not None)


@dataclass(frozen=True)
class Divergence:
    """A module call that is wrong when it is fed the reference's inputs.

    Attributes:
        name: As in `named_modules()`; empty for the model itself.
        phase: "forward" or "backward".
        call: Which call of this module it is, from 0.
        module_type: The name of its class.
        quantity: The first value that is wrong, such as "output" or "gradient of parameter weight".
        detail: What is wrong with it.
    """

    name: str
    phase: Literal["forward", "backward"]
    call: int
    module_type: str
    quantity: str
    detail: str

    def __str__(self) -> str:
        which = f", call {self.call + 1}" if self.call else ""
        return f"{self.name or 'the model itself'} ({self.module_type}{which}), {self.phase}: {self.quantity}"
