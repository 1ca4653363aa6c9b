import copy
import io
import pickle
import threading

import pytest
import torch
from torch import nn

import npu_testkit as nt

pytestmark = pytest.mark.simulator


def test_tensors_are_real_and_stay_off_the_host(npu):
    host = torch.arange(4.0)
    tensor = host.npu()
    host.zero_()
    assert (type(tensor), str(tensor.device), tensor.is_npu) == (torch.Tensor, "npu:0", True)
    assert repr(tensor) == "tensor([0., 1., 2., 3.], device='npu:0')"
    tensor.cpu().zero_()
    assert tensor.tolist() == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="can't convert npu:0"):
        tensor.numpy()


def test_views_alias_their_base(npu):
    base = torch.zeros(2, 3, device=npu)
    base.t()[1:].add_(1)
    base.view(-1)[0] = 7
    base.view(torch.int32)[1, 2].zero_()
    assert base.tolist() == [[7, 1, 1], [0, 1, 0]]
    assert base.view(torch.int32)[0, 1].item() == 0x3F800000


def test_conjugate_and_negative_views(npu):
    values = torch.tensor([[1 + 2j, 3 - 1j]])
    lazy = values.to(npu).conj()
    assert torch.equal((lazy @ lazy.t()).cpu(), values.conj() @ values.conj().t())
    assert lazy.imag.tolist() == [[-2, 1]]
    with nt.allow("refusals"), pytest.warns(nt.PortabilityWarning):
        vectors = torch.linalg.svd(values.to(npu), full_matrices=False).Vh
    torch.testing.assert_close(vectors.cpu(), torch.linalg.svd(values, full_matrices=False).Vh)


def test_out_and_resize_grow_the_storage(npu):
    out = torch.zeros(0, device=npu)
    assert torch.add(torch.ones(2, 1, 2, 2, device=npu), 1, out=out) is out
    assert out.flatten().tolist() == [2] * 8
    first = out[0, 0, 0]
    out.resize_(1000).fill_(3)
    assert first.tolist() == [3, 3]


def test_set(npu):
    source = torch.arange(6.0).to(npu)
    tensor = torch.empty(0, device=npu)
    assert tensor.set_(source[2:]).tolist() == [2, 3, 4, 5]
    assert tensor.set_(source.untyped_storage(), 1, (2, 2)).tolist() == [[1, 2], [3, 4]]
    assert tensor.set_(source.untyped_storage(), 0, (9,))[:6].tolist() == source.tolist()
    assert tensor.set_().shape == (0,)
    with pytest.raises(RuntimeError, match="to one on cpu"):
        tensor.set_(torch.ones(1).untyped_storage())
    with pytest.raises(RuntimeError, match="Could not set tensor of type"):
        tensor.set_(source.int())


@pytest.mark.parametrize(
    "call",
    [
        lambda on, off: off + on,
        lambda on, off: on + off[:1],
        lambda on, off: torch.cat([on, off]),
        lambda on, off: on.index_select(0, off.long()),
        lambda on, off: torch.neg(on, out=off),
        lambda on, off: off[0].add_(on[0]),
        lambda on, off: on[None] @ off[:, None],
    ],
)
def test_mixed_devices_raise(npu, call):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        call(torch.ones(2, device=npu), torch.ones(2))


def test_host_scalars_and_indices_are_accepted(npu):
    tensor = torch.arange(3.0).to(npu)
    tensor[torch.tensor([0])] = 5
    assert (torch.tensor(2.0) * tensor)[torch.tensor([0, 2])].tolist() == [10, 4]
    assert torch.where(tensor > 1, tensor, 0.5).tolist() == [5, 0.5, 2]
    assert torch.xlogy(2, torch.ones(1, device=npu)).tolist() == [0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.ones(1, device="npu:1"),
        lambda: torch.ones(1).to("npu:1"),
        lambda: torch.ones(1).npu().to("npu:1"),
        lambda: torch.npu.set_device(1),
        lambda: torch.UntypedStorage(1, device="npu:1"),
    ],
)
def test_there_is_no_second_card(call):
    with pytest.raises(RuntimeError, match="the simulator has one card"):
        call()


def test_channels_last_is_refused_but_permuted_input_works(npu):
    tensor = torch.randn(2, 4, 3, 3)
    for call in (
        lambda: tensor.npu().contiguous(memory_format=torch.channels_last),
        lambda: tensor.to(npu, memory_format=torch.channels_last),
        lambda: torch.empty(2, 4, 3, 3, device=npu, memory_format=torch.channels_last),
    ):
        with pytest.raises(RuntimeError, match="Only contiguous_format or preserve_format"):
            call()
    with pytest.raises(RuntimeError, match="is refused on a card"):
        tensor.npu().half(memory_format=torch.channels_last)
    permuted = tensor.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(nn.functional.group_norm(permuted.npu(), 2).cpu(), nn.functional.group_norm(tensor, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(3), nn.GELU()),
        lambda: nn.LSTM(4, 5),
        lambda: nn.GRU(4, 5),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    ],
)
def test_training_follows_the_cpu(npu, make):
    torch.manual_seed(0)
    host, batch = make(), torch.randn(2, 3, 4)
    device = copy.deepcopy(host).npu()
    for model, inputs in ((host, batch), (device, batch.npu())):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            model(inputs)[0].sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(device.state_dict(), host.state_dict(), check_device=False, atol=1e-4, rtol=1e-4)


