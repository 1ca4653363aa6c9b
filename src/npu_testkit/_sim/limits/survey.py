"""The file that `python -m npu_testkit survey` writes: what one card did with each operator in each dtype."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_testkit._base import settings

FORMAT, VERSION = "npu-testkit survey", 1
RUNS, FALLS_BACK, REFUSED, CRASHED = OUTCOMES = ("runs", "falls back", "refused", "crashed")
DTYPES = tuple("float16 bfloat16 float32 float64 uint8 int8 int16 int32 int64 bool complex64 complex128".split())


@dataclass(frozen=True)
class Result:
    """One operator in one dtype.

    Attributes:
        outcome: One of OUTCOMES.
        steps: The largest error, in rounding steps of the result's dtype. None if it has no finite value.
        passes: Whether the result meets the default standard. None if there was nothing to compare.
        message: The device's error, or what was wrong with the result.
    """

    outcome: str
    steps: float | None = None
    passes: bool | None = None
    message: str | None = None


@dataclass(frozen=True)
class Survey:
    """`results` has an entry for each operator, by the simulator's name for it, and in that one for each dtype."""

    chip: str
    simulated: bool
    software: dict[str, str]
    results: dict[str, dict[str, Result]]

    def describe(self) -> str:
        return f"{'the SIMULATED' if self.simulated else 'an'} {self.chip}"

    def encode(self) -> bytes:
        """Return JSON with one operator on each line, so that two files can be compared with diff."""
        head = {"format": FORMAT, "version": VERSION, "chip": self.chip, "simulated": self.simulated}
        rows = ",\n".join(
            f"{json.dumps(operator)}: {json.dumps({dtype: _fields(result) for dtype, result in row.items()})}"
            for operator, row in self.results.items()
        )
        return f'{json.dumps(head | {"software": self.software})[:-1]}, "results": {{\n{rows}\n}}}}\n'.encode()


def _fields(result: Result) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(result).items() if value is not None}


def read(path: str | os.PathLike[str]) -> Survey:
    """Raises ValueError, with the file's name, unless it holds a survey of a version that this release knows."""
    try:
        return _decode(json.loads(Path(path).read_bytes()))
    except OSError as error:
        problem = error.strerror or str(error)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        problem = f"it is cut short, or is not JSON ({error})"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"cannot use {path} as a survey: {problem}. `python -m npu_testkit survey` writes one.")


def _entry(container: object, key: str, kind: type, where: str = "") -> Any:
    value = container.get(key) if isinstance(container, dict) else None
    if type(value) is not kind:
        raise ValueError(f"the entry {key!r}{where} is missing or damaged")
    return value


def _decode(data: object) -> Survey:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'it is some other JSON file, without "format": "{FORMAT}"')
    if (version := _entry(data, "version", int)) != VERSION:
        raise ValueError(f"it has version {version}, and this release of npu-testkit reads version {VERSION}")
    rows = _entry(data, "results", dict)
    if not rows:
        raise ValueError("it holds no results")
    results = {
        operator: {dtype: _result(operator, dtype, cell) for dtype, cell in _entry(rows, operator, dict).items()}
        for operator in rows
    }
    return Survey(_entry(data, "chip", str), _entry(data, "simulated", bool), _entry(data, "software", dict), results)


def _result(operator: str, dtype: str, cell: Any) -> Result:
    if not operator.startswith(("aten::", "torch_npu.")):
        raise ValueError(f"{operator!r} is not the name of an operator")
    if dtype not in DTYPES:
        raise ValueError(f"{operator} has a result for {dtype!r}, which is not one of {', '.join(DTYPES)}")
    if (outcome := _entry(cell, "outcome", str, f" of {operator} in {dtype}")) not in OUTCOMES:
        raise ValueError(f"{operator} in {dtype} has the outcome {outcome!r}, not one of {', '.join(OUTCOMES)}")
    for key, kinds in (("steps", (int, float)), ("passes", (bool,)), ("message", (str,))):
        if cell.get(key) is not None and type(cell[key]) not in kinds:
            raise ValueError(f"the entry {key!r} of {operator} in {dtype} is damaged")
    return Result(outcome, cell.get("steps"), cell.get("passes"), cell.get("message"))


def in_use() -> tuple[str, Survey] | None:
    """Return the name and content of the file that the environment asks for."""
    path = os.environ.get(settings.SURVEY_VARIABLE, "").strip()
    return (Path(path).name, _read_once(path)) if path else None


@functools.cache
def _read_once(path: str) -> Survey:
    try:
        return read(Path(path).expanduser())
    except ValueError as error:
        raise ValueError(f"{settings.SURVEY_VARIABLE}: {error}") from None
