"""What the engine runs, what it compares, and what it leaves alone."""

import collections
import dataclasses
import functools
import pickle
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_testkit as nt
from npu_testkit._base import current_run
from npu_testkit._device.selection import backend

Pair = collections.namedtuple("Pair", "first second")
GLOBAL_LAYER = nn.Linear(4, 3)
GLOBAL_TABLE = torch.arange(4.0)


@dataclasses.dataclass(slots=True)
class Box:
    value: torch.Tensor
    label: str = "box"


def off(x, factor=1.01):
    """Wrong on the device only."""
    return x if x.is_cpu else x * factor


def mismatch(pattern):
    return pytest.raises(nt.MismatchError, match=pattern)


@pytest.mark.parametrize(
    ("dtype", "wide"), [(torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
def test_the_reference_runs_wider_on_the_same_values(dtype, wide):
    seen, x = {}, torch.randn(5).to(dtype)

    def record(x):
        seen[x.device.type, x.dtype] = x.cpu().double()
        return x + 1

    nt.assert_parity(record, x)
    assert set(seen) == {("cpu", dtype), ("cpu", wide), (nt.device().type, dtype)}
    assert all(torch.equal(values, x.double()) for values in seen.values())


def test_nested_arguments_and_results_are_named_by_path():
    def nested(pair, *, options):
        total = pair.first + pair.second[0].value + options["extra"].bias
        return {"sum": Box(off(total)), "rest": [None, "text", 3, torch.float16, total.device]}

    first, second, bias = (torch.randn(4, requires_grad=True) for _ in range(3))
    options = types.MappingProxyType({"extra": types.SimpleNamespace(bias=bias)})
    with mismatch(r"output\['sum'\]\.value") as caught:
        nt.assert_parity(nested, (Pair(first, [Box(second)]),), {"options": options}, msg="my note")
    paths = {leaf.path for leaf in caught.value.comparison.failures}
    assert {"gradient of argument 0[1][0].value", "gradient of argument options['extra'].bias"} < paths
    assert str(caught.value).startswith("my note")
    assert pickle.loads(pickle.dumps(caught.value)).comparison == caught.value.comparison


def test_the_callers_state_is_left_alone_even_after_a_failure():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
    model.lock, model.seen, model.kinds = threading.Lock(), [], set()
    model.register_forward_hook(lambda module, args, y: module.seen.append(1) or off(y))
    x, generator, array = torch.randn(6, 4, requires_grad=True), torch.Generator(), np.zeros(2)
    fired = []
    x.register_hook(fired.append)

    def everything(x, generator, array):
        array += random.random() + np.random.rand() + torch.rand(1, generator=generator).item()
        torch.rand(1), torch.rand(1, device=x.device)
        return model(x)

    def state():
        streams = torch.get_rng_state(), backend().rng_state(), generator.get_state()
        return (
            [t.tolist() for t in (*streams, *model.state_dict().values())],
            random.getstate(),
            np.random.get_state()[2],
        )

    before = state()
    with pytest.raises(ValueError, match="random numbers"):
        nt.assert_parity(everything, (x, generator, array))
    with mismatch("gradient of parameter 0.weight"):
        nt.assert_parity(model, (x,))
    assert state() == before
    assert (fired, model.seen, array.tolist(), x.grad, model[0].weight.grad) == ([], [], [0, 0], None, None)
    assert len(model._forward_hooks) == 1 and model[0].weight.is_cpu


def test_arguments_keep_their_strides_and_their_sharing():
    base = torch.randn(600, 4)

    def through_a_view(whole, part, same, empty, conjugate):
        assert part.stride() == (1, 4) and part.storage_offset() and same is whole
        part.add_(1)
        return whole.sum(0), conjugate * 2

    nt.assert_parity(through_a_view, (base, base[590:].t(), base, base[:0], torch.randn(3, dtype=torch.cfloat).conj()))


@pytest.mark.ascend
@pytest.mark.usefixtures("internal_formats")
def test_an_argument_on_the_device_keeps_its_format():
    formats = []
    x = nt.formats.cast(torch.randn(4, 4).to(nt.device()), "FRACTAL_NZ")
    nt.assert_parity(lambda x: formats.append(nt.formats.format_of(x)) or x * 2, (x,))
    assert formats[-1] == nt.Format.FRACTAL_NZ


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
    model[1].weight = model[0].weight
    model.register_forward_hook(lambda module, args, y: (y, module[0].weight is module[1].weight))
    nt.assert_parity(model, (torch.tensor([1, 2]),), reference=lambda i: (F.linear(model[0](i), model[0].weight), True))


def test_a_tensor_inside_a_graph_may_be_changed_in_place():
    x = torch.randn(4, requires_grad=True) * 2
    nt.assert_parity(torch.relu_, (x,))
    with mismatch("gradient of argument 0"):
        nt.assert_parity(lambda x: off(x.relu_()), (x,))


class Scaler:
    def __init__(self):
        self.weight = torch.randn(4, requires_grad=True)

    def apply(self, x, factor=1.0):
        return off(x * self.weight, factor)


def uses_a_global(x, factor):
    return off(helper(x), factor)


def helper(x):
    return GLOBAL_LAYER(x) + GLOBAL_TABLE[:3].to(x.device)


def closing_over_a_method():
    forward = nn.Linear(4, 3).forward
    return lambda x, factor: off(forward(x), factor)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (Scaler().apply, "variable weight"),
        (functools.partial(Scaler.apply, Scaler()), r"variable args\[0\].weight"),
        (uses_a_global, "parameter GLOBAL_LAYER.weight"),
        (closing_over_a_method(), "parameter forward.weight"),
    ],
)
def test_what_a_function_holds_is_copied_and_checked(function, name):
    layer = GLOBAL_LAYER
    nt.assert_parity(function, (torch.randn(2, 4), 1.0))
    with mismatch(f"gradient of {name}"):
        nt.assert_parity(function, (torch.randn(2, 4), 1.01))
    assert GLOBAL_LAYER is layer and layer.weight.is_cpu and layer.weight.grad is None


def test_a_constant_left_on_the_cpu_is_not_moved_for_the_kernel():
    with mismatch("stay where they are: variable GLOBAL_TABLE"):
        nt.assert_parity(lambda x: x + GLOBAL_TABLE, (torch.randn(4),))


def test_split_points_that_torch_wants_on_the_host_stay_there():
    nt.assert_parity(torch.tensor_split, (torch.randn(6, requires_grad=True), torch.tensor([2, 5])))


def test_a_captured_module_may_be_used_where_it_is():
    on_cpu, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    on_device = nn.Linear(4, 3).requires_grad_(False).to(nt.device())
    nt.assert_parity(lambda x: on_cpu(x.cpu()).to(x.device), (x,))
    nt.assert_parity(on_device, (x,), reference=lambda x: on_device(x.to(nt.device())).cpu())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module():
    nt.assert_parity(torch.jit.script(nn.Sequential(nn.Linear(4, 3))), (torch.randn(2, 4),))


def test_a_parametrized_module():
    nt.assert_parity(nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (torch.randn(2, 4),))


def test_a_forward_that_closes_over_its_module_uses_the_copy():
    layer = nn.Linear(4, 3)
    layer.forward = lambda x: off(F.linear(x, layer.weight, layer.bias))
    with mismatch("gradient of parameter weight"):
        nt.assert_parity(layer, (torch.randn(2, 4),))


def test_a_reference_module_is_matched_by_name_and_rounded_to_the_subjects_dtype():
    reference, x = nn.Linear(4, 3), torch.randn(2, 4).half()
    subject = nn.Linear(4, 3).half()
    with mismatch("starts from other values of parameter weight"):
        nt.assert_parity(subject, (x,), reference=reference)
    subject.load_state_dict(reference.state_dict())
    nt.assert_parity(subject, (x,), reference=reference)


def test_buffers_are_compared_after_the_call():
    class WrongMomentum(nn.BatchNorm1d):
        def forward(self, x):
            self.momentum = 0.2
            return super().forward(x)

    with mismatch("buffer running_mean after the call"):
        nt.assert_parity(WrongMomentum(4), (torch.randn(8, 4),), reference=nn.BatchNorm1d(4))


def test_a_function_may_run_its_own_backward():
    def step(x, factor):
        y = x.requires_grad_().exp()
        y.backward(off(torch.ones_like(y), factor))
        return y

    nt.assert_parity(step, (torch.randn(4), 1.0))
    with mismatch(r"\.grad of argument 0"):
        nt.assert_parity(step, (torch.randn(4), 1.1))


def test_a_nan_that_is_written_back_is_no_change():
    x = torch.tensor([1.0, torch.nan])
    nt.assert_parity(lambda x: x.copy_(torch.where(x.isnan(), -x, x))[0] * 2, (x,), reference=lambda x: x[0] * 2)


def test_stored_gradients_are_copied():
    x = torch.randn(4, requires_grad=True)
    x.grad = torch.ones(4)
    nt.assert_parity(lambda x: x.detach().sub_(x.grad), (x,))


def test_gradients_are_checked_under_no_grad_unless_switched_off():
    x = torch.randn(4, requires_grad=True)
    with torch.no_grad(), mismatch("(?s)gradient missing on the device.*gradients=False"):
        nt.assert_parity(lambda x: x.detach() * 2, (x,), reference=lambda x: x * 2)
    with mismatch("missing in the reference"):
        nt.assert_parity(lambda x: x * 2, (x,), reference=lambda x: x.detach() * 2)
    nt.assert_parity(lambda x: x.detach() * 2, (x,), reference=lambda x: x * 2, gradients=False)
    nt.assert_parity(lambda x: x.detach().sgn(), (x,), reference=torch.sgn)  # zeros are as good as no gradient


def test_the_upstream_gradient_depends_on_the_seed_alone():
    def upstream(seed):
        seen = []

        def spy(x):
            (y := x * 1).register_hook(seen.append)
            return y

        nt.assert_parity(spy, (torch.randn(70000, requires_grad=True),), seed=seed)
        assert torch.equal(seen[0].float(), seen[-1].cpu())
        return seen[0]

    assert torch.equal(upstream(1), upstream(1)) and not torch.equal(upstream(1), upstream(2))


@pytest.mark.parametrize(
    ("kernel", "pattern"),
    [
        (lambda x: (x + 1, 2, "a", 0), "only the device returns it"),
        (lambda x: (x + 1, 2), "only the reference returns it"),
        (lambda x: (None, 2, "a"), "returns NoneType, and the reference Tensor"),
        (lambda x: (x + 1, 3, "a"), r"output\[1\]"),
        (lambda x: (x + 1, 2, "b"), "returns 'b', and the reference 'a'"),
        (lambda x: x.view(7), "the device raised RuntimeError"),
    ],
)
def test_other_differences(kernel, pattern):
    with mismatch(pattern):
        nt.assert_parity(kernel, (torch.randn(4),), reference=lambda x: (x + 1, 2, "a"))


def test_numbers_arrays_and_sparse_results():
    def summary(x, factor):
        return off(x, factor).sum().item(), off(x, factor).cpu().numpy(), complex(x[0])

    nt.assert_parity(summary, (torch.randn(50), 1.0))
    with mismatch("2 of 3 values differ"):
        nt.assert_parity(summary, (torch.randn(50), 1.01))
    with mismatch("layouts differ"):
        nt.assert_parity(torch.clone, (torch.randn(3),), reference=lambda x: x.to_sparse())


def test_observers_hear_one_verdict(monkeypatch):
    heard = []
    monkeypatch.setattr(current_run, "observers", [heard.append])
    nt.assert_parity(torch.exp, (torch.randn(4),), probes="all")
    assert [(result.title, result.passed) for result in heard] == [("parity of exp", True)]


@pytest.mark.simulator
def test_a_failure_says_that_it_is_simulated():
    with mismatch("SIMULATED"):
        nt.assert_parity(off, (torch.randn(4),))


def generator_function(x):
    yield x


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        ({"fn": 3}, TypeError, "function or a module"),
        ({"fn": nn.ReLU}, TypeError, "function or a module"),
        ({"fn": generator_function}, TypeError, "would run nothing"),
        ({"reference": "exp"}, TypeError, "reference must be"),
        ({"args": {"x": 1}}, TypeError, "args must be"),
        ({"kwargs": [1]}, TypeError, "kwargs must be"),
        ({"standard": 1e-3}, TypeError, "standard must"),
        ({"seed": "1"}, TypeError, "seed must"),
        ({"gradients": "no"}, TypeError, "True or False"),
        ({"probes": True}, TypeError, "list of names"),
        ({"probes": [1]}, TypeError, "must hold names"),
        ({"probes": ["layout"]}, ValueError, "valid names are all, layouts, formats"),
        ({"skip_probes": "size"}, ValueError, "skip_probes names an unknown probe"),
        ({"probes": ["layouts: argument 9 stepped"]}, ValueError, "do not have"),
        ({"args": (torch.empty(3, device="meta"),)}, ValueError, "meta device"),
    ],
)
def test_misuse(call, error, pattern):
    with pytest.raises(error, match=pattern):
        nt.assert_parity(**{"fn": torch.exp, "args": (torch.ones(3),), **call})


