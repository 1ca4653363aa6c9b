"""The verdict of Huawei's compiler. Most of these run only in the `triton_ascend` session."""

import importlib.util
import json
import subprocess
import types

import pytest
import torch
import triton
import triton.language as tl

import npu_testkit as nt
from npu_testkit._base import chips, current_run
from npu_testkit._sim import state
from npu_testkit._sim.triton.compiler import request, verdict
from tests.triton import kernels
from tests.triton.kernels import add

pytestmark = pytest.mark.simulator
needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("ascendnpuir"), reason="needs Huawei's compiler")

FACTOR = tl.constexpr(2)
INCONCLUSIVE = "Triton kernels whose compilation was inconclusive"


@pytest.fixture(autouse=True)
def fresh(adapted_triton, monkeypatch, tmp_path):
    monkeypatch.delenv("NPU_TESTKIT_TRITON_COMPILE")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(current_run, "tallies", {})
    verdict._verdict.cache_clear()


@pytest.fixture
def answers(monkeypatch):
    """Stand in for the compiler's process. It gives the listed answers in turn, and fails if it is asked again."""
    listed = []

    def ask(launch):
        answer = listed.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return json.dumps({"errors": answer, "unknown_options": ["enable_magic"] * ("enable_magic" in launch)})

    monkeypatch.setattr(verdict, "_compiler", lambda: "a stand-in")
    monkeypatch.setattr(verdict, "_ask", ask)
    return listed


def launch_add(block, n=100, dtype=torch.float32, **options):
    x = torch.ones(n, dtype=dtype, device="npu")
    add[(1,)](x, x, x, n, block, **options)
    return x[0].item()


OVERFLOW = [["MLIRCompilationError", "error: ub overflow, requires 3072000 bits while 1572864 bits available!"]]


def test_the_answer_of_a_killed_compiler_is_not_kept(answers):
    answers += [[["CalledProcessError", "bishengir-compile died with <Signals.SIGKILL: 9>"]], OVERFLOW]
    with pytest.warns(nt.WeakCheckWarning, match="inconclusive"):
        launch_add(128)
    verdict._verdict.cache_clear()
    with pytest.raises(nt.UnsupportedError, match="overflow"):
        launch_add(128)


def test_a_dry_run_compiles(answers):
    answers.append(OVERFLOW)
    with nt.sim.dry_run(), pytest.raises(nt.UnsupportedError, match="overflow"):
        launch_add(2**16, n=2**30)


def test_each_distinct_launch_is_compiled_once_and_kept_on_disk(answers, tmp_path, monkeypatch):
    answers += [[], OVERFLOW, [], []]
    for _ in range(2):
        assert launch_add(128) == launch_add(128, n=101) == 2
        with pytest.raises(nt.UnsupportedError, match=r"add\(BLOCK=256\) for Ascend910\w+: .*375 KiB.*192 KiB"):
            launch_add(256)
        verdict._verdict.cache_clear()
    assert len(answers) == 2
    assert current_run.tallies["Triton kernels compiled"] == {"tests.triton.kernels.add"}
    for entry in tmp_path.glob("*/*.json"):
        entry.write_text("{")
    launch_add(128)
    monkeypatch.setattr(state, "chip", chips.parse("910B3", "test")[0])
    launch_add(128)
    assert not answers


def test_the_request_follows_helpers_and_constants(monkeypatch):
    @triton.jit
    def outer(x):
        kernels.add(x, x, x, FACTOR, 2)

    def described():
        return request.describe(outer, {"x": torch.ones(1)}, {})

    before = described()
    assert [function["name"] for function in before["functions"]] == ["outer", "add"]
    monkeypatch.setitem(globals(), "FACTOR", tl.constexpr(3))
    assert described() != before
    monkeypatch.setitem(globals(), "FACTOR", types.SimpleNamespace())
    with pytest.raises(request.UndescribableError, match="SimpleNamespace"):
        described()


