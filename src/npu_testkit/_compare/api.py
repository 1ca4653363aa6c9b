"""The entry points for comparing: `compare`, `assert_close`, and what the library's other checks build on."""

from __future__ import annotations

import dataclasses

import numpy as np

from npu_testkit._base import current_run, user_code
from npu_testkit._compare import arrays
from npu_testkit._compare.diagnose import published_rules
from npu_testkit._compare.engine import Engine
from npu_testkit._compare.pairs import Pair, Pairing
from npu_testkit._compare.report import conclude
from npu_testkit._compare.result import Comparison, LeafComparison
from npu_testkit._compare.standard import Standard, Standards, tolerances
from npu_testkit._compare.standards.fast_path import small_pair
from npu_testkit._compare.standards.linear import AllClose, Default
from npu_testkit._compare.standards.parsing import project_default
from npu_testkit._compare.standards.per_output import as_standard

__unittest = True  # unittest leaves this module's frames out of its tracebacks

_NAMES = ("actual", "expected")


def compare(
    actual: object,
    expected: object,
    *,
    standard: Standards | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    baseline: object = None,
) -> Comparison:
    """Compare two values as `assert_close` does, and return the outcome without raising or warning.

    Raises:
        TypeError: An argument is of a kind that cannot be used.
        ValueError: The arguments contradict each other, a tensor has no data, or a container holds itself.
    """
    engine = Engine(choose_standard(standard, rtol, atol), Pairing(_NAMES), audit=True)
    return conclude(_located(Comparison(engine.run(actual, expected, baseline)), None), warns=False)


def assert_close(
    actual: object,
    expected: object,
    *,
    standard: Standards | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    baseline: object = None,
    msg: str | None = None,
) -> None:
    """Assert that two values agree as well as their precision allows.

    Integers and bools must be equal, NaN equals NaN, and shapes never broadcast.

    Args:
        actual: A tensor on any device, an ndarray, a number, or lists, tuples, dicts and dataclasses of them.
            Its dtype sets the tolerance.
        expected: The reference, in the same structure. Its floats may be wider.
        standard: A rule from `npu_testkit.standards`, or a tuple, list or dict with one for each output. The default
            follows the scale of `expected`; a project can set another with `NPU_TESTKIT_STANDARD`.
        rtol: With `atol`, short for `standard=standards.allclose(rtol, atol)`. Give both or neither.
        atol: See `rtol`.
        baseline: A trusted result at the precision of `actual`, in the structure of `expected`. Floats that miss the
            standard still pass if their error is within four times the baseline's.
        msg: Text to put at the start of a failure.

    Raises:
        MismatchError: The values differ, or the check is weak in a strict run.
        TypeError: An argument is of a kind that cannot be used.
        ValueError: The arguments contradict each other, a tensor has no data, or a container holds itself.

    Warns:
        WeakCheckWarning: The check passed, but would have passed wrong data too.
    """
    __tracebackhide__ = True
    chosen, watched = choose_standard(standard, rtol, atol), bool(current_run.observers)
    if not watched and baseline is None and (small := small_pair(actual, expected)) and chosen._plainly_passes(small):
        return
    engine = Engine(chosen, Pairing(_NAMES), audit=True, measure=watched)
    assert_passes(Comparison(engine.run(actual, expected, baseline), "assert_close"), msg)


def evaluate(
    actual: object, expected: object, standard: Standard | None = None, path: str = "", names: tuple[str, str] = _NAMES
) -> Comparison:
    """Compare quietly, for a check that gives its own verdict: nobody is told, and no pass is called weak."""
    return Comparison(Engine(standard or Default(), Pairing(names)).run(actual, expected, None, path))


def with_published_rules(leaf: LeafComparison, actual: object, expected: object) -> LeafComparison:
    """Add to a leaf of `evaluate`, if its values missed the default, which of Ascend's rules they would meet."""
    sides = arrays.as_array(actual), arrays.as_array(expected)
    if leaf.passed or not leaf._missed_default or not (sides[0] and sides[1]) or sides[0].shape != sides[1].shape:
        return leaf
    with np.errstate(all="ignore"):
        return dataclasses.replace(leaf, notes=leaf.notes + published_rules.note(Pair(sides[0], sides[1])))


def choose_standard(standard: object, rtol: float | None = None, atol: float | None = None) -> Standard:
    """Return the standard that a user's arguments ask for."""
    if rtol is not None or atol is not None:
        if standard is not None:
            raise ValueError("give either standard, or rtol and atol, not both")
        return AllClose(*tolerances(rtol, atol))
    default = project_default()
    return default if standard is None else as_standard(standard)._with_default(default)


def assert_passes(comparison: Comparison, msg: object = None, *, strict: bool | None = None) -> None:
    """End an assertion."""
    __tracebackhide__ = True
    if current_run.observers or not comparison.passed or comparison.weaknesses:
        conclude(_located(comparison, msg), strict=strict).assert_passed()


def _located(comparison: Comparison, msg: object) -> Comparison:
    frame, _ = user_code.caller()
    text = comparison.message if msg is None else str(msg) or None
    return dataclasses.replace(comparison, message=text, location=f"{frame.f_code.co_filename}:{frame.f_lineno}")
