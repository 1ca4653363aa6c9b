"""What torch_npu's host code does unlike the CPU. Each test holds on the real wheel and on the simulator."""

import pytest
import torch
import torch.nn.functional as F

import npu_testkit as nt
from npu_testkit._device.selection import backend
from tests.processes import run_code

pytestmark = [pytest.mark.as_recorded, pytest.mark.filterwarnings("ignore::npu_testkit.PortabilityWarning")]


def drawn(*shape, dtype=torch.float32):
    return (torch.rand(shape) + 1).to(dtype).to(nt.device())


@pytest.mark.parametrize(
    "function", [torch.abs, lambda x: x + 1, lambda x: x.flip(0), lambda x: x.sort()[1], lambda x: x.nonzero()]
)
def test_a_kernels_result_is_contiguous(function):
    assert function(drawn(3, 5).T).is_contiguous()


def test_a_copy_keeps_its_strides():
    x = drawn(3, 5).T
    assert x.clone().stride() == x.half().stride() == torch.empty_like(x).stride() == (1, 5)


@pytest.mark.parametrize(("function", "dtype"), [(torch.exp, torch.int32), (torch.erf, torch.int8)])
def test_some_integers_stay_integers(function, dtype):
    assert function(drawn(4, dtype=dtype)).dtype == dtype
    assert function(drawn(4, dtype=torch.int64)).dtype == torch.float32


def test_a_bias_decides_the_dtype_of_linear():
    x, weight = drawn(4, 8, dtype=torch.float16), drawn(3, 8, dtype=torch.float16)
    assert F.linear(x, weight, drawn(3)).dtype == torch.float32


def test_pooling_gives_a_mask_that_only_the_backward_pass_can_read():
    mask = F.max_pool2d(drawn(1, 2, 8, 8), 2, return_indices=True)[1]
    assert (mask.dtype, mask.shape) == (torch.int8, (1, 2, 4, 64))
    nt.assert_parity(lambda x: F.max_pool2d(x, 3, 2, 1), (torch.randn(1, 2, 8, 8, requires_grad=True),))


def test_the_statistics_of_16_bit_norms():
    x, ones = drawn(2, 4, 3, dtype=torch.float16), drawn(4, dtype=torch.float16)
    assert torch.native_group_norm(x, ones, ones, 2, 4, 3, 2, 1e-5)[1].dtype == torch.float16
    mean = torch.native_batch_norm(x, ones, ones, ones, ones, False, 0.1, 1e-5)[1]
    assert (mean.dtype, mean.shape) == (torch.float16, (4,))


def test_a_label_follows_the_tensor_that_was_allocated():
    assert nt.formats.format_of(drawn(2, 2, 3, 3) @ drawn(2, 2, 3, 3)) == nt.Format.NCHW
    assert nt.formats.format_of(F.pixel_shuffle(drawn(1, 4, 2, 2), 2)) == nt.Format.ND


@pytest.mark.usefixtures("internal_formats")
@pytest.mark.parametrize("format", ["NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])
class TestViewsOfAnInternalFormat:
    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.select_scatter(x[0] * 2, 0, 1),
            lambda x: x.diagonal_scatter(x[0, :3] * 2),
            lambda x: x.as_strided_scatter(x[:2, :2] * 2, (2, 2), (5, 1), 1),
        ],
        ids=["select", "diagonal", "as_strided"],
    )
    def test_operators_that_clone_the_whole_storage(self, format, function):
        x = drawn(3, 5)
        assert torch.equal(function(nt.formats.cast(x, format)).cpu(), function(x.cpu()))

    def test_a_view_that_reaches_into_the_padding_starts_with_the_values(self, format):
        x = nt.formats.cast(torch.arange(15.0).view(3, 5).to(nt.device()), format)
        assert x.as_strided((20,), (1,)).cpu()[:15].tolist() == list(range(15))
        x.as_strided((20,), (1,), 2).add_(100)
        assert x.flatten().tolist() == [0, 1, *range(102, 115)]
        assert nt.formats.format_of(x) == nt.Format[format]

    def test_the_clone_of_a_reshaped_view_is_plain(self, format):
        x = nt.formats.cast(drawn(2, 3, 4, 5), format)
        views = x[1:], x.view(-1, 5), x.view(5, 4, 3, 2), x[0]
        of_a_matrix_batch = format if format == "FRACTAL_NZ" else "ND"
        assert [nt.formats.format_of(view.clone()).name for view in views] == [format, "ND", "NCHW", of_a_matrix_batch]


