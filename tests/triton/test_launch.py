"""Launches: arguments, a card's limits, the driver, autotuning, and the import hook."""

import textwrap
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import npu_testkit as nt
from npu_testkit._base import chips, current_run
from npu_testkit._device.selection import backend
from npu_testkit._sim import state
from npu_testkit._sim.triton import switches
from tests.processes import run_python
from tests.triton.kernels import add

pytestmark = pytest.mark.simulator


def ones(n=10, **options):
    return torch.ones(n, device="npu", **options)


@triton.jit
def last_program(out):
    tl.atomic_xchg(out, tl.program_id(0) * 10 + tl.program_id(1))


def test_a_launch_with_options_and_a_grid_function(monkeypatch):
    monkeypatch.setattr(current_run, "tallies", {})
    out = ones()
    add[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](ones(), ones(), out, 10, BLOCK=3, multibuffer=False)
    assert out.tolist() == [2] * 10
    assert current_run.tallies["Triton kernels interpreted"] == {"tests.triton.kernels.add"}
    assert current_run.tallies["Triton kernels compiled"] == set()


def test_bad_launches_are_refused():
    with pytest.raises(KeyError, match="multibufer"):
        add[(1,)](ones(), ones(), ones(), 10, 16, multibufer=True)
    with pytest.raises(ValueError, match=r"`y` of add cannot be accessed from Triton \(cpu tensor\?\)"):
        add[(1,)](ones(), torch.ones(10), ones(), 10, 16)
    with pytest.raises(TypeError, match="`n` of add is a list"):
        add[(1,)](ones(), ones(), ones(), [10], 16)
    with pytest.raises(ValueError, match="one to three sizes"):
        last_program[1, 1, 1, 1](ones())
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        last_program(ones())


def test_the_grid_limit_counts_all_axes(monkeypatch):
    monkeypatch.delenv("TRITON_ALL_BLOCKS_PARALLEL", raising=False)
    with pytest.raises(RuntimeError, match=r"less than 65536.*\(256, 256\)"):
        last_program[256, 256](ones())
    # An empty tensor stops the first program, which shows that the launch got past the limit.
    with pytest.raises(switches.KernelFaultError):
        last_program[255, 257](ones(0))
    monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
    with pytest.raises(switches.KernelFaultError):
        last_program[256, 256](ones(0))


def test_programs_can_run_in_reverse():
    out = ones(1)
    with switches.watch() as seen:
        last_program[2, 3](out)
    assert (out.item(), seen.programs) == (12, 6)
    with switches.switched(reverse=True):
        last_program[2, 3](out)
    assert out.item() == 0


def test_scalar_arguments_have_the_types_that_the_compiler_gives_them():
    @triton.jit
    def types(half, scale, small, large, flag, declared: tl.int64, nothing, DEFAULT: tl.constexpr = 3):
        tl.static_assert((tl.load(half) * scale).dtype == tl.float32)
        tl.static_assert(small.dtype == tl.int32 and large.dtype == tl.int64 and declared.dtype == tl.int64)
        tl.static_assert(flag.dtype == tl.int1 and nothing is None)
        tl.store(half, DEFAULT.value)

    half = ones(1, dtype=torch.bfloat16)
    types[(1,)](half, 0.1, 5, 2**31, True, 5, None)
    assert half.item() == 3


def test_a_warmed_up_kernel_can_be_launched():
    out = ones()
    kernel = add.warmup(out, out, out, 10, 16, grid=(1,))
    kernel._init_handles()
    assert out[0] == 1
    kernel[1, 1, 1](out, out, out, 10)
    kernel[1, 1, 1](out, out, out, 10, 16)
    assert out[0] == 4
    with pytest.raises(AttributeError, match=r"no binary.*`n_regs`"):
        _ = kernel.n_regs


def test_only_the_first_stage_can_be_read():
    stages = add[(1,)](ones(), ones(), ones(), 10, 16).asm
    assert "arith.addf" in stages["ttir"]
    assert "tensor<16xf32>" in stages["ttir"]
    with pytest.raises(KeyError, match="no 'npubin'"):
        stages["npubin"]


