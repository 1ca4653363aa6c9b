"""`inputs=`: a function that makes a check's arguments, and whose int defaults are the sizes to vary."""

from __future__ import annotations

import dataclasses
import inspect
import random
from collections.abc import Mapping
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch

from npu_testkit._checks.options import Arguments
from npu_testkit._execution.case import Call, Case, align, describe_call
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.running import let_through
from npu_testkit._execution.setting import NotApplicableError
from npu_testkit._probes.resizing import Dimension, refuse_huge_inputs
from npu_testkit._probes.roles import parameters_of, resolve, with_roles


class InputFunction:
    """The user's function. If `names` is set, what it returns is passed by those keywords."""

    def __init__(self, function: object, seed: int) -> None:
        if not callable(function):
            raise TypeError(f"inputs must be a function that returns the arguments, not {type(function).__name__}")
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if lacking := [each.name for each in named if each.default is each.empty]:
            raise TypeError(f"every parameter of the inputs function needs a default, and {lacking[0]} has none")
        self._function, self._seed = function, seed
        self.names: list[str] = []
        self.defaults: dict[str, int] = {
            each.name: each.default for each in named if type(each.default) is int and each.kind != each.POSITIONAL_ONLY
        }

    def __call__(self, **sizes: int) -> Arguments:
        """Return the arguments for these sizes. The values depend on the sizes and the seed alone."""
        with preserved_random_state(), torch.enable_grad():  # type: ignore[no-untyped-call, unused-ignore]
            random.seed(self._seed)
            np.random.seed(self._seed % 2**32)
            torch.manual_seed(self._seed)
            made = self._function(**sizes)
        if isinstance(made, Mapping) and all(isinstance(key, str) for key in made):
            return (), dict(made)
        if not isinstance(made, (torch.Tensor, tuple, list)):
            raise TypeError(
                "the inputs function must return a tuple of arguments, one tensor, or a dict of keyword arguments, "
                f"not {type(made).__name__}"
            )
        args = (made,) if isinstance(made, torch.Tensor) else tuple(made)
        return ((), dict(zip(self.names, args, strict=True))) if self.names else (args, {})


def _merged(call: Call, made: Arguments) -> Arguments:
    """Return a call's arguments with those that were made in the place of its own. A method keeps its `self`."""
    names = list(parameters_of(call))
    start = int(names[:1] in (["self"], ["cls"]) and bool(call.args) and not isinstance(call.args[0], torch.Tensor))
    end = start + len(made[0])
    args = (*call.args[:start], *made[0], *call.args[end:])
    kwargs = {key: value for key, value in call.kwargs.items() if key not in names[start:end]}
    by_position = {names.index(key): key for key in made[1] if key in names[: len(args)]}
    args = tuple(made[1][by_position[at]] if at in by_position else value for at, value in enumerate(args))
    return args, kwargs | {key: value for key, value in made[1].items() if key not in by_position.values()}


class GivenSizes:
    """The sizes of a check that has an `inputs` function. `roles` are as the user gave them."""

    def __init__(self, function: InputFunction, plain: Case, roles: Mapping[str | int, str]) -> None:
        self._function, self._plain, self._roles = function, plain, roles
        self._made = WeakKeyDictionary[Call, tuple[dict[str, int], Mapping[str, torch.Tensor]]]()
        self._made[plain.subject] = function.defaults, plain.values

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return [Dimension(self._axes(key, size), size, parameter=key) for key, size in self._function.defaults.items()]

    def size_in(self, case: Case, dimension: Dimension) -> int:
        return self._made.get(case.subject, (self._function.defaults,))[0][dimension.parameter]

    def resize(self, case: Case, sizes: Mapping[Dimension, int]) -> Case:
        earlier, values = self._made.get(case.subject, ({}, None))
        if values is None or any(values.get(name) is not tensor for name, tensor in case.values.items()):
            raise NotApplicableError("a probe has changed the values that the inputs function gave")
        refuse_huge_inputs(case, sizes)
        return self._make(earlier | {dimension.parameter: size for dimension, size in sizes.items()})

    def describe(self, case: Case, varied: list[Dimension]) -> str:
        return f"inputs({', '.join(f'{each.parameter}={self.size_in(case, each)}' for each in varied)})"

    def _make(self, sizes: dict[str, int]) -> Case:
        try:
            arguments = self._function(**sizes)
        except Exception as error:
            let_through(error)
            if isinstance(error, ValueError):
                raise NotApplicableError("the inputs function rules it out") from None
            raise NotApplicableError(f"the inputs function fails with {type(error).__name__}: {error}") from error
        case = self._rebuild(arguments)
        self._made[case.subject] = sizes, case.values
        return case

    def _rebuild(self, made: Arguments) -> Case:
        """Return the check's case for other arguments."""
        plain, arguments = self._plain, _merged(self._plain.subject, made)
        subject, reference = (
            describe_call(call.function, *arguments, captures=bool(call.captured))
            for call in (plain.subject, plain.reference)
        )
        staying = plain.subject.resident & subject.tensors.keys()
        subject = dataclasses.replace(subject, resident=subject.resident | staying)
        case = dataclasses.replace(plain, subject=subject, reference=align(reference, subject), values={})
        return with_roles(case, resolve(self._roles, case))

    @cached_property
    def _default_inputs(self) -> dict[str, torch.Tensor]:
        return self._rebuild(self._function()).inputs

    def _axes(self, parameter: str, size: int) -> tuple[tuple[str, int], ...]:
        """Find the axes that a parameter sets, by giving it another value."""
        plain = self._default_inputs
        for other in (size // 2 or 2, 2 * size, size + 1):
            try:
                changed = self._make({**self._function.defaults, parameter: other}).inputs
            except NotApplicableError:
                continue
            return tuple(
                (name, axis)
                for name, tensor in plain.items()
                if is_dense(tensor) and name in changed and changed[name].dim() == tensor.dim()
                for axis, length in enumerate(tensor.shape)
                if changed[name].shape[axis] != length
            )
        return ()
