"""`python -m npu_testkit FILE [args]`, `doctor` and `survey`."""

import sys

from npu_testkit._cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
