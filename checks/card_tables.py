"""Write the simulator's tables of torch_npu's kernels from the installed wheel, or check that they are up to date.

Usage: python -m cardless -- -m checks.card_tables [--write]
"""

import argparse
import collections
import json
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch_npu
import torchgen
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only
from torchgen.gen import parse_native_yaml

from cardless import NOTICE, launch
from npu_testkit._cli.survey import cases
from npu_testkit._device.selection import backend
from npu_testkit._sim.distributed import operators  # noqa: F401  # they list themselves as stand-ins
from npu_testkit._sim.limits import survey, wheel
from npu_testkit._sim.operators import catalogue, schemas
from npu_testkit._sim.signature import find_operator

KERNEL_LIST = Path(torch_npu.__file__).parent / "csrc/aten/npu_native_functions_by_codegen.yaml"
# On a card nothing calls these: torch picks them for the CPU alone, or torch_npu replaces their only caller.
NEVER_REACHED = re.compile(r"_for_cpu|mkldnn|^_test_|^_foobar|^slow_conv|^_weight_norm_interface|^_efficientzerotensor")
SURVEYED = {case.name for case in cases.CASES}  # a survey has a result for each, so the simulator must see it
SHAPES = (4,), (4, 4), (2, 4, 4), (2, 4, 4, 4)
PLAIN_VALUES = {"number": 2, "int": 0, "float": 0.5, "bool": False, "List[int]": [0]}


def bare(name):
    return name.removeprefix("aten::").partition(".")[0]


def by_torchs_table(implemented):
    """Yield the aten overloads for which torch_npu has no kernel, each with what torch then does."""
    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    functions, indices = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    on_cpu = {str(name) for key, index in indices.items() if key.name == "CPU" for name in index.index}
    for function in functions:
        name = str(function.func.name)
        target = str(function.structured_delegate or name)
        if name in implemented or function.has_composite_implicit_autograd_kernel or NEVER_REACHED.search(name):
            continue
        is_composite = function.has_composite_explicit_autograd_non_functional_kernel
        if target in implemented:
            yield "whole", f"aten::{name}"
        elif is_composite or function.has_composite_explicit_autograd_kernel:
            # These would only reach the same kernels more slowly.
            is_plain = function.func.arguments.tensor_options or function.is_view_op or "view_copy" in function.tags
            if f"aten::{bare(name)}" in SURVEYED:
                yield "whole", f"aten::{name}"
            elif not (is_plain or "_foreach_" in name):
                yield "composed", f"aten::{name}"
        elif target in on_cpu:
            yield "no_kernel", f"aten::{name}"


def host_numbers(name, *, jit):
    """Tell whether it refuses a 0-dim CPU tensor in each place where it takes one on the device."""
    operator, refusals = find_operator(name), []
    given = [each for each in operator._schema.arguments if not each.kwarg_only]
    others = [each.name for each in given[1:] if "Tensor" in str(each.type) and "List" not in str(each.type)]
    for other in others:
        raised = []
        for device in ("npu", "cpu"):
            call = {each.name: PLAIN_VALUES.get(str(each.type)) for each in given if not each.has_default_value()}
            call |= {each.name: torch.ones(4).npu() for each in given if str(each.type) == "Tensor"}
            try:
                operator(*(call | {other: torch.ones(()).to(device)}).values())
            except RuntimeError:
                raised.append(device)
        refusals += [] if "npu" in raised else [bool(raised)]
    return wheel.REFUSED * (bool(refusals) and all(refusals))


def outcome(operator, dtype, shape):
    """Return what the wheel does unlike the CPU, or None if such a call says nothing."""
    required = [each for each in operator._schema.arguments if not (each.has_default_value() or each.kwarg_only)]
    values = PLAIN_VALUES | {"Tensor": torch.ones(shape, dtype=dtype)}
    args = [[2] * each.N if (each.N or 0) > 1 else values.get(str(each.type)) for each in required]
    if dtype == torch.bool and any(str(each.type) == "number" for each in required):  # the number's type decides
        return None
    try:
        expected = tree_leaves(operator(*args))[0].dtype
    except Exception:
        return None
    args = tree_map_only(torch.Tensor, torch.Tensor.npu, args)
    downloads = launch.counter("downloads")
    try:
        with backend().cpu_fallbacks() as handed_over:
            actual = tree_leaves(operator(*args))[0].dtype
    except RuntimeError:
        return wheel.REFUSED if launch.counter("downloads") == downloads else None
    return wheel.FALLS_BACK if handed_over else "" if actual == expected else str(actual).removeprefix("torch.")


