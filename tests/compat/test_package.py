"""The simulated torch_npu outside `torch_npu.npu`."""

import copy
import importlib.metadata
import json
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import npu_testkit as nt
from npu_testkit._sim import state

pytestmark = pytest.mark.simulator


@pytest.fixture
def torch_npu(restored_imports, monkeypatch):
    nt.compat.install()
    monkeypatch.setattr(state, "_warned", set())
    return importlib.import_module("torch_npu")


def test_metadata(torch_npu):
    assert importlib.metadata.version("torch-npu") == torch_npu.__version__
    assert torch_npu.__version__.endswith("+simulated")
    assert Path(torch_npu.__file__).is_file()
    assert torch.distributed.is_hccl_available()
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("torch-npu-extras")


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("npu_hans_encode", "(?s)is an operator of the real torch_npu.*def npu_hans_encode"),
        ("npu_rms_normm", "it has 'npu_rms_norm'.*no public name of the real torch_npu either"),
        ("onnx", "belongs to the ONNX export"),
        ("npu.stress_detect", "The real torch_npu has it, but the simulator does not model it"),
        ("npu.native_device", r"no public name of the real torch_npu\.npu either"),
        ("profiler.profiler.absent", "If the real"),
    ],
)
def test_a_missing_name_says_what_it_is(torch_npu, path, text):
    with pytest.raises(AttributeError, match=text):
        eval(f"torch_npu.{path}")


def test_a_missing_module_says_what_it_is(torch_npu):
    with pytest.raises(ModuleNotFoundError, match="Ascend's graph compiler"):
        importlib.import_module("torchair.inference")


def test_a_trace_has_operators_and_ranges_and_says_that_it_is_simulated(torch_npu, tmp_path):
    profiler, mstx = torch_npu.profiler, torch.npu.mstx
    with (
        pytest.warns(UserWarning, match="SIMULATED"),
        profiler.profile(
            activities=[profiler.ProfilerActivity.NPU],
            schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
            on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
            experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
        ) as running,
    ):
        for step in range(3):
            assert [mstx.range_push(f"step {step}"), mstx.range_push("inner")] == [0, 1]
            mstx.mstx_range("decorated")(torch.tanh)(torch.ones(2).npu())
            mstx.mark("mark")
            assert [mstx.range_pop() for _ in range(3)] == [1, 0, -1]
            running.step()
    (file,) = tmp_path.glob("*_simulated_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    trace = json.loads(file.read_text())
    names = {event.get("name") for event in trace["traceEvents"]}
    assert {"aten::tanh", "step 1", "decorated", "mark"} <= names
    assert not {"step 0", "step 2"} & names
    assert "SIMULATED" in trace["npu_testkit"]
    profiler.profiler.analyse(str(tmp_path))
    with pytest.raises(RuntimeError, match="no simulated trace"):
        profiler.profiler.analyse(str(file.parent))
    with pytest.warns(UserWarning, match="Invalid message"):
        assert mstx.range_start("") == 0


class TestOptimizers:
    def stepped(self, kind, gradient, **options):
        weight = torch.tensor([[3.0, 4.0]]).npu().requires_grad_()
        weight.grad = torch.tensor([gradient]).npu()
        optimizer = kind([weight], **options)
        optimizer.step()
        return weight, optimizer

    @pytest.mark.parametrize(
        ("name", "gradient", "options", "expected"),
        [
            ("SGD", [1.0, -1.0], {}, [2.9, 4.1]),
            ("AdamW", [2.0, -2.0], {"weight_decay": 1}, [2.6, 3.7]),
            # The step has 0.1 times the weight's norm, which is 5.
            ("Lamb", [2.0, 0.0], {}, [2.5, 4.0]),
            # m / sqrt(v) is 0.5 g / (0.5 |g|).
            ("BertAdam", [2.0, -2.0], {"b1": 0.5, "b2": 0.75, "weight_decay": 1}, [2.6, 3.7]),
            ("BertAdam", [2.0, -2.0], {"warmup": 0.5, "t_total": 4}, [3.0, 4.0]),
            # The gradient is at right angles to the weight, so Adam's (1, -1) loses its part along (0.6, 0.8).
            ("AdamP", [4.0, -3.0], {}, [2.888, 4.084]),
            ("AdamP", [3.0, 4.0], {}, [2.9, 3.9]),
            # The average of squares goes from 1 to 25.
            ("RMSpropTF", [7.0, -7.0], {"alpha": 0.5, "momentum": 0.9}, [2.86, 4.14]),
        ],
    )
    def test_the_first_step(self, torch_npu, name, gradient, options, expected):
        weight, _ = self.stepped(getattr(torch_npu.optim, f"NpuFused{name}"), gradient, lr=0.1, **options)
        assert weight[0].tolist() == pytest.approx(expected, abs=1e-4)

    def test_restrictions(self, torch_npu):
        weight, optimizer = self.stepped(torch_npu.optim.NpuFusedAdam, [3.0, 4.0])
        assert optimizer.clip_grad_norm_fused_(1).item() == 5
        assert weight.grad.norm().item() == pytest.approx(1)
        with pytest.raises(ValueError, match="set_to_none"):
            optimizer.zero_grad(set_to_none=True)
        optimizer.zero_grad()
        assert weight.grad.tolist() == [[0, 0]]
        copy.deepcopy(optimizer).step()
        weight.grad = torch.ones_like(weight)
        with pytest.raises(nt.UnsupportedError, match="would go on reading those"):
            optimizer.step()
        for other, error in ((weight.detach().bfloat16(), TypeError), (weight.detach().cpu(), RuntimeError)):
            other.grad = other.clone()
            with pytest.raises(error, match=r"float32 or float16|must be on NPU"):
                torch_npu.optim.NpuFusedSGD([other], lr=1).step()
        with pytest.raises(ValueError, match="Invalid beta"):
            torch_npu.optim.NpuFusedLamb([weight], betas=(1, 0.5))


@pytest.mark.parametrize("backend", ["inductor", "npu", "torchair"])
def test_a_compiled_function_runs_eagerly_and_says_so(torch_npu, backend):
    if backend == "torchair":
        torchair = importlib.import_module("torchair")
        config = torchair.CompilerConfig()
        config.debug.graph_dump.type = "py"
        torchair.register_fx_node_ge_converter(torch.ops.aten.sin.default)(lambda x: torchair.ge.Sin(x))
        backend = torchair.get_npu_backend(compiler_config=config)

    def function(x):
        return torch_npu.npu_rms_norm(x.sin(), torch.ones(4, device="npu"))[0] * 2

    x = torch.randn(2, 4).npu().requires_grad_()
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="runs eagerly"):
        result = torch.compile(function, backend=backend, fullgraph=True)(x)
    assert torch.equal(result, function(x))
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, function(x))))


def test_tensors_share_memory(torch_npu):
    original = torch.arange(6.0).npu()
    weak = torch_npu._C._weak_ref_tensor(original)
    received = pickle.loads(ForkingPickler.dumps(original[2:]))
    received += 10
    assert received.device == original.device
    assert original.tolist() == weak.tolist() == [0, 1, 12, 13, 14, 15]


def test_dropout_layers(torch_npu):
    layers, x = torch_npu.contrib.module, torch.ones(64, 3).npu()
    assert layers.npu_modules.DropoutWithByteMask(0.75)(x).cpu().unique().tolist() == [0, 4]
    drop_path = layers.NpuDropPath(0.5)
    assert drop_path(x) is drop_path(x) is x
    drop_path.enable_droppath_ensemble(drop_path)
    assert drop_path(x).sum(1).cpu().unique().tolist() == [0, 6]
