"""What the parity engine needs to know about goldens."""

MARK = "_npu_testkit_golden"
"""The attribute that is true on a function which `golden` returned."""


class GoldenError(ValueError):
    """A golden is missing, stale or unusable. This is never the reference refusing its input: do not skip past it."""
