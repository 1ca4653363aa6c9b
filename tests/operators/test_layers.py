"""Activations, norms, rotary embeddings, products and losses."""

import pytest
import torch
from torch.nn import functional

import npu_testkit as nt
from tests.operators.harness import agree_with_gradients, close, on_cpu, on_device, ops, same

pytestmark = pytest.mark.simulator
MASK = torch.ones(4, 6).triu(1).bool()


@pytest.mark.parametrize(
    ("subject", "reference"),
    [
        (ops.npu_fast_gelu, lambda x: x / (1 + (-1.702 * x).exp())),
        (ops.fast_gelu, lambda x: x / (1 + (-1.702 * x).exp())),
        (ops.npu_gelu, lambda x: x * torch.special.ndtr(x)),
        (
            lambda x: ops.npu_gelu(x, approximate="tanh"),
            lambda x: x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)),
        ),
        (ops.npu_silu, lambda x: x * x.sigmoid()),
        (ops.npu_mish, lambda x: x * x.exp().log1p().tanh()),
        (ops.npu_swiglu, lambda x: x[:, :3] * x[:, :3].sigmoid() * x[:, 3:]),
        (lambda x: ops.npu_swiglu(x, 0), lambda x: x[:2] * x[:2].sigmoid() * x[2:]),
        (lambda x: ops.npu_geglu(x, -1, 0)[0], lambda x: x[:, :3] * functional.gelu(x[:, 3:])),
        (
            lambda x: ops.npu_scaled_masked_softmax(x, MASK, 0.5),
            lambda x: functional.normalize((x / 2).exp() * ~MASK, 1),
        ),
        (lambda x: ops.npu_confusion_transpose(x, [1, 0], [3, 8], True), lambda x: x.T.reshape(3, 8)),
        (lambda x: ops.npu_confusion_transpose(x, [1, 0], [3, 8], False), lambda x: x.reshape(3, 8).T),
        (lambda x: ops.npu_dtype_cast(x, torch.float32), lambda x: x),
        (lambda x: ops.npu_max(x, 1)[0], lambda x: x.amax(1)),
        (lambda x: ops.npu_min(x, 0, True)[0], lambda x: x.amin(0, True)),
        (lambda x: ops.npu_gather_sparse_index(x, torch.tensor([[3, 3, 0]])), lambda x: x[None, [3, 3, 0]]),
        (
            lambda x: ops.npu_softmax_cross_entropy_with_logits(x, MASK.float()),
            lambda x: functional.cross_entropy(x, MASK.double(), reduction="none"),
        ),
        (
            lambda x: ops.npu_cross_entropy_loss(x, torch.tensor([1, 2, -100, 0]))[0],
            lambda x: -x.log_softmax(1)[[0, 1, 3], [1, 2, 0]].mean().view(1),
        ),
    ],
)
def test_functions_of_one_tensor(subject, reference):
    agree_with_gradients(subject, reference, torch.randn(4, 6))


