"""Every task of the project. Run one with `python tasks.py NAME` or `nox -s NAME`; arguments go after `--`."""

import os
import shlex
import shutil
import tempfile
import zipfile
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint", "docs"]
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TORCH_VERSION = "2.13.0"
TORCH = f"torch=={TORCH_VERSION}"
EXTRAS = ("pytest", "golden", "report", "xml")
PYTEST = ("pytest", "-n", "2", "--dist", "worksteal")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
CONDA = {"venv_backend": "micromamba|mamba|conda", "venv_params": ["-c", "conda-forge"]}


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def install(session, *packages, torch=TORCH, extras=EXTRAS):
    # Most modules of these packages are never imported. Python compiles the others on first use, and must keep them.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    if torch:
        # Alone and first, so that no other package's range brings in another torch.
        session.install("--no-compile", torch)
    session.install("--no-compile", "-e", f".[{','.join(extras)}]" if extras else ".", *packages)


def install_triton_ascend(session):
    install(session, extras=("pytest", "report"))
    # A CUDA build of torch brings stock Triton, which has the same folder.
    session.run("python", "-m", "pip", "uninstall", "--quiet", "--yes", "triton", silent=True)
    session.install("--no-compile", *PROJECT["project"]["optional-dependencies"]["triton-ascend"])


def check(session, script, *packages):
    install(session, *packages)
    session.run("python", f"checks/{script}.py", *session.posargs)


# What every change must pass.


@nox.session
def example(session):
    """Show one check passing and one planted fault explained."""
    install(session, extras=())
    session.run("python", "examples/first_check.py")


@nox.session
def tests(session):
    """Run the test suite, in random order on two workers."""
    install(session, *group("test"))
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


@nox.session(python="3.11")
def triton_ascend(session):
    """Run the Triton tests on Huawei's build and its compiler. It installs as `triton`, so it needs its own venv."""
    install_triton_ascend(session)
    session.run("pytest", "tests/triton", *session.posargs, env=ONE_THREAD)
    session.run("python", "examples/triton_softmax.py", env=ONE_THREAD)


