"""The two sides share no cache, and what they leave on a module is compared."""

import contextlib
import functools
import signal
import threading
import types
from unittest import mock

import pytest
import torch
from torch import nn

import npu_testkit as nt
from tests.verdict.verdicts import draw, heard

TABLE = None
BOTH = pytest.mark.parametrize("check", [nt.assert_parity, nt.compare_layers], ids=["parity", "layers"])


def table(x, error):
    return (torch.arange(x.shape[-1], device=x.device) + (0 if x.is_cpu else error)).cos()


def in_a_global(error):
    def kernel(x):
        global TABLE
        TABLE = table(x, error) if TABLE is None else TABLE
        return x * TABLE.to(x)

    return kernel


def in_an_lru_cache(error):
    @functools.cache
    def cached(width):
        return table(torch.ones(width, device=where[-1]), error)

    def kernel(x):
        where.append(x.device)
        return x * cached(x.shape[-1]).to(x)

    where = []
    return kernel


def in_a_class(error):
    class Scale(nn.Module):
        def forward(self, x):
            if not hasattr(Scale, "shared"):
                Scale.shared = table(x, error)
            return x * self.shared.to(x)

    return Scale()


def in_an_object(error):
    class Kernel:
        def __init__(self):
            self.tables = []

        def __call__(self, x):
            if not self.tables:
                self.tables.append(table(x, error))
            return x * self.tables[0].to(x)

    return Kernel()


def in_a_default(error):
    def kernel(x, tables={}):  # noqa: B006
        return x * tables.setdefault(x.shape[-1], table(x, error)).to(x)

    return kernel


def beside_its_length(error):
    def kernel(x):
        nonlocal length, cosines
        if length < x.shape[-1]:
            length, cosines = x.shape[-1], table(x, error)
        return x * cosines.to(x)

    length, cosines = 0, None
    return kernel


def as_an_array_of_one_thread(error):
    def kernel(x):
        if not hasattr(own, "array"):
            own.array = table(x, error).cpu().numpy()
        return x * torch.from_numpy(own.array).to(x)

    own = threading.local()
    return kernel


def as_a_choice_of_function(error):
    def kernel(x):
        return chosen.setdefault("function", torch.cos if error and not x.is_cpu else torch.sin)(x)

    chosen = {}
    return kernel


def in_a_buffer(error):
    class Buffer:
        values, filled = torch.zeros(32), 0

    def kernel(x):
        if not Buffer.filled:
            Buffer.values.copy_(table(x, error))
            Buffer.filled = 1
        return x * Buffer.values.to(x)

    return kernel


CACHES = in_a_global, in_an_lru_cache, in_a_class, in_an_object, in_a_default, beside_its_length, in_a_buffer


@pytest.mark.parametrize("make", [*CACHES, as_an_array_of_one_thread, as_a_choice_of_function])
def test_a_cache_hides_no_fault(make):
    assert heard(nt.assert_parity, make(0), draw(4, 32)).passed
    assert not heard(nt.assert_parity, make(1), draw(4, 32)).passed
    assert TABLE is None


def test_a_cache_still_works_after_a_check():
    nt.assert_parity(kernel := beside_its_length(0), x := draw(4, 32))
    assert kernel(x).equal(x * table(x, 0))


@pytest.mark.parametrize("error", [0, 1])
def test_a_recording_leaves_nothing_in_a_cache(tmp_path, error):
    nt.record_layers(model := in_a_class(error), draw(4, 32), path=tmp_path)
    assert nt.compare_layers(model, reference=tmp_path).passed == (not error)


def train(model, optimizer=torch.optim.SGD, batch=None, **options):
    batches = [draw(4, 8) if batch is None else batch] * 2
    return nt.compare_training(model, optimizer, batches, loss=lambda model, x: model(x).square().mean(), **options)


