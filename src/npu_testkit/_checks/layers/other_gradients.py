"""The parameter gradients that arose outside their owners' calls, or in calls that only one side made."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from npu_testkit._checks.layers.names import join
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.trace import Call, Role, Trace, Value, load

ELSEWHERE = " from outside the model's own code"


def pairs(
    trace: Trace, outcome: Outcome, model: nn.Module, found: dict[str, torch.Tensor]
) -> Iterator[tuple[Value, torch.Tensor]]:
    """Yield the reference's value for each, with this run's. `found` holds this run's by parameter name."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    expected = dict(trace.other_gradients)
    calls: dict[str, Call] = {}
    for call in trace.calls.values():
        if call in outcome.matched:
            if call.name not in calls or (calls[call.name].own_gradients and not call.own_gradients):
                calls[call.name] = call
            continue
        for path, value in trace.of(call, Role.PARAMETER_GRADIENT).items():
            name = first_names[id(parameters[join(call.name, path)])]
            expected[name] = load(expected[name]) + value.tensor if name in expected else value.source
    substitutes = {caller.name for caller, _ in outcome.strays}
    for name in {**expected, **found}:
        user = _user_of(name, calls)
        if (name in expected) != (name in found) and user.name in substitutes:
            outcome.one_sided.append(name)
            continue
        wanted = expected[name] if name in expected else torch.zeros_like(found[name])
        path = name.removeprefix(f"{user.name}.")
        if user.own_gradients and "." not in path:  # the model itself, whose own share already has that path
            path += ELSEWHERE
        value = Value(user, Role.PARAMETER_GRADIENT, path, wanted, trace.event_count + 1)
        yield value, found[name] if name in found else torch.zeros_like(value.tensor)


def _user_of(parameter: str, calls: dict[str, Call]) -> Call:
    """Return the call to charge with a gradient that its owner's calls do not account for."""
    name = parameter.rpartition(".")[0]
    if name in calls and not calls[name].own_gradients:
        return calls[name]
    name = name.rpartition(".")[0]
    while name not in calls:
        name = name.rpartition(".")[0]
    return calls[name]
