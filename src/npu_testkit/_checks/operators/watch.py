"""The dispatch mode that lets each operator run on the device, and then has it judged."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes
from typing_extensions import Self

from npu_testkit._base.operands import tensors_in
from npu_testkit._checks.operators.call import OperatorCall, Saved, name_of
from npu_testkit._checks.operators.report import COLLECTIVE, NO_REFERENCE, NOT_DENSE, OperatorReport, WrongOperator
from npu_testkit._checks.operators.source import Origin, Origins
from npu_testkit._compare.result import Comparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Rules
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, base_name
from npu_testkit._verdict.distance import relative_error

T = TypeVar("T")

_native: Any = torch._C
_NO_ARITHMETIC = ("profiler", "prim", "symm_mem")
_BOOKKEEPING = "record_stream _pin_memory is_pinned _local_scalar_dense get_npu_format _unsafe_view barrier wait_tensor"


class OperatorWatch(Interceptor):
    """Fills in `report`. The program goes on with the device's own results, and each operator runs there once."""

    def __init__(self, rules: Rules, seed: int, tick: Callable[[], None]) -> None:
        super().__init__()
        self._seed, self._tick = seed, tick
        self.report = OperatorReport(backend().info)
        self._judged_by, self._device, self._origins = rules, backend().device, Origins()
        self._saved: Saved = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        with _disable_current_modes(), torch._C._DisableAutocast(), torch.inference_mode(False):
            self._keys = _native._dispatch_tls_local_include_set(), _native._dispatch_tls_local_exclude_set()
        return super().__enter__()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor goes first, so that its local operators are seen
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.report.first_wrong is not None:
            return operator(*args, **kwargs)
        with self._origins.of_operator() as origin:
            operands = tensors_in(args, kwargs)
            places = [*(tensor.device for tensor in operands), kwargs.get("device")]
            if not (_computes(operator) and any(place and place.type == self._device.type for place in places)):
                return operator(*args, **kwargs)
            if (is_collective := "c10d" in operator.namespace) or not all(map(is_dense, operands)):
                self.report._skip(name_of(operator), COLLECTIVE if is_collective else NOT_DENSE)
                return operator(*args, **kwargs)
            call = self._outside_dispatch(lambda: OperatorCall(operator, args, kwargs, self._saved))
            may_draw = operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags
            state = self._outside_dispatch(_streams) if may_draw else None
            result = operator(*args, **kwargs)

            def judge() -> None:
                has_generator = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
                drew = has_generator or (state is not None and not all(map(torch.equal, state, _streams())))
                self._judge(call, name_of(operator), result, origin, drew=drew)

            self._outside_dispatch(judge)
            return result

    def _judge(self, call: OperatorCall, name: str, result: Any, origin: Origin, *, drew: bool) -> None:
        self._tick()
        if drew:
            leaves = call.judge_draws(result, self._judged_by, self._seed)
        else:
            leaves = call.judge(result, self._judged_by, is_gradient=origin.phase == "backward")
        if leaves is None:
            self.report._skip(name, NO_REFERENCE)
        elif leaves:
            comparison, phase = Comparison(tuple(leaves.values()), _notice=None), origin.phase
            pairs = ((value.actual, value.truth) for value in call.values.values() if value.truth is not None)
            errors = (relative_error(own, truth) if own.shape == truth.shape else torch.inf for own, truth in pairs)
            self.report._add_call(name, phase, max(errors, default=0.0), comparison)
            if not comparison.passed:
                failures = Comparison(comparison.failures, _notice=None)
                wrong = WrongOperator(name, phase, origin.location, origin.text, call.describe(), str(failures))
                self.report.first_wrong, self.report._failure = wrong, failures
                self.report._reproducer = call.reproducer(f"{wrong}\n\n{failures}")

    def _outside_dispatch(self, function: Callable[[], T]) -> T:
        """Run our own code as at the top level, where a stand-in may use autograd, and unseen by other modes."""
        with (
            _disable_current_modes(),
            _native.DisableTorchFunction(),
            _native._InferenceMode(False),
            torch.no_grad(),
            _native._ForceDispatchKeyGuard(*self._keys),
        ):
            return function()


def _streams() -> tuple[torch.Tensor, torch.Tensor]:
    return backend().rng_state(), torch.get_rng_state()


def _computes(operator: Any) -> bool:
    name = base_name(operator)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    is_bookkeeping = "empty" in name or name in _BOOKKEEPING.split()
    return not (is_view or is_bookkeeping or operator.namespace.startswith(_NO_ARITHMETIC))
