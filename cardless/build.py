"""Compiling acl.c, with an empty function for each other name that the installed torch_npu asks for."""

import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARIES = "acl_op_compiler acl_tdt_channel atb ge_runner graph hccl nnopbase opapi".split()
WORDS, REALS = 96, 8

_IMPORTED = re.compile(r" U ((?:acl|rt[A-Z]|Msprof|Hccl|_ZNK?2ge|_ZN3atb)\w+)$", re.MULTILINE)
_NAME = re.compile(rb"(?<=\0)(?:acl(?:nn|rt|mdl|op)?|Hccl)[A-Z]\w+(?=\0)")
_KERNEL = re.compile(r"(aclnn\w+?|aclRfft1D|aclStft)(GetWorkspaceSize)?")
# Where one of these is missing, torch_npu takes a simpler way.
_OPTIONAL = re.compile(r"aclrt(MemcpyBatch|PointerGetAttributes|HostRegister|GetMemUsageInfo)")


def package():
    spec = importlib.util.find_spec("torch_npu")
    if spec is None:
        sys.exit("torch_npu is not installed here. `python tasks.py real_wheel` makes an environment that has it.")
    return Path(spec.origin).parent


def _exports(binaries):
    imported = subprocess.run(["nm", "-Du", *binaries], capture_output=True, text=True, check=True).stdout
    named = {name.decode() for binary in binaries for name in _NAME.findall(binary.read_bytes())}
    names = {name for name in named if not _OPTIONAL.match(name)} | set(_IMPORTED.findall(imported))
    kernels = {found[1] for found in map(_KERNEL.fullmatch, names) if found}
    failing = {name for name in names if name.startswith(("Hccl", "_ZN3atb"))} - {"HcclSetConfig"}
    idle = names - {f"{name}GetWorkspaceSize" for name in kernels} - failing | kernels
    # Integers and floats have registers of their own, so one long signature takes the arguments of any kernel.
    words, reals = [f"w{n}" for n in range(WORDS)], [f"r{n}" for n in range(REALS)]
    parameters = ", ".join([*(f"long {name}" for name in words), *(f"double {name}" for name in reals)])
    return "\n".join(
        [
            "int cardless_launch(const char *, const long *, const double *);",
            "static long nothing(void) { return 0; }",
            f"#define LAUNCH(symbol, name) int symbol({parameters}) \\",
            f"  {{ return cardless_launch(#name, (long[]){{{','.join(words)}}}, (double[]){{{','.join(reals)}}}); }}",
            *(f'long {name}(void) __attribute__((weak, alias("nothing")));' for name in sorted(idle)),
            *(f"LAUNCH({name}GetWorkspaceSize, {name})" for name in sorted(kernels)),
            *(f"LAUNCH({name}, {name})" for name in sorted(failing)),
        ]
    )


def build():
    """Return a folder that is laid out as CANN's is. It lies in the environment, and is built once for each source."""
    binaries = [*package().glob("_C.*.so"), *package().glob("lib/*.so")]
    sources = [(HERE / name).read_bytes() for name in ("acl.c", "build.py")]
    key = hashlib.sha256(repr((sources, HERE, [each.stat().st_size for each in binaries])).encode()).hexdigest()
    home = Path(sys.prefix, f"cardless-{key[:12]}")
    if not home.exists():
        draft = Path(tempfile.mkdtemp(dir=sys.prefix))
        for name in ("lib64", "opp", "runtime", "compiler"):
            (draft / name).mkdir()
        (draft / "exports.c").write_text(_exports(binaries))
        files = "-o", draft / "lib64/libascendcl.so", HERE / "acl.c", draft / "exports.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Wl,-soname,libascendcl.so", *files], check=True)
        for name in LIBRARIES:
            (draft / f"lib64/lib{name}.so").symlink_to("libascendcl.so")
        with contextlib.suppress(OSError):  # another run has built it meanwhile
            draft.rename(home)
        shutil.rmtree(draft, ignore_errors=True)
    return home


def environment(chip):
    home = build()

    def before(name, folder):
        return {name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))}

    return {
        **os.environ,
        **before("LD_LIBRARY_PATH", home / "lib64"),
        **before("PYTHONPATH", HERE.parent),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "CARDLESS_CHIP": f"Ascend{chip}",
        "CARDLESS_ROOT": str(HERE.parent),
        "NPU_TESTKIT_DEVICE": "npu",
        "PYTEST_PLUGINS": "cardless.plugin",
        "TASK_QUEUE_ENABLE": "0",  # a kernel is computed when its workspace is asked for, so nothing may be queued
    }
