"""A trace as JSON data that refers to stored tensors by number, and back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from npu_testkit._checks.layers.names import join
from npu_testkit._checks.layers.trace import Call, Role, Source, Trace, Value
from npu_testkit._checks.layers.walker import NO_CALLER
from npu_testkit._storage.trees import dtype_name, parse_dtype

KIND = "layer recording"
FORMAT_VERSION = 1

_NAMED_BY_MODULE = (Role.PARAMETER_GRADIENT, Role.BUFFER)


def encode(trace: Trace, number_of: Callable[[Source], int]) -> dict[str, Any]:
    def numbers(tensors: Mapping[str, Source]) -> dict[str, int]:
        return {name: number_of(tensor) for name, tensor in tensors.items()}

    calls = [
        {
            "name": call.name,
            "caller": key[0],
            "parent": call.parent.key if call.parent else NO_CALLER,
            "recomputed": call.recomputed,
            "own_gradients": call.own_gradients,
            "repeats": call.repeats,
            "differentiable": sorted(call.differentiable),
        }
        for key, call in trace.calls.items()
    ]
    values = (value for by_path in trace.values.values() for value in by_path.values())
    return {
        "calls": calls,
        "values": [[v.call.key, v.role.name.lower(), v.path, number_of(v.source), v.order] for v in values],
        "draws": [[place, kind, number_of(tensor)] for (place, kind, _), tensor in trace.draws.items()],
        "other_gradients": numbers(trace.other_gradients),
        "other_buffers": numbers(trace.other_buffers),
        "extras": numbers(trace.extras),
        "aliases": {path: bool(each.aliases) for path, each in trace.record.tensors.items()},
        "event_count": trace.event_count,
        "turned_off": sorted(trace.turned_off),
        "dtype": dtype_name(trace.dtype),
    }


def decode(
    document: Mapping[str, Any], tensors: Sequence[Source], names: Mapping[str, str], *, gradients: bool
) -> Trace:
    """Return the trace as if it had been recorded with only these modules and weights in view.

    Args:
        document: What `encode` returned.
        tensors: The tensors, by number.
        names: By the recording's name, the model's. The code of a module that has none counts as its caller's.
        gradients: Whether to keep the backward pass.
    """
    trace = Trace(event_count=document["event_count"], dtype=parse_dtype(document["dtype"]))
    trace.turned_off, trace.aliases = set(document["turned_off"]), document.get("aliases")
    kept: dict[int, Call] = {}
    places = {NO_CALLER: NO_CALLER}  # for each call, the key of the innermost one around it that is kept
    parents: dict[int, Call | None] = {NO_CALLER: None}
    counts: Counter[tuple[int, str]] = Counter()
    for key, entry in enumerate(document["calls"]):
        places[key], parents[key] = places[entry["caller"]], parents[entry["parent"]]
        if entry["name"] in names and (gradients or not entry["recomputed"]):
            place = (places[key], names[entry["name"]])
            call = Call(key, place[1], parents[key], entry["recomputed"], entry["own_gradients"])
            call.repeats, call.differentiable = dict(entry["repeats"]), set(entry["differentiable"])
            trace.calls[(*place, counts[place])] = kept[key] = parents[key] = call
            places[key] = key
            counts[place] += 1
    for key, role_name, path, number, order in document["values"]:
        role = Role[role_name.upper()]
        if key not in kept or (role.phase == "backward" and not gradients):
            continue
        if role in _NAMED_BY_MODULE:
            if (name := join(document["calls"][key]["name"], path)) in names:
                path = names[name].rpartition(".")[2]
            elif role is not Role.BUFFER:  # which may be a plain attribute, and is compared if the model has it too
                continue
        trace.values.setdefault((kept[key], role), {})[path] = Value(kept[key], role, path, tensors[number], order)
    counts.clear()
    for key, kind, number in document["draws"]:
        trace.draws[places[key], kind, counts[places[key], kind]] = tensors[number]
        counts[places[key], kind] += 1
    trace.extras = {path: tensors[number] for path, number in document["extras"].items()}
    trace.other_buffers = {names[name]: tensors[n] for name, n in document["other_buffers"].items() if name in names}
    if gradients:
        trace.other_gradients = {names[k]: tensors[n] for k, n in document["other_gradients"].items() if k in names}
    return trace
