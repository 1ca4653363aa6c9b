"""One self-contained HTML page from the records of a run's checks."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import importlib.resources
import os
import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from npu_testkit._base import current_run
from npu_testkit._base.files import write_atomically
from npu_testkit._base.version import __version__
from npu_testkit._report import passes
from npu_testkit._report.findings import by_operator

OURS = rb"\s*<!DOCTYPE html>.{0,999}<title>npu-testkit report"

_CLOSEST = 20
_CHECKS_WITH_PICTURES = 30  # a picture takes a tenth of a second and 30 kB
_LEAVES_WITH_PICTURES = 3
_MODELS = ("layers", "training", "operators")  # drawn even if they pass; each has a `device` and a `failure`


def require() -> None:
    """Raise an ImportError that names the extra, unless the page can be drawn."""
    try:
        importlib.import_module("jinja2")
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError(f"The HTML report needs {error.name}: install npu-testkit with its [report] extra") from error


def write(
    path: str | os.PathLike[str],
    checks: Iterable[Mapping[str, Any]],
    *,
    devices: Sequence[Mapping[str, Any]] | None = None,
    findings: Collection[current_run.Finding] = (),
    tallies: Sequence[str] = (),
    masks: Sequence[str] = (),
) -> None:
    """Write the page.

    Args:
        path: The file. Its folder is made if need be.
        checks: Each is `{"test": name, "record": record}`, or a bare record of a Comparison or of a report.
        devices: The fields of each `DeviceInfo` that took part. The default is this process's device.
        findings: The run's portability findings.
        tallies: What else the run counted, such as "3 Triton kernels interpreted".
        masks: The lines of Triton kernels whose mask was never false.
    """
    require()
    import jinja2

    entries = [{"test": check.get("test", ""), **check.get("record", check)} for check in checks]
    failed = [entry for entry in entries if not entry["passed"]]
    passed = [entry for entry in entries if entry["passed"]]
    models = [entry for entry in passed if entry["kind"] in _MODELS]
    for entry in (*failed, *models)[:_CHECKS_WITH_PICTURES]:
        entry["figures"] = _figures(entry)
    for entry in passed:
        entry["allowances"] = passes.allowances(entry)
    within = [entry for entry in passed if entry["limit_used"] is not None and not entry["allowances"]]
    infos = _devices(devices, entries)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["figure"] = lambda value: f"{float(value):.1e}" if value else "0" if value == 0 else "-"
    template = importlib.resources.files("npu_testkit._report").joinpath("page.html.jinja").read_text("utf-8")
    text = environment.from_string(template).render(
        failed=failed,
        passed=passed,
        models=models,
        weak=[entry for entry in passed if entry["weaknesses"]],
        allowed=[entry for entry in passed if entry["allowances"]],
        same_operators=[entry for entry in entries if entry.get("same_operators")],
        same_operators_text=passes.SAME_OPERATORS,
        closest=sorted(within, key=lambda entry: -float(entry["limit_used"]))[:_CLOSEST],
        findings=by_operator(findings),
        tallies=tallies,
        masks=masks,
        devices=[info.describe() for info in infos],
        simulated=any(info.imitates_a_card for info in infos) or any(entry.get("notice") for entry in entries),
        versions=_versions(),
    )
    write_atomically(path, text.encode("utf-8", errors="backslashreplace"), OURS)


def _figures(entry: Mapping[str, Any]) -> list[dict[str, str]]:
    from npu_testkit._report import pictures

    overviews = {
        "layers": ("Error by layer", pictures.error_by_layer),
        "training": ("Loss and error by step", pictures.training_curves),
        "operators": ("Error by operator call", pictures.error_by_operator),
    }
    figures = []
    comparison = entry
    if entry["kind"] in _MODELS:
        caption, draw = overviews[entry["kind"]]
        figures.append({"caption": caption, "source": draw(entry)})
        comparison = entry["failure"] or {"leaves": []}
    drawable = [leaf for leaf in comparison["leaves"] if leaf["error_map"] and leaf["histogram"]]
    for leaf in drawable[:_LEAVES_WITH_PICTURES]:
        caption = f"Errors in {leaf['path'] or 'the value'}, {leaf['dtypes'][0]} {list(leaf['shape'])}"
        figures.append({"caption": caption, "source": pictures.errors_of(leaf)})
    return figures


def _devices(
    devices: Sequence[Mapping[str, Any]] | None, entries: Sequence[Mapping[str, Any]]
) -> list[current_run.DeviceInfo]:
    if devices is None:
        devices = [dataclasses.asdict(current_run.device_info)] if current_run.device_info else []
    found = (*devices, *(entry["device"] for entry in entries if entry["kind"] in _MODELS))
    return list(dict.fromkeys(current_run.DeviceInfo(**fields) for fields in found))


def _versions() -> str:
    versions = [f"npu-testkit {__version__}", f"Python {platform.python_version()}"]
    for package in ("torch", "torch_npu", "numpy"):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        if found is not None:
            versions.append(f"{package} {found.version}")
    return ", ".join([*versions, f"{platform.system()} {platform.machine()}"])
