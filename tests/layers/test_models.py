"""The kinds of model that it copes with."""

import contextlib
import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import npu_testkit as nt
from npu_testkit._device.selection import backend
from tests.allowed import accepted
from tests.layers.models import Function, blamed, convnet, mlp, plant, spoil


def assert_clean_and_sensitive(model, name, *args, **options):
    """The model must pass, and stop passing once a fault is put in the backward pass of one of its modules."""
    report = nt.compare_layers(model, args, **options)
    assert report.passed, report
    assert set(blamed(nt.compare_layers(plant(model, name, "backward"), args, **options))) == {(name, "backward")}
    return report


def test_the_callers_model_arguments_and_random_state_stay_as_they_were():
    model = plant(nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), convnet()), "1", "forward").to(nt.device())
    x = torch.randn(2, 2, 8, 8)
    model[2][0].bias.grad = torch.ones(4, device=nt.device())
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state(), backend().rng_state()))
    attributes = [dict(vars(module)) for module in model.modules()]
    assert blamed(nt.compare_layers(model, x)) == [("1", "forward")]
    after = (model.state_dict(), x, torch.get_rng_state(), backend().rng_state())
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert attributes == [vars(module) for module in model.modules()]
    assert [p.grad.tolist() for p in model.parameters() if p.grad is not None] == [[1] * 4]
    assert not x.requires_grad


@pytest.mark.parametrize("shape", [(4, 8), (2, 4, 8)])
def test_an_in_place_module_whose_result_is_ignored(shape):
    def forward(self, x):
        hidden = self.fc(x)
        self.relu(hidden[1:] if len(shape) == 3 else hidden)
        return hidden

    model, x = Function(forward, fc=nn.Linear(8, 8), relu=nn.ReLU(inplace=True)), torch.randn(shape)
    seen = []
    model.fc.register_forward_hook(lambda _module, _args, output: output.grad_fn.register_prehook(seen.append) and None)
    report = nt.compare_layers(model, x)
    assert report.passed
    assert report.rows[2].input_gradient is not None
    assert (seen[0][0] == 0).any()  # ReLU's backward did lie on the way


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: functional.dropout(x * 1, 0.3, inplace=True),
        lambda x: functional.dropout(x, 0.3, training=False),
        lambda x: functional.dropout1d(x, 0.3),
        lambda x: functional.alpha_dropout(x, 0.3, training=True),
        lambda x: torch.dropout(x, 0.3, True),
        lambda x: x + torch.randn_like(x) * torch.rand(8, device=x.device),
        lambda x: x * torch.empty_like(x).bernoulli_(0.5),
        lambda x: x[torch.randperm(4, device=x.device)],
        lambda x: functional.gumbel_softmax(x) + functional.gumbel_softmax(x, hard=True),
        lambda x: functional.rrelu(x, training=True),
        lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5),
    ],
)
def test_random_functions(noise):
    model = nn.Sequential(nn.Linear(8, 8), Function(lambda self, x: noise(x)), nn.Linear(8, 2))
    report = assert_clean_and_sensitive(model, "1", torch.randn(4, 3, 8))
    assert report.rows[0].output.drift < 1e-4


def test_dropout_still_drops():
    seen = []
    model = nn.Sequential(nn.Dropout(0.5), Function(lambda self, x: seen.append(x.tolist()) or x))
    assert "dropout masks" in str(nt.compare_layers(model, torch.ones(64)))
    assert seen[0] == seen[1]
    assert set(seen[0]) == {0, 2}


def test_a_draw_that_cannot_be_shared_is_explained():
    report = nt.compare_layers(Function(lambda self, x: x + torch.native_dropout(x, 0.5, True)[0]), torch.ones(64))
    assert "could not share" in str(report)


def test_stock_transformer_and_recurrent_layers_in_training():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3)
    assert "multi_head_attention_forward" in str(assert_clean_and_sensitive(model, "linear1", torch.randn(5, 2, 8)))
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    for inputs in (torch.randn(3, 2, 4), packed):
        assert nt.compare_layers(nn.GRU(4, 4, 2, dropout=0.5), (inputs,)).rows[0].parameter_gradients.passed


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh())
    model = Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=inner)
    report = assert_clean_and_sensitive(model, "inner.0", torch.randn(4, 8))
    assert len(report.rows) == 5


