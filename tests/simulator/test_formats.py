import pytest
import torch
from torch import nn

import npu_testkit as nt

pytestmark = pytest.mark.simulator


@pytest.mark.parametrize(
    ("shape", "requests", "reported"),
    [
        ((2, 2, 4, 4), [2, 3, 0, 3, 2], [2, 3, 0, 3, 0]),
        ((2, 2, 4, 4), [0, 2, 0, 4, 0, 29, 0, 2, 4, 0, 2, 29, 0], None),
        ((2, 2, 2, 2, 4), [30, 33, 30, 2, 33, 2, 30, 32, 30, 2, 32, 2], None),
        ((2, 2, 2, 2, 4), [3, 4, 2], None),
        ((2, 3), [1, 0, 3, 30], [1, 0, 3, 2]),
        ((), [3], [2]),
    ],
)
def test_chains_of_casts(torch_npu, shape, requests, reported):
    values = torch.randn(shape).half()
    tensor, seen = values.npu(), []
    for request in requests:
        tensor = torch_npu.npu_format_cast(tensor, request)
        seen.append(torch.ops.npu.get_npu_format(tensor))
        assert torch.equal(tensor.cpu(), values)
    assert seen == (reported or requests)


def test_fresh_tensors_get_the_default_for_their_rank(torch_npu):
    assert [torch_npu.get_npu_format(torch.ones([1] * rank).npu()) for rank in range(7)] == [2, 2, 2, 2, 0, 30, 2]


def test_a_cast_between_plain_formats_relabels_every_view(torch_npu):
    tensor = torch.ones(2, 3).npu()
    view = tensor[0]
    torch_npu.npu_format_cast(tensor, nt.Format.NHWC)
    assert torch_npu.get_npu_format(view) is nt.Format.NHWC


@pytest.mark.parametrize("format_id", [3, 4, 29])
def test_writes_through_views_land_in_the_blocked_storage(torch_npu, format_id):
    host = torch.randn(2, 17, 3, 5)
    tensor = torch_npu.npu_format_cast(host.npu(), format_id)
    for target in (host, tensor):
        target[1, ::2] = 7
        target.transpose(1, 3)[0].mul_(2)
        target[0].add_(target[1])
        torch.neg(target[0, 0], out=target[1, 1])
    raw = tensor.new_empty(0).set_(tensor.untyped_storage())
    assert torch.equal(raw.cpu(), nt.formats.pack(host, format_id).flatten())
    assert torch_npu.get_storage_size(tensor) == raw.numel()


def test_casting_views_and_permuted_tensors(torch_npu):
    host = torch.randn(3, 20)
    view = torch_npu.npu_format_cast(host.npu()[1:].t(), 29)
    assert (view.stride(), view.storage_offset()) == ((1, 20), 20)
    assert torch.equal(view.cpu(), host[1:].t())
    permuted = torch_npu.npu_format_cast(host.t().npu(), 29)
    assert torch.equal(
        permuted.new_empty(0).set_(permuted.untyped_storage()).cpu(), nt.formats.pack(host.t(), 29).flatten()
    )


def test_growing_a_blocked_tensor_keeps_its_values(torch_npu):
    tensor = torch_npu.npu_format_cast(torch.arange(4.0).view(2, 2).npu(), 29)
    assert tensor.resize_(9)[:4].tolist() == [0, 1, 2, 3]
    assert torch_npu.get_npu_format(tensor) == 2


def test_the_cast_passes_gradients(torch_npu):
    leaf = torch.ones(2, 2, device="npu", requires_grad=True)
    (torch_npu.npu_format_cast(leaf, 29) * 3).sum().backward()
    assert leaf.grad.tolist() == [[3, 3], [3, 3]]


def test_in_place_and_tensor_forms(torch_npu):
    tensor, other = torch.ones(2, 2).npu(), torch.zeros(2, 2).npu()
    assert torch_npu.npu_format_cast_(tensor, 29) is tensor
    assert torch_npu.get_npu_format(torch.ops.npu.npu_format_cast(other, tensor)) == 29
    assert (torch_npu.npu_format_cast_(other, tensor).tolist(), torch_npu.get_npu_format(other)) == ([[1, 1]] * 2, 2)


