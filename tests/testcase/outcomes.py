"""Naming what an assertion makes of two values."""

import warnings

import torch

import npu_testkit as nt

PASS, WARN, FAIL = "passes", "passes with a warning", "fails"
INF, NAN = float("inf"), float("nan")


def outcome(method, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            getattr(nt.TestCase(), method)(*args, **kwargs)
        except AssertionError:
            return FAIL
    assert all(found.category is nt.WeakCheckWarning for found in caught), [str(found.message) for found in caught]
    return WARN if caught else PASS


def tensor(*values, dtype=None):
    return torch.tensor(values, dtype=dtype)


def half(*values):
    return tensor(*values, dtype=torch.float16)


def bf16(*values):
    return tensor(*values, dtype=torch.bfloat16)


def ones_but(size, *values, dtype=torch.float32):
    """Return ones, with other values at the end."""
    made = torch.ones(size, dtype=dtype)
    made[size - len(values) :] = torch.tensor(values, dtype=dtype)
    return made


def twice(make):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls several dtypes and layouts experimental or deprecated
        return make(), make()