def test_a_model_that_differentiates_in_its_forward_pass():
    model = Function(lambda self, x: torch.autograd.grad(self.f(x).sum(), x, create_graph=True)[0], f=mlp())
    assert nt.compare_layers(model, torch.randn(4, 8))
    assert not nt.compare_layers(plant(model, "f.1", "backward"), torch.randn(4, 8))


def test_shared_lists_repeated_expanded_and_sparse_tensors():
    def collect(self, features, again):
        assert features[0] is again
        features.append(self.fc(again).expand(3, 4, 8))

    def forward(self, x, ids):
        features = [x]
        self.collect(features, again=x)
        cache = types.SimpleNamespace(keys=self.table(ids))
        return features[1], features[1], self.table(ids), cache, x.detach().cpu().to_sparse()

    collector = Function(collect, fc=nn.Conv1d(4, 4, 1))
    model = Function(forward, collect=collector, table=nn.Embedding(4, 2))
    assert_clean_and_sensitive(model, "collect.fc", torch.randn(4, 8), torch.tensor([1, 2]))


def test_a_result_that_only_one_side_repeats():
    model = Function(lambda self, x: (y := self.f(x), y if x.is_cpu else y.clone()), f=mlp())
    assert_clean_and_sensitive(model, "f", torch.randn(4, 8))


def test_lengths_stay_on_the_cpu_beside_device_arguments():
    model = Function(lambda self, x, lengths: x * lengths.numpy().sum())
    assert nt.compare_layers(model, (torch.ones(2, device=nt.device()), torch.tensor([1, 2])))


def two_paths(device_path):
    block = Function(
        lambda self, x: self.fc(x) if x.is_cpu else device_path(self, x), fc=nn.Linear(8, 8), same=nn.Identity()
    )
    return nn.Sequential(block, nn.Linear(8, 2))


@pytest.mark.parametrize(
    "device_path",
    [
        lambda self, x: functional.linear(x, self.fc.weight, self.fc.bias),
        lambda self, x: self.same(functional.linear(x, self.fc.weight, self.fc.bias)),
        lambda self, x: torch.cat([self.fc(part) for part in x.split(2)]),
    ],
    ids=["fused", "other module", "in parts"],
)
def test_different_paths_to_the_same_result(device_path):
    report = assert_clean_and_sensitive(two_paths(device_path), "1", torch.randn(4, 8))
    assert ("0.fc", "reference") in [(row.name, row.ran_on) for row in report.rows]
    assert "different paths" in str(report)


@pytest.mark.parametrize(
    ("device_path", "phase"),
    [
        (lambda self, x: self.same(x), "forward"),
        (lambda self, x: functional.linear(x, spoil(self.fc.weight, "backward"), self.fc.bias), "backward"),
        (lambda self, x: functional.linear(x, self.fc.weight.detach(), self.fc.bias), "backward"),
    ],
)
def test_a_different_path_that_is_wrong_is_charged_to_the_caller(device_path, phase):
    assert blamed(nt.compare_layers(two_paths(device_path), torch.randn(4, 8)))[0] == ("0", phase)


def test_another_implementation_as_the_reference():
    model = Function(lambda self, x: self.norm(self.act(self.fc(x))), fc=nn.Linear(8, 8), act=nn.SiLU(inplace=True))
    model.norm = nn.LayerNorm(8, elementwise_affine=False)
    reference = Function(
        lambda self, x: self.norm(values=self.act(self.fc(x)))[0],
        fc=copy.deepcopy(model.fc).double(),
        act=Function(lambda self, x: x * self.gate(x), gate=nn.Sigmoid()),
        norm=Function(lambda self, values: (functional.layer_norm(values, (8,)),)),
    )
    x = torch.randn(4, 8)
    report = assert_clean_and_sensitive(model, "norm", x, reference=reference)
    assert [row.name for row in report.rows] == ["", "fc", "act", "norm"]
    reference.fc.bias.data += 1
    report = nt.compare_layers(model, x, reference=reference)
    assert report.first_divergence.name == "fc"
    assert "other values in the reference: fc.bias" in str(report)