def test_a_graph_replays_a_launch():
    x, out, graph = ones(), ones(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        add[(1,)](x, x, out, 10, 16)
    assert out[0] == 1
    x.fill_(4)
    graph.replay()
    assert out.tolist() == [8] * 10


def test_the_driver_knows_the_chip(monkeypatch):
    monkeypatch.setattr(state, "chip", chips.parse("910B3", "test")[0])
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    assert (properties["num_aicore"], properties["num_vectorcore"]) == (20, 40)
    assert (driver.get_current_target().backend, driver.get_current_target().arch) == ("npu", "Ascend910B3")
    with pytest.raises(NotImplementedError, match="do_bench"):
        triton.testing.do_bench(lambda: None)


def tuned(*blocks, calls=1, **options):
    from triton.runtime.libentry import libentry

    @libentry()
    @triton.autotune([triton.Config({"BLOCK": block}, multibuffer=True) for block in blocks], ["n"], **options)
    @triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
    @triton.jit
    def accumulate(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.static_assert(EVEN, "uneven")
        tl.atomic_add(out, BLOCK)

    out = ones(1) - 1
    for _ in range(calls):
        accumulate[(1,)](out, 8)
    return out.item()


def test_a_first_call_runs_each_configuration_and_then_the_first():
    with switches.watch() as seen:
        assert tuned(2, 4, 8) == 2 + 4 + 8 + 2
    assert seen.configurations == 3
    assert tuned(2, 4, 8, reset_to_zero=["out"]) == tuned(2, 4, 8, restore_value=["out"]) == 2
    assert tuned(2, 4, calls=3) == 2 + 4 + 3 * 2
    with switches.switched(configuration=2):
        assert (tuned(2, 4, 8), tuned(2, 4)) == (8, 2)
    assert tuned(2, 4, prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]}) == 4


def test_a_tuner_of_ones_own_gets_timings_under_a_key_that_no_card_has():
    configs = [triton.Config({"BLOCK": 16})]
    tuner, out = triton.runtime.Autotuner(add, add.arg_names, configs, [], None, None), ones()
    tuner.nargs = {}
    assert tuner._bench(ones(), ones(), out, 10, grid=(1,), config=configs[0]) == [1, 1, 1]
    assert out.tolist() == [2] * 10
    assert add.cache_key != add.hash is not None


def test_a_pointer_needs_only_an_address_and_a_dtype():
    out = ones()
    pointer = SimpleNamespace(data_ptr=out[6:].data_ptr, dtype=out.dtype)
    add[(1,)](ones(), ones(), pointer, 3, 4)
    assert out.tolist() == [1] * 6 + [2] * 3 + [1]
    with pytest.raises(RuntimeError, match="out of bounds at index 4 of `out`"):
        add[(1,)](ones(), ones(), pointer, 5, 8)
    with pytest.raises(ValueError, match="no tensor on the device"):
        add[(1,)](ones(), ones(), SimpleNamespace(data_ptr=lambda: 64, dtype=out.dtype), 3, 4)


def test_what_libraries_import(restored_imports):
    nt.compat.install()
    from tbe.common.platform import get_soc_spec, set_current_compile_soc_info
    from triton.experimental.tle import language
    from triton.language.extra.cann.libdevice import erf

    @triton.jit
    def kernel(x):
        tl.store(x, erf(language.dsa.extract_element(tl.load(x + tl.arange(0, 2)), (1,))))

    set_current_compile_soc_info(torch.npu.get_device_name())
    assert get_soc_spec("UB_SIZE") == 192 * 1024
    with pytest.raises(NotImplementedError, match="L2_SIZE"):
        get_soc_spec("L2_SIZE")
    kernel[(1,)](x := ones(2))
    assert x[0].item() == pytest.approx(0.8427, abs=1e-4)
    assert kernel.cache_key != add.cache_key


