"""Run nox sessions with nothing but Python installed: `python tasks.py tests`. Without arguments, list them."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".nox" / "_nox"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036  (this file is what an older Python meets first)
        sys.exit("npu-testkit needs Python 3.10 or newer")
    if not PYTHON.exists():
        venv.create(HOME, with_pip=True, clear=True)
    if subprocess.call([PYTHON, "-c", "import nox"], stderr=subprocess.DEVNULL):
        subprocess.check_call([PYTHON, "-m", "pip", "install", "--quiet", "nox>=2025.2.9"])
    arguments = ["--sessions", *sys.argv[1:]] if sys.argv[1:] else ["--list"]
    return subprocess.call([PYTHON, "-m", "nox", *arguments], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