def by_dtype(name, *, jit):
    """Return what differs from the CPU in each dtype, whatever the shape."""
    found = {}
    for dtype in (each for each in survey.DTYPES if not (jit and "complex" in each)):
        outcomes = {outcome(find_operator(name), getattr(torch, dtype), shape) for shape in SHAPES} - {None}
        if outcomes:
            found[dtype] = outcomes.pop() if len(outcomes) == 1 else ""
    is_about_dtypes = set(found.values()) != {wheel.REFUSED}
    return " ".join(f"{dtype}={each}" for dtype, each in found.items() if each and is_about_dtypes)


def tried(names, trial, *, jit=False):
    """Call each operator in a child process, which is replaced when the call crashes it."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "lines")).touch()
        while rest := names[len(file.read_text().splitlines()) :]:
            if not (child := os.fork()):
                torch.npu.set_compile_mode(jit_compile=jit)
                with file.open("ab", buffering=0) as lines:
                    for name in rest:
                        lines.write(f"\n{name}\t"[not lines.tell() :].encode())
                        lines.write(trial(name, jit=jit).encode())
                os._exit(0)
            os.waitpid(child, 0)
        return {name: text for name, text in (line.split("\t") for line in file.read_text().splitlines()) if text}


def can_be_tried(name):
    operator = find_operator(name)
    schema, is_random = operator._schema, torch.Tag.nondeterministic_seeded in operator.tags
    takes_a_tensor = any(str(each.type) == "Tensor" for each in schema.arguments[:2])
    return takes_a_tensor and schema.returns and not (schema.is_mutable or operator.is_view or is_random)


def facts():
    listed, entries = yaml.safe_load(KERNEL_LIST.read_text(encoding="utf-8")), {}
    for section, namespace in (("supported", "aten"), ("autograd", "aten"), ("custom", "npu")):
        for entry in listed[section]:
            entry = {"func": entry} if isinstance(entry, str) else entry
            entries[f"{namespace}::{entry['func'].partition('(')[0]}"] = entry
    kinds = {name: set(re.findall("acl_op|op_api", entry.get("impl_ns", ""))) for name, entry in entries.items()}

    def having(*wanted):
        """The overloads with exactly these kinds of kernel, except those whose aclnn kernel takes any format."""
        names = (name for name, entry in entries.items() if not entry.get("internal_format_opapi"))
        return sorted(name for name in names if kinds[name] == set(wanted) and "_foreach_" not in name)

    tables = collections.defaultdict(list)
    for key, name in sorted(by_torchs_table({name.removeprefix("aten::") for name in entries})):
        tables[key].append(name)
    own = sorted(name for name in entries if name.startswith("aten::") and hasattr(torch.ops.aten, bare(name)))
    own = list(filter(torch._C._dispatch_has_kernel, own))
    pointwise = [name for name in own if torch.Tag.pointwise in find_operator(name).tags and "out" not in name]
    own = [name for name in own if not (find_operator(name)._schema.is_mutable or "_foreach_" in name)]
    own = [name for name in own if kinds[name] or name in pointwise]
    simple = list(filter(can_be_tried, sorted([*own, *tables.pop("whole")])))
    return {
        "wheel": [f"torch_npu {torch_npu.__version__}"],
        **tables,
        "allocating": own,
        "aclop_only": having("acl_op"),
        "base_formats_only": having("op_api"),
        "formats_by_aclop": having("acl_op", "op_api"),
        "no_host_numbers": list(tried(pointwise, host_numbers)),
        "by_dtype": tried(simple, by_dtype),
        "by_dtype_under_jit": tried(simple, by_dtype, jit=True),
    }


def schema_lines():
    """The schemas of the operators that have a stand-in."""
    found = torch._C._jit_get_schemas_for_operator
    names = sorted(f"{space}::{name}" for name in catalogue.built_in() for space in ("npu", "atb"))
    return "".join(f"{schema}\n" for name in names for schema in sorted(found(name), key=lambda x: x.overload_name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the table")
    parser.add_argument("--schemas", action="store_true", help="only the schemas, which takes seconds")
    options = parser.parse_args()
    if writes := options.write:
        schemas.FILE.write_text(schema_lines(), encoding="utf-8")
    if schemas.FILE.read_text(encoding="utf-8") != schema_lines():
        return f"{schemas.FILE.name} is out of date"
    if options.schemas:
        return 0
    warnings.simplefilter("ignore")
    launch.shapes_only = True
    new = facts()
    print(", ".join(f"{key}: {len(names)}" for key, names in new.items()), NOTICE, sep="\n")
    if writes:
        wheel.FILE.write_text(json.dumps(new, indent=0) + "\n", encoding="utf-8")
    old = json.loads(wheel.FILE.read_text(encoding="utf-8"))
    for key in new:
        ours, theirs = (set(each.items() if isinstance(each, dict) else each) for each in (old.get(key, ()), new[key]))
        for entry in sorted(ours ^ theirs):
            print(f"{key}: {entry} is only in {'the wheel' if entry in theirs else 'our table'}")
    return int(new != old)


if __name__ == "__main__":
    sys.exit(main())