def test_propagation(torch_npu):
    plain = torch.ones(2, 3, 4, 5).npu()
    blocked = torch_npu.npu_format_cast(plain, 3)
    results = [blocked[0], blocked.clone(), torch.empty_like(blocked), blocked + plain, 2 * blocked]
    assert {torch_npu.get_npu_format(result) for result in results} == {3}
    results = [plain + blocked, blocked.half(), blocked.softmax(0), blocked.transpose(0, 1).clone()]
    assert {torch_npu.get_npu_format(result) for result in results} == {0}
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(plain, 29).view(-1) + 1) == 2
    with pytest.warns(UserWarning, match="On a card this view .* is a copy"):
        blocked.unsqueeze(0)


def test_the_switch_forbids_internal_formats(torch_npu):
    torch.npu.config.allow_internal_format = False
    torch.npu.config.misspelt = True
    assert not hasattr(torch.npu.config, "allow_internal_format")
    with pytest.warns(UserWarning, match="allow_internal_format") as caught:
        cast = nt.formats.cast(torch.ones(1, 1, 2, 2).npu(), "NZ")
    assert (torch_npu.get_npu_format(cast), len(caught)) == (0, 2)
    assert torch_npu.get_npu_format(torch_npu.empty_with_format((2, 2), device="npu", acl_format=29)) == 29


def test_nz_needs_two_dimensions(torch_npu):
    with pytest.warns(UserWarning, match="NZ") as caught:
        assert nt.formats.format_of(nt.formats.cast(torch.ones(2).npu(), 29)) == 2
    assert "does not fit a tensor with 1 dimensions" in str(caught[-1].message)


def test_the_950_takes_nz_only_and_not_elementwise(torch_npu, use_chip):
    use_chip("950")
    with pytest.warns(UserWarning, match="stays off"):
        torch.npu.config.allow_internal_format = True
    weight = torch_npu.npu_format_cast(torch.ones(2, 2).npu(), 50)
    assert (torch_npu.get_npu_format(weight), (weight @ weight).tolist()) == (29, [[2, 2]] * 2)
    with pytest.raises(RuntimeError, match="not support internal format"):
        weight + 1


def test_jit_recasts_module_weights(torch_npu):
    def weight_formats():
        layers = (
            nn.Conv2d(2, 2, 1),
            nn.Conv2d(2, 2, 1, groups=2),
            nn.BatchNorm2d(2),
            nn.Conv3d(1, 1, 1),
            nn.Linear(2, 2),
        )
        return [torch_npu.get_npu_format(layer.weight) for layer in nn.Sequential(*layers).to("npu")]

    assert weight_formats() == [0, 0, 2, 30, 2]
    torch.npu.set_mm_bmm_format_nd(False)
    assert (weight_formats(), torch.npu.get_mm_bmm_format_nd()) == ([0, 0, 2, 30, 29], False)
    torch.npu.set_compile_mode(jit_compile=True)
    assert (weight_formats(), torch.npu.is_jit_compile_false()) == ([4, 0, 3, 33, 29], False)
    norm = nn.BatchNorm2d(1, momentum=1).npu()
    norm(torch.full((2, 1, 1, 1), 3.0).npu())
    assert (norm.running_mean.item(), torch_npu.get_npu_format(norm.running_mean)) == (3, 3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda t, x: t.npu_format_cast(x.cpu(), 2), RuntimeError, "Expected NPU tensor"),
        (lambda t, x: t.get_npu_format([1]), RuntimeError, "not list"),
        (lambda t, x: t.npu_format_cast(x, 16), RuntimeError, "unknown format type:16"),
        (lambda t, x: t.npu_format_cast(x, 32), RuntimeError, "cannot convert to NDC1HWC0"),
        (lambda t, x: t.npu_format_cast(t.npu_format_cast(x, 3), 29), RuntimeError, "from NC1HWC0 to FRACTAL_NZ"),
        (lambda t, x: t.npu_format_cast(x, 29, customize_dtype=3), NotImplementedError, "customize_dtype"),
        (lambda t, x: t.empty_with_format((2,), device="cpu"), RuntimeError, "needs an NPU"),
        (lambda t, x: t.empty_with_format((2,), device="npu", acl_format=1), RuntimeError, "NHWC"),
        (lambda t, x: t.empty_with_format((2,), device="npu", pin_memory=True), NotImplementedError, "pin_memory"),
    ],
)
def test_refusals(torch_npu, call, error, text):
    with pytest.raises(error, match=text):
        call(torch_npu, torch.ones(2, 2).npu())
