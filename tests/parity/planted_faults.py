"""Kernel faults of every kind that the probes are for. Several follow a public bug report of the project named."""

import itertools

import torch
import torch.nn.functional as F

from npu_testkit import Format
from tests.parity.kernels import (
    FAULTS,
    beyond,
    integers,
    is_blocked,
    launches,
    memory_of,
    normal,
    plant,
    read_as_contiguous,
    read_as_nd,
    with_backward,
)

__all__ = ["FAULTS"]

ROWS = normal((4, 32))
HALF_ROWS = normal((4, 32), dtype=torch.float16)
GRAD_ROWS = normal((4, 32), grad=True)


def softmax(x):
    return x.softmax(-1)


def double(x):
    return x * 2


def row_sum(x):
    return x.sum(-1)


def rms_norm(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


# Found by the plain check


@plant(double, ROWS, None, "dtypes differ: float16 on the device")
def narrower_dtype(broken, x):
    return (x + x).half() if broken else x + x


@plant(double, HALF_ROWS, None, "dtypes differ: float32 on the device")
def accumulator_not_cast_back(broken, x):
    return x.float() * 2 if broken else (x.float() * 2).to(x.dtype)


@plant(row_sum, ROWS, None, "shapes differ")
def kept_axis(broken, x):
    return x.sum(-1, keepdim=broken)


@plant(double, ROWS, None, "wrong device")
def result_left_on_the_host(broken, x):
    return (x + x).cpu() if broken else x + x


@plant(torch.relu, ROWS, None, "argument 0 after the call: the device changed")
def input_overwritten(broken, x):
    return x.relu_().clone() if broken else x.clamp(min=0)


@plant(lambda x: x.mul_(2).sum(), ROWS, None, "the device left it as it was")
def in_place_update_lost(broken, x):
    return (x * 2 if broken else x.add_(x.clone())).sum()


@plant(lambda x, mean: (x - x.mean(0), mean.lerp_(x.mean(0), 0.1))[0], normal((4, 8), (8,)), None, "argument 1 after")
def running_mean_with_the_wrong_momentum(broken, x, mean):
    mean.mul_(0.1 if broken else 0.9).add_(x.mean(0) * (0.9 if broken else 0.1))
    return x - x.mean(0)


@plant(torch.clone, ROWS, None, "shares memory with argument 0")
def input_returned_as_the_copy(broken, x):
    return x if broken else x + 0


@plant(lambda x: x.t(), ROWS, None, "aliasing differs: the device's is a new tensor")
def copy_returned_as_the_view(broken, x):
    return x.t().clone() if broken else x.transpose(0, 1)


@plant(double, GRAD_ROWS, None, "upstream gradient of output: the device's backward changed")
def upstream_gradient_overwritten(broken, x):
    return with_backward(double, lambda g, x: g.mul_(2) if broken else g * 2)(x)


@plant(torch.mul, normal((4, 8), (4, 8), grad=True), None, "gradient of argument 1: missing on the device")
def gradient_not_returned(broken, x, y):
    return with_backward(torch.mul, lambda g, x, y: (g * y, None if broken else g * x))(x, y)


@plant(lambda x: x * x.detach(), GRAD_ROWS, None, "gradient of argument 0")
def detach_forgotten(broken, x):
    return x.square() if broken else x.detach() * x


@plant(lambda x: (x * 2, x * 3), GRAD_ROWS, None, "gradient of argument 0")
def gradient_of_the_state_dropped(broken, x):  # seen in flash-linear-attention
    return with_backward(lambda x: (x * 2, x * 3), lambda g, h, x: g * 2 if broken else g * 2 + h * 3)(x)


@plant(lambda x: F.layer_norm(x, x.shape[-1:]), GRAD_ROWS, None, "gradient of argument 0.*\n.*\n.*zero")
def layer_norm_backward_returns_zeros(broken, x):  # passes under an upstream gradient of ones
    y = F.layer_norm(x, x.shape[-1:])
    return y.detach() + 0 * x if broken else y


@plant(lambda x: x.flip(-1), GRAD_ROWS, None, "gradient of argument 0")
def backward_reads_the_wrong_position(broken, x):  # seen in pytorch
    return with_backward(lambda x: x.flip(-1), lambda g, x: g.clone() if broken else g.flip(-1))(x)


@plant(torch.tanh, GRAD_ROWS, None, "gradient of argument 0")
def backward_drifts(broken, x):  # seen in Ascend/pytorch: the loss agrees, the gradients do not
    return with_backward(torch.tanh, lambda g, x: g / x.cosh().square() * (1.01 if broken else 1))(x)


@plant(torch.exp, ROWS, None, "output")
def computed_in_half_precision(broken, x):
    return x.half().exp().float() if broken else torch.exp2(x * 1.4426950408889634)


@plant(
    lambda q: (q.int()[:, None] * q.int()).sum(-1),
    lambda: (integers((16, 16))()[0].to(torch.int8),),
    None,
    "output",
)
def compiled_int8_product_differs_from_eager(broken, q):  # seen in xpu_graph
    sums = (q.int()[:, :, None] * q.int().t()).sum(1)
    return sums.to(torch.int16).long() if broken else sums


@plant(lambda x: x.topk(min(3, x.shape[-1])), ROWS, None, r"output\[1\]")
def top_k_index_off_by_one(broken, x):
    values, indices = x.sort(descending=True)
    return values[..., :3], (indices[..., :3] + broken) % max(x.shape[-1], 1)


# Layouts


@plant(softmax, ROWS, "layouts", "only with argument 0 transposed")
def strides_ignored(broken, x):  # seen in Torch-FL
    return softmax(read_as_contiguous(x) if broken else x.contiguous())


@plant(torch.add, normal((4, 8), (4, 8)), "layouts", "only with argument 1 transposed")
def strides_of_the_second_operand_ignored(broken, x, y):
    return x + (read_as_contiguous(y) if broken else y.contiguous())


@plant(lambda q, k: q @ k.mT, normal((2, 3, 8), (2, 3, 8)), "layouts", "only with argument 1 permuted")
def only_the_last_stride_checked(broken, q, k):  # seen in vllm-ascend
    return q @ (read_as_contiguous(k) if broken and k.stride(-1) == 1 else k.contiguous()).mT


@plant(double, normal((32,)), "layouts", "only with argument 0 stepped")
def step_ignored(broken, x):
    return 2 * (read_as_contiguous(x) if broken else x)


@plant(double, ROWS, "layouts", "only with argument 0 at a storage offset")
def storage_offset_ignored(broken, x):
    x = x.contiguous()
    return 2 * (memory_of(x)[: x.numel()].view(x.shape) if broken and not is_blocked(x) else x)


@plant(double, ROWS, "layouts", "only with argument 0 expanded")
def zero_stride_taken_for_dense(broken, x):
    return 2 * (read_as_contiguous(x) if broken and 0 in x.stride() else x)


@plant(torch.sin, GRAD_ROWS, "layouts", "only with the upstream gradient transposed")
def strides_of_the_upstream_gradient_ignored(broken, x):
    return with_backward(torch.sin, lambda g, x: (read_as_contiguous(g) if broken else g) * x.cos())(x)


@plant(torch.sin, GRAD_ROWS, "layouts", "only with the upstream gradient expanded")
def expanded_upstream_gradient_misread(broken, x):
    return with_backward(
        torch.sin, lambda g, x: (read_as_contiguous(g) if broken and 0 in g.stride() else g) * x.cos()
    )(x)


@plant(lambda out, x: out.copy_(x), normal((16,), (16,)), "layouts", "wrote outside the view")
def copy_fills_the_gaps_of_a_stepped_view(broken, out, x):  # seen in pytorch
    if broken and not out.is_contiguous():
        memory_of(out)[: 2 * len(out)].zero_()
    return out.copy_(x)


# Formats


@plant(F.conv1d, normal((1, 4, 8), (4, 4, 3), dtype=torch.float16), "formats", "argument 1 in format FRACTAL_NZ")
def nz_weight_read_as_nd(broken, x, weight):  # seen in vllm-ascend
    return F.conv1d(x, read_as_nd(weight, [Format.FRACTAL_NZ] * broken))


@plant(torch.relu, normal((2, 3, 4, 4)), "formats", "argument 0 in format NC1HWC0")
def channel_blocks_read_as_nd(broken, x):
    return read_as_nd(x, [Format.NC1HWC0] * broken).clamp(min=0)


@plant(torch.relu, normal((1, 3, 2, 2, 2)), "formats", "argument 0 in format NDC1HWC0")
def volume_blocks_read_as_nd(broken, x):
    return read_as_nd(x, [Format.NDC1HWC0] * broken).clamp(min=0)


@plant(F.linear, normal((4, 8), (6, 8)), "sizes formats", r"shape \(1, 8\), with argument 1 in format FRACTAL_NZ")
def nz_weight_with_one_row_refused(broken, x, weight):  # seen in vllm-ascend
    if broken and is_blocked(weight) and len(weight) == 1:
        raise RuntimeError("the weight's first axis must be longer than 1")
    return x @ weight.t()


# Sizes


@plant(lambda x: x.fill_(1), ROWS, "sizes", "empty.*the device raised RuntimeError")
def empty_tensor_refused(broken, x):  # seen in FlagGems
    if broken and not x.numel():
        raise RuntimeError("a launch needs at least one block")
    return x.zero_().add_(1)


@plant(row_sum, ROWS, "sizes", r"shape \(1, 32\).*shapes differ")
def batch_of_one_squeezed(broken, x):
    return x.sum(-1, keepdim=True).squeeze() if broken else x.sum(-1, keepdim=True).squeeze(-1)


@plant(row_sum, ROWS, "sizes", r"smallest failing shape found: argument 0 \(1, 1\)")
def tail_dropped(broken, x):
    return x[..., : x.shape[-1] // 16 * 16 if broken else None].sum(-1)


@plant(row_sum, ROWS, "sizes", r"smallest failing shape found: argument 0 \(1, 33\)")
def second_block_dropped(broken, x):
    return sum((block.sum(-1) for block in x.split(32, -1)[: 1 if broken else None]), x.new_zeros(len(x)))


@plant(torch.matmul, normal((4, 32), (32, 8)), "sizes", "tied sizes")
def inner_tail_of_a_product_dropped(broken, a, b):
    whole = a.shape[1] // 16 * 16 if broken else None
    return a[:, :whole] @ b[:whole]


@plant(lambda x: x.mean(-1), ROWS, "sizes", "only with argument 0 of shape")
def mean_divided_by_the_padded_length(broken, x):
    return x.sum(-1) / (-(-x.shape[-1] // 16) * 16 if broken else x.shape[-1])


@plant(lambda x, shape: F.layer_norm(x, shape), lambda: (*ROWS(), (32,)), "sizes", "only with argument 0 of shape")
def padding_enters_the_variance(broken, x, shape):
    padded = F.pad(x, (0, -shape[0] % 16 * broken))
    return F.layer_norm(padded, padded.shape[-1:])[..., : shape[0]]


@plant(lambda x, w: F.silu(x * w), normal((4, 8), (8,), grad=True), "sizes", r"shape \(1, 8\)")
def weight_gradient_is_nan_at_length_one(broken, x, w):  # seen in flash-linear-attention
    def backward(g, x, w):
        return g * w, (g * x).sum(0) * (torch.nan if broken and len(x) == 1 else 1)

    return F.silu(with_backward(torch.mul, backward)(x, w))


@plant(row_sum, normal((32,)), "sizes memory", "with NaN beyond each input")
def garbage_in_the_tail_padding(broken, x):  # seen in vllm-ascend: masked by a product with zero
    return x.sum() + (beyond(x, -len(x) % 16 if broken else 0) * 0).sum()


@plant(double, ROWS, "sizes", r"shape \(192, 32\)")
def one_row_for_each_core(broken, x):
    return torch.cat([2 * x[:48], (2 - 2 * broken) * x[48:]])


@plant(double, normal((64,)), "sizes", r"shape \(3932\d\d,\)")
def one_tile_for_each_core(broken, x):
    return torch.cat([2 * x[: 48 * 4096], (2 - 2 * broken) * x[48 * 4096 :]])


@plant(row_sum, ROWS, "sizes", r"shape \(4, 192\)")
def aligned_width_taken_for_a_power_of_two(broken, x):
    width = x.shape[-1]
    return x[..., : 1 << width.bit_length() - 1 if broken and width % 32 == 0 else None].sum(-1)


@plant(F.cross_entropy, lambda: (*normal((8, 64))(), torch.arange(8) * 9), "sizes", r"shape \(8, 17\)")
def last_block_of_classes_dropped(broken, logits, target):
    kept = max(logits.shape[1] // 16 * 16, 16) if broken else None
    return (logits[:, :kept].logsumexp(-1) - logits.gather(1, target[:, None])[:, 0]).mean()


# Values


@plant(lambda x: x.amax(-1), ROWS, "values", "only with only negative values")
def maximum_starts_from_zero(broken, x):
    return x.amax(-1).clamp(min=0) if broken else x.max(-1).values


@plant(lambda x: x.abs() * 2, lambda: (ROWS()[0].abs(),), "values", "signs flipped")
def sign_ignored(broken, x):
    return 2 * (x if broken else x.abs())


@plant(lambda x: F.normalize(x, dim=-1), ROWS, "values", "a row of zeros")
def row_of_padding_divided_by_zero(broken, x):
    return x / x.norm(dim=-1, keepdim=True).clamp(min=0 if broken else 1e-12)


@plant(torch.mul, lambda: (*ROWS(), 0.5), "values", "argument 1 as a 0-dim CPU tensor")
def host_scalar_read_as_a_device_address(broken, x, factor):
    return x * (0 if broken and torch.is_tensor(factor) and factor.device != x.device else factor)


@plant(softmax, ROWS, "values", "only with large values in argument 0")
def unstable_softmax(broken, x):
    powers = (x if broken or not x.numel() else x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


@plant(lambda x: F.layer_norm(x, x.shape[-1:]), ROWS, "values", "only with a large mean in argument 0")
def variance_from_the_sum_of_squares(broken, x):
    mean = x.mean(-1, keepdim=True)
    squares = x.square() - mean.square() if broken else (x - mean).square()
    return (x - mean) * (squares.mean(-1, keepdim=True) + 1e-5).rsqrt()


@plant(rms_norm, HALF_ROWS, "values", "only with large values")
def squares_overflow_in_fp16(broken, x):
    squares = x.square().float() if broken else x.float().square()
    return (x.float() / (squares.mean(-1, keepdim=True) + 1e-6).sqrt()).half()


@plant(double, HALF_ROWS, "values", "saturat")
def saturates_at_65504(broken, x):  # seen in deeplink.framework
    return (x + x).clamp(-65504, 65504) if broken else x + x


@plant(torch.relu, ROWS, "values", "only with NaN in argument 0")
def nan_swallowed(broken, x):
    return torch.where(x > 0, x, 0) if broken else torch.where(x <= 0, 0, x)


@plant(torch.relu, ROWS, "values", "only with -inf in argument 0")
def mask_by_product(broken, x):
    return x * (x > 0) if broken else x.masked_fill(x < 0, 0)


@plant(rms_norm, ROWS, "values", "only with tiny values")
def epsilon_outside_the_root(broken, x):
    squares = x.square().mean(-1, keepdim=True)
    return x / (squares.sqrt() + 1e-6 if broken else (squares + 1e-6).sqrt())


@plant(double, HALF_ROWS, "values", "only with tiny values")
def subnormals_flushed(broken, x):
    return 2 * (x.masked_fill(x.abs() < 2**-14, 0) if broken else x)


@plant(lambda x: x // 11, integers((4, 8)), "values", r"only with integers past 2\^31")
def int64_narrowed(broken, x):  # seen in openvino
    return (x.int().long() if broken else x).div(11, rounding_mode="floor")


@plant(lambda x: x + 1, integers((4, 8), torch.int32), "values", r"only with integers past 2\^24")
def integers_through_fp32(broken, x):
    return (x.float() + 1).int() if broken else 1 + x


@plant(lambda rows: rows * 4096, integers((8,)), "values", r"integers past 2\^24")
def address_wraps_at_32_bits(broken, rows):  # seen in flash-linear-attention
    return (rows.int() * 4096).long() if broken else rows << 12


# Memory


@plant(lambda x: x.tril(), normal((8, 8)), "memory", "fresh allocations poisoned with NaN|the plain input fails")
def zeros_never_written(broken, x):
    out = torch.empty_like(x) if broken else torch.zeros_like(x)
    return torch.where(torch.ones_like(x).tril().bool(), x, out)


@plant(row_sum, ROWS, "memory", "only with fresh allocations poisoned with NaN|the plain input fails")
def accumulator_cleared_by_a_product_with_zero(broken, x):
    total = x.new_empty(len(x))
    stale = total.isnan().all()  # as a recycled block can be; a clean one may hold a stray NaN too, but not only NaNs
    return torch.where(stale & broken, total * 0, 0) + x.sum(-1)


@plant(lambda x, warm: x * 2, lambda: (*ROWS(), itertools.count()), "memory", "poisoned with NaN")
def first_launch_skips_cells(broken, x, launches):  # seen in vllm-ascend
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    skipped = 3 if broken and next(launches) == 0 else 0
    out.view(-1)[skipped:] = (x * 2).reshape(-1)[skipped:]
    return out


@plant(row_sum, normal((20,)), "memory", "only with guard bands of NaN")
def read_past_the_end(broken, x):
    return x.sum() + beyond(x, 12 * broken).sum()


@plant(lambda x: x.max(), normal((20,)), "memory", "only with guard bands of large values")
def maximum_reads_before_the_start(broken, x):
    return torch.cat([beyond(x, -1 * broken).nan_to_num(-9.0), x]).max()


@plant(lambda x: x.mul_(2), normal((20,)), "memory", "wrote outside the view")
def write_past_the_end(broken, x):  # seen in triton-ascend
    beyond(x, 12 * broken).zero_()
    return x.mul_(2)


@plant(double, ROWS, "memory", r"wrote past the end of a tensor of shape \(4, 32\), allocated at .*planted_faults.py")
def write_past_the_output(broken, x):
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    beyond(out, 4 * broken).zero_()
    return out.add_(x, alpha=2)


# Repeated runs


@plant(row_sum, normal((4, 256)), "repeat", "not deterministic")
def summed_in_order_of_arrival(broken, x):  # seen in vllm-ascend
    return x.roll(next(launches) * broken, -1).sum(-1)


@plant(lambda x: x.sum(0), normal((256, 4)), "repeat", "not deterministic")
def summed_in_random_order(broken, x):
    return x[torch.randperm(len(x)) if broken else torch.arange(len(x))].sum(0)


@plant(lambda x: x * x * x, GRAD_ROWS, "repeat", "gradient of argument 0: not deterministic")
def backward_not_deterministic(broken, x):
    def backward(g, x):
        return g * 3 * x * x if broken and next(launches) % 2 else 3 * x * x * g

    return with_backward(lambda x: x**3, backward)(x)