def test_a_moved_module_keeps_its_parameters_and_their_hooks(npu):
    layer, seen = nn.Linear(2, 1), []
    weight = layer.weight
    weight.register_hook(seen.append)
    layer.npu()(torch.ones(2, device=npu)).backward()
    assert layer.weight is weight
    assert [(gradient.device, gradient.tolist()) for gradient in seen] == [(npu, [[1, 1]])]
    assert (layer.cpu().weight is weight, weight.grad.is_cpu) == (True, True)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        layer.npu().weight.data = torch.ones(1, 2, device="meta")


def test_a_parameter_takes_data_that_was_made_in_inference_mode(npu):
    weight = nn.Parameter(torch.ones(2, device=npu))
    with torch.inference_mode():
        weight.data = weight * 3
    assert weight.tolist() == [3, 3]


def test_backward_in_another_thread(npu):
    leaf = torch.ones(2, device=npu, requires_grad=True)
    thread = threading.Thread(target=(leaf * 3).sum().backward)
    thread.start()
    thread.join()
    assert leaf.grad.tolist() == [3, 3]


def test_forward_mode_gradients(npu):
    ones = torch.ones(2, device=npu)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(ones * 2, ones) * (ones * 3)
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.tolist() == [3, 3]


def save_and_load(value, *, zipped=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=zipped)  # torch 2.16 refuses it for the old format


@pytest.mark.parametrize("format_id", [2, 29])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        save_and_load,
        lambda value: save_and_load(value, zipped=False),
        lambda value: pickle.loads(pickle.dumps(value)),
    ],
)
def test_copies_keep_values_and_format(npu, torch_npu, duplicate, format_id):
    values = torch.randn(3, 5)
    original = nn.Parameter(torch_npu.npu_format_cast(values.npu(), format_id))
    copied, row = duplicate([original, original.detach()[1]])
    original.detach().zero_()
    assert (type(copied), copied.device, torch_npu.get_npu_format(copied)) == (nn.Parameter, npu, format_id)
    assert torch.equal(copied.cpu(), values)
    assert torch.equal(row.cpu(), values[1])


def test_a_saved_internal_format_loads_on_the_host(torch_npu):
    values, file = torch.randn(3, 5), io.BytesIO()
    torch.save(torch_npu.npu_format_cast(values.npu(), 29), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), values)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors(npu, layout):
    dense = torch.tensor([[0.0, 2], [3, 0]])
    sparse = dense.npu().to_sparse(layout=layout)
    assert (sparse.device, sparse.layout, sparse._nnz()) == (npu, layout, 2)
    assert torch.equal(sparse.mul_(2).cpu().to_dense(), dense * 2)
    assert torch.equal((dense.to_sparse(layout=layout).to(npu) @ dense.npu()).cpu(), dense @ dense)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_gradients(npu):
    embedding = nn.Embedding(3, 2, sparse=True).npu()
    embedding(torch.tensor([2, 2]).npu()).sum().backward()
    assert embedding.weight.grad.to_dense().tolist() == [[0, 0], [0, 0], [2, 2]]
    other = torch.tensor([[1.0], [5]], device=npu, requires_grad=True)
    torch.sparse.mm(torch.ones(1, 2).to_sparse_csr().to(npu), other, "amax").sum().backward()
    assert other.grad.tolist() == [[0], [1]]


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantized_tensors_can_be_made_read_and_moved(npu):
    expected, actual = (torch.quantize_per_tensor(torch.arange(3.0).to(on), 0.3, 1, torch.qint8) for on in ("cpu", npu))
    assert (actual.is_quantized, actual.int_repr().device, actual.cpu().is_quantized) == (True, npu, True)
    assert actual.dequantize().tolist() == expected.dequantize().tolist()
    with pytest.raises(NotImplementedError, match="dequantize it"):
        actual + actual


def test_a_host_tensor_takes_indices_from_the_device(npu):
    target = torch.zeros(3)
    assert target.index_put_((torch.tensor([2], device=npu),), torch.ones(1)) is target
    assert target.tolist() == [0, 0, 1]


def test_pinned_memory():
    assert not torch.ones(2).is_pinned()
    (batch,) = torch.utils.data.DataLoader(torch.arange(3.0), batch_size=3, pin_memory=True)
    assert (batch.tolist(), batch.is_pinned()) == ([0, 1, 2], True)


def test_host_autocast_leaves_the_device_alone(npu):
    matrix = torch.ones(2, 2, device=npu)
    with torch.autocast("cpu"):
        assert ((matrix @ matrix).dtype, matrix.sum().dtype) == (torch.float32, torch.float32)


def test_extension_operators_fall_back_or_name_the_way_out(npu, monkeypatch, new_library):
    library = new_library("simulator_tests")
    for name in ("on_cpu", "forbidden", "nowhere"):
        library.define(f"{name}(Tensor x) -> Tensor")
    library.impl("on_cpu", lambda x: x, "CPU")
    library.impl("forbidden", lambda x: x, "CPU")
    tensor = torch.ones(2, device=npu)
    with pytest.warns(UserWarning, match="'simulator_tests::on_cpu' .* fall back to run on the CPU"):
        result = torch.ops.simulator_tests.on_cpu(tensor)
    assert (result.add_(1).tolist(), tensor.tolist(), result.device) == ([2, 2], [1, 1], npu)
    with pytest.raises(NotImplementedError, match=r"stand_in\('simulator_tests::nowhere'\)"):
        torch.ops.simulator_tests.nowhere(tensor)
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with pytest.raises(NotImplementedError, match="not currently supported"):
        torch.ops.simulator_tests.forbidden(tensor)