def test_passes_that_prove_less_than_they_seem(monkeypatch):
    with accepted("unchecked", "no parameter like bias") as caught:
        model = Function(lambda self, x: x + self.bias, bias=nn.Parameter(torch.zeros(2)))
        nt.compare_layers(model, torch.ones(2), reference=Function(lambda self, x: x + 0))
    assert caught[0].filename == __file__
    with pytest.warns(nt.WeakCheckWarning, match="NaN"):
        nt.compare_layers(mlp(), torch.full((1, 8), torch.nan))
    monkeypatch.setattr(backend(), "cpu_fallbacks", lambda: contextlib.nullcontext(["aten::tanh"]))
    assert "ran aten::tanh on the CPU" in nt.compare_layers(mlp(), torch.ones(1, 8)).first_divergence.detail
    assert nt.compare_layers(mlp(), torch.ones(1, 8), allow_cpu_fallback=True)
    monkeypatch.undo()
    monkeypatch.setenv("NPU_TESTKIT_STRICT", "1")
    assert "strict mode" in str(report := nt.compare_layers(mlp(), torch.full((1, 8), torch.nan)))
    assert not report and report.first_divergence is None


def test_a_model_that_the_cpu_cannot_run_in_half_precision():
    def picky(self, x):
        if x.is_cpu and x.dtype == torch.float16:
            raise NotImplementedError("not implemented for 'Half'")
        return x.sin()

    model = nn.Sequential(nn.Linear(8, 8), Function(picky)).half()
    assert "ran in float32" in str(assert_clean_and_sensitive(model, "1", torch.randn(4, 8).half()))


def test_a_device_that_is_right_where_the_cpu_overflows():
    model = Function(lambda self, x: x * x / x if x.is_cpu else x * 1)
    assert nt.compare_layers(model, torch.full((4,), 300.0).half(), gradients=False)


def test_an_optional_output_that_the_device_leaves_out():
    inner = Function(lambda self, x: (x * 2, x[:0].detach() if x.is_cpu else None))
    report = nt.compare_layers(Function(lambda self, x: self.inner(x)[0], inner=inner), torch.ones(2))
    assert report.passed
    assert "Missing on the device, and so not compared: output[1] of inner" in str(report)
    assert blamed(nt.compare_layers(inner, torch.ones(2))) == [("", "forward")]


def test_a_model_that_cannot_differentiate_its_input():
    model = Function(lambda self, x: x * float(x.cpu().numpy().sum()))
    assert "only the forward pass" in str(nt.compare_layers(model, torch.ones(2)))


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(nt.device().type, torch.bfloat16)]
)
def test_the_callers_context(context):
    model, x = nn.Sequential(mlp(), nn.LayerNorm(4), nn.Linear(4, 8)), torch.randn(16, 8)
    with context():
        assert_clean_and_sensitive(model, "0.1", x.clone())


@pytest.mark.parametrize(
    ("misuse", "error", "text"),
    [
        (lambda: nt.compare_layers(torch.sin), TypeError, "assert_parity"),
        (lambda: nt.compare_layers(mlp(), reference=mlp), TypeError, "reference must be"),
        (lambda: nt.compare_layers(mlp(), {"x": 1}), TypeError, "args must be"),
        (lambda: nt.compare_layers(mlp(), (), [1]), TypeError, "kwargs must be"),
        (lambda: nt.compare_layers(mlp(), gradients="no"), TypeError, "gradients"),
        (lambda: nt.compare_layers(mlp(), standard="exact"), TypeError, "standard"),
        (lambda: nt.compare_layers(nn.Sequential(nn.LazyLinear(1))), ValueError, "model.0 is a lazy"),
        (lambda: nt.compare_layers(Function(None, _orig_mod=mlp())), ValueError, "compiled"),
        (lambda: nt.compare_layers(Function(lambda self: None)), ValueError, "nothing to compare"),
        (lambda: nt.compare_layers(mlp().half(), torch.ones(8)), RuntimeError, "same dtype"),
        (lambda: nt.compare_layers(mlp(), torch.ones(3)), RuntimeError, "cannot be multiplied"),
    ],
)
def test_misuse(misuse, error, text):
    with pytest.raises(error, match=text):
        misuse()
