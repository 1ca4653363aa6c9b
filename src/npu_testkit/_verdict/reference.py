"""What the CPU says about a case. Only two runs are made up front; the others when a result misses the standard."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from npu_testkit._compare.api import evaluate
from npu_testkit._execution.bits import differs, on_host, same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import WIDER, is_dense
from npu_testkit._execution.interception import Trace
from npu_testkit._execution.running import NEVER_CAUGHT, Context, Run, Setting
from npu_testkit._execution.sampling import sample
from npu_testkit._execution.upstream import seeded_generator, upstream_gradient
from npu_testkit._verdict.operands import device_precision
from npu_testkit._verdict.rounding_noise import NOISE, RoundedAtRandom, RoundedOnce, random_signs, typical_size

Values = dict[str, torch.Tensor]

_BEYOND_ROUNDING = 8  # times the distance that random rounding moves a result
_SAMPLE = 2**14
_NUDGE = 2.0**-20  # visible in fp32, and far below every tolerance


def gradient_label(name: str) -> str:
    return f"gradient of {name}"


def after_label(name: str) -> str:
    return f"{name} after the call"


def stored_gradient_label(name: str) -> str:
    return f".grad of {name}"


def values_of(run: Run, changed: list[str]) -> Values:
    """Return all of a run that is compared by value, by the label that messages use."""
    return {
        **run.results,
        **{after_label(name): on_host(run.inputs[name]) for name in changed},
        **{after_label(place): value for place, value in run.leftovers.items()},
        **{stored_gradient_label(name): on_host(gradient) for name, gradient in run.stored_gradients().items()},
        **{gradient_label(name): gradient for name, gradient in run.gradients.items() if gradient is not None},
    }


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first.to(torch.complex128) - second).abs().nan_to_num(0, 0, 0).sum())


class Reference:
    """The reference's results for one case.

    Attributes:
        native: The run in the device's dtypes. It settles structure, dtypes and aliasing.
        best: The run in higher precision where there is one that means the same, else `native`. It settles values.
        changed: The inputs that the reference changes.
        changed_visibly: Those of them whose change shows in the device's dtype.
        draws: The reference draws random numbers.
    """

    def __init__(self, case: Case, setting: Setting | None = None) -> None:
        self.case, self.setting = case, setting or Setting()
        self.dtypes: dict[torch.dtype, torch.dtype] = {}
        self._noisy: dict[int, list[Values]] = {}
        self._nudged: dict[int, list[Values]] = {}
        try:
            self.native = self.best = Run(case, self.setting, on_device=False)
        except NEVER_CAUGHT:
            raise
        except RuntimeError as error:
            if not _lacks_kernel(error) or (wide := next(self._wide_runs(), None)) is None:
                raise
            self.native = self.best = wide  # the CPU has no kernel for the device's dtype
            self.has_native = False
        else:
            self.has_native = True
        self.draws = case.random_state.host_drew()
        overflowed = case.extreme and not all(value.isfinite().all() for value in self.native.results.values())
        self.backward_applies = case.gradients and not case.is_test and not overflowed
        self.upstream = self.upstream_for(self.native)
        self.changed = [name for name in case.shared if not case.is_test and self._changes(self.native, name)]
        self.changed_visibly = list(self.changed)
        if not (self.has_native and self._choose_wide_run()) or case.is_recorded:
            self._backward(self.native)
        self.expected = values_of(self.best, self.changed)

    def dtype_of(self, path: str) -> torch.dtype:
        """Return the dtype that the device must give an output."""
        dtype = self.native.results[path].dtype
        if self.has_native:
            return dtype
        return next(
            (given.dtype for given in self.case.inputs.values() if self.dtypes.get(given.dtype) == dtype), dtype
        )

    @property
    def runs_own_backward(self) -> bool:
        """The function left a gradient on an input."""
        given = self.case.reference.tensors
        return any(
            not given[name].is_leaf or (before := given[name].grad) is None or not same_bits(gradient, before)
            for name, gradient in self.native.stored_gradients().items()
        )

    @property
    def overflows_inside(self) -> bool:
        """In the device's dtypes the reference gives NaN for a number, so the input is beyond what they can hold."""
        return any(
            (value.isnan() & ~self.best.results[path].isnan()).any() for path, value in self.native.results.items()
        )

    def upstream_for(self, run: Run) -> Values:
        case = self.case
        return {
            path: case.shape_upstream(
                upstream_gradient(tensor.shape, self.dtype_of(path), case.seed, path)
            ).contiguous()
            for path, tensor in run.output_tensors().items()
            if self.backward_applies and tensor.requires_grad and not tensor.is_nested
        }

    def rerun(
        self, context: Context, *, wide: bool = False, case: Case | None = None, backward: bool = True
    ) -> Values | None:
        """Run again in a context. None if that cannot be done, which only ever withholds an excuse."""
        if self.case.is_recorded:
            return None  # a recording cannot be watched or disturbed

        @contextlib.contextmanager
        def both() -> Iterator[None]:
            with self.setting.context(), context():
                yield

        dtypes = self.dtypes if wide or not self.has_native else {}
        try:
            run = Run(
                case or self.case, dataclasses.replace(self.setting, dtypes=dtypes, context=both), on_device=False
            )
            if backward and self.best.upstream:
                run.backward(self.upstream)
        except Exception:
            return None
        values = values_of(run, self.changed)
        return {label: value for label, value in values.items() if _same_shape(value, self.expected.get(label))}

    @cached_property
    def baseline(self) -> Values:
        """The CPU at the device's precision. Without a wider run, the same with every operator rounded only once."""

        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with RoundedOnce() if self.best is self.native else contextlib.nullcontext(), device_precision():
                yield

        return self.rerun(context) or values_of(self.native, self.changed)

    @cached_property
    def is_repeatable(self) -> bool:
        """Tell whether the reference gives the same again. If it keeps state, its drift would pass for rounding."""
        again = self.rerun(contextlib.nullcontext, backward=False) or {}
        return all(evaluate(again[path], first).passed for path, first in self.native.results.items() if path in again)

    def noisy(self, attempt: int) -> list[Values]:
        """Return a mirrored pair of runs in which every rounding goes a random way."""
        if attempt not in self._noisy:
            runs = (self.noisy_run(attempt, direction, contextlib.nullcontext()) for direction in (1, -1))
            self._noisy[attempt] = [run for run in runs if run is not None]
        return self._noisy[attempt]

    def nudged(self, attempt: int) -> list[Values]:
        """Return runs from just beside the input. At a kink or a tie, each has a gradient that is as good as any."""
        if attempt not in self._nudged:
            runs = (self._nudged_run(attempt, direction) for direction in (1, -1))
            self._nudged[attempt] = [run for run in runs if run is not None and self._has_same_outputs(run)]
        return self._nudged[attempt]

    def noisy_run(
        self, attempt: int, direction: int, watcher: contextlib.AbstractContextManager[object]
    ) -> Values | None:
        generator = seeded_generator(self.case.seed, f"rounding {attempt}")
        case = self.case
        if case.extreme:
            case = self._moved(generator, lambda x: x.double().abs() * 2 * NOISE[x.dtype] * direction, {})

        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with RoundedAtRandom(generator, direction), watcher:
                yield

        return self.rerun(context, case=case)

    def _nudged_run(self, attempt: int, direction: int) -> Values | None:
        generator = seeded_generator(self.case.seed, f"nudge {attempt}")

        def step(values: torch.Tensor) -> torch.Tensor:
            size = torch.where(values == 0, typical_size(values) or 1.0, values.double().abs())
            return size * (1 + 3 * torch.rand(values.shape, generator=generator, device="cpu")) * (_NUDGE * direction)

        moved = self._moved(generator, step, self.dtypes, only_differentiable=True)
        return self.rerun(contextlib.nullcontext, wide=True, case=moved)

    def _moved(
        self,
        generator: torch.Generator,
        step: Callable[[torch.Tensor], torch.Tensor],
        dtypes: dict[torch.dtype, torch.dtype],
        *,
        only_differentiable: bool = False,
    ) -> Case:
        """Return the case with its float inputs moved by `step`, in random directions."""
        values = {}
        for name in self.case.shared:
            given = self.case.inputs[name]
            wanted = self.case.subject.tensors[name].requires_grad if only_differentiable else name in self.case.values
            if wanted and given.dtype in NOISE and is_dense(given):
                host = on_host(given)
                moved = host + (step(host) * random_signs(host, generator)).nan_to_num(0, 0, 0)
                values[name] = moved.to(dtypes.get(host.dtype, host.dtype))
        return self.case.with_values(values, widened=frozenset(values if dtypes else ()))

    def _has_same_outputs(self, values: Values) -> bool:
        return all(
            path in values and evaluate(values[path].to(self.dtype_of(path)), self.expected[path]).passed
            for path in self.upstream
        )

    def _changes(self, run: Run, name: str) -> bool:
        before = on_host(self.case.values.get(name, self.case.reference.tensors[name]))
        return differs(on_host(run.inputs[name]), before)

    def _backward(self, run: Run) -> None:
        if not self.backward_applies:
            return
        try:
            run.backward(self.upstream)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            # The function ran its own backward pass. What that left in `.grad` is compared.
            self.backward_applies = False
            self.upstream.clear()
            run.upstream.clear()

    def _wide_runs(self) -> Iterator[Run]:
        present = {tensor.dtype for tensor in (*self.case.inputs.values(), *self.case.reference.tensors.values())}
        if self.case.is_test or not present & WIDER.keys():
            return
        options = [WIDER]
        if torch.float32 in present and present & {torch.float16, torch.bfloat16}:
            # Operators that take mixed precision take no other mixture.
            options.append({**WIDER, torch.float16: torch.float64, torch.bfloat16: torch.float64})
        for dtypes in options:
            try:
                run = Run(self.case, dataclasses.replace(self.setting, dtypes=dtypes), on_device=False)
            except NEVER_CAUGHT:
                raise
            except Exception:
                continue
            self.dtypes = dtypes
            yield run

    def _choose_wide_run(self) -> bool:
        for wide in self._wide_runs():
            if _same_structure(wide, self.native):
                try:
                    self._backward(wide)
                except NEVER_CAUGHT:
                    raise
                except Exception:
                    continue
                self.best = wide
                self.expected = values_of(wide, self.changed)
                if self._means_the_same():
                    self.changed += [name for name in self._written(wide) if name not in self.changed]
                    return True
        self.best, self.dtypes = self.native, {}
        return False

    def _written(self, wide: Run) -> list[str]:
        """An update may be too small to show in the device's dtype, and a backward pass may write too."""
        touched = (name for name in self.case.shared if wide.inputs[name]._version or name in wide.replaced)
        return [name for name in touched if self._changes(wide, name)]

    def _means_the_same(self) -> bool:
        """Tell whether the wide run differs from the native one by rounding alone."""
        native = values_of(self.native, self.changed)
        apart = [
            label
            for label, value in native.items()
            if label in self.expected
            and not evaluate(sample(value, _SAMPLE), sample(self.expected[label], _SAMPLE)).passed
        ]
        if not apart:
            return True
        if self.draws:
            return False  # the same seed gives other numbers in another dtype
        traces = Trace(), Trace()
        self.rerun(lambda: traces[0])
        self.rerun(lambda: traces[1], wide=True)
        if traces[0].views_bits:
            return False
        if _same_constants(traces[0].constants, traces[1].constants):
            return True
        return all(
            _distance(native[label], self.expected[label])
            <= _BEYOND_ROUNDING
            * max((_distance(native[label], run[label]) for run in self.noisy(0) if label in run), default=0)
            for label in apart
        )


def _lacks_kernel(error: RuntimeError) -> bool:
    text = str(error).lower()
    return isinstance(error, NotImplementedError) or any(
        word in text for word in ("not implemented", "half", "bfloat16", "low precision")
    )


def _same_shape(value: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and value.shape == other.shape


def _same_structure(wide: Run, native: Run) -> bool:
    def widens(wider: torch.Tensor, narrow: torch.Tensor) -> bool:
        is_float = wider.is_floating_point() and narrow.is_floating_point()
        is_complex = wider.is_complex() and narrow.is_complex()
        return wider.dtype == narrow.dtype or ((is_float or is_complex) and wider.itemsize > narrow.itemsize)

    return wide.results.keys() == native.results.keys() and all(
        value.shape == native.results[path].shape and widens(value, native.results[path])
        for path, value in wide.results.items()
    )


def _same_constants(first: set[float], second: set[float]) -> bool:
    """Equal but for rounding: a constant may have passed through a tensor."""

    def covers(these: set[float], those: set[float]) -> bool:
        return all(math.isnan(a) or any(math.isclose(a, b, rel_tol=2**-7) for b in those) for a in these - those)

    return covers(first, second) and covers(second, first)
