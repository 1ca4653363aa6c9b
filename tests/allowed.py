"""Asserting that a check fails by default, and only warns once `allow` accepts that."""

import contextlib

import pytest

import npu_testkit as nt


@contextlib.contextmanager
def accepted(kind, match):
    """The block must give this warning under `allow`, in strict mode, which would fail a mere weak check."""
    with (
        pytest.MonkeyPatch.context() as patch,
        nt.allow(kind),
        pytest.warns(nt.WeakCheckWarning, match=match) as caught,
    ):
        patch.setenv("NPU_TESTKIT_STRICT", "1")
        yield caught