@nox.session
def lint(session):
    """Run ruff on everything, strict mypy on the source, and the import-direction check."""
    install(session, *group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session):
    """Build the manual into site/, failing on any warning. With `-- serve`, show it while you edit."""
    session.install("--no-compile", *group("docs"))
    session.run("mkdocs", *(session.posargs or ["build"]), "--strict", env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session
def coverage(session):
    """Run the test suite, and require that it covers 95% of lines and branches together."""
    install(session, *group("test"))
    session.run(*PYTEST, "--cov", "--cov-fail-under=95", env=ONE_THREAD)


# The suite under other conditions.


@nox.session
def formats_off(session):
    """Run the test suite on a simulated A3, which starts with internal formats off."""
    install(session, *group("test"))
    session.run(*PYTEST, *session.posargs, env={**ONE_THREAD, "NPU_TESTKIT_CHIP": "A3"})


def oldest_versions():
    """Pin each dependency but torch to the lower bound that pyproject.toml declares."""
    project = PROJECT["project"]
    declared = [*project["dependencies"], *(line for name in EXTRAS for line in project["optional-dependencies"][name])]
    return [line.replace(">=", "==") for line in declared if not line.startswith("torch")]


@nox.session(python="3.11")
def oldest(session):
    """Run the test suite on the oldest declared version of each dependency. torch has sessions of its own."""
    # transformers would raise several of the bounds, so the few tests that need it are skipped.
    tools = [line for line in group("test") if not line.startswith(("transformers", "triton"))]
    # Newer releases of pyparsing warn about the calls of the oldest matplotlib.
    install(session, *oldest_versions(), "pyparsing<3.3", "triton==3.2.0; sys_platform == 'linux'", *tools)
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


def without_triton():
    return [line for line in group("test") if not line.startswith("triton")]


def conda_torch(session, version, *packages):
    session.conda_install(f"pytorch-cpu={version}", "pip", channel="conda-forge")
    install(session, *packages, torch=None)


@nox.session(python="3.10", **CONDA)
def torch_oldest(session):
    """On torch 2.6, comparing works and the simulator refuses clearly."""
    conda_torch(session, "2.6", *without_triton())  # its torch.compile cannot import a later Triton
    # With the CPU standing in as the device, there is no fp16 avg_pool3d.
    session.run(*PYTEST, "-k", "not (avgpool3d and float16)", env={**ONE_THREAD, "NPU_TESTKIT_DEVICE": "cpu"})
    doctor = session.run("python", "-m", "npu_testkit", "doctor", success_codes=[1], silent=True)
    if "needs torch 2.10 or newer" not in doctor:
        session.error(f"the simulator did not refuse clearly:\n{doctor}")


@nox.session(python="3.12", **CONDA)
def torch_2_10(session):
    """Run the test suite on the oldest torch that has the simulator."""
    conda_torch(session, "2.10", *group("test"))
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


@nox.session(python=nox.project.python_versions(PROJECT)[-1], **CONDA)
def torch_newest(session):
    """Run the test suite on the newest Python and PyPI's newest torch: on Linux a CUDA build of several GB."""
    session.install("--upgrade", "torch")
    # That torch brings the Triton that it needs.
    install(session, *without_triton(), torch=None)
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


# Measurements. docs/measurements.md gives their results.


@nox.session
def bench(session):
    """Measure speed and memory against peers. Name files of benchmarks/ to run only those: `-- compare parity`."""
    install(session, extras=(*EXTRAS, "triton"))
    for topic in session.posargs or sorted(path.stem for path in ROOT.glob("benchmarks/[!_]*.py")):
        session.run("python", f"benchmarks/{topic}.py", env=ONE_THREAD)


@nox.session
def calibration(session):
    """Count false alarms and missed faults on the calibration set of kernels."""
    install(session)
    session.run("python", "-m", "checks.calibration", *session.posargs)


@nox.session
@nox.parametrize("subject", [nox.param(name, id=name) for name in ("simulator", "parity")])
def opinfo(session, subject):
    """Check the simulator, or the verdicts of assert_parity, on PyTorch's OpInfo database."""
    check(session, f"opinfo_{subject}", "scipy")


@nox.session
@nox.parametrize("chip", [nox.param(name, id=name) for name in ("910B", "310P")])
def probes(session, chip):
    """Run every probe on PyTorch's module and OpInfo databases. It takes 20 minutes; `-- --shard 0/8` runs a part."""
    session.env["NPU_TESTKIT_CHIP"] = chip
    check(session, "opinfo_probes", "scipy")


@nox.session
def probe_calibration(session):
    """Run every probe on the calibration set of kernels, each with its contract."""
    install(session)
    session.run("python", "-m", "checks.probe_calibration", *session.posargs)


@nox.session
def outside(session):
    """Run a folder of someone else's tests, unchanged, and print the pass rate and the skips: `-- FOLDER`."""
    if not session.posargs:
        session.error("name the folder of tests: python tasks.py outside -- FOLDER")
    install(session, "scipy", "pytest-xdist", extras=(*EXTRAS, "triton"))
    session.run("python", "checks/outside_suite.py", *session.posargs)


@nox.session
def models(session):
    """Train and generate with Hugging Face models on the simulator."""
    check(session, "language_model", "transformers")


@nox.session
def layers(session):
    """Run compare_layers on stock models, clean and with planted faults."""
    check(session, "layer_faults", "transformers")


@nox.session
def recordings(session):
    """Record SmolLM2 in one process and compare it in another, clean and with planted faults."""
    check(session, "recorded_model", "transformers")


@nox.session
def gpu_recording(session):
    """Record on a GPU (`-- record FOLDER`), or compare the simulator with that (`-- compare FOLDER`)."""
    check(session, "gpu_recording", "transformers")


@nox.session
def distributed(session):
    """Train on two simulated ranks, and compare the losses with those of one rank."""
    check(session, "distributed_training", "transformers", "accelerate")


@nox.session
def interrupts(session):
    """Interrupt a training loop at random moments; the process must never abort."""
    check(session, "interrupts")


@nox.session(python="3.11")
def triton_operators(session):
    """Run the Triton operators of three Ascend projects, given a folder with their checkouts: `-- FOLDER`."""
    install_triton_ascend(session)
    session.run("python", "checks/triton_operators.py", *session.posargs)


@nox.session
def triton_mutants(session):
    """Plant faults in Liger-Kernel's Triton kernels, given its checkout, and count what notices: `-- FOLDER`."""
    install(session, "transformers==5.14.1", extras=("pytest", "triton"))
    session.run("python", "-m", "checks.triton_mutants", *session.posargs, env=ONE_THREAD)


@nox.session(python="3.11")
def serving(session):
    """Generate with vllm-ascend, as docs/streams.md says. Arguments name one case: `-- qwen3 --graphs --cards 2`."""
    install(session, *group("serving"), extras=())
    alone = "vllm==0.23.0 vllm-ascend==0.23.0 xgrammar compressed-tensors==0.17.0 depyf==0.20.0 astor dill"
    session.install("--no-compile", "--no-deps", *alone.split())
    # PyPI's wheel is for the 910B. Its source builds for the 950 with no compiler, and then calls no C++ of its own.
    for_950 = str(session.cache_dir / "vllm-ascend-950")
    from_source = "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-binary=vllm-ascend", "--upgrade"
    build = {"SOC_VERSION": "ascend950", "COMPILE_CUSTOM_KERNELS": "0"}
    session.install(*from_source, f"--target={for_950}", "vllm-ascend==0.23.0", env=build)
    small = "HuggingFaceTB/SmolLM2-135M"
    cases = [("910B", small), ("910B", f"{small} --graphs"), ("910B", "qwen2 --cards 2")]
    cases += [("950", "qwen3_moe --graphs"), ("950", "gemma3_text")]
    if session.posargs:
        cases = [(os.environ.get("NPU_TESTKIT_CHIP", "910B"), shlex.join(session.posargs))]
    else:
        session.run("python", "-c", f"import huggingface_hub; huggingface_hub.snapshot_download({small!r})")
    variables = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1") | ONE_THREAD
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    variables |= {"NPU_TESTKIT_DEVICE": "sim", "NPU_TESTKIT_MEMORY": "3GiB", "NPU_TESTKIT_DEVICE_COUNT": "2"}
    confined = 'ulimit -d 8388608 && ip link set lo up && exec timeout 900 python -m npu_testkit "$@"'
    for chip, case in cases:
        command = "unshare", "--map-root-user", "--net", "sh", "-c", confined, "_", "examples/serve_with_vllm.py"
        of_chip = {"NPU_TESTKIT_CHIP": chip, "PYTHONPATH": for_950 if "950" in chip else None}
        session.run(*command, *shlex.split(case), env=variables | of_chip, external=True)


# Checks against torch_npu's wheels.


@nox.session
def wheels(session):
    """Check what the adapter calls against the oldest and newest torch_npu wheels, without installing them."""
    check(session, "torch_npu_wheels")


def install_real_wheel(session, *packages):
    """As the manual's recipe for a card does: with torch named beside it, the extra takes the matching torch_npu."""
    install(session, TORCH, *packages, extras=(*EXTRAS, "npu"))


def without_a_card(session, *arguments, chip="910B1"):
    session.run("python", "-m", "cardless", "--chip", chip, "--", "-m", *arguments, env=ONE_THREAD)


@nox.session
def real_wheel(session):
    """Run the scenarios and samples of the comparisons on the real torch_npu, over the stand-in runtime."""
    install_real_wheel(session)
    of_the_card = (f"tests/device/test_{name}.py" for name in ("fallbacks", "host_code"))
    without_a_card(session, "pytest", "tests/scenarios", *of_the_card, "-q")
    without_a_card(session, "checks.differential", "--every", "8", "--samples", "2", "--dtypes", "float16", "int32")
    without_a_card(session, "checks.card_tables", "--schemas")


@nox.session
def real_wheel_suite(session):
    """Run the whole test suite on the real torch_npu, over the stand-in runtime."""
    install_real_wheel(session, *group("test"))
    without_a_card(session, *PYTEST, *session.posargs)


@nox.session
@nox.parametrize("chip", [nox.param(name, id=name) for name in ("910B1", "910_9391", "310P3")])
def differential(session, chip):
    """Hold the simulator to the real torch_npu: its names, the stand-ins, and OpInfo, which takes the arguments."""
    install_real_wheel(session, "scipy", *group("test"))
    without_a_card(session, "checks.wheel_names", chip=chip)
    without_a_card(session, "checks.differential", "--stand-ins", "tests/operators", chip=chip)
    without_a_card(session, "checks.differential", *session.posargs, chip=chip)


@nox.session
def card_tables(session):
    """Check the table of torch_npu's kernels against the wheel; `-- --write` regenerates it."""
    install_real_wheel(session)
    without_a_card(session, "checks.card_tables", *session.posargs)


@nox.session
def no_runtime(session):
    """Install torch_npu without Ascend's runtime, and check the error and the advice that it gives."""
    install(session, f"torch-npu=={TORCH_VERSION}", extras=("pytest",))
    session.run("python", "checks/broken_torch_npu.py")


# Releasing.


@nox.session
def build(session):
    """Build the wheel and the sdist into dist/, and check them."""
    session.install("build", "twine")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    session.run("python", "-m", "build")
    session.run("twine", "check", "--strict", *map(str, ROOT.glob("dist/*")))
    tracked = session.run("git", "-C", "src", "ls-files", silent=True, external=True).splitlines()
    with zipfile.ZipFile(next(ROOT.glob("dist/*.whl"))) as wheel:
        if missing := sorted(set(tracked) - set(wheel.namelist())):
            session.error(f"the wheel lacks {', '.join(missing)}")


@nox.session(reuse_venv=False, requires=["build"])
def downstream(session):
    """Test and type-check a small project outside the checkout, installing from the wheel and then from git."""
    session.install(TORCH)
    session.install("pytest", "mypy")
    for source in (str(next(ROOT.glob("dist/*.whl"))), f"git+{ROOT.as_uri()}"):
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            shutil.copytree(ROOT / "checks/downstream", folder, dirs_exist_ok=True)
            session.install(source)
            session.run("pytest")
            session.run("mypy", "--strict", f"--cache-dir={os.devnull}", ".")
            session.run("pip", "uninstall", "--quiet", "--yes", "npu-testkit")
