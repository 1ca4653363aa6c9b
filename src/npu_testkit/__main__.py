"""`python -m npu_testkit FILE [args]` and `python -m npu_testkit doctor`."""

import sys

from npu_testkit._cli.main import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
