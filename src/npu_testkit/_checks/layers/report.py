"""What `compare_layers` returns."""

from __future__ import annotations

import dataclasses
import json
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._base.files import write_atomically
from npu_testkit._checks.layers import saved_inputs
from npu_testkit._checks.layers.rows import Difference, Divergence, LayerRow
from npu_testkit._checks.layers.saved_inputs import LayerInputs
from npu_testkit._checks.layers.table import table
from npu_testkit._checks.operators.report import WrongOperator
from npu_testkit._checks.report import RunReport
from npu_testkit._compare.report import STRICT_PROBLEM
from npu_testkit._compare.result import Comparison, LeafComparison, Weakness
from npu_testkit._reproducer.writer import Reproducer
from npu_testkit._storage import files

__unittest = True

_KIND = "layer report"
_FORMAT_VERSION = 1
_OURS = rb'\{\s*"format": "npu-testkit layer report"'
_CELLS = ("output", "input_gradient", "parameter_gradients")
_OTHERS_NAMED = 3


@dataclass(repr=False)
class LayerReport(RunReport):
    """A model's error, module call by module call. It is true if it passed, and `str()` gives the table.

    Attributes:
        rows: One for each module call, in the order in which the calls began.
        divergences: The calls that are wrong when fed the reference's inputs: in forward order, then in backward order.
        notes: What was not compared, and what else bears on the verdict.
        weaknesses: The reasons why the check is weak.
        differences: How weights, inputs, structure, switches and versions differ from those of a recording.
        operator: The first wrong operator inside the first divergence, if there is one.
    """

    __module__ = "npu_testkit"
    _check = "compare_layers"

    rows: tuple[LayerRow, ...]
    divergences: tuple[Divergence, ...]
    notes: tuple[str, ...]
    differences: tuple[str, ...] = ()
    operator: WrongOperator | None = None
    _same_operators: bool = False
    _failure_record: dict[str, Any] | None = field(default=None, compare=False)
    _inputs: LayerInputs | None = field(default=None, compare=False)
    _reproducer: Reproducer | None = field(default=None, compare=False)

    @property
    def first_divergence(self) -> Divergence | None:
        """The innermost module that is wrong, first in forward order, then in backward order; if one is."""
        return self.divergences[0] if self.divergences else None

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write the report, without tensors, for `load_json` or for other tools."""
        header = {"format": f"npu-testkit {_KIND}", "format_version": _FORMAT_VERSION}
        write_atomically(path, json.dumps(header | self._record(), indent=1, allow_nan=False).encode(), _OURS)

    @classmethod
    def load_json(cls, path: str | os.PathLike[str]) -> LayerReport:
        """Read what `save_json` wrote.

        Raises:
            ValueError: The file is damaged, foreign or from a later version.
        """
        with files.naming(Path(path)):
            record = json.loads(Path(path).expanduser().read_bytes())
            files.check_format(record, _KIND, _FORMAT_VERSION)
            return cls(
                tuple(_row_from(row) for row in record["rows"]),
                tuple(Divergence(**divergence) for divergence in record["divergences"]),
                tuple(record["notes"]),
                weaknesses=tuple(Weakness(each["kind"], each["text"]) for each in record["weaknesses"]),
                _device=DeviceInfo(**record["device"]),
                _limit_used=None if record["limit_used"] is None else float(record["limit_used"]),
                _failure_record=record["failure"],
                _failure=None if record["passed"] else _failure_from(record),
                _allowances=tuple(record.get("allowances", ())),
                _same_operators=record.get("same_operators", False),
                differences=tuple(record.get("differences", ())),
                operator=WrongOperator(**record["operator"]) if record.get("operator") else None,
            )

    def save_inputs(self, path: str | os.PathLike[str]) -> None:
        """Write the reference's inputs to the first divergence, for `load_inputs`. It needs the `golden` extra.

        Raises:
            ValueError: The report passed, or was read from JSON.
        """
        if self._inputs is None:
            cause = "a report that was read from JSON holds no tensors" if self.divergences else "no module is wrong"
            raise ValueError(f"There are no inputs to save: {cause}")
        saved_inputs.save(self._inputs, Path(path))

    def save_reproducer(self, folder: str | os.PathLike[str]) -> Path:
        """Write a script that shows the fault of `operator` with torch alone, and return its path.

        It needs the `golden` extra.

        Raises:
            ValueError: No operator is wrong, or the report was read from JSON.
        """
        if self._reproducer is None:
            cause = "a report that was read from JSON holds no tensors" if self.operator else "no operator is wrong"
            raise ValueError(f"There is nothing to reproduce: {cause}")
        return self._reproducer.save(folder)

    @staticmethod
    def load_inputs(path: str | os.PathLike[str]) -> LayerInputs:
        """Read what `save_inputs` wrote: an object with the module's `name`, `args`, `kwargs` and `upstream`.

        Raises:
            ValueError: The file is damaged, foreign or from a later version.
        """
        return saved_inputs.load(Path(path).expanduser())

    def _headline(self) -> str:
        if first := self.first_divergence:
            return f"first divergence: {first}"
        count = sum(row.ran_on == "both" for row in self.rows)
        return f"no divergence in {count} module call(s){self._but()}"

    def _verdict(self) -> list[str]:
        lines = ["The run differs from the recording:"] * bool(self.differences)
        lines += [*(f"  {line}" for line in self.differences), f"compare_layers: {self._headline()}"]
        if self.divergences:
            lines.append(textwrap.indent(self.divergences[0].detail, "  "))
        if self.operator:
            lines += self.operator._lines()
        if others := self.divergences[1:]:
            named = "; ".join(f"{other.name or 'the model itself'}, {other.phase}" for other in others[:_OTHERS_NAMED])
            more = f"; and {len(others) - _OTHERS_NAMED} more" if len(others) > _OTHERS_NAMED else ""
            lines.append(f"Also wrong: {named}{more}")
        return lines

    def _text(self, around: int | None) -> str:
        rows = table(self.rows, self.first_divergence, around=around)
        return "\n".join([*self._verdict(), rows, *self._remarks(self.notes)])

    def _record(self) -> dict[str, Any]:
        divergences = [dataclasses.asdict(divergence) for divergence in self.divergences]
        return self._common_record(
            "layers",
            "\n".join([*self._verdict(), *self._remarks(self.notes)]),
            first_divergence=divergences[0] if divergences else None,
            divergences=divergences,
            notes=self.notes,
            rows=map(dataclasses.asdict, self.rows),
            same_operators=self._same_operators,
            differences=self.differences,
            operator=self.operator and dataclasses.asdict(self.operator),
        ) | ({"failure": self._failure_record} if self._failure_record else {})


def _failure_from(record: dict[str, Any]) -> Comparison:
    problem = record["failure"]["leaves"][0]["problem"] if record["failure"] else STRICT_PROBLEM
    first = next(iter(record["divergences"]), {"quantity": "", "detail": problem})
    return Comparison((LeafComparison(first["quantity"], False, first["detail"]),))


def _row_from(record: dict[str, Any]) -> LayerRow:
    def cell(error: Any, drift: Any, passed: bool) -> Difference:
        return Difference(float(error), None if drift is None else float(drift), passed)

    cells: dict[str, Any] = {name: record[name] and cell(**record[name]) for name in _CELLS}
    return LayerRow(**record | cells)
