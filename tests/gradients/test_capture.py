import copy
import dataclasses

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.allowed import accepted


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(nt.device()).requires_grad_()


def assert_same(captured, expected):
    assert captured.device.type == "cpu"
    assert not captured.requires_grad
    torch.testing.assert_close(captured, expected.detach().cpu())


def test_recorder_keeps_a_copy_of_every_firing():
    x, recorder = leaf(3), nt.GradientRecorder()
    x.register_hook(recorder)
    (2 * x).sum().backward()
    (5 * x).sum().backward()
    assert [gradient.tolist() for gradient in recorder] == [[2] * 3, [5] * 3]
    assert_same(recorder.last, torch.full((3,), 5.0))
    assert x.grad.tolist() == [7] * 3
    with pytest.raises(IndexError, match="fired 2 time"):
        recorder[2]


def test_recorder_says_when_it_never_fired():
    recorder = nt.GradientRecorder()
    recorder(None)
    assert "fired 0" in repr(recorder)
    with pytest.raises(IndexError, match="never fired"):
        _ = recorder.last
    with pytest.raises(TypeError, match="register_hook"):
        recorder((torch.ones(1),))


def test_leaf_and_inner_tensors():
    x = leaf(3)
    hidden = 2 * x
    with nt.capture_gradients({"x": x, "hidden": hidden}) as grads, nt.capture_gradients(x) as alone:
        (3 * hidden).sum().backward()
    assert {name: value.tolist() for name, value in grads.items()} == {"x": [6] * 3, "hidden": [3] * 3}
    assert len(grads) == 2
    assert_same(alone["tensor"], x.grad)


def test_module_parameters_inputs_and_outputs():
    module, x, upstream = nn.Linear(3, 2).to(nt.device()), leaf(4, 3), leaf(4, 2).detach()
    with nt.capture_gradients({"fc": module}) as grads:
        module(x).backward(upstream)
    assert set(grads) == {"fc.weight", "fc.bias", "fc.input[0]", "fc.output"}
    assert_same(grads["fc.weight"], module.weight.grad)
    assert_same(grads["fc.input"], x.grad)
    assert_same(grads["fc.output"], upstream)


def test_each_backward_pass_is_one_firing():
    module, x = nn.Linear(3, 2).to(nt.device()), leaf(4, 3)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    with nt.capture_gradients(module) as grads:
        for scale in (1, 2):
            (scale * module(x)).sum().backward()
            optimizer.step()
    assert [gradient.tolist() for gradient in grads.history("bias")] == [[4, 4], [8, 8]]
    assert [len(grads.history(name)) for name in grads] == [2] * 4
    assert grads["bias"].tolist() == [8, 8]


@pytest.mark.parametrize("shape", [(4, 3), (2, 4, 3)], ids=["plain", "view"])
@pytest.mark.parametrize("inplace", [False, True])
def test_in_place_modules(shape, inplace):
    linear, relu, x = nn.Linear(3, 5).to(nt.device()), nn.ReLU(inplace), leaf(*shape)
    with nt.capture_gradients({"linear": linear, "relu": relu}) as grads:
        output = relu(linear(x))
        output.sum().backward()
    assert_same(grads["relu.output"], torch.ones_like(output))
    for name in ("relu.input", "linear.output"):
        (gradient,) = grads.history(name)
        assert_same(gradient, (output > 0).float())


def test_part_of_a_tensor_changed_in_place():
    whole = leaf(4, 6).t() * 1
    part = whole[1:5:2, 1:]
    weights = leaf(6, 4).detach()
    with nt.capture_gradients(part) as grads:
        part.mul_(3)
        whole.backward(weights)
    assert_same(grads["tensor"], 3 * weights[1:5:2, 1:])


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    note: str


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(1))
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, x, *, shift):
        return {"a": x + shift, "rest": [Pair(2 * x, "text")], "spare": 4 * x}


def test_nested_outputs_and_hooks_that_never_fire():
    module = Nested().to(nt.device())
    with nt.capture_gradients(module) as grads:
        output = module(leaf(2), shift=leaf(2))
        (output["a"] + 3 * output["rest"][0].left).sum().backward()
    assert grads["output['rest'][0].left"].tolist() == [3, 3]
    assert grads["input['shift']"].tolist() == [1, 1]
    assert grads["input[0]"].tolist() == [7, 7]
    assert grads.missing == ["unused", "output['spare']"]
    assert "unused" not in grads
    assert "never fired: ['unused'" in repr(grads)
    for name, reason in [("unused", "never fired"), ("frozen", "does not require"), ("typo", "names are: unused")]:
        with pytest.raises(KeyError, match=reason):
            grads[name]


def test_warns_at_the_callers_line_when_nothing_arrives():
    with accepted("unchecked", "'x' never fired") as caught, nt.capture_gradients({"x": leaf(1)}):
        pass
    assert caught[0].filename == __file__


def test_hooks_are_removed_when_the_block_raises():
    module, x = nn.Linear(3, 2).to(nt.device()), leaf(4, 3)
    with pytest.raises(ZeroDivisionError), nt.capture_gradients(module) as grads:
        output, twin = module(x), copy.deepcopy(module)
        raise ZeroDivisionError
    (output + twin(x)).sum().backward()
    assert not grads
    assert not (module._forward_hooks or module._forward_pre_hooks or module.weight._backward_hooks)
    assert not x._backward_hooks


def test_lazy_tied_and_awkwardly_named_parameters():
    module = nn.LazyLinear(2, device=nt.device())
    module.output = nn.Parameter(torch.ones(1))
    module.tied = module.bias
    with nt.capture_gradients(module) as grads:
        module(leaf(4, 3)).sum().backward()
    assert_same(grads["tied"], module.bias.grad)
    assert grads["output()"].shape == (4, 2)
    assert grads.missing == ["output"]


@pytest.mark.parametrize(
    ("target", "error", "text"),
    [
        ([torch.ones(1)], TypeError, "not list"),
        ({}, ValueError, "empty"),
        ({1: nn.ReLU()}, TypeError, "strings"),
        ({"x": 1.0}, TypeError, "'x' is a float"),
        (torch.ones(1), ValueError, "requires_grad_"),
        ({"a": nn.Linear(1, 1), "a.bias": torch.ones(1, requires_grad=True)}, ValueError, "two targets"),
    ],
)
def test_misuse(target, error, text):
    with pytest.raises(error, match=text), nt.capture_gradients(target):
        pass
