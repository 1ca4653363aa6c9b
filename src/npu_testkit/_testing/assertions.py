"""The assertions of TestCase that compare values."""

from __future__ import annotations

import math
import numbers
import unittest
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from npu_testkit._base import current_run
from npu_testkit._compare import api
from npu_testkit._compare.engine import Engine
from npu_testkit._compare.pairs import PLAIN_TYPES, Pairing
from npu_testkit._compare.result import Comparison, LeafComparison
from npu_testkit._compare.standard import Standard, tolerance
from npu_testkit._compare.standards import fast_path
from npu_testkit._compare.standards.tuned import PREC, PREC16, EqualRule, RtolRule

__unittest = True  # unittest and pytest leave this module's frames out of their tracebacks

_NAMES = ("first", "second")
_BY_VALUE = Pairing(_NAMES, rows_adapt=True)
_BY_STRUCTURE = Pairing(_NAMES, exact_structure=True)


class ValueAssertions(unittest.TestCase):
    """Assertions on tensors, ndarrays, numbers and containers of them."""

    precision: float = 1e-5
    exact_dtype: bool = False
    strict: bool = False

    def assertRtolEqual(
        self,
        x: object,
        y: object,
        prec: float | str | None = None,
        prec16: float | None = None,
        auto_trans_dtype: bool = False,
        message: object = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        msg: object = None,
    ) -> None:
        """Assert that two values agree within a tolerance p, absolutely or relatively.

        Of n elements, up to n * p may miss both bounds. For bf16 none may, but one rounding step always passes. An
        element that is grossly wrong fails, unless `allow("outliers")` accepts it.

        Args:
            x: A tensor, an ndarray, a number, or containers of them. Messages call it "first".
            y: The other value, "second".
            prec: p for all but 16-bit and 8-bit floats; 1e-4 by default. A string here is the message.
            prec16: p for 16-bit and 8-bit floats; 1e-3 by default.
            auto_trans_dtype: Whether the dtypes may differ. That of `y` chooses p.
            message: Text to put at the start of a failure.
            rtol: If this or `atol` is given, every element must be within `atol + rtol * max(|x|, |y|)`.
                The one not given is p.
            atol: See `rtol`.
            msg: The same as `message`.

        Raises:
            MismatchError: The values differ, or the check is weak in a strict run.

        Warns:
            WeakCheckWarning: The check passed, but would have passed wrong data too.
        """
        __tracebackhide__ = True
        if isinstance(prec, str):
            prec, message = None, _one_message(prec, message)
        prec, prec16 = _precision(prec, "prec"), _precision(prec16, "prec16")
        if rtol is None and atol is None and not current_run.observers:
            p, p16 = PREC if prec is None else prec, PREC16 if prec16 is None else prec16
            if fast_path.plainly_sound(x, y, p, p16):
                return
        rule = RtolRule(
            prec,
            prec16,
            bool(auto_trans_dtype),
            None if rtol is None else tolerance(rtol, "rtol"),
            None if atol is None else tolerance(atol, "atol"),
        )
        self._assert_by(rule, _BY_VALUE, x, y, "assertRtolEqual", _one_message(message, msg))

    def assertEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: object = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        msg: object = None,
    ) -> None:
        """Assert that two values are equal, numbers to within an absolute tolerance.

        Args:
            x: Any value. Containers are compared item by item. Messages call it "first".
            y: The other value, "second".
            prec: The tolerance; `self.precision` by default. A string here is the message.
            message: Text to put at the start of a failure.
            allow_inf: Ignored: equal infinities always pass.
            exact_dtype: Whether dtypes must be equal too; `self.exact_dtype` by default.
            rtol: Adds `rtol * max(|x|, |y|)` to the tolerance.
            atol: The same as `prec`.
            msg: The same as `message`.

        Raises:
            MismatchError: The values differ, or the check is weak in a strict run.

        Warns:
            WeakCheckWarning: The check passed, but would have passed wrong data too.
        """
        __tracebackhide__ = True
        rule, message = self._equal_rule(prec, message, exact_dtype, rtol, atol, msg)
        kind = type(x) if type(x) is type(y) else None
        if callable(custom := self._type_equality_funcs.get(kind)):  # type: ignore[attr-defined]
            custom(x, y, msg=message)  # from addTypeEqualityFunc; unittest's own entries are names
        elif kind not in PLAIN_TYPES or x != y or current_run.observers:
            self._assert_by(rule, _BY_STRUCTURE, x, y, "assertEqual", message)

    def assertNotEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: object = "",
        *,
        exact_dtype: bool | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        msg: object = None,
    ) -> None:
        """Assert that `assertEqual` would find a difference, given the same arguments."""
        __tracebackhide__ = True
        rule, message = self._equal_rule(prec, message, exact_dtype, rtol, atol, msg)
        self._assert_differ(rule, x, y, "assertNotEqual", message)

    def assertAlmostEqual(
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: object = None,
        delta: Any = None,
        allow_inf: bool | None = None,
    ) -> None:
        """Assert as unittest does, on arrays and containers too, for which the default is `self.precision`."""
        __tracebackhide__ = True
        if _is_scalar(x) and _is_scalar(y):
            super().assertAlmostEqual(x, y, places, msg, delta)
        else:
            self._assert_by(self._almost_rule(places, delta), _BY_STRUCTURE, x, y, "assertAlmostEqual", msg)

    def assertNotAlmostEqual(
        self, first: Any, second: Any, places: int | None = None, msg: object = None, delta: Any = None
    ) -> None:
        """Assert that `assertAlmostEqual` would find a difference, given the same arguments."""
        __tracebackhide__ = True
        if _is_scalar(first) and _is_scalar(second):
            super().assertNotAlmostEqual(first, second, places, msg, delta)
        else:
            self._assert_differ(self._almost_rule(places, delta), first, second, "assertNotAlmostEqual", msg)

    def assertTensorsSlowEqual(
        self, x: torch.Tensor, y: torch.Tensor, prec: float | None = None, message: object = "", *, msg: object = None
    ) -> None:
        """Assert as `assertEqual` does with `exact_dtype=True`. It is no slower."""
        __tracebackhide__ = True
        rule, message = self._equal_rule(prec, message, True, None, None, msg)
        self._assert_by(rule, _BY_STRUCTURE, x, y, "assertTensorsSlowEqual", message)

    def assertObjectIn(self, obj: object, iterable: Iterable[object], msg: object = None) -> None:
        """Assert that the very object is among the items, not merely an equal one."""
        if not any(item is obj for item in iterable):
            self.fail(self._formatMessage(msg, "object not found in iterable"))  # type: ignore[arg-type]

    def _assert_by(self, rule: Standard, pairing: Pairing, x: object, y: object, title: str, message: object) -> None:
        __tracebackhide__ = True
        engine = Engine(rule, pairing, audit=True, measure=bool(current_run.observers))
        api.assert_passes(Comparison(engine.run(x, y), title), message, strict=self.strict)

    def _assert_differ(self, rule: EqualRule, x: object, y: object, title: str, message: object) -> None:
        __tracebackhide__ = True
        equal = all(leaf.passed for leaf in Engine(rule, _BY_STRUCTURE, measure=False, explain=False).run(x, y))
        problem = f"first and second are equal, to within {rule.prec:g}" if equal else ""
        api.assert_passes(Comparison((LeafComparison("", not equal, problem),), title), message)

    def _equal_rule(
        self,
        prec: float | str | None,
        message: object,
        exact_dtype: bool | None,
        rtol: float | None,
        atol: float | None,
        msg: object,
    ) -> tuple[EqualRule, object]:
        if isinstance(prec, str):
            prec, message = None, _one_message(prec, message)
        if prec is not None and atol is not None:
            raise ValueError("give prec or atol, not both: they are the same tolerance")
        limit = _precision(prec, "prec") if atol is None else tolerance(atol, "atol")
        rule = EqualRule(
            tolerance(self.precision, "self.precision") if limit is None else limit,
            0.0 if rtol is None else tolerance(rtol, "rtol"),
            self.exact_dtype if exact_dtype is None else exact_dtype,
        )
        return rule, _one_message(message, msg)

    def _almost_rule(self, places: int | None, delta: float | None) -> EqualRule:
        if places is not None and delta is not None:
            raise TypeError("specify delta or places not both")
        return self._equal_rule(delta if places is None else 0.5 * 10.0**-places, None, None, None, None, None)[0]


def _precision(value: object, name: str) -> float | None:
    """Check a p. NaN and infinity let everything pass in torch_npu.testing: here, all but a gross error."""
    if value is None or (type(value) is float and 0 <= value <= 1):
        return value
    if isinstance(value, numbers.Real) and not value < math.inf:
        return math.inf
    return tolerance(value, name)


def _one_message(first: object, second: object) -> object:
    if second is None or (isinstance(second, str) and not second):
        return first
    return second if first is None or (isinstance(first, str) and not first) else f"{first}: {second}"


def _is_scalar(value: object) -> bool:
    return not isinstance(value, (torch.Tensor, np.ndarray, Iterable)) and not hasattr(value, "__dataclass_fields__")
