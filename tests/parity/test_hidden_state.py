"""Faults that lie outside a call's returned tensors, or that an allowance could excuse. Each has a correct twin."""

import collections
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from tests.allowed import accepted


def on_device(x, factor):
    return x * (1 if x.is_cpu else factor)


def scaled_gradient(x, factor):
    return x.detach() + (x - x.detach()) * factor


def only_the_fault_fails(check, says):
    check(1)
    with pytest.raises(nt.MismatchError, match=says):
        check(2)


class Average(nn.Module):
    def __init__(self, factor, start):
        super().__init__()
        self.factor = factor
        self.register_buffer("mean", start)

    def forward(self, x):
        self.mean = (0 if self.mean is None else self.mean / 2) + on_device(x.mean(0), self.factor)
        return x + 1


@pytest.mark.parametrize("start", [None, torch.ones(4)], ids=["none", "ones"])
def test_a_buffer_that_is_assigned_anew(start):
    only_the_fault_fails(lambda k: nt.assert_parity(Average(k, start), torch.randn(3, 4)), "buffer mean after the call")


def test_a_golden_cannot_vouch_for_an_assigned_buffer(tmp_path):
    pytest.importorskip("safetensors")

    def run(module, x):
        return module(x)

    with accepted("unchecked", "a golden does not record"):
        nt.assert_parity(run, (Average(2, torch.ones(4)), torch.ones(3, 4)), reference=nt.golden(tmp_path)(run))


STORES = {
    "replaced": (lambda: {"k": torch.ones(4)}, lambda held, x: held.update(k=torch.cat([held["k"], x]))),
    "appended": (list, lambda held, x: held.append(x)),
    "deque": (lambda: collections.deque([torch.ones(4)]), lambda held, x: held.append(x + held[0])),
    "attribute": (lambda: types.SimpleNamespace(k=torch.ones(4)), lambda held, x: setattr(held, "v", x)),
    "array": (lambda: np.zeros(4, np.float32), lambda held, x: np.copyto(held, x.cpu().numpy())),
}


@pytest.mark.parametrize(("make", "store"), STORES.values(), ids=STORES)
def test_what_is_stored_in_an_argument(make, store):
    held, x = make(), torch.randn(4)

    def check(k, stores=lambda x: True):
        nt.assert_parity(lambda x, held: (stores(x) and store(held, on_device(x, k)), x + 1)[1], (x, held))

    only_the_fault_fails(check, "argument 1.* after the call")
    with pytest.raises(nt.MismatchError, match=r"the reference (stores|changes)"):
        check(1, stores=lambda x: x.is_cpu)
    assert repr(held) == repr(make())


def test_only_the_device_stores_something():
    def kernel(x, held):
        if not x.is_cpu:
            held.append(x * 2) if isinstance(held, list) else setattr(held, "workspace", x * 2)
        return x + 1

    nt.assert_parity(kernel, (torch.ones(2), types.SimpleNamespace(weight=torch.ones(2))))
    with pytest.raises(nt.MismatchError, match="the device stores a value here"):
        nt.assert_parity(kernel, (torch.ones(2), []))


def test_replacing_an_input_does_not_hide_a_write_to_it():
    def kernel(state):
        old = state["m"]
        state["m"] = old + 1
        if not old.is_cpu:
            old.zero_()

    with pytest.raises(nt.MismatchError, match="the device changed"):
        nt.assert_parity(kernel, ({"m": torch.ones(3)},))


def test_an_optimizer_keeps_its_state_in_the_copies():
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
    layer(torch.randn(2, 4)).sum().backward()
    optimizer.step()

    def step(optimizer, k):
        optimizer.param_groups[0]["momentum"] = 0.9 if optimizer.param_groups[0]["params"][0].is_cpu else 0.9 / k
        optimizer.step()

    only_the_fault_fails(lambda k: nt.assert_parity(step, (optimizer, k)), "after the call")


class Result:
    def __init__(self, **fields):
        vars(self).update(fields)


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: types.SimpleNamespace(x=x, total=y.sum().item()),
        lambda x, y: Result(x=x, array=y.cpu().numpy()),
        lambda x, y: collections.deque([x, y]),
        lambda x, y: collections.UserList([x, y]),
    ],
    ids=["namespace", "object", "deque", "user list"],
)
def test_every_part_of_a_result_is_compared(pack):
    only_the_fault_fails(lambda k: nt.assert_parity(lambda x: pack(x + 1, on_device(x, k)), torch.rand(4)), "output")


