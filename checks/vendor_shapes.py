"""Check the stand-ins against a torch_npu wheel: their schemas, and the shapes and dtypes of their results.

The vendor's meta functions give the shapes and dtypes. They are read from the wheel and run on meta tensors, once for
each call that the given tests make to a stand-in. The wheel is not installed.
Usage: python checks/vendor_shapes.py WHEEL [PYTEST_ARGUMENTS]   (by default tests/operators)
"""

from __future__ import annotations

import ast
import collections
import contextlib
import os
import sys
import types
import zipfile
from pathlib import Path

os.environ["NPU_TESTKIT_DEVICE"] = "sim"

import pytest
import torch
import yaml
from card_tables import KERNEL_LIST
from torch.utils import _python_dispatch as modes, _pytree as pytree

import npu_testkit as nt
from npu_testkit._sim.operators import catalogue

META_FUNCTIONS = "torch_npu/op_plugin/meta/_meta_registrations.py"
# Differences with a reason. Where the meta function and the kernel's source disagree, the stand-in follows the kernel.
KNOWN = {
    "npu_cross_entropy_loss": "the kernel gives empty z-loss results unless they are asked for",
    "npu_dropout_with_add_softmax": "the kernel's mask has a bit for each element, not a byte",
    "npu_fusion_attention_grad": "without pse, the kernel gives an empty gradient for it, not None",
    "npu_incre_flash_attention": "only if key and value differ in shape, which the simulator warns of",
    "npu_prompt_flash_attention": "the same as for npu_incre_flash_attention",
    "npu_moe_init_routing_v2": "the kernel allocates a scale for each row in static quantisation too",
    "npu_quantize": "without div_mode, the kernel packs int4 into an int32 result",
}


def meta_functions(wheel: zipfile.ZipFile) -> dict[str, object]:
    """Run the vendor's file without its imports of torch_npu, and keep what it would register."""
    import torch_npu

    functions = {}

    def impl(library, name, *rest):
        return lambda function: functions.setdefault(name, function)

    tree = ast.parse(wheel.read(META_FUNCTIONS))
    foreign = ("torch_npu", "torch.library")
    tree.body = [n for n in tree.body if not (isinstance(n, ast.ImportFrom) and n.module.startswith(foreign))]
    scope = {
        "impl": impl,
        "Library": lambda *arguments: None,
        "ErrCode": types.SimpleNamespace(**dict.fromkeys("PARAM VALUE TYPE PTR NOT_SUPPORT INTERNAL".split())),
        "ops_error": lambda code: "",
        "get_cann_version": lambda *arguments: "9.0.0",
        "get_soc_version": torch_npu.npu.get_soc_version,
    }
    for statement in tree.body:
        with contextlib.suppress(AttributeError):  # a line that needs an operator which has no stand-in
            exec(compile(ast.Module([statement], []), META_FUNCTIONS, "exec"), scope)
    return functions


def schema_differences(wheel: zipfile.ZipFile) -> tuple[int, list[str]]:
    def arguments(schema):
        """Keywords may come in any order."""
        listed = [(argument.name, argument.default_value, argument.kwarg_only) for argument in schema.arguments]
        return [each for each in listed if not each[2]] + sorted((each for each in listed if each[2]), key=str)

    listed = [torch._C.parse_schema(entry["func"]) for entry in yaml.safe_load(wheel.read(KERNEL_LIST))["custom"]]
    compared, differences = 0, []
    for theirs in listed:
        operator = catalogue.built_in().get(theirs.name)
        if operator and operator.signatures() and not theirs.overload_name:
            ours = arguments(getattr(torch.ops.npu, theirs.name).default._schema)
            compared += 1
            if ours != arguments(theirs):
                differences.append(f"{theirs.name}: {[a for a in arguments(theirs) if a not in ours]} in the wheel")
    return compared, differences


def described(result):
    return [(list(leaf.shape), leaf.dtype) for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


class Comparer:
    """Wraps the function through which every stand-in is called."""

    def __init__(self, call, functions):
        self.call, self.functions = call, functions
        self.agreed, self.refused, self.differences = collections.Counter(), {}, {}

    def __call__(self, operator, /, *args, **kwargs):
        result = self.call(operator, *args, **kwargs)
        name = operator.name
        if operator is catalogue.built_in().get(name) and name in self.functions and "out" not in kwargs:
            with modes._disable_current_modes(), torch.no_grad():
                self.compare(name, described(result), args, kwargs)
        return result

    def compare(self, name, ours, args, kwargs):
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), (args, kwargs))
        try:
            theirs = described(self.functions[name](*args, **kwargs))
        except Exception as error:  # its checks are a card's limits, which the tests of the maths do not keep to
            self.refused[name] = f"{type(error).__name__}: {error}"[:160]
            return
        if ours == theirs:
            self.agreed[name] += 1
        else:
            self.differences.setdefault(name, f"{ours}, but the vendor has {theirs}, for {described((args, kwargs))}")


def main(path: str, *pytest_arguments: str) -> int:
    nt.compat.install()
    nt.device()
    from npu_testkit._sim.operators import calling

    wheel = zipfile.ZipFile(path)
    comparer = calling.call = Comparer(calling.call, meta_functions(wheel))
    compared, schemas = schema_differences(wheel)
    code = pytest.main(["-q", *(pytest_arguments or [str(Path(__file__).parents[1] / "tests/operators")])])

    with_meta = catalogue.built_in().keys() & comparer.functions.keys()
    unchecked = with_meta - comparer.agreed.keys() - comparer.differences.keys()
    for name in sorted(unchecked):
        print(f"not checked: {name}: {comparer.refused.get(name, 'no test calls it')}")
    for name, text in sorted(comparer.differences.items()):
        print(f"known: {name}: {KNOWN[name]}" if name in KNOWN else f"DIFFERENT: {name}: {text}")
    print(*(f"SCHEMA: {text}" for text in schemas), sep="\n")
    print(
        f"{compared - len(schemas)} of {compared} schemas have the vendor's arguments and defaults. Of "
        f"{len(with_meta)} stand-ins with a meta function, {len(comparer.agreed.keys() - comparer.differences.keys())} "
        f"agree with it in every call, {len(comparer.differences)} differ, and {len(unchecked)} were not checked."
    )
    return int(bool(code or schemas or comparer.differences.keys() - KNOWN.keys()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
