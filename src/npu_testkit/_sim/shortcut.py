"""The fast path, for plain tensors on one card: the general kernel costs far more than a small operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from npu_testkit._base.operands import HALVES, map_tensors
from npu_testkit._sim import memory, one_stream, state
from npu_testkit._sim.kernel import Body
from npu_testkit._sim.limits import guard
from npu_testkit._sim.limits.kinds import Condition, breaks
from npu_testkit._sim.limits.torch_operators import HIGHEST_RANK
from npu_testkit._sim.ordering import footprints, races, timelines
from npu_testkit._sim.rules import formats, precision, results
from npu_testkit._sim.signature import Arguments, Signature, Step
from npu_testkit._sim.transfer import Transfer

_NOT_TENSORS = frozenset({int, float, bool, type(None)})
# torch's function takes the operator's arguments, and gives one plain tensor of no higher rank than its operands.
_SIMPLE = ("_softmax", "addmm", "amax", "argmax", "bmm", "cat", "cumsum", "index_select", "mean", "mm", "sum")


def applies_to(signature: Signature) -> bool:
    keeps_shape = signature.pointwise or signature.name in ("fill_", "zero_")
    may_reshape = signature.written and not (keeps_shape and signature.written == ["self"])
    all_positional = signature.tensors and set(signature.tensors) <= set(signature.positional)
    needs_steps = may_reshape or signature.random or not {"device", "running_mean"}.isdisjoint(signature.names)
    has_rules = (
        not signature.moves_data
        or signature.depends_on_values
        or results.have_a_rule(signature)
        or formats.of_older_kernel(signature)
    )
    return bool(all_positional) and not (needs_steps or has_rules)


def _quickest_binding(signature: Signature) -> Callable[..., Any]:
    """torch's generated functions parse arguments faster than an operator does. Use one that means this operator."""
    operator = signature.operator
    is_plain = signature.name in _SIMPLE or (signature.pointwise and signature.positional == signature.tensors)
    if (
        is_plain
        and operator.namespace == "aten"
        and operator._overloadname in ("default", "Tensor", "dim", "dim_IntList")
    ):
        bindings = torch._C.TensorBase if signature.written else torch._C._VariableFunctions
        return getattr(bindings, signature.name, operator._op)
    return operator._op