def test_some_dtypes_are_refused():
    with pytest.raises(RuntimeError):
        torch.linalg.svd(torch.eye(3, dtype=torch.complex64).to(nt.device()))


def test_a_number_on_the_host_is_an_operand_only_of_some_operators():
    x, one = drawn(4), torch.tensor(1.5)
    assert torch.maximum(x, one).min() >= 1.5
    with pytest.raises(RuntimeError, match="device"):
        x.clamp(min=one)


@pytest.mark.parametrize("function", [torch.sinc, torch.isposinf, torch.nanmedian])
def test_the_older_kernels_hand_more_to_the_cpu(function, request):
    request.addfinalizer(lambda: torch.npu.set_compile_mode(jit_compile=False))
    for is_on in (False, True):
        torch.npu.set_compile_mode(jit_compile=is_on)
        with backend().cpu_fallbacks() as operators, backend().collect_findings() as findings:
            function(drawn(4))
        assert bool(operators or findings) == is_on


@pytest.mark.real
def test_a_mismatch_names_the_known_defect():
    x = torch.linspace(-4, 4, 256)
    with pytest.raises(nt.MismatchError, match=r"known of gelu.*tanh form.*TORCH_NPU_USE_COMPATIBLE_IMPL=1"):
        nt.assert_parity(F.gelu, (x,))
    assert "known of gelu" in str(nt.compare_layers(torch.nn.GELU(), x))
    with pytest.raises(nt.MismatchError, match=r"known of max_pool2d_with_indices.*mask"):
        nt.assert_parity(lambda x: F.max_pool2d(x, 2, return_indices=True), (x.view(1, 16, 16),))
    with pytest.raises(nt.MismatchError) as caught:
        nt.assert_parity(lambda x: F.gelu(x, approximate="tanh"), (x,), reference=F.silu)
    assert "known of" not in str(caught.value)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("function", "fine", "affected"),
    [
        (lambda how: F.gelu(drawn(4), approximate=how), "tanh", "none"),
        (lambda size: F.interpolate(drawn(1, 1, 960), size, mode="linear"), 480, 2),
        (lambda dtype: drawn(4, dtype=dtype).exp(), torch.int64, torch.int16),
    ],
)
def test_the_simulator_warns_of_a_known_defect(function, fine, affected):
    with backend().collect_findings() as findings:
        function(fine)
    assert findings == []
    with pytest.warns(nt.PortabilityWarning, match="has a known defect on a card"):
        function(affected)


BACKWARD = {
    "matmul": lambda x: x[None] @ x.mT,
    "linear": lambda x: F.linear(x, x[0], x[0, :, 0]),
    "dropout": lambda x: F.dropout(x.relu(), 0.3),
    "L1 loss": lambda x: F.l1_loss(x, x.detach() / 2),
    "divergence": lambda x: F.kl_div(x, x.detach().abs(), reduction="sum"),
    "logits": lambda x: F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
    "repeats": lambda x: x.repeat_interleave(2, 1),
    "gather": lambda x: x.gather(2, x.detach().argsort(2)),
    "softmax": lambda x: x.half().softmax(-1, dtype=torch.float32),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "LSTM": lambda x: torch.nn.LSTM(8, 4).to(x.device)(x)[0],
    "GRU": lambda x: torch.nn.GRU(8, 4, batch_first=True).to(x.device)(x)[0],
    "spectrum": lambda x: torch.fft.irfft(torch.fft.rfft(x)),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_operator_parity_leaves_out_no_backward_operator(name):
    x = torch.randn(3, 4, 8).to(nt.device()).requires_grad_()
    with nt.assert_operator_parity() as report:
        result = BACKWARD[name](x)
        result.backward(torch.randn(result.shape).to(result))
    assert report.passed and not report.weaknesses


@pytest.mark.real
def test_the_vendors_test_package_leaves_torchs_flags_free():
    code = """
        import npu_testkit as nt
        nt.compat.install()
        import torch
        from torch_npu.testing.testcase import TestCase
        torch.backends.cudnn.deterministic = True
    """
    assert "Error" not in run_code(code, NPU_TESTKIT_DEVICE="npu").stderr