@pytest.mark.parametrize(
    ("answer", "options", "reason"),
    [
        ([["MLIRCompilationError", "x\nerror: failed to legalize\ny"]], {}, "failed to legalize"),
        ([["CompilationError", "at 2:4"], ["AttributeError", "module 'tl' has no attribute 'new'"]], {}, "'new'"),
        (OVERFLOW, {"enable_magic": True}, "does not know enable_magic"),
        (subprocess.TimeoutExpired("python", 1), {}, "more than 120 seconds"),
        (subprocess.CalledProcessError(-11, "python", stderr=""), {}, "status -11"),
    ],
)
def test_other_failures_are_neither_a_pass_nor_a_fault(answers, answer, options, reason):
    answers.append(answer)
    with pytest.warns(UserWarning, match=f"inconclusive.*{reason}"):
        assert launch_add(128, **options) == 2
    assert current_run.tallies["Triton kernels compiled"] == set()
    assert current_run.tallies[INCONCLUSIVE] == {"tests.triton.kernels.add"}


def test_another_family_is_inconclusive(answers, monkeypatch):
    monkeypatch.setattr(state, "chip", chips.parse("310P", "test")[0])
    with pytest.warns(UserWarning, match="only for the 910B and 910_93 families"):
        launch_add(128)


def test_the_setting_turns_it_off(answers, monkeypatch):
    monkeypatch.setenv("NPU_TESTKIT_TRITON_COMPILE", "off")
    assert launch_add(48_000) == 2


@needs_compiler
def test_the_unified_buffer_holds_one_block_and_not_twice_that():
    assert launch_add(24_000) == 2
    assert current_run.tallies["Triton kernels compiled"] == {"tests.triton.kernels.add"}
    with pytest.raises(nt.UnsupportedError, match=r"add\(BLOCK=48000\).*375 KiB of the Unified Buffer.*192 KiB"):
        launch_add(48_000)


@needs_compiler
def test_a_softmax_and_a_product_that_are_too_large():
    @triton.jit
    def softmax(x, BLOCK: tl.constexpr):
        row = tl.load(x + tl.arange(0, BLOCK))
        powers = tl.exp(row - tl.max(row, 0))
        tl.store(x + tl.arange(0, BLOCK), powers / tl.sum(powers, 0))

    @triton.jit
    def product(x, y, N: tl.constexpr):
        at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
        tl.store(x + at, tl.dot(tl.load(x + at), tl.load(y + at)))

    x = torch.ones(512 * 512, dtype=torch.float16, device="npu")
    with pytest.raises(nt.UnsupportedError, match="ub overflow"):
        softmax[(1,)](x, 65_536)
    with pytest.raises(nt.UnsupportedError, match="cbuf overflow"):
        product[(1,)](x, x, 512)


@needs_compiler
def test_the_front_end_refuses_fp64():
    x = triton.reinterpret(torch.ones(8, dtype=torch.int64, device="npu"), tl.float64)
    with pytest.raises(nt.UnsupportedError, match=r"(?s)front end.*fp64"):
        add[(1,)](x, x, x, 8, 8)


@needs_compiler
def test_the_tuner_takes_the_first_configuration_that_fits_and_the_dialect_compiles():
    from triton.language.extra.cann.extension import extract_slice

    @triton.autotune([triton.Config({"BLOCK": block}) for block in (2**17, 64)], [], restore_value=["x"])
    @triton.jit
    def doubled(x: torch.Tensor, n, BLOCK: tl.constexpr, DTYPE: tl.constexpr = tl.float32):
        kernels.add(x, x, x, n, BLOCK)
        head = extract_slice(tl.load(x + tl.arange(0, 16)), (0,), (8,), (1,))
        tl.store(x + tl.arange(0, 8), tl.extra.cann.libdevice.relu(head.to(DTYPE)) * FACTOR)

    x = torch.ones(20, device="npu")
    doubled[(1,)](x, 20)
    assert (doubled.best_config.kwargs["BLOCK"], x[0].item(), x[-1].item()) == (64, 4, 2)
    assert INCONCLUSIVE not in current_run.tallies
