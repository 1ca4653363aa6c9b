"""Write the simulator's table of torch_npu's kernels from a wheel, or check that the table is up to date.

The wheel is read, never installed or imported. Usage: python checks/card_tables.py [--write] WHEEL
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import zipfile
from pathlib import Path

import torchgen
import yaml
from torchgen.gen import parse_native_yaml

from npu_testkit._sim.limits import wheel

KERNEL_LIST = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
# On a card nothing calls these: torch picks them for the CPU alone, or torch_npu replaces their only caller.
NEVER_REACHED = re.compile(r"_for_cpu|mkldnn|^_test_|^_foobar|^slow_conv|^_weight_norm_interface|^_efficientzerotensor")


def family(overload: str) -> str:
    return overload.partition(".")[0].strip("_")


def without_kernel(implemented: set[str]) -> set[str]:
    """Return the aten overloads that end in torch's CPU fall-back."""
    folder = Path(torchgen.__file__).parent / "packaged/ATen/native"
    functions, indices = parse_native_yaml(str(folder / "native_functions.yaml"), str(folder / "tags.yaml"))
    on_cpu = {str(name) for key, index in indices.items() if key.name == "CPU" for name in index.index}
    direct, wrappers = set(), set()
    for function in functions:
        name = str(function.func.name)
        target = str(function.structured_delegate or name)
        if {name, target} & implemented or function.has_composite_implicit_autograd_kernel:
            continue
        if function.has_composite_explicit_autograd_kernel:
            wrappers.add(name)
        elif target in on_cpu and not function.has_composite_explicit_autograd_non_functional_kernel:
            direct.add(name)
    # The simulator runs a wrapper such as copysign.Scalar whole. On a card it calls another overload of its family.
    families = {family(name) for name in direct} - {family(name) for name in implemented}
    families -= {family(str(f.func.name)) for f in functions if f.has_composite_explicit_autograd_non_functional_kernel}
    found = direct | {name for name in wrappers if family(name) in families}
    return {f"aten::{name}" for name in found if not NEVER_REACHED.search(name)}


def facts(path: Path) -> dict[str, list[str]]:
    listed = yaml.safe_load(zipfile.ZipFile(path).read(KERNEL_LIST))
    entries = {}
    for section, namespace in (("supported", "aten"), ("autograd", "aten"), ("custom", "npu")):
        for entry in listed[section]:
            entry = {"func": entry} if isinstance(entry, str) else entry
            entries[f"{namespace}::{entry['func'].partition('(')[0]}"] = entry

    def having(*kinds: str) -> set[str]:
        """The overloads with exactly these kinds of kernel, except those whose aclnn kernel takes any format."""
        return {
            name
            for name, entry in entries.items()
            if set(re.findall("acl_op|op_api", entry.get("impl_ns", ""))) == set(kinds)
            and not entry.get("internal_format_opapi")
            and "_foreach_" not in name
        }

    tables = {
        "wheel": {" ".join(path.name.split("-")[:2])},
        "no_kernel": without_kernel({name.removeprefix("aten::") for name in entries}),
        "aclop_only": having("acl_op"),
        "base_formats_only": having("op_api"),
        "formats_by_aclop": having("acl_op", "op_api"),
    }
    return {key: sorted(names) for key, names in tables.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="a torch_npu wheel of the same version as the installed torch")
    parser.add_argument("--write", action="store_true", help="replace the table")
    options = parser.parse_args()
    new = facts(options.wheel)
    print(", ".join(f"{key}: {len(names)}" for key, names in new.items()))
    if options.write:
        wheel.FILE.write_text(json.dumps(new, indent=0) + "\n", encoding="utf-8")
    old = json.loads(wheel.FILE.read_text(encoding="utf-8"))
    for key in new:
        for name in sorted(set(new[key]) ^ set(old.get(key, ()))):
            print(f"{key}: {name} is only in {'the wheel' if name in new[key] else 'our table'}")
    return int(new != old)


if __name__ == "__main__":
    sys.exit(main())