def test_a_result_that_contains_itself_is_refused():
    def looped(x):
        result = [x]
        result.append(result)
        return result

    with pytest.raises(ValueError, match="contains itself"):
        nt.assert_parity(looped, (torch.ones(3),))


@pytest.mark.ascend
def test_a_kernel_that_the_cpu_lacks_asks_for_a_reference():
    with pytest.raises(NotImplementedError) as caught:
        nt.assert_parity(torch.batch_norm_stats, (torch.randn(2, 3, 4), 1e-5))
    assert "needs reference=" in caught.value.__notes__[0]


def test_a_golden_serves_as_the_reference_only(tmp_path):
    pytest.importorskip("safetensors")
    recorded = nt.golden(tmp_path, mode="record")(lambda x: x.tanh())
    x = torch.randn(4, 8, requires_grad=True)
    nt.assert_parity(torch.tanh, (x,), reference=recorded, probes=["sizes"])
    with mismatch("gradient of argument 0"):
        nt.assert_parity(lambda x: off(x.tanh()), (x,), reference=recorded, probes=["sizes"])
    with pytest.raises(TypeError, match="give it as reference="):
        nt.assert_parity(recorded, (x,))


@pytest.mark.parametrize("package", ["kernels", "npu_testkit_kernels"])
def test_a_hook_that_closes_over_its_module_uses_the_copy(package):
    layer = nn.Linear(4, 3)

    def hook(_module, _args, output):
        return output * layer.bias

    hook.__module__ = package
    layer.register_forward_hook(hook)
    nt.assert_parity(layer, (torch.randn(2, 4),))
