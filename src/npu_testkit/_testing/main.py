"""Running a test file as a script."""

from __future__ import annotations

import importlib
import os
import sys
import unittest
from pathlib import Path
from typing import Any

from npu_testkit._base import settings
from npu_testkit._testing import hidden


def in_ci() -> bool:
    return settings.read("IN_CI") == "1"


def report_path() -> str:
    return os.path.expanduser(os.environ.get("TEST_REPORT_PATH") or "test-reports")  # noqa: PTH111


def run_tests() -> None:
    """Run the tests of the main module with unittest and its command line, then exit with their status.

    With `IN_CI=1` the results are also written as JUnit XML, to a folder named after the calling file under
    `TEST_REPORT_PATH` (`test-reports` by default).

    Raises:
        ImportError: XML was asked for, but the `xml` extra is not installed.
    """
    runner = _xml_runner(Path(sys._getframe(1).f_code.co_filename)) if in_ci() else None
    hidden.revive(sys.modules["__main__"])
    unittest.main(argv=sys.argv, testRunner=runner)


def _xml_runner(script: Path) -> Any:
    try:
        xmlrunner = importlib.import_module("xmlrunner")
    except ImportError as error:
        raise ImportError(
            "IN_CI=1 asks for XML reports, which need the extra npu-testkit[xml] (unittest-xml-reporting)"
        ) from error
    stem = script.with_suffix("")
    folder = Path(report_path(), ".".join(stem.relative_to(stem.anchor).parts))

    # A class, not an instance, so that unittest hands it the options of the command line.
    class Runner(xmlrunner.XMLTestRunner):  # type: ignore[misc,name-defined]
        def __init__(self, **options: Any) -> None:
            super().__init__(output=str(folder), **options)
            if self.verbosity > 1:
                print(f"XML reports go to {folder}")

    return Runner
