"""Every task of the project. Run one with `python tasks.py NAME` or `nox -s NAME`; arguments go after `--`."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TORCH = "torch==2.13.0"
EXTRAS = "[pytest,golden,report,xml]"
PYTEST = ("pytest", "-n", "2")
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


def install(session, *packages, torch=TORCH, extras=EXTRAS):
    # Alone and first, so that no other package's range brings in another torch.
    session.install(torch)
    session.install("-e", f".{extras}", *packages)


@nox.session
def example(session):
    """Show one check passing and one planted fault explained."""
    install(session, extras="")
    session.run("python", "examples/first_check.py")


@nox.session
def tests(session):
    """Run the test suite, in random order on two workers."""
    install(session, *group("test"))
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


@nox.session(python="3.11")
def triton_ascend(session):
    """Run the Triton tests on Huawei's build and its compiler. It installs as `triton`, so it needs its own venv."""
    session.install("--no-compile", TORCH)
    session.install("--no-compile", "-e", ".[pytest,triton-ascend]")
    session.run("pytest", "tests/triton", *session.posargs, env=ONE_THREAD)


@nox.session
def lint(session):
    """Run ruff on everything, strict mypy on the source, and the import-direction check."""
    session.install("--no-compile", TORCH)
    session.install("--no-compile", "-e", f".{EXTRAS}", *group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def coverage(session):
    """Run the test suite, and require that it covers 95% of lines and branches together."""
    install(session, *group("test"))
    session.run(*PYTEST, "--cov", "--cov-fail-under=95", env=ONE_THREAD)


@nox.session
def bench(session):
    """Measure speed and memory against peers. Name topics to run only those: compare, simulator, parity, layers."""
    install(session)
    for topic in session.posargs or sorted(path.stem for path in ROOT.glob("benchmarks/[!_]*.py")):
        session.run("python", f"benchmarks/{topic}.py")


@nox.session
@nox.parametrize("check", [nox.param(name, id=name) for name in ("simulator", "parity")])
def opinfo(session, check):
    """Hold the simulator, or the parity engine's verdicts, against PyTorch's OpInfo database."""
    install(session, "scipy")
    session.run("python", f"checks/opinfo_{check}.py", *session.posargs)


@nox.session
def models(session):
    """Generate with distilgpt2 and train it on the simulator."""
    install(session, "transformers")
    session.run("python", "checks/language_model.py")


@nox.session
def layers(session):
    """Plant faults in distilgpt2 and ResNet-18, and count how often compare_layers names them."""
    install(session, "transformers")
    session.run("python", "checks/layer_faults.py", *session.posargs)


@nox.session
def wheels(session):
    """Check what the adapter calls against the oldest and newest torch_npu wheels, without installing them."""
    install(session)
    session.run("python", "checks/torch_npu_wheels.py", *session.posargs)


@nox.session
def no_runtime(session):
    """Install torch_npu without Ascend's runtime, and check the error and the way out."""
    install(session, "torch-npu==2.13.0", extras="[pytest]")
    session.run("python", "checks/broken_torch_npu.py")


def conda_torch(session, version):
    session.conda_install(f"pytorch-cpu={version}", "pip", channel="conda-forge")
    session.install("-e", f".{EXTRAS}", *group("test"))


@nox.session(python="3.10", venv_backend="micromamba|mamba|conda", venv_params=["-c", "conda-forge"])
def torch_oldest(session):
    """On torch 2.6, comparing works and the simulator refuses clearly."""
    conda_torch(session, "2.6")
    # With the CPU standing in as the device, there is no fp16 avg_pool3d.
    session.run(*PYTEST, "-k", "not (avgpool3d and float16)", env={**ONE_THREAD, "NPU_TESTKIT_DEVICE": "cpu"})
    doctor = session.run("python", "-m", "npu_testkit", "doctor", success_codes=[1], silent=True)
    if "needs torch 2.10 or newer" not in doctor:
        session.error(f"the simulator did not refuse clearly:\n{doctor}")


@nox.session(python="3.12", venv_backend="micromamba|mamba|conda", venv_params=["-c", "conda-forge"])
def torch_2_10(session):
    """Run the test suite on the oldest torch that has the simulator."""
    conda_torch(session, "2.10")
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


@nox.session(
    python=nox.project.python_versions(PROJECT)[-1],
    venv_backend="micromamba|mamba|conda",
    venv_params=["-c", "conda-forge"],
)
def torch_newest(session):
    """Run the test suite on the newest Python and PyPI's newest torch: on Linux a CUDA build of several GB."""
    session.install("--upgrade", "torch")
    install(session, *group("test"), torch="torch")
    session.run(*PYTEST, *session.posargs, env=ONE_THREAD)


@nox.session
def build(session):
    """Build the wheel and the sdist into dist/, and check them."""
    session.install("build", "twine")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    session.run("python", "-m", "build")
    session.run("twine", "check", "--strict", *map(str, ROOT.glob("dist/*")))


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
