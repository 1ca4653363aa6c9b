"""`python -m npu_testkit doctor`: what to paste into a bug report. It must get as far as it can, whatever is broken."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import textwrap
from collections.abc import Iterable

from npu_testkit._base import current_run, settings
from npu_testkit._base.version import __version__
from npu_testkit._device import loading

_PACKAGES = ("torch", "torch_npu", "numpy", "pytest")
_OTHER_VARIABLES = (
    settings.CARD_VARIABLE,
    settings.VISIBLE_CARDS_VARIABLE,
    "ASCEND_HOME_PATH",
    "ASCEND_LAUNCH_BLOCKING",
    loading.AUTOLOAD_VARIABLE,
)


def main() -> int:
    """Print the report, and return 0 only if the device starts and passes the self-check."""
    versions = {"npu-testkit": __version__, "Python": f"{platform.python_version()} on {platform.platform()}"}
    _section("Versions", [*versions.items(), *((name, _version(name)) for name in _PACKAGES)])
    variables = [(key, repr(os.environ[key])) for key in (*settings.given(), *_OTHER_VARIABLES) if key in os.environ]
    _section("Variables", variables or [("none set", "")])
    current_run.announce_device = False
    try:
        self_check = loading.load("_cli.self_check")
        facts = self_check.describe_device()
    except Exception as error:
        _section("Device", [("cannot start", f"{type(error).__name__}: {error}")])
        return 1
    _section("Device", facts)
    print("Self-check")
    failures = 0
    for title, check in self_check.CHECKS.items():
        try:
            outcome = check() or "ok"
        except Exception as error:
            failures += 1
            outcome = f"FAILED\n{type(error).__name__}: {error}"
        _row(title, outcome)
    verdict = f"{failures} of {len(self_check.CHECKS)} checks failed" if failures else "No check failed"
    print(f"{verdict} on {current_run.device_info.describe() if current_run.device_info else 'the device'}")
    return int(failures > 0)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        unlisted = package == "torch_npu" and loading.torch_npu_is_installed()
        return "importable, of unknown version" if unlisted else "not installed"


def _section(title: str, rows: Iterable[tuple[str, str]]) -> None:
    print(title)
    for name, value in rows:
        _row(name, value)


def _row(name: str, value: str) -> None:
    first, _, rest = value.partition("\n")
    # Flushed, so that a driver which kills the process leaves the lines before it.
    print(f"  {name:30} {first}".rstrip() + (f"\n{textwrap.indent(rest, '      ')}" if rest else ""), flush=True)
