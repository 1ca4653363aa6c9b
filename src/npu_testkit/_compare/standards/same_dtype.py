"""A standard that asks a parity check to take the CPU's run at the device's dtype as the truth."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Standard, Verdict
from npu_testkit._compare.standards.linear import Default


@dataclass(frozen=True)
class SameDtype(Standard):
    inner: Standard | None

    def _at(self, path: str) -> Standard:
        # A marked copy, not a wrapper, so that a check can still tell which kind of standard it has.
        marked = copy.copy((self.inner or Default())._at(path))
        object.__setattr__(marked, "_same_dtype", True)
        return marked

    def _with_default(self, default: Standard) -> Standard:
        return SameDtype(self.inner._with_default(default) if self.inner else default)

    def _judge(self, pair: Pair) -> Verdict:
        return self._at(pair.path)._judge(pair)