def test_a_decorated_kernel_is_held_to_its_reference_inside_another_check():
    def check(k):
        kernel = nt.dual_execution(reference=torch.exp)(lambda x: x.exp() * k)
        nt.dual_test(lambda device: kernel(torch.randn(4).to(device)))()

    only_the_fault_fails(check, "output")


def test_a_reference_may_call_the_function_that_it_stands_for():
    @nt.dual_execution(reference=lambda x: torch.stack([kernel(row) for row in x]))
    def kernel(x):
        return x.softmax(-1)

    assert kernel(torch.randn(3, 4)).shape == (3, 4)


def test_a_weight_that_cannot_be_copied_is_reported():
    held = {"weight": torch.randn(4, requires_grad=True)}
    with accepted("unchecked", r"shape \(4,\) that requires grad"):
        nt.assert_parity(lambda x: x * held["weight"].to(x.device), torch.randn(4, requires_grad=True))


def test_a_reentrant_checkpoint():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)

    def run(layer, x, k):
        return checkpoint(lambda x: scaled_gradient(layer(x), 1 if x.is_cpu else k), x, use_reentrant=True)

    only_the_fault_fails(lambda k: nt.assert_parity(run, (layer, x, k)), "gradient of argument 0.weight")
    assert x.grad is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [0, 2])
def test_tied_values_must_share_the_whole_gradient(dtype, factor):
    x, y = (torch.ones(8, 2, dtype=dtype, requires_grad=True) for _ in range(2))
    nt.assert_parity(lambda x: x.max(-1).values, x, reference=lambda x: x.amax(-1))
    nt.assert_parity(lambda x, y: torch.where(x >= y, x, y), (x, y), reference=torch.maximum)
    with pytest.raises(nt.MismatchError, match="gradient of argument 0"):
        nt.assert_parity(lambda x: scaled_gradient(x, factor).amax(-1), x, reference=lambda x: x.amax(-1))
    with pytest.raises(nt.MismatchError, match="gradient of argument 0"):
        nt.assert_parity(lambda x, y: scaled_gradient(x.maximum(y), factor), (x, y), reference=torch.maximum)


def test_dividing_by_a_power_of_two_excuses_no_rounding_mode():
    x = torch.arange(16.0)
    nt.assert_parity(lambda x: (x * 0.5).round(), x, reference=lambda x: (x / 2).round())
    with pytest.raises(nt.MismatchError):
        nt.assert_parity(lambda x: (x / 2 + 0.5).floor(), x, reference=lambda x: (x / 2).round())


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.BatchNorm1d(4)

    def forward(self, x):
        return self.function(self, x, 1 if x.is_cpu else self.factor)


LAYERS = {
    "dropout rate": (lambda _, x, k: F.dropout(x, 0.5 / k), "1"),
    "dropout kind": (lambda _, x, k: (F.dropout if k == 1 else F.dropout1d)(x, 0.5), "1"),
    "array result": (lambda _, x, k: (x + 1, x.detach().cpu().numpy() * k), ""),
    "buffer of an uncalled module": (
        lambda self, x, k: F.batch_norm(x, self.norm.running_mean, self.norm.running_var, None, None, True, 0.1 * k),
        "",
    ),
}


@pytest.mark.parametrize(("function", "blamed"), LAYERS.values(), ids=LAYERS)
def test_compare_layers_sees_it_too(function, blamed):
    model, x = nn.Sequential(nn.Linear(4, 4), Layer(function)), torch.randn(8, 4)
    model[1].factor = 1
    nt.compare_layers(model, (x,)).assert_passed()
    model[1].factor = 2
    assert nt.compare_layers(model, (x,)).first_divergence.name == blamed


@pytest.mark.parametrize("factor", [1, 2])
def test_a_decorated_kernel_inside_compare_layers(factor):
    kernel = nt.dual_execution(reference=torch.tanh)(lambda x: x.tanh() * factor)
    model = nn.Sequential(nn.Linear(4, 4), Layer(lambda _, x, __: kernel(x)), nn.Linear(4, 4))
    model[1].factor = 1
    report = nt.compare_layers(model, (torch.randn(8, 4),))
    assert {each.name for each in report.divergences} == ({"1"} if factor == 2 else set())


def test_a_frozen_container_among_the_arguments():
    class Frozen(dict):
        def __setitem__(self, key, value):
            raise TypeError("frozen")

    nt.assert_parity(lambda x, options: x * options["scale"], (torch.ones(2), Frozen(scale=2)))
