"""Faults that an allowance, a copy or a probe's own machinery could hide."""

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.allowed import accepted


def scaled_gradient(x, factor):
    y = x.clone()
    if not x.is_cpu:
        y.register_hook(lambda gradient: gradient * factor)
    return y


def relu_network():
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(64, 8)).bfloat16()


@pytest.mark.parametrize("seed", range(2))
def test_flipped_steps_do_not_excuse_a_common_factor(seed):
    torch.manual_seed(seed)
    model, x = relu_network(), torch.randn(32, 64).bfloat16().requires_grad_()
    nt.assert_parity(model, (x,))
    with pytest.raises(nt.MismatchError, match=r"1\.0[45]\d* times reference"):
        nt.assert_parity(lambda x: model(scaled_gradient(x, 1.05)), (x,))


@pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers])
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_tensors_are_reported(check, register):
    model, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    for tensor, name in ((model.weight, "weight"), (x, "argument 0")):
        with getattr(tensor, register)(lambda _: pytest.fail("it ran")):
            with accepted("unchecked", f"hooks on .*{name} were not run"):
                check(model, (x,))
            check(model, (x,), gradients=False)
    with x.register_hook(nt.GradientRecorder()):
        check(model, (x,))


def test_outputs_that_share_memory_on_the_device_only():
    def twice(x):
        return x * 2, x * 2

    with pytest.raises(nt.MismatchError, match=r"shares memory with output\[0\]"):
        nt.assert_parity(lambda x: (x * 2,) * 2, (torch.randn(4),), reference=twice)
    nt.assert_parity(lambda x: torch.stack(twice(x)).unbind(), (torch.randn(4),), reference=twice)
    nt.assert_parity(lambda x: (x * 2,) * 2, (torch.randn(4),))


def test_a_lazy_module_is_refused():
    with pytest.raises(ValueError, match="lazy module"):
        nt.assert_parity(nn.LazyLinear(3), (torch.randn(2, 4),))


def test_each_run_has_its_own_empty_cache():
    cache = pytest.importorskip("transformers.cache_utils").DynamicCache()

    class Attending(nn.Module):
        def forward(self, x, cache):
            return cache.update(x, x * 2, 0)[1] + 1

    args = (torch.randn(1, 2, 3, 4), cache)
    nt.assert_parity(Attending(), args)
    nt.compare_layers(Attending(), args).assert_passed()
    assert cache.get_seq_length() == 0


def test_dual_execution_copies_changes_back():
    double = nt.dual_execution(lambda x: x.mul_(2))
    x = torch.ones(3)
    double(x)
    assert x.tolist() == [2, 2, 2]

    leaf = torch.ones(3, requires_grad=True)
    hidden = leaf * 3
    double(hidden)
    hidden.sum().backward()
    assert leaf.grad.tolist() == [6, 6, 6]

    out = torch.empty(0)
    nt.dual_execution(lambda x, out: torch.add(x, 1, out=out))(x, out)
    assert out.tolist() == [3, 3, 3]

    norm = nn.BatchNorm1d(3)
    nt.dual_execution(norm)(torch.randn(4, 3)).sum().backward()
    assert norm.num_batches_tracked == 1 and norm.weight.grad is not None


def ignores_strides(x):
    return x * 2 if x.is_cpu else x.as_strided(x.shape, (x.shape[1], 1)) * 2


def test_probes_vary_a_tensor_that_requires_grad_before_it_is_moved():
    def body(device, kernel):
        x = torch.randn(4, 6, requires_grad=True)
        y = kernel(x.to(device))
        y.backward(torch.ones_like(y))
        return y, x.grad

    nt.dual_test(probes="all")(body)(kernel=torch.sin)
    with pytest.raises(nt.MismatchError, match="argument 0 transposed"):
        nt.dual_test(probes=["layouts"])(body)(kernel=ignores_strides)


@pytest.mark.parametrize(
    ("kernel", "finish", "message"),
    [
        (ignores_strides, lambda y, device: y.to(device, torch.float32), "argument 0 transposed"),
        (lambda x: x * (1 if x.is_cpu else 2), lambda y, device: torch.tensor(y.tolist(), device=device), "are off"),
    ],
)
def test_probes_do_not_take_a_result_for_an_input(kernel, finish, message):
    @nt.dual_test(probes=["layouts"])
    def body(device):
        return finish(kernel(torch.randn(4, 6).to(device)), device)

    with pytest.raises(nt.MismatchError, match=message):
        body()


def test_a_hook_that_closes_over_its_module_sees_the_copy():
    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda _module, _args, y: y * (1 if model.weight.is_cpu else 1.04))
    with pytest.raises(nt.MismatchError, match="are off"):
        nt.assert_parity(model, (torch.randn(2, 4),))


def test_a_replaced_forward_that_keeps_the_original_as_a_default():
    model = nn.Linear(4, 4)
    model.forward = lambda x, original=model.forward, *, bias=model.bias: original(x) + bias
    nt.assert_parity(model, (torch.randn(2, 4),))
    assert model.forward.__defaults__[0].__self__ is model


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_module_with_an_old_style_backward_hook():
    model = nn.Tanh()
    model.register_backward_hook(lambda _module, into, _out: (into[0] * (1 if into[0].is_cpu else 1.04),))
    with pytest.raises(nt.MismatchError, match="gradient of argument 0"):
        nt.assert_parity(model, (torch.randn(2, 4, requires_grad=True),))