@pytest.mark.parametrize("gain", [1, 5])
def test_an_optimizers_cache_hides_no_fault(gain):
    class Descent(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= weight.grad * rates.setdefault("rate", 0.1 * (1 if weight.is_cpu else gain))

    rates = {}
    assert train(nn.Linear(8, 8), Descent).passed == (gain == 1)


@pytest.mark.parametrize("function", [torch.tanh, torch.sin])
def test_training_runs_a_port_of_an_instance(function):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    assert train(model, port=mock.patch.object(model[1], "forward", function)).passed == (function is torch.tanh)


def test_training_follows_a_forward_pass_that_changes_weights():
    assert train(nn.Embedding(8, 8, max_norm=1), batch=torch.arange(8))


def test_the_devices_runs_share_their_cache():
    def kernel(x):
        return x * tables.setdefault("any width", torch.ones(x.shape[-1], device=x.device))

    tables = {}
    nt.assert_parity(kernel, draw(4, 32), reference=lambda x: x * 1)
    assert not heard(nt.assert_parity, kernel, draw(4, 32), reference=lambda x: x * 1, probes="sizes").passed


@BOTH
@pytest.mark.parametrize("gain", [1, 1.1])
def test_a_port_that_wraps_the_forward_of_an_instance(check, gain):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    @contextlib.contextmanager
    def port():
        earlier = model[0].forward
        model[0].forward = lambda x: earlier(x) * gain
        try:
            yield
        finally:
            del model[0].forward

    assert heard(check, model, draw(4, 8), port=port).passed == (gain == 1)


class Leaving(nn.Linear):
    """`leave` is given the module, its input, and a factor that is 1 on the CPU."""

    def __init__(self, leave, factor=1):
        super().__init__(8, 8)
        self.weight.data, self.bias.data = torch.linspace(-1, 1, 64).view(8, 8), torch.ones(8)
        self.leave, self.factor = leave, factor

    def forward(self, x):
        result = x @ self.weight.clone().T + self.bias.clone()
        self.leave(self, x, 1 if x.is_cpu else self.factor)
        return result


LEFT = {
    "a list of losses": lambda self, x, k: setattr(self, "losses", [x.square().mean() * k]),
    "an object of statistics": lambda self, x, k: setattr(self, "seen", types.SimpleNamespace(mean=x.abs().mean() * k)),
    "a write through data": lambda self, x, k: self.bias.data.mul_(0.5 * k),
    "an assignment to data": lambda self, x, k: setattr(self.bias, "data", self.bias.data * 0.5 * k),
    "a write to the input through data": lambda self, x, k: x.data.mul_(0.5 * k),
}


@BOTH
@pytest.mark.parametrize("name", LEFT)
@pytest.mark.parametrize("factor", [1, 1.5])
def test_what_a_call_leaves_behind_is_compared(check, name, factor):
    model = nn.Sequential(nn.Identity(), Leaving(LEFT[name], factor))
    assert heard(check, model, draw(4, 8)).passed == (factor == 1)


@pytest.mark.parametrize("factor", [1, 2])
def test_layers_see_an_unseen_write_to_a_value_that_is_not_used_again(factor):
    model = nn.Sequential(nn.Softsign(), Leaving(lambda self, x, k: x.data.mul_(k), factor))
    assert nt.compare_layers(model, draw(4, 8), gradients=False).passed == (factor == 1)


@pytest.mark.parametrize("name", ["a list of losses", "a write through data"])
def test_a_recording_holds_that_too_and_changes_no_weight(tmp_path, name):
    nt.record_layers(model := nn.Sequential(Leaving(LEFT[name])), draw(4, 8), path=tmp_path)
    for model[0].factor in (1, 1.5):
        assert nt.compare_layers(model.to(nt.device()), reference=tmp_path).passed == (model[0].factor == 1)
        assert model[0].bias.tolist() == [1] * 8


def test_a_recording_changes_no_weight_through_numpy_and_misses_no_write_on_the_device(tmp_path):
    nt.record_layers(model := Leaving(lambda self, x, k: self.bias.detach().numpy().fill(0)), draw(4, 8), path=tmp_path)
    assert model.bias.tolist() == [1] * 8
    nt.record_layers(
        model := Leaving(lambda self, x, k: k == 1 or self.bias.data.zero_(), 2), draw(4, 8), path=tmp_path
    )
    assert "changed (mutated)" in str(nt.compare_layers(model, reference=tmp_path))


def test_a_recording_keeps_a_file_that_has_the_name_of_its_index(tmp_path):
    (own := tmp_path / "npu-testkit.json").write_text("{}")
    with pytest.raises(FileExistsError):
        nt.record_layers(nn.Identity(), draw(4, 8), path=tmp_path)
    assert own.read_text() == "{}"


def test_a_recording_tells_whether_a_result_is_a_view(tmp_path):
    nt.record_layers(nn.Identity(), draw(4, 8), path=tmp_path)
    copying = nn.Identity()
    copying.forward = types.MethodType(lambda _, x: x.clone(), copying)
    assert nt.compare_layers(nn.Identity(), reference=tmp_path)
    assert "aliasing differs" in str(nt.compare_layers(copying, reference=tmp_path))


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
@BOTH
def test_what_a_signals_handler_raises_arrives_as_itself(check):
    def stop(*_):
        raise LookupError("out of time")

    def leave(self, x, factor):
        if factor != 1:
            signal.raise_signal(signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(LookupError, match="out of time"):
            check(Leaving(leave, 2), draw(4, 8))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
