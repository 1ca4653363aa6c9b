"""`roles=`: the arguments that a call only writes, may overwrite, or needs as they are."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from npu_testkit._base import probe_settings, walker
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Call, Case
from npu_testkit._execution.copying import copy_tensors, is_dense, storage_key
from npu_testkit._probes.embedding import sentinel

GivenRoles = Mapping[str, str] | Mapping[int, str] | Mapping[str | int, str]
Roles = Mapping[str, str]
"""By the name of a tensor, such as "argument 1"."""


def read_roles(roles: object) -> dict[str | int, str]:
    if roles is None:
        return {}
    if not isinstance(roles, Mapping):
        raise TypeError(f'roles must be a dict such as {{"out": "output"}}, not {type(roles).__name__}')
    for key, role in roles.items():
        if not isinstance(key, (str, int)) or isinstance(key, bool):
            raise TypeError(f"the keys of roles are parameter names or positions, not {key!r}")
        if not isinstance(role, str) or role.strip().lower() not in probe_settings.ROLES:
            raise ValueError(
                f"roles gives {key!r} the role {role!r}; valid roles are {', '.join(probe_settings.ROLES)}"
            )
    return {key: role.strip().lower() for key, role in roles.items()}


def parameters_of(call: Call) -> dict[str, tuple[inspect.Parameter | None, str | int | None]]:
    """Return the function's parameters by name, each with the position or keyword that gives it, if one does."""
    function: Any = getattr(call.function, "_init_fn", call.function)  # of a custom operator
    found: dict[str, tuple[inspect.Parameter | None, str | int | None]] = {}
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        for position, (name, parameter) in enumerate(signature.parameters.items()):
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and position < len(call.args)
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                found[name] = parameter, position if is_positional else None
    schema = getattr(getattr(function, "default", function), "_schema", None)
    for position, argument in enumerate(schema.arguments if schema else ()):
        found[argument.name] = None, position if position < len(call.args) else None
    return found | {key: (found.get(key, (None,))[0], key) for key in call.kwargs}


def resolve(given: Mapping[str | int, str], case: Case) -> dict[str, str]:
    """Return the role of each tensor, and of each other argument, that has one. The project's defaults come first.

    Raises:
        ValueError: A key of `given` matches nothing.
    """
    call, defaults = case.subject, probe_settings.roles()
    if not given and not defaults:
        return {}
    parameters = parameters_of(case.reference) | parameters_of(call)
    arguments: dict[object, Any] = dict((*enumerate(call.args), *call.kwargs.items()))
    names = {id(tensor): name for name, tensor in call.tensors.items()}
    order, roles = list(parameters_of(call)), {}
    for key, role in (*defaults.items(), *given.items()):
        own = [name for name in call.tensors if name.partition(" ")[2] == str(key)]
        if case.is_test:  # its arguments are the tensors that it puts on the device
            place = None
        elif isinstance(key, int) and key not in arguments:  # counted from the end, or given by keyword
            named = order[key] if 0 <= key < len(order) else None
            place = len(call.args) + key if key < 0 else named
        else:
            place = parameters[key][1] if isinstance(key, str) and key in parameters else key
        if place in arguments:
            own = [names[id(tensor)] for tensor in walker.tensors(arguments[place]).values()] or [f"argument {place}"]
        elif not own and key in given and (case.is_test or key not in parameters):
            known = [] if case.is_test else list(parameters)
            count = sum(name.startswith("argument") for name in call.tensors) if case.is_test else len(call.args)
            raise ValueError(
                f"roles names {key!r}, which this call does not have; it has {count} positional arguments"
                + (f", and the parameters {', '.join(known)}" if known else "")
            )
        roles.update(dict.fromkeys(own, role))
    return roles


def poisoned(case: Case, roles: Roles, *, finite: bool) -> Case:
    """Return the case with poison in its output arguments, which keep their layouts."""
    keys = [storage_key(tensor) for tensor in case.inputs.values()]
    places = list(map(id, (*case.subject.args, *case.subject.kwargs.values())))
    values = {}
    for name, tensor in case.inputs.items():
        # One that is also an input, as in a call that works in place, must keep its values.
        is_alone = keys.count(storage_key(tensor)) == 1 and places.count(id(case.subject.tensors[name])) < 2
        if roles.get(name) == "output" and is_dense(tensor) and is_alone:
            (copy,) = copy_tensors([tensor], tensor.device, {})
            values[name] = copy.fill_(sentinel(tensor.dtype, finite=finite))
    return case.with_values(values)


def with_roles(case: Case, roles: Roles) -> Case:
    if not roles:
        return case
    scratch = frozenset(name for name, role in roles.items() if role == "scratch")
    return poisoned(case.with_values({}, scratch=scratch), roles, finite=backend().saturates())
