"""Calls of torch_npu's own operators: those that some tests make, and each of them with one argument changed.

As a pytest plugin, it gathers the calls into the file that its variable names.
"""

import collections
import itertools
import os
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_testkit._sim.operators import catalogue, schemas

FILE_VARIABLE = "STAND_IN_CALLS"
MOST_ELEMENTS = 300_000
DTYPES = "float16 bfloat16 float32 float64 int8 uint8 int32 int64 bool".split()
gathered = collections.defaultdict(dict)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_floats_in(dtype, call):
    return tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, call)


def pytest_collection_finish():
    from npu_testkit._sim.limits.reporting import collect_findings
    from npu_testkit._sim.operators import calling

    def keep(operator, call):
        """Keep a call that the simulator has no objection to, once for each set of options and dtypes."""
        with collect_findings() as findings:
            try:
                run(operator, *tree_map_only(torch.Tensor, torch.clone, call[0]), **call[1])
            except Exception:
                return False
        kind = str(tree_map_only(torch.Tensor, lambda each: (each.dtype, each.dim()), call))
        if not findings:
            gathered[operator.name].setdefault(kind, tree_map_only(torch.Tensor, torch.Tensor.cpu, call))
        return not findings

    def call(operator, /, *args, **kwargs):
        tensors = tensors_in((args, kwargs))
        is_plain = all(type(each) is torch.Tensor and each.numel() <= MOST_ELEMENTS for each in tensors)
        if (
            is_plain
            and operator is catalogue.built_in().get(operator.name)
            and not torch.npu.is_current_stream_capturing()
        ):
            with torch.no_grad(), _disable_current_modes(), torch.random.fork_rng(device_type="npu"):
                own = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (args, kwargs))
                if not any(each.is_meta for each in tensors) and not keep(operator, own):
                    keep(operator, with_floats_in(torch.float16, own))  # the maths is tested in wider dtypes
        return run(operator, *args, **kwargs)

    run, calling.call = calling.call, call


def pytest_sessionfinish():
    torch.save({name: list(calls.values()) for name, calls in gathered.items()}, os.environ[FILE_VARIABLE])


def changes(value):
    """Yield what an argument could be by mistake, each with a name."""
    if isinstance(value, torch.Tensor):
        yield from ((name, value.to(getattr(torch, name))) for name in DTYPES if getattr(torch, name) != value.dtype)
        yield from {"deeper": value[None], "None": None}.items()
        if value.numel() and value.dim():
            yield from {"flatter": value[0], "empty": value[:0], "higher": torch.cat([value, value[:1]])}.items()
            yield from {"wider": torch.cat([value, value[..., :1]], -1), "one-column": value[..., :1].clone()}.items()
    elif isinstance(value, bool):
        yield "flipped", not value
    elif isinstance(value, int | float):
        yield from ((str(other), type(value)(other)) for other in sorted({-1, 0, value + 1, 99} - {value}))
    elif isinstance(value, str):
        yield "unknown", "unknown"
    elif isinstance(value, list | tuple) and value:
        yield from {"none-left": value[:0], "shorter": value[:-1], "longer": value + value[-1:]}.items()
        yield from ((f"first-{name}", type(value)([other, *value[1:]])) for name, other in changes(value[0]))


@dataclass
class Entry:
    """An operator, with as much of the interface of an entry of OpInfo as the comparison uses."""

    name: str
    calls: list
    supports_autograd = True

    @property
    def full_name(self):
        return self.name

    @property
    def op(self):
        import torch_npu

        return getattr(torch_npu, self.name)

    def supported_backward_dtypes(self, device):
        return {torch.float16, torch.bfloat16, torch.float32} if catalogue.built_in()[self.name].differentiable else ()

    def samples(self, options):
        operator, count = catalogue.built_in()[self.name], min(options["samples"], len(self.calls))
        parameters = operator.parameters.parameters
        for number in sorted({int((n + options["phase"]) * len(self.calls) / count) for n in range(count)}):
            args, kwargs = call = self.calls[number]
            yield f"{self.name} as-given {number}", call
            for name in DTYPES[:3]:
                yield f"{self.name} all={name} {number}", with_floats_in(getattr(torch, name), call)
            for place, (name, value) in enumerate(zip(parameters, args, strict=False)):
                for how, other in changes(value):
                    yield f"{self.name} {name}={how} {number}", ((*args[:place], other, *args[place + 1 :]), kwargs)
            rest = itertools.islice(parameters.items(), len(args), None)
            for name, value in ({name: each.default for name, each in rest} | kwargs).items():
                for how, other in changes(value):
                    yield f"{self.name} {name}={how} {number}", (args, kwargs | {name: other})


def entries(file):
    """ATB's operators are left out: their checks are in a library that is no part of the wheel."""
    calls = torch.load(file, weights_only=False)
    return [Entry(name, calls[name]) for name in sorted(calls) if calls[name] and schemas.namespace_of(name) == "npu"]