def test_known_limits_and_defects_warn(monkeypatch):
    @triton.jit
    def places(counter, out):
        at = tl.arange(0, 4)
        tl.atomic_add(counter + 0 * at, 1)
        if out is not None:
            tl.store(out + at, tl.atomic_add(counter + 0 * at, 1))

    def found(launch, *args):
        with backend().collect_findings() as findings:
            launch(*args)
        return " ".join(finding.limit for finding in findings)

    assert not found(places[(2,)], ones(1), None)
    assert "get back wrong values" in found(places[(1,)], ones(1), ones(4))
    assert "int64" in found(places[(1,)], ones(1).long(), None)
    assert "without programs" in found(places[(0,)], ones(1), None)
    monkeypatch.setattr(state, "chip", chips.identify("Ascend310P3"))
    assert "no such chip" in found(places[(1,)], ones(1), None)


def test_the_audit_and_the_report_list_masks_that_were_never_false(tmp_path):
    (tmp_path / "test_masks.py").write_text(
        textwrap.dedent("""
            import torch, triton, triton.language as tl

            @triton.jit
            def kernel(x, n):
                at = tl.arange(0, 4)
                tested = tl.load(x + at, at < n, 0)
                tl.store(x + at, tested, at < 4)

            def test_it():
                kernel[(1,)](torch.ones(4, device="npu"), 3)
        """)
    )
    options = "--npu-compat", "--npu-audit", "--npu-report=page.html"
    text = run_python("-m", "pytest", *options, cwd=tmp_path).stdout
    assert "1 of 2 Triton masks never false" in text
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "test_masks.py:8: tl.store" in shown
        assert "test_masks.py:7" not in shown


def test_autotuning_passes_over_what_does_not_compile():
    assert tuned(3, 4) == 4 + 4
    with pytest.raises(triton.CompilationError, match="uneven"):
        tuned(3, 5)
    with pytest.raises(NotImplementedError, match="automatic tiling"):
        tuned(hints={"split_params": {"x": "BLOCK"}})


def test_asking_for_a_compiler_that_is_missing(monkeypatch):
    from npu_testkit._sim.triton.compiler import verdict

    monkeypatch.setattr(verdict, "_compiler", lambda: None)
    monkeypatch.setenv("NPU_TESTKIT_TRITON_COMPILE", "1")
    with pytest.raises(nt.DeviceError, match=r"npu-testkit\[triton-ascend\]"):
        last_program[(1,)](ones())


AFTER_INSTALL = """
import sys, torch, npu_testkit as nt
nt.compat.install()
assert "triton" not in sys.modules and "npu_testkit._sim.triton.adapter" not in sys.modules
import triton, triton.language as tl
from triton.language.math import tanh
import triton.language.extra.cann.extension

@triton.jit
def squash(x):
    tl.store(x, tanh(tl.load(x)) * tl.sum(tl.softmax(tl.zeros([3], tl.float32))))

for device in ("npu", "cpu"):
    x = torch.full((1,), 50.0, dtype=torch.bfloat16, device=device)
    squash[(1,)](x)
    assert x.item() == 1
"""


def test_triton_loads_late_and_its_own_interpreter_setting_still_works(tmp_path):
    (tmp_path / "script.py").write_text(AFTER_INSTALL)
    done = run_python(tmp_path / "script.py", TRITON_INTERPRET=1)
    assert done.returncode == 0, done.stderr


OTHER_VERSION = """
import pytest, triton, npu_testkit as nt
from npu_testkit._sim.triton import hook
triton.__version__ = "2.3.1"
hook.install()

@triton.jit
def nothing():
    pass

with pytest.raises(nt.DeviceError, match="Triton 3.* and this is 2.3.1"):
    nothing[(1,)]()
with pytest.raises(ImportError, match="this is 2.3.1"):
    import triton.language.extra.cann.extension
"""


def test_another_version_is_named_when_it_is_used(tmp_path):
    (tmp_path / "script.py").write_text(OTHER_VERSION)
    done = run_python(tmp_path / "script.py")
    assert done.returncode == 0, done.stderr