def build(signature: Signature, step: Step, check: Any, general: Body, unchecked: Body) -> Body:
    """Return an entry that takes the fast path where it can.

    Args:
        signature: The operator's.
        step: Computes on the host by Ascend's rules.
        check: The operator's check of a card's limits, if it has any. It runs only for a call that could break one.
        general: The entry for every other call.
        unchecked: The same without the check.
    """
    positions = [index for index, name in enumerate(signature.positional) if name in signature.tensors]
    is_list = positions == [0] and str(signature.operator._schema.arguments[0].type) == "List[Tensor]"
    operator, name, in_place = _quickest_binding(signature), signature.operator.name(), bool(signature.written)
    halves, switches, crowded, stamp, note = HALVES, state.switches, timelines.crowded, races.stamp, races.note
    defaults = timelines.defaults
    label, reads, is_indexed = signature.name, signature.reads_values, signature.family in footprints.INDEXED
    shortens, widens = precision.shortening_test(signature), precision.widening_test(signature)
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    # torch resolves a lazy conjugate or negation before it calls a kernel, unless the operator handles them itself.
    may_be_lazy = has_kernel("Conjugate") or has_kernel("Negative")
    # Such a kernel is one loop over the elements: autocast cannot reach into it, and its result is a plain tensor.
    is_one_loop = signature.pointwise and not (may_be_lazy or has_kernel("AutocastCPU"))
    gives_plain = is_one_loop or signature.name in _SIMPLE
    packs = results.are_contiguous(signature)
    any_autocast, adopt_packed = torch._C._is_any_autocast_enabled, memory.adopt_packed
    plan = check.plan if check else guard.Plan()
    places_among = [[each for each in positions if each < count] for count in range(len(signature.positional) + 1)]

    # These two stand apart, since a closure inside `run` would slow every call of it.
    def breaks_one(conditions: Iterable[Condition], call: Arguments) -> bool:
        return any(breaks(each, call) for each in conditions)

    def adopt(card: int, at: races.Stamp, result: Tensor) -> Tensor:
        if result.layout is not torch.strided or result.is_quantized or result.is_nested:
            return Transfer().to_device(result, card)
        return memory.adopt(result.contiguous() if packs else result, card, at)

    def run(*args: Any, **kwargs: Any) -> Any:
        if crowded or switches.jit_compile or (is_indexed and timelines.has_had_streams()):
            return general(*args, **kwargs)
        if not is_one_loop and any_autocast() and torch.is_autocast_enabled("cpu"):
            return general(*args, **kwargs)
        is_stale, safe_dtypes, safe_rank = check and plan.chip is not state.chip, plan.safe_dtypes, plan.safe_rank
        needs_check = is_stale or None not in safe_dtypes
        if kwargs:
            if "memory_format" in kwargs:
                return general(*args, **kwargs)
            needs_check = is_stale or kwargs.get("dtype") not in safe_dtypes
        card: Any = None
        hosts, last_dtype, has_halves, at = [*args], None, False, stamp(label, 2)
        if is_list:
            operands = hosts[0] = [*args[0]]
            places: Iterable[int] = range(len(operands))
        else:
            operands, places = hosts, places_among[len(args)]
        for position in places:
            value = operands[position]
            if position and type(value) in _NOT_TENSORS:
                continue
            try:
                held = value.untyped_storage()._npu_memory
            except AttributeError:
                if isinstance(value, Tensor | list):
                    return general(*args, **kwargs)
                continue
            host, (dtype, shape, strides, offset) = held.alias, held.geometry
            if host is None or value.dtype is not dtype or (may_be_lazy and (value.is_conj() or value.is_neg())):
                return general(*args, **kwargs)
            if held.card != card:
                if card is not None:
                    return general(*args, **kwargs)
                card = held.card
            if value.shape != shape or value.stride() != strides or value.storage_offset() != offset:
                geometry = _, shape, strides, offset = dtype, value.shape, value.stride(), value.storage_offset()
                host = host.as_strided(shape, strides, offset)
                if reads:
                    note(held, (defaults[card], in_place and not position, geometry), at)
            elif in_place and not position:
                held.write = at
            elif reads:
                held.read = at
            operands[position] = host
            if len(shape) > safe_rank:
                needs_check = True
            if dtype is not last_dtype:
                last_dtype = dtype
                if dtype in halves:
                    has_halves = True
                if dtype not in safe_dtypes:
                    needs_check = True
        if card is None:
            return general(*args, **kwargs)
        defaults[card].latest = at
        if plan.conditions and not needs_check:
            needs_check = breaks_one(plan.conditions, signature.bind(args, kwargs))
        if needs_check and check is not None:
            check(args, kwargs)
        try:
            if needs_check or switches.saturate or (has_halves and widens(hosts, kwargs)) or (shortens and shortens()):
                result = step(signature.bind(hosts, kwargs))
            else:
                result = operator(*hosts, **kwargs) if kwargs else operator(*hosts)
        except (RuntimeError, IndexError, TypeError):
            pass
        else:
            if in_place:
                return args[0]
            if gives_plain and type(result) is Tensor and result.is_contiguous():
                return adopt_packed(result, card, at)
            if type(result) is not Tensor:
                return map_tensors(functools.partial(adopt, card, at), result)
            if check and result.dim() > HIGHEST_RANK:
                guard.check_result(signature, args, result)
            return adopt(card, at, result)
        return unchecked(*args, **kwargs)  # Ascend may accept what the CPU refused; if not, this raises it again

    return run


def build_copy(signature: Signature, check: Any, general: Body, unchecked: Body) -> Body:
    """Return an entry for `_to_copy`. A cast on one card and a blocking copy to the host take the fast path."""
    cast = build(signature, lambda call: precision.narrow(call["self"], call["dtype"]), check, general, unchecked)
    copy = signature.operator._op

    def run(tensor: Tensor, **options: Any) -> Any:
        if len(options) == 1 and options.get("dtype") not in (None, tensor.dtype, torch.float64):  # a card has no fp64
            return cast(tensor, **options)
        blocks = options.get("device") == memory.HOST and not (options.get("non_blocking") or options.get("pin_memory"))
        if blocks and not torch._C._current_autograd_node() and (host := _read_back(tensor)) is not None:
            return copy(host, **options)
        return general(tensor, **options)

    return run


def build_item(signature: Signature, general: Body) -> Body:
    item = signature.operator._op

    def run(tensor: Tensor) -> Any:
        host = _read_back(tensor)
        return general(tensor) if host is None else item(host)

    return run


def _read_back(tensor: Tensor) -> Tensor | None:
    """Wait for a device tensor and return its host alias, if the fast path can."""
    host = memory.plain_alias(tensor) if one_stream.holds() else None
    if host is not None:
        one_stream.wait()
    return host
