"""Noticing that torch_npu handed an operator to the CPU, so that a test would compare the CPU with itself.

torch_npu names the operator in a warning, but only the first time in a process. Every time, though, torch's fall-back
moves the operands through `aten::_to_cpu`, which nothing else calls. So the warning gives the name, and that
operator gives the fact.
"""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator

import torch

# The dispatcher quotes the name and says "fall back"; the few kernels that fall back by themselves do neither.
_WARNING = re.compile(r"operator '?([\w:.]*\w).*will fall ?back to run on the CPU", re.DOTALL)
_UNNAMED = "an operator (named in an earlier warning)"

_transfers = 0


def _count_transfer(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    global _transfers
    _transfers += 1
    return [tensor.cpu() for tensor in tensors]


@functools.cache
def _watch_transfers() -> torch.library.Library:
    """Return the registration, which lasts as long as the cache keeps it."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_to_cpu", _count_transfer, "PrivateUse1")
    return library


@contextlib.contextmanager
def watch() -> Iterator[list[str]]:
    """Yield a list that, after the block, names the operators that fell back in it. Other warnings pass through."""
    _watch_transfers()
    before = _transfers
    operators: list[str] = []
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", message=f"(?s).*{_WARNING.pattern}")
            yield operators
    finally:
        for warning in caught:
            if found := _WARNING.search(str(warning.message)):
                operators.append(found[1])
            else:
                warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
        operators[:] = dict.fromkeys(operators)
        if not operators and _transfers != before:
            operators.append(_UNNAMED)
