"""One call of one operator: what it was given, and the further runs that the judge may ask for."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch.utils import _pytree

from npu_testkit._base import operators
from npu_testkit._base.operands import tensors_in
from npu_testkit._base.walker import leaves
from npu_testkit._checks.operators.stand_ins import cpu_reference, fused_name
from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.formats import format_of
from npu_testkit._device.selection import backend
from npu_testkit._execution import known_defects
from npu_testkit._execution.bits import on_host, overwrite, same_bits
from npu_testkit._execution.case import Rules
from npu_testkit._execution.collectives import refuse_collectives, several_ranks
from npu_testkit._execution.copying import CPU, copy_tensors, is_dense, storage_key
from npu_testkit._execution.interception import base_name
from npu_testkit._execution.precision import Dtypes, widenings
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.record import AFTER, Values
from npu_testkit._execution.running import optional_run
from npu_testkit._execution.setting import Setting
from npu_testkit._layout.ids import PLAIN
from npu_testkit._reproducer.writer import Reproducer, expecting
from npu_testkit._verdict.draws import judge_draws
from npu_testkit._verdict.evidence import Value
from npu_testkit._verdict.judge import judge
from npu_testkit._verdict.truth import find_truth

Saved = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]
"""For what an operator saved for its backward pass in the device's own form, the CPU's counterpart."""


def name_of(operator: Any) -> str:
    return f"torch_npu.{name}" if (name := fused_name(operator)) else str(operator).removesuffix(".default")


class OperatorCall:
    """Is made before the operator runs, since it may write to its arguments."""

    draws = False

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], saved: Saved) -> None:
        self._operator, self._arguments, self._saved = operator, (args, kwargs), saved
        self._given = list({id(tensor): tensor for tensor in tensors_in(args, kwargs)}.values())
        self._formats = [format_of(tensor) for tensor in self._given]
        self._before = copy_tensors(self._given, CPU, {})
        self.values: dict[str, Value] = {}
        self._destroyed: set[str] = set()
        self.dtypes = {tensor.dtype for tensor in self._given}
        self.wide: Dtypes = {}
        self.same_code = fused_name(operator) is None

    def judge(self, result: Any, rules: Rules, *, is_gradient: bool) -> dict[str, LeafComparison] | None:
        """Judge what the device returned and wrote. None means that the CPU cannot run the operator."""
        self._find_destroyed()
        actual = self._results(result, *self._arguments)
        conversions = *widenings(self._given), {}
        truth, self.wide = find_truth(conversions, lambda dtypes: self.on_cpu(Setting(dtypes), actual))
        if truth is None:
            return None
        for label in [label for label in truth if self._is_private(label, actual[label], truth[label])]:
            self._saved[actual[label].untyped_storage()] = truth.pop(label)
        before = self._written(*self._placed(self._before, CPU), in_place_only=True)
        values = {
            label: Value(label, on_host(actual[label]), expected, before=before.get(label), is_gradient=is_gradient)
            for label, expected in truth.items()
        }
        if rules.standard._same_dtype or rules.standard._needs_baseline:
            cpu = self.on_cpu(Setting(), values) or {}
            values = {label: dataclasses.replace(value, cpu=cpu.get(label)) for label, value in values.items()}
        self.values = values
        return judge(values, self, rules)

    def judge_draws(self, result: Any, rules: Rules, seed: int) -> dict[str, LeafComparison] | None:
        """Judge an operator that drew random numbers. Results after its first are in each device's own form."""
        self._find_destroyed()
        found = self._results(result, *self._arguments).items()
        actual = {key: on_host(each) for key, each in found if key == "output[0]" or not key.startswith("output[")}
        if base_name(self._operator) == "native_dropout" and result[1].dtype != torch.bool:
            self._saved[result[1].untyped_storage()] = _kept_by_dropout(self._given[0], *result)
        with preserved_random_state():
            torch.manual_seed(seed)
            return judge_draws(actual, self, rules)

    def _find_destroyed(self) -> None:
        """Note the arguments that the operator changed, though its schema says that it only reads them."""
        declared = {storage_key(each) for each in self._written(*self._arguments).values()}
        before = dict(zip(map(id, self._given), self._before, strict=True))
        self._destroyed = {
            name
            for name, tensor in _named(*self._arguments).items()
            if storage_key(tensor) not in declared
            and id(tensor) in before
            and not same_bits(tensor, before[id(tensor)])
        }

    def describe(self) -> str:
        """Return the call, with the dtype, shape and layout of each tensor, and the known defects that fit it."""
        texts = dict(zip(map(id, self._given), map(_describe, self._before, self._formats), strict=True))

        def spell(value: Any) -> str:
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(spell, value[:4]))}{', ...' * (len(value) > 4)}]"
            return texts.get(id(value)) or repr(value)

        args, kwargs = self._arguments
        parts = (*map(spell, args), *(f"{key}={spell(value)}" for key, value in kwargs.items()))
        call = f"{name_of(self._operator)}({', '.join(parts)})"
        return "\n  ".join([call, *known_defects.of_operator(self._operator, args, kwargs)])

    def reproducer(self, title: str) -> Reproducer:
        args, kwargs = self._placed(self._device_copies({}), backend().device)
        expected = {
            label: expecting(value.truth, value.actual.dtype, actual=value.actual, baseline=value.cpu)
            for label, value in self.values.items()
            if value.truth is not None
        }
        suffix, named = AFTER.format(""), _named(args, kwargs)
        return Reproducer(
            title,
            self._operator,
            args,
            kwargs,
            outputs={label: each for label, each in expected.items() if not label.endswith(suffix)},
            after={label.removesuffix(suffix): each for label, each in expected.items() if label.endswith(suffix)},
            on_host={name for name, tensor in named.items() if tensor.is_cpu and backend().device != CPU},
        )

    def on_cpu(self, setting: Setting, wanted: Collection[str]) -> Values | None:
        if (function := cpu_reference(self._operator)) is None:
            return None
        with optional_run(), refuse_collectives("reference"):
            tensors = copy_tensors(self._before, CPU, setting.dtypes)
            for index, given in enumerate(self._given):
                if (own := self._saved.get(given.untyped_storage())) is not None:
                    is_float = own.is_floating_point() and given.is_floating_point()
                    tensors[index] = own.to(own.dtype if setting.dtypes or not is_float else given.dtype, copy=True)
            return self._run(function, tensors, CPU, setting, wanted)
        return None

    def on_device(self, setting: Setting, wanted: Collection[str]) -> Values | None:
        if not several_ranks():
            with optional_run(on_device=True):
                return self._run(self._operator, self._device_copies(setting.dtypes), backend().device, setting, wanted)
        return None

    def _run(
        self,
        function: Any,
        tensors: list[torch.Tensor],
        device: torch.device,
        setting: Setting,
        wanted: Collection[str],
    ) -> Values:
        for tensor, given in zip(tensors, self._given, strict=True):
            if setting.perturb and given.numel() and (given.is_floating_point() or given.is_complex()):
                overwrite(tensor, setting.perturb(on_host(tensor), given.dtype, False))
        args, kwargs = self._placed(tensors, device, setting.dtypes)
        with setting.context():
            result = function(*args, **kwargs)
        return {label: on_host(each) for label, each in self._results(result, args, kwargs).items() if label in wanted}

    def _device_copies(self, dtypes: Dtypes) -> list[torch.Tensor]:
        copies = copy_tensors(self._before, backend().device, dtypes)
        for index, (given, format) in enumerate(zip(self._given, self._formats, strict=True)):
            if given.is_cpu:
                copies[index] = copies[index].cpu()
            elif format not in PLAIN:
                copies[index] = backend().cast_format(copies[index], format)
        return copies

    def _placed(self, tensors: list[torch.Tensor], device: torch.device, dtypes: Dtypes | None = None) -> Any:
        """Return `args` and `kwargs` with these tensors, and with the devices and dtypes that go with them."""
        copies = dict(zip(map(id, self._given), tensors, strict=True))

        def place(leaf: Any) -> Any:
            if isinstance(leaf, torch.Generator):  # the caller's own must not move
                return None
            if isinstance(leaf, torch.dtype):
                return (dtypes or {}).get(leaf, leaf)
            return CPU if isinstance(leaf, torch.device) and device == CPU else copies.get(id(leaf), leaf)

        return _pytree.tree_map(place, self._arguments)

    def _written(self, args: Any, kwargs: dict[str, Any], *, in_place_only: bool = False) -> Values:
        found = {AFTER.format(name): _named(args, kwargs)[name] for name in self._destroyed}
        for position, argument in enumerate(self._operator._schema.arguments):
            is_written = argument.alias_info and argument.alias_info.is_write
            # The schemas of the batch norms do not say that they update their statistics.
            if (is_written or argument.name.startswith("running_")) and not (in_place_only and argument.is_out):
                key = position if position < len(args) else argument.name
                value = args[key] if position < len(args) else kwargs.get(argument.name)
                found |= {AFTER.format(path): each for path, each in _tensors(value, f"argument {key}").items()}
        return found

    def _results(self, result: Any, args: Any, kwargs: dict[str, Any]) -> Values:
        written = self._written(args, kwargs)
        returned = _tensors(result, "output").items()
        return {path: each for path, each in returned if not any(each is other for other in written.values())} | written

    def _is_private(self, label: str, actual: torch.Tensor, truth: torch.Tensor) -> bool:
        """Tell whether this result is for the backward operator alone. It is judged by what that one makes of it."""
        name = base_name(self._operator).lstrip("_")
        if not label.startswith("output[") or label == "output[0]" or "backward" in name or "_grad" in name:
            return False
        is_unlike = actual.shape != truth.shape or actual.dtype in (torch.int8, torch.uint8)
        may_be_unlike = name in operators.POOLS or name.startswith(operators.SAVING_STATISTICS)
        return name.startswith(operators.SAVING_IN_OWN_FORM) or (is_unlike and may_be_unlike)


def _kept_by_dropout(input: torch.Tensor, output: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    """Return the CPU's form of a card's mask. The result shows it, except where the input is zero."""
    by_the_device = torch.ops.aten.native_dropout_backward(torch.ones_like(input), packed, 2.0)
    return torch.where(on_host(input) == 0, on_host(by_the_device), on_host(output)) != 0


def _tensors(value: Any, path: str) -> Values:
    return {where: leaf for where, leaf in leaves(value, path) if isinstance(leaf, torch.Tensor) and is_dense(leaf)}


def _named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Values:
    parts = (_tensors(value, f"argument {key}") for key, value in (*enumerate(args), *kwargs.items()))
    return {name: tensor for part in parts for name, tensor in part.items()}


def _describe(tensor: torch.Tensor, format: Any) -> str:
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    stored = "" if format in PLAIN else f" in {format}"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}{stored}"
