"""Running code in a process of its own, for what cannot be undone within one or might kill it."""

import os
import subprocess
import sys
import textwrap


def run_python(*arguments, cwd=None, **variables):
    """Run Python on the simulator unless `variables` say otherwise. A variable given as None is unset."""
    environment = {**os.environ, "NPU_TESTKIT_DEVICE": "sim", "OMP_NUM_THREADS": "1", **variables}
    environment = {
        name: str(value) for name, value in environment.items() if value is not None and not name.startswith("PYTEST_")
    }
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300, check=False)


def run_code(code, **options):
    """Run a snippet that must succeed, and return the finished process."""
    done = run_python("-c", textwrap.dedent(code), **options)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
