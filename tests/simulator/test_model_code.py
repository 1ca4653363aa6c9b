"""What ordinary model code does to the device without naming it."""

import io

import pytest
import torch
from torch import nn

import npu_testkit as nt

pytestmark = [pytest.mark.simulator, pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")]


@pytest.mark.parametrize(("chip", "dtype"), [("910B", torch.float32), ("910B", torch.bfloat16), ("310P", torch.half)])
def test_an_encoder_infers_with_a_padding_mask(npu, use_chip, chip, dtype):
    use_chip(chip)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    tokens, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, True, True]])
    with torch.no_grad():
        expected = model(tokens, src_key_padding_mask=padding)
        actual = model.to(npu, dtype)(tokens.to(npu, dtype), src_key_padding_mask=padding.to(npu))
    assert (actual.device, actual.dtype) == (npu, dtype)
    nt.assert_close(actual, expected, rtol=0, atol=32 * torch.finfo(dtype).eps)


def test_nested_tensors_are_written_through_views_and_have_gradients(npu):
    nest = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).to(npu)
    nest.mul_(2).unbind()[0].zero_()
    assert nest.cpu().to_padded_tensor(-1).tolist() == [[0, -1], [2, 2]]
    row = torch.tensor([[1.0, -1.0]], device=npu, requires_grad=True)
    torch.nested.as_nested_tensor([row, torch.ones(2, 2, device=npu)]).relu().to_padded_tensor(0).sum().backward()
    assert row.grad.tolist() == [[1, 0]]


def test_a_nested_view_needs_a_plain_format(npu):
    rows = torch.ones(3, 20, device=npu)
    assert torch.nested.as_nested_tensor(rows).unbind()[2].tolist() == [1] * 20
    with pytest.raises(NotImplementedError, match="internal format"):
        torch.nested.as_nested_tensor(nt.formats.cast(rows, "FRACTAL_NZ"))


def test_compile_sees_the_model_and_never_the_simulator(npu, torch_npu):
    seen = []

    def backend(graph, inputs):
        seen.extend(node.target.__name__ for node in graph.graph.nodes if node.op == "call_function")
        return graph

    def model(x):
        x = torch_npu.npu_format_cast(torch.sin(x), 29)
        x = torch.ops.npu.npu_format_cast(x, 29)
        assert "npu:0" in repr(x)
        return torch.cos(x)

    result = torch.compile(model, backend=backend)(torch.ones(2, 2, device=npu))
    assert seen == ["sin", "cos"]
    assert torch_npu.get_npu_format(result) == 29
    nt.assert_close(result, torch.ones(2, 2).sin().cos())


@pytest.mark.filterwarnings("ignore:Using -1 to represent CPU")
def test_data_parallel_runs_on_the_one_card(npu):
    layer, x = nn.Linear(2, 1), torch.ones(3, 2, requires_grad=True)
    nn.DataParallel(layer)(x).sum().backward()
    assert layer.weight.device == npu
    assert torch.equal(x.grad, layer.weight.detach().cpu().expand(3, 2))
    with pytest.raises(RuntimeError, match="one card"):
        torch.nn.parallel.comm.scatter(x, [0, 1])


def test_a_module_on_the_device_cannot_become_double(npu):
    assert nn.Linear(2, 2).double().to(npu).weight.dtype == torch.float64
    with pytest.warns(UserWarning, match="do not support double dtype"):
        layer = nn.Linear(2, 2).to(npu).double()
    assert layer(torch.ones(1, 2, device=npu)).dtype == torch.float32


@pytest.mark.parametrize(("chip", "dtype"), [("950", torch.float32), ("310P", torch.bfloat16)])
def test_printing_needs_no_operator_that_the_chip_lacks(npu, torch_npu, use_chip, chip, dtype):
    use_chip(chip)
    tensor = torch_npu.npu_format_cast(torch.tensor([[1.5, 2]], dtype=dtype).to(npu), 29)
    assert repr(tensor).startswith("tensor([[1.5000, 2.0000]], device='npu:0'")


@pytest.mark.parametrize("overflowing", [0, 1])
def test_one_overflow_skips_every_optimizer_until_the_update(npu, overflowing):
    weights = [torch.zeros(1, device=npu, requires_grad=True) for _ in range(2)]
    optimizers, scaler = [torch.optim.SGD([weight], lr=1) for weight in weights], torch.npu.amp.GradScaler(4.0)
    for overflow, expected in ((True, [0, 0]), (False, [-1, -1])):
        scaler.scale(sum(weights)).backward()
        if overflow:
            weights[overflowing].grad.fill_(torch.inf)
        scaler.unscale_(optimizers[0])
        scaler.unscale_(optimizers[1])
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        assert ([weight.item() for weight in weights], scaler.get_scale()) == (expected, 2)


def test_a_saved_tensor_keeps_a_plain_label_and_its_views(npu, torch_npu):
    tensor, file = torch_npu.npu_format_cast(torch.ones(2, 3, 4, 5, device=npu), 2), io.BytesIO()
    torch.save([tensor, tensor[1]], file)
    whole, view = torch.load(io.BytesIO(file.getvalue()))
    assert torch_npu.get_npu_format(whole) == 2
    whole.zero_()
    assert not view.any()


def test_format_casts_take_the_keywords_of_both_overloads(npu, torch_npu):
    blocked = torch_npu.npu_format_cast(torch.ones(2, 2, device=npu), acl_format=29)
    copy = torch_npu.npu_format_cast(torch.zeros(2, 2, device=npu), dst=blocked)
    assert torch_npu.npu_format_cast_(copy, src=blocked) is copy
    assert (torch_npu.get_npu_format(copy), copy.sum().item()) == (29, 4)
    with pytest.raises(RuntimeError, match="either acl_format or dst"):
        torch_npu.npu_format_cast(copy)
    with pytest.raises(RuntimeError, match="a Format or its id, not str"):
        torch_npu.npu_format_cast(copy, "ND")


def test_less_common_spellings(use_chip, torch_npu):
    use_chip("A2")
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert not torch.npu.conv.allow_hf32
    assert torch.npu.conv.allow_hf32
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert (torch.npu.math_sdp_enabled(), torch.npu.flash_sdp_enabled()) == (True, False)
    assert torch.npu.amp.grad_scaler.GradScaler is torch.npu.amp.GradScaler
    assert (torch_npu.utils.collect_env.get_cann_version(), torch_npu._C._npu_get_soc_version()) == ("9.1.0", 220)
    assert issubclass(type(torch.default_generator), torch.Generator)
