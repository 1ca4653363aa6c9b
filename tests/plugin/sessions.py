"""Running pytest inside this process. pytester's way would unload the torch modules that a run imports."""

import contextlib
import io
import sys
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest

from npu_testkit._base import current_run


@dataclass
class Outcome:
    code: int
    output: str

    @property
    def closing_line(self):
        return [line for line in self.output.splitlines() if line.startswith("npu-testkit: ")][-1]


def write(folder, **files):
    for name, source in files.items():
        Path(folder, f"{name}.py").write_text(textwrap.dedent(source))


def run_pytest(folder, *arguments, plugin="npu_testkit", **files):
    write(folder, **files)
    Path(folder, "pytest.ini").touch()
    output = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.resetwarnings()
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_CURRENT_TEST")
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(current_run, "findings", [])  # as in a new process
        patch.setattr(current_run, "tallies", {})
        patch.chdir(folder)
        plugins = [
            *(["-p", plugin] if plugin else []),
            *(f"-pno:{name}" for name in ("cacheprovider", "unraisableexception")),
        ]
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            code = pytest.main([*plugins, "-pno:faulthandler", "--capture=sys", "--assert=plain", *arguments])
    for path in Path(folder).glob("*.py"):
        sys.modules.pop(path.stem, None)
    return Outcome(code, output.getvalue())
