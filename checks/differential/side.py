"""One device's side: a line of JSON for each call. Its arguments are the file and the options of the comparison."""

import json
import os
import signal
import sys
import types
import warnings
from pathlib import Path

import npu_testkit as nt

nt.compat.install()  # before OpInfo, which keeps functions that both devices patch

import torch  # noqa: E402
import torch_npu  # noqa: E402
from torch.utils import _pytree  # noqa: E402

from checks.differential import stand_ins  # noqa: E402
from checks.differential.stand_ins import tensors_in  # noqa: E402
from npu_testkit._device.selection import backend  # noqa: E402
from npu_testkit._sim.operators import catalogue  # noqa: E402

IS_REAL = os.environ["NPU_TESTKIT_DEVICE"] == "npu"
SECONDS_FOR_A_CALL, MOST_ELEMENTS = 20, 20_000
if IS_REAL:
    from cardless import aclop, launch

    launch.shapes_only = True


def tree_map(function, tree):
    return _pytree.tree_map(function, tree, is_leaf=lambda value: isinstance(value, torch.Size))


def spell(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype)[6:]}{list(value.shape)}{'' if value.is_contiguous() else value.stride()}"
    return f"[{', '.join(map(spell, value))}]" if isinstance(value, list | tuple) else repr(value)[:40]


def samples(entry, options):
    """Yield evenly spaced samples that the CPU takes, in each dtype."""
    if options["stand_ins"]:
        yield from entry.samples(options)
        return
    for name in options["dtypes"]:
        if (dtype := getattr(torch, name)) not in entry.supported_dtypes("cpu"):
            continue
        torch.manual_seed(0)
        found, count = list(entry.sample_inputs("cpu", dtype)), options["samples"]
        for number in sorted({int((n + options["phase"]) * len(found) / count) for n in range(count) if found}):
            call = (found[number].input, *found[number].args), found[number].kwargs
            if all(each.layout == torch.strided and each.numel() <= MOST_ELEMENTS for each in tensors_in(call)):
                try:
                    args, kwargs = tree_map(lambda each: each.clone() if torch.is_tensor(each) else each, call)
                    entry.op(*args, **kwargs)
                except Exception:
                    continue
                yield f"{entry.full_name} {name} {number}", call


def placed(value, *, permuted):
    """Move a tensor with its strides and its offset."""
    if not isinstance(value, torch.Tensor):
        return "npu" if isinstance(value, str | torch.device) and str(value) == "cpu" else value
    if permuted and value.dim() > 1:
        return value.detach().transpose(0, -1).contiguous().to("npu").transpose(0, -1)
    if value.is_contiguous():
        return value.detach().to("npu")
    whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
    return whole.to("npu").as_strided(value.shape, value.stride(), value.storage_offset())


def as_the_users(function):
    """The simulator is lenient with torch's own modules, and OpInfo's lambdas lie in one."""
    if not (isinstance(function, types.FunctionType) and function.__module__.startswith("torch.testing")):
        return function
    scope = function.__globals__ | {"__name__": "user"}
    own = types.FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    own.__kwdefaults__ = function.__kwdefaults__
    return own


