"""Hold the simulated package to the real torch_npu: its names, their signatures, and what a table of calls does.

Usage: python -m cardless [--chip 310P3] -- -m checks.wheel_names [--write]

The operators are left out; they have a check of their own. `--write` renews the list of the real names that the
simulator's errors use, and the outcomes in the table, which are the 910B1's.
"""

import argparse
import contextlib
import gc
import inspect
import io
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from types import ModuleType

import torch

from cardless import NOTICE

ROOT = Path(__file__).resolve().parent.parent
REAL_NAMES = ROOT / "src/npu_testkit/_sim/package/real_names.txt"
PATCHED = """torch torch.Tensor torch.nn.Module torch.UntypedStorage torch.TypedStorage torch.distributed
    torch.nn.utils.rnn.PackedSequence""".split()
# Some names belong to an instance, and cannot be seen in its class.
INSTANCES = """npu.Event() npu.Stream() npu.NPUGraph() npu.graph(npu.NPUGraph()) npu.device(0) npu.stream(None)
    npu.get_device_properties(0) npu.amp.GradScaler() npu.amp.autocast() npu.mstx.annotate() torch.Generator('npu')
    npu.config npu.conv npu.matmul npu.aclnn profiler.profile() profiler._ExperimentalConfig() HCCL.Options()
    contrib.NpuDropPath(0.5) optim.NpuFusedSGD([weight()],1) optim.NpuFusedAdam([weight()])
    optim.NpuFusedLamb([weight()])""".split()
EXPLAINED = """torch_npu torch_npu.npu torch_npu.npu.amp torch_npu.contrib torch_npu.distributed torch_npu.optim
    torch_npu.profiler torch_npu.utils torch_npu.multiprocessing torch_npu.testing""".split()


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def describe(path, scope):
    """Return how a name is called, or else what kind of thing it is."""
    try:
        value = eval(path, scope)
    except AttributeError:
        return "absent"
    except Exception as error:
        return type(error).__name__
    if isinstance(value, ModuleType) or not callable(value):
        return "a value"
    if isinstance(value, torch._ops.OpOverloadPacket):
        return "native"
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return "native"

    def plain(default):
        is_number = isinstance(default, int | float) and not isinstance(default, bool)
        return float(default) if is_number else default

    bare = [each.replace(annotation=each.empty, default=plain(each.default)) for each in parameters]
    # A caller never spells these names.
    bare = [each.replace(name=each.kind.name) if each.kind.name.startswith("VAR") else each for each in bare]
    return str(inspect.Signature(bare))


def simulated_side():
    before = {path: set(dir(pkgutil.resolve_name(path))) for path in PATCHED}
    from npu_testkit import compat
    from npu_testkit._sim import stand_ins, startup

    compat.install()
    from tests.compat import calls

    scope, operators = calls.scope(), {f"torch_npu.{name}" for name in stand_ins.names()}
    paths = [f"{path}.{name}" for path, old in before.items() for name in {*public(eval(path, {"torch": torch}))} - old]
    for module, members in startup.start().items():
        if module.startswith("torch_npu"):  # torchair is another wheel
            paths += [f"{module}.{name}" for name in vars(members) if not name.startswith("__")]
    paths = [path for path in paths if path not in operators]
    classes = {value: path for path in paths if isinstance(value := eval(path, scope), type)}
    paths += [f"{owner}.{name}" for owner in (*classes.values(), *INSTANCES) for name in public(eval(owner, scope))]
    return {"names": {path: describe(path, scope) for path in sorted(paths)}, "calls": calls.outcomes()}


def real_names():
    import torch_npu

    schemas = (schema.name.partition("::") for schema in torch._C._jit_get_all_schemas())
    operators = {name for space, _, name in schemas if space == "npu" and hasattr(torch_npu, name)}
    operators |= {name for name in dir(torch_npu) if name.startswith("_npu_")}  # ATB's are defined on first use
    sections = {"operators": operators}
    for path in EXPLAINED:
        names = {each.name for each in pkgutil.iter_modules([Path(torch_npu.__path__[0], *path.split(".")[1:])])}
        names = {name for name in names if path == "torch_npu" or not name.startswith("_")}
        members = vars(sys.modules[path]) if path in sys.modules else {}
        for name in public(sys.modules[path]) if members else ():
            value = members.get(name)
            origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or path
            if origin.startswith(("torch_npu", "torch.npu")) and name != "torch_npu":  # and not merely imported
                names.add(name)
        sections[path] = {*names, *members.get("__all__", ())} - (operators if path == "torch_npu" else set())
    header = f"# Written by checks/wheel_names.py: the operators and public names of torch_npu {torch_npu.__version__}."
    parts = (f"[{title}]\n{textwrap.fill(' '.join(sorted(names)), 120)}" for title, names in sections.items())
    return "\n\n".join([header, *parts]) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--simulated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.simulated:
        print(json.dumps(simulated_side()))
        return 0
    chip = os.environ["CARDLESS_CHIP"]
    if options.write and chip != "Ascend910B1":
        parser.error("--write is for the 910B1")
    variables = {"NPU_TESTKIT_DEVICE": "sim", "NPU_TESTKIT_CHIP": chip, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-m", "checks.wheel_names", "--simulated"]
    with subprocess.Popen(command, env=os.environ | variables, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        from cardless import launch
        from tests.compat import calls

        # A call whose outcome is only whether it raises needs no values.
        real = calls.outcomes(before_each=lambda call: setattr(launch, "shapes_only", not calls.has_value(call)))
        output = child.communicate()[0]
    if child.returncode:
        return "The simulator's process failed."
    simulated, scope = json.loads(output.splitlines()[-1]), calls.scope()
    if options.write:
        REAL_NAMES.write_text(real_names())
        calls.write(real)
    with contextlib.redirect_stdout(io.StringIO()):  # the profiler gives advice
        real |= {path: describe(path, scope) for path in simulated["names"]}
        gc.collect()
    total = 0
    for kind, ours in simulated.items():
        # Python cannot see the signature of a native function, so only the table of calls checks those.
        differing = [key for key, got in ours.items() if got != real[key] and (real[key], got[0]) != ("native", "(")]
        for key in differing:
            print(f"{key}\n    real:      {real[key]}\n    simulated: {ours[key]}")
        print(f"{chip}: {len(differing)} of {len(ours)} {kind} differ")
        total += len(differing)
    print(f"{total} differences. {NOTICE}")
    return int(total > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # the real profiler leaves files where it is dropped
        status = main()
        os.chdir(ROOT)
    sys.exit(status)