def test_gates_without_a_gradient():
    x = torch.randn(4, 6) * 8
    close(ops.npu_gelu_mul(x), functional.gelu(x[:, :3]) * x[:, 3:])
    gate, value = x[:, :3].clamp(max=7), x[:, 3:].clamp(-7, 7)
    expected = gate * (1.702 * gate).sigmoid() * (value + 1)
    close(ops.npu_clipped_swiglu(x, interleaved=False), expected)
    close(ops.npu_clipped_swiglu(x[:, [0, 3, 1, 4, 2, 5]]), expected)
    moved = on_device(x)
    assert torch.ops.npu.npu_silu_(moved) is moved
    close(moved.cpu(), functional.silu(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_backward_operators(mode):
    x, gamma, upstream = torch.randn(4, 6), torch.randn(6), torch.randn(4, 6)
    expected = [
        torch.func.vjp(functional.gelu, x)[1](upstream)[0],
        torch.func.vjp(lambda x: functional.silu(x[:2]) * x[2:], x)[1](upstream[:2])[0],
        torch.func.vjp(lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=2) * 2, x)[1](upstream)[0],
        torch.func.vjp(lambda x, gamma: functional.rms_norm(x, [6], gamma, 1e-6), x, gamma)[1](upstream),
    ]
    with mode():
        actual = [
            ops.npu_gelu_backward(upstream, x),
            ops.npu_swiglu_backward(upstream[:2], x, 0),
            ops.npu_renorm_backward(upstream, x, 2, 0, 2.0),
            ops.npu_rms_norm_backward(upstream, x, gamma, ops.npu_rms_norm(x, gamma)[1]),
        ]
    close(actual, expected)


@pytest.mark.parametrize("shape", [(6,), (4, 6)])
def test_rms_and_layer_norms(shape):
    x, other, gamma, beta = torch.randn(2, 4, 6), torch.randn(2, 4, 6), torch.randn(shape), torch.randn(shape)
    agree_with_gradients(
        lambda x, gamma: ops.npu_rms_norm(x, gamma, 0.1)[0],
        lambda x, g: functional.rms_norm(x, shape, g, 0.1),
        x,
        gamma,
    )
    y, rstd, total = ops.npu_add_rms_norm(x, other, gamma)
    close(y, functional.rms_norm(x + other, shape, gamma, 1e-6))
    close((total, total * rstd * gamma), (x + other, y))
    close(ops.npu_gemma_rms_norm(x, gamma)[0], functional.rms_norm(x, shape, gamma + 1, 1e-6))
    inputs = x, other, gamma, beta
    agree_with_gradients(
        lambda *inputs: sum(ops.npu_add_layer_norm(*inputs, 1e-5, True)[::3]),
        lambda x, other, gamma, beta: functional.layer_norm(x + other, shape, gamma, beta) + x + other,
        *inputs,
    )
    y, *statistics = torch.native_layer_norm(x + other, shape, gamma, beta, 1e-5)
    close(ops.npu_add_layer_norm(*inputs)[:3], (y, *(each.flatten(-len(shape)) for each in statistics)))
    assert ops.npu_add_layer_norm(*inputs)[3].isnan().all()
    agree_with_gradients(
        lambda x, other, gamma, beta: ops.npu_deep_norm(x, other, beta, gamma)[2],
        lambda x, other, gamma, beta: functional.layer_norm(0.3 * x + other, shape, gamma, beta, 1e-6),
        *inputs,
    )
    close(ops.npu_layer_norm_eval(x, shape, gamma, beta), functional.layer_norm(x, shape, gamma, beta))


def test_statistics_stay_in_fp32():
    x = torch.randn(2, 6).half()
    results = ops.npu_add_rms_norm_cast(x, x, x[0])
    assert [result.dtype for result in results] == [torch.float32, torch.float16] * 2
    assert ops.npu_rms_norm(x, x[0])[1].dtype == torch.float32


def test_group_norms():
    x, weight, bias = torch.randn(2, 4, 3), torch.randn(4), torch.randn(4)
    agree_with_gradients(
        lambda x, weight, bias: ops.npu_group_norm_swish(x, 2, weight, bias, swish_scale=2.0)[0],
        lambda x, weight, bias: functional.silu(2 * functional.group_norm(x, 2, weight, bias)) / 2,
        *(x, weight, bias),
    )
    y, mean, _ = ops.npu_group_norm_silu(x, None, None, 2)
    close((y, mean), (functional.silu(functional.group_norm(x, 2)), x.view(2, 2, 6).mean(-1)))


def test_batch_norm_sums_merge_into_its_statistics():
    x, running = torch.randn(6, 3, 2), on_device([torch.zeros(3), torch.zeros(3)])
    sums = map(torch.stack, zip(*(ops.batch_norm_reduce(part, 1e-5) for part in x.split(3)), strict=True))
    counts = on_device(torch.tensor([6.0, 6.0]))
    merged = torch.ops.npu.batch_norm_gather_stats_update(*on_device((x, *sums)), *running, 0.5, 1e-5, counts)
    variance, mean = torch.var_mean(x, (0, 2), correction=0)
    close(on_cpu([*merged, *running]), [mean, (variance + 1e-5).rsqrt(), mean / 2, variance / 2])


def turned(x, angles, mode):
    """Rotate by multiplying complex numbers."""
    real, imaginary = x.chunk(2, -1) if mode == "half" else (x[..., ::2], x[..., 1::2])
    product = torch.complex(real, imaginary) * torch.exp(1j * angles)
    return torch.cat([product.real, product.imag], -1) if mode == "half" else torch.view_as_real(product).flatten(-2)


def tables(angles, mode):
    doubled = torch.cat([angles, angles], -1) if mode == "half" else angles.repeat_interleave(2, -1)
    return doubled.cos(), doubled.sin()


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_embeddings(mode):
    x, angles = torch.randn(2, 3, 2, 8), torch.randn(1, 3, 1, 4)
    agree_with_gradients(
        lambda x, angles: ops.npu_rotary_mul(x, *tables(angles, mode), mode),
        lambda *both: turned(*both, mode),
        x,
        angles,
    )
    expected = turned(x, angles, mode)
    matrix = turned(torch.eye(8), torch.tensor(torch.pi / 2), mode)
    close(ops.npu_rotary_mul(x, *tables(angles, mode), rotate=matrix), expected)
    with pytest.warns(nt.PortabilityWarning, match="backward pass ignores `rotate`"):
        ops.npu_rotary_mul(x.clone().requires_grad_(), x, x, rotate=matrix)
    query, key = on_device((x, 2 * x))
    results = torch.ops.npu.npu_apply_rotary_pos_emb(query, key, *on_device(tables(angles, mode)), rotary_mode=mode)
    assert results[0] is query and results[1] is key
    close(on_cpu(results), (expected, 2 * expected))


def test_other_pairings():
    x, angles = torch.randn(1, 3, 2, 8), torch.randn(1, 3, 1, 4)
    expected = turned(x, angles, "interleave")[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    close(ops.npu_interleave_rope(x, *tables(angles, "half")), expected)
    cos, sin = (table.flatten(-2) for table in tables(angles.unflatten(-1, (2, 2)), "half"))
    expected = turned(x.unflatten(-1, (2, 4)), angles.unflatten(-1, (2, 2)), "half").flatten(-2)
    close(ops.npu_apply_rotary_pos_emb(x, x, cos, sin, rotary_mode="quarter")[0], expected)


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_embeddings_from_a_cache(mode):
    x, angles, positions = torch.randn(3, 2, 10), torch.randn(7, 4), torch.randint(7, (3, 3))
    cache, flat = torch.cat([angles.cos(), angles.sin()], 1), x.flatten(1)

    def expected(chosen):
        return torch.cat([turned(x[..., :8], chosen[:, None], mode), x[..., 8:]], -1).flatten(1)

    mixed = torch.stack([angles[positions[axis], column] for column, axis in enumerate([0, 0, 1, 2])], 1)
    close(
        ops.npu_mrope(positions, flat, flat, cache, 10, mrope_section=[2, 1, 1], rotary_mode=mode)[1], expected(mixed)
    )
    mixed = torch.stack([angles[positions[axis], column] for column, axis in enumerate([0, 1, 2, 0])], 1)
    options = {"mrope_section": [2, 1, 1], "rotary_mode": mode, "cache_mode": "interleave"}
    close(ops.npu_mrope(positions, flat, flat, cache, 10, **options)[0], expected(mixed))
    query, key = on_device((flat, flat))
    torch.ops.atb._npu_rotary_embedding(positions[0].npu(), query, key, 10, cache.npu(), mode == "half")
    close(on_cpu([query, key]), [expected(angles[positions[0]])] * 2)


def test_matrix_products():
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    agree_with_gradients(ops.npu_linear, functional.linear, x, weight, bias)
    agree_with_gradients(ops.npu_linear, functional.linear, x, weight)
    left, right = torch.randn(4, 3, 2), torch.randn(4, 2, 5)
    agree_with_gradients(lambda *both: ops.npu_bmmV2(*both, []), torch.bmm, left, right)
    expected = torch.einsum("bmk,bkn->mbn", left, right)
    close(ops.npu_transpose_batchmatmul(left.transpose(0, 1), right, perm_x1=[1, 0, 2]), expected)
    close(
        ops.npu_transpose_batchmatmul(left, right, batch_split_factor=2), torch.stack(expected.flatten(1).chunk(2, 1))
    )


def test_convolutions_round_their_operands_as_the_device_does():
    x, weight, bias = on_device((torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3), torch.randn(2)))
    npu, settings = torch.ops.npu, ([2, 2], [1, 1], [1, 1], 1)
    expected = functional.conv2d(x, weight, bias, 2, 1)
    same(npu.npu_conv2d(x, weight, bias, *settings), expected)
    transposed = npu.npu_convolution_transpose(x, weight, bias, [1, 1], [0, 0], [2, 2], [1, 1], 1)
    same(transposed, functional.conv_transpose2d(x, weight, bias, 2, 1))
    gradients = npu.npu_conv2d_backward(x, expected, weight, *settings, [True] * 3)
    leaves = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    same(gradients, torch.autograd.grad(npu.npu_convolution(*leaves, *settings), leaves, expected))


@pytest.mark.parametrize("keeps_logits", [True, False])
def test_a_vocabulary_in_two_shards_gives_the_whole_loss_and_gradients(keeps_logits):
    x, weight, target, upstream = torch.randn(9, 4), torch.randn(6, 4), torch.arange(9) % 6, torch.randn(9)
    loss, pull = torch.func.vjp(lambda x, w: functional.cross_entropy(x @ w.T, target, reduction="none"), x, weight)
    shards = weight.split(3)
    parts = [ops.npu_fused_linear_online_max_sum(x, shards[n], target, 3 * n, 3 * n + 2, keeps_logits) for n in (0, 1)]
    largest = parts[0][0].maximum(parts[1][0])
    total = sum(part[1] * (part[0] - largest).exp() for part in parts)
    predicted = torch.where(target < 3, *(part[2] + part[0] - largest for part in parts))
    gradients = []
    for shard, (*_, mask, local, logits) in zip(shards, parts, strict=True):
        actual, softmax = ops.npu_fused_cross_entropy_loss_with_max_sum(
            largest, total, predicted, vocab_parallel_logits=logits
        )
        close(actual, loss)
        backward = ops.npu_fused_linear_cross_entropy_loss_with_max_sum_backward
        gradients.append(backward(upstream, x, shard, mask, local, 0.0, largest, total, softmax))
    close((gradients[0][0] + gradients[1][0], torch.cat([gradients[0][1], gradients[1][1]])), pull(upstream))


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [(None, 3, [0, 2, 3]), (0.6, None, [0, 2]), (0.5, 2, [2]), (0.0, None, [2]), (None, 9, range(4))],
)
def test_top_k_top_p(p, k, kept):
    logits = torch.tensor([[0.3, 0.1, 0.4, 0.2]]).log()
    expected = torch.full_like(logits, -torch.inf)
    expected[0, kept] = logits[0, kept]
    same(ops.npu_top_k_top_p(logits, *(None if limit is None else torch.tensor([limit]) for limit in (p, k))), expected)


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        (RuntimeError, "even size", lambda x: ops.npu_swiglu(x[:, :3])),
        (RuntimeError, "tensor of floats", lambda x: ops.npu_fast_gelu(x.int())),
        (RuntimeError, "approximate must be one of", lambda x: ops.npu_gelu(x, approximate="fast")),
        (RuntimeError, "gamma's shape", lambda x: ops.npu_rms_norm(x, x[0, :1])),
        (RuntimeError, "shapes must be equal", lambda x: ops.npu_add_rms_norm(x, x[:1], x[0])),
        (RuntimeError, "x2 is torch.float16", lambda x: ops.npu_add_rms_norm(x, x.half(), x[0])),
        (RuntimeError, "2 dimensions", lambda x: ops.npu_linear(x[None], x)),
        (RuntimeError, "rotary_mode", lambda x: ops.npu_rotary_mul(x, x, x, "quarter")),
        (NotImplementedError, "fixed_triu_mask", lambda x: ops.npu_scaled_masked_softmax(x, MASK, 1, True)),
        (NotImplementedError, "int4", lambda x: ops.npu_dtype_cast(x, torch.quint4x2)),
    ],
)
def test_refusals(error, text, call):
    with pytest.raises(error, match=text):
        call(torch.randn(4, 6))