def observe(function, *, goes_on=False):
    """Return the results, and what can be said of them without their values."""
    device, results, facts = backend(), None, {}
    if IS_REAL:
        if not goes_on:
            launch.launched.clear()
        trips = launch.counter("round_trips")
    with device.cpu_fallbacks() as handed_over, device.collect_findings() as findings:
        try:
            results = tensors_in(function())
        except Exception as error:
            facts["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
    facts["falls back"] = bool(handed_over) or any(each.falls_back for each in findings)
    facts["refusals"] = [f"{each.operator}: {each.limit}" for each in findings if each.is_refused]
    facts["defect"] = any(each.deviates and each.operator.startswith("torch_npu.") for each in findings)
    if IS_REAL:
        idle = [downloads for _, is_computed, downloads in launch.launched if not is_computed]
        facts["blind"] = bool(idle) and launch.counter("downloads") > idle[0]
        facts["blind"] |= any(name in aclop.RESIZING and not is_computed for name, is_computed, _ in launch.launched)
        facts["round trip"] = launch.counter("round_trips") > trips
        facts["kernels"] = [name for name, *_ in launch.launched][:30]
    if results is not None:
        dense = [each for each in results if each.layout == torch.strided and each.is_npu and each.numel()]
        facts["device"] = [each.device.type for each in results]
        facts["dtype"] = [str(each.dtype)[6:] for each in results]
        facts["shape"] = [list(each.shape) for each in results]
        facts["strides"] = [[step * (size > 1) for size, step in zip(t.shape, t.stride(), strict=True)] for t in dense]
        facts["format label"] = [int(torch_npu.get_npu_format(each)) for each in dense]
    return results, facts


def passes(entry, call, options):
    """Yield the facts of the forward pass, then of both passes with gradients wanted."""

    def arguments():
        args, kwargs = tree_map(lambda value: placed(value, permuted=options["permuted"]), call)
        if entry.name == "tensor_split":  # it takes its indices on the host only
            args = args[0], *call[0][1:]
        if options["stand_ins"]:  # and so do these their lengths and seeds
            kwargs |= {
                name: call[1][name] for name in catalogue.built_in()[entry.name].host_arguments if name in kwargs
            }
        return args, kwargs

    function, (args, kwargs) = entry.op if options["stand_ins"] else as_the_users(entry.op), arguments()
    yield "forward", observe(lambda: function(*args, **kwargs))[1]
    first = tensors_in(call[0][:1])[:1] if options["stand_ins"] else tensors_in(call[0])[:1]
    if not (entry.supports_autograd and first and first[0].dtype in entry.supported_backward_dtypes("cpu")):
        return
    args, kwargs = arguments()
    leaves = [each.requires_grad_() for each in tensors_in(args[0]) if each.dtype == first[0].dtype]
    results = observe(lambda: function(*args, **kwargs))[0] or ()
    if results := [each for each in results if each.requires_grad and each.layout == torch.strided]:
        upstream = [torch.ones(each.shape, dtype=each.dtype).to(each.device) for each in results]
        yield (
            "backward",
            observe(lambda: torch.autograd.grad(results, leaves, upstream, allow_unused=True), goes_on=True)[1],
        )


def work(file, entries, options):
    """Go on behind the last call that was begun."""
    begun = [json.loads(line) for line in file.read_text().splitlines()]
    done = {line["call"].rpartition(" ")[0] for line in begun}
    nt.device()
    torch.npu.set_compile_mode(jit_compile=options["jit"])
    with file.open("a", buffering=1) as lines:
        for place in range(begun[-1]["entry"] if begun else 0, len(entries)):
            for name, call in (each for each in samples(entries[place], options) if each[0] not in done):
                words = [*map(spell, call[0]), *(f"{key}={spell(value)}" for key, value in call[1].items())]
                head = {"entry": place, "arguments": ", ".join(words)}
                print(json.dumps(head | {"call": f"{name} forward", "died": True}), file=lines)
                signal.alarm(SECONDS_FOR_A_CALL)
                try:
                    for phase, facts in passes(entries[place], call, options):
                        print(json.dumps(head | {"call": f"{name} {phase}"} | facts), file=lines)
                except RuntimeError as error:  # the arguments could not be moved
                    print(json.dumps(head | {"call": f"{name} forward", "error": str(error)[:160]}), file=lines)
                signal.alarm(0)


def main(file, options):
    warnings.simplefilter("ignore")
    if options["stand_ins"]:
        known = stand_ins.entries(os.environ[stand_ins.FILE_VARIABLE])
    else:
        from torch.testing._internal.common_methods_invocations import op_db as known
    entries = [each for each in known if each.full_name in (options["names"] or [each.full_name])][:: options["every"]]
    file.write_text("")
    while True:  # the vendor's host code crashes on some calls, so they run in a child, before which no card starts
        before = file.stat().st_size
        if not (child := os.fork()):
            work(file, entries, options)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        if not os.WIFSIGNALED(status) or file.stat().st_size == before:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
