"""Build the runtime, and run Python over it: python -m cardless [--chip 310P3] [--] ARGUMENTS OF PYTHON"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cardless import LOG_VARIABLE, NOTICE, build


def main():
    parser = argparse.ArgumentParser(prog="python -m cardless", description=__doc__)
    parser.add_argument("--chip", default="910B1", help="the name that the runtime gives, without Ascend")
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    with tempfile.NamedTemporaryFile() as log:
        variables = build.environment(options.chip) | {LOG_VARIABLE: log.name}
        status = subprocess.run([sys.executable, *options.arguments], env=variables, check=False).returncode
        missing = sorted(set(Path(log.name).read_text().splitlines()))
    print(NOTICE, *(f"Not computed: {each}" for each in missing), sep=os.linesep, file=sys.stderr)
    return status or bool(missing)


if __name__ == "__main__":
    sys.exit(main())
