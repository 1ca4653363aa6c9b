import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cardless import NOTICE
from checks import differential
from checks.differential.stand_ins import FILE_VARIABLE

DTYPES = "float32 float16 bfloat16 float64 int32 int64 int8 uint8 int16 bool complex64".split()
MOST_DIFFERING = 0.003
NEVER = "only the simulator raises", "silent fall-back", "a fall-back that the library misses on a card"
DIFFERENCES = *NEVER, "only the real one raises", "warns of a fall-back in vain", "device", "dtype", "shape"
DIFFERENCES += "strides", "format label"
APART = "refused by CANN's kernels, says a source", "depends on a kernel that was not computed", "crashed"
APART += ("a changed argument that only a kernel can refuse, and the simulator does", "warned of a defect")


def differences(call, real, simulated):
    """Yield each kind of difference, with its details."""
    if "died" in real or "died" in simulated:
        yield APART[2] if "died" in real else NEVER[0], "the process died"
    elif "error" in real:
        if "error" not in simulated and not simulated["refusals"]:
            yield APART[1] if real.get("blind") else "only the real one raises", real["error"]
    elif "error" in simulated:
        yield APART[3] if "=" in call else NEVER[0], simulated["error"]
    elif simulated["refusals"]:
        yield APART[0], simulated["refusals"][0]
    elif simulated["defect"]:
        yield APART[4], ""
    else:
        if real["falls back"] != simulated["falls back"]:
            yield NEVER[1] if real["falls back"] else "warns of a fall-back in vain", ""
        if real["round trip"] and not real["falls back"] and not call.startswith("npu_"):
            yield NEVER[2], ""
        comparable = all(real[kind] == simulated[kind] for kind in ("shape", "device"))
        for kind in ("device", "dtype", "shape", *("strides", "format label") * comparable):
            if real[kind] != simulated[kind]:
                is_undecided = (real["blind"] or "workspace" in call) and kind != "dtype"
                yield APART[1] if is_undecided else kind, f"real {real[kind]}, simulated {simulated[kind]}"


def report(real, simulated, options):
    calls = [call for call, line in real.items() if simulated.get(call, {}).get("arguments") == line["arguments"]]
    found = collections.defaultdict(dict)
    for call in calls:
        for kind, details in differences(call, real[call], simulated[call]):
            found[kind][call] = details
    for kind in (kind for kind in (*DIFFERENCES, *APART) if found[kind]):
        print(f"{kind}: {len(found[kind])}")
        by_operator = collections.defaultdict(list)
        for call in found[kind]:
            by_operator[call.split()[0], call.split()[-1]].append(call)
        for (name, phase), own in list(by_operator.items())[: options.examples * (kind in DIFFERENCES or options.all)]:
            dtypes = " ".join(dict.fromkeys(call.split()[1] for call in own))
            print(f"  {len(own)} {name} {phase} [{dtypes}] ({real[own[0]]['arguments'][:110]}) {found[kind][own[0]]}")
    count = len({call for kind in DIFFERENCES for call in found[kind]})
    chip, share = os.environ["CARDLESS_CHIP"], count / max(len(calls), 1)
    print(f"{chip}: {count} of {len(calls)} calls differ ({share:.2%}). {NOTICE}")
    return int(not calls or share > MOST_DIFFERING or any(found[kind] for kind in NEVER))


def main():
    parser = argparse.ArgumentParser(prog="checks.differential", description=differential.__doc__)
    parser.add_argument("names", nargs="*", help="only these operators")
    parser.add_argument("--stand-ins", nargs="+", metavar="TESTS", help="take torch_npu's operators, from these tests")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=3, help="for each entry and dtype")
    parser.add_argument("--phase", type=float, default=0, help="from 0 to below 1: which samples are taken")
    parser.add_argument("--every", type=int, default=1, help="take every nth entry")
    parser.add_argument("--permuted", action="store_true", help="give tensors whose dimensions lie in another order")
    parser.add_argument("--jit", action="store_true", help="set jit_compile=True")
    parser.add_argument("--examples", type=int, default=20, help="operators to show for each kind")
    parser.add_argument("--all", action="store_true", help="also show what is counted apart")
    parser.add_argument("--keep", type=Path, help="a folder for the records; the real side's are used again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        # Some samples come from sets.
        shared = os.environ | {"NPU_TESTKIT_CHIP": os.environ["CARDLESS_CHIP"], "PYTHONHASHSEED": "0"}
        shared[FILE_VARIABLE] = str(calls := folder / "calls.pt")
        if options.stand_ins and not calls.exists():
            tests = "-m", "pytest", "-q", "-p", "checks.differential.stand_ins", "--npu-compat", *options.stand_ins
            simulated = shared | {"NPU_TESTKIT_DEVICE": "sim", "PYTEST_PLUGINS": "", "PYTEST_ADDOPTS": "-p no:randomly"}
            subprocess.run([sys.executable, *tests], env=simulated, stdout=subprocess.DEVNULL, check=False)
        request = json.dumps(vars(options), default=str)
        running, files = {}, {side: folder / f"{side}.jsonl" for side in ("npu", "sim")}
        for side in ["sim"] if files["npu"].exists() else files:
            command = sys.executable, "-m", "checks.differential.side", files[side], request
            with (folder / f"{side}.log").open("w") as log:
                running[side] = subprocess.Popen(command, env=shared | {"NPU_TESTKIT_DEVICE": side}, stderr=log)
        if failed := [side for side, process in running.items() if process.wait()]:
            return (folder / f"{failed[0]}.log").read_text()[-3000:]
        records = (map(json.loads, file.read_text().splitlines()) for file in files.values())
        return report(*({line["call"]: line for line in lines} for lines in records), options)


if __name__ == "__main__":
    sys.exit(main())
