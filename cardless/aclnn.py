"""The aclnn kernels that are computed, by their names without that prefix.

Each has a function, and a letter for each argument in C:

    *  a tensor, scalar, array or list     i  int64     n  int8     b  bool     f  float     d  double     s  string
    >  a result     !  read, then written     ?  a result whose shape the kernel decides     -  ignored
    t  a tensor in its own dtype, of which the function may write a part
"""

import math
import os
import re

import torch
import torch.nn.functional as F

aten = torch.ops.aten
KERNELS = {}

_LETTERS = {"int": "i", "bool": "b", "float": "d"}


def kernel(names, letters, function=None):
    if function is None:
        return lambda decorated: kernel(names, letters, decorated)
    KERNELS.update(dict.fromkeys(names.split(), (letters, function)))
    return function


def like(name, overload=None):
    """Add a kernel that takes the arguments of one of torch's operators, and then its results."""
    packet, _, suffix = (overload or re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\d)(?=[A-Z])", "_", name).lower()).partition(".")
    operator = getattr(getattr(aten, packet), suffix or "default")
    parameters = operator._schema.arguments
    letters = "".join(_LETTERS.get(str(each.type), "*") for each in parameters) + ">" * len(operator._schema.returns)

    def call(*values):
        named = {each.name: value for each, value in zip(parameters, values, strict=True) if each.kwarg_only}
        return operator(*values[: len(values) - len(named)], **named)

    kernel(name, letters, call)


for name in """Abs Acos Acosh Amax Amin Asin Asinh Atan Atan2 Atanh BinaryCrossEntropy BinaryCrossEntropyBackward
    BinaryCrossEntropyWithLogits BitwiseNot Ceil Celu ChannelShuffle Clamp ClampMax ClampMin Complex ConstantPadNd Cos
    Cosh Cummax Cummin Dot Elu EluBackward EmbeddingDenseBackward Equal Erf Erfc Erfinv Exp Exp2 Expm1 Flip Floor
    FloorDivide Frac Gcd Glu GluBackward Hardshrink HardshrinkBackward Hardsigmoid HardsigmoidBackward Hardswish
    HardswishBackward Hardtanh HardtanhBackward Histc Im2col IndexCopy IndexSelect Inverse Kthvalue L1Loss LeakyRelu
    LeakyReluBackward LinalgCross Log Log10 Log1p Log2 LogicalAnd LogicalNot LogicalOr LogicalXor Max Maximum Median Min
    Minimum Mish MishBackward MseLoss MseLossBackward Neg Polar Prelu Reciprocal ReflectionPad1d ReflectionPad1dBackward
    ReflectionPad2d ReflectionPad2dBackward Relu Renorm Repeat ReplicationPad1d ReplicationPad1dBackward
    ReplicationPad2d ReplicationPad2dBackward Roll Round Rsqrt ScatterAdd Sigmoid SigmoidBackward Sign Signbit Silu
    SiluBackward Sin Sinc Sinh SoftMarginLoss SoftMarginLossBackward Softplus SoftplusBackward Softshrink
    SoftshrinkBackward Sqrt Stack Take Tan Tanh TanhBackward Threshold ThresholdBackward Topk Trace Tril Triu Trunc
    AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool2d AdaptiveMaxPool2dBackward Addcdiv Addcmul Addr Cat""".split():
    like(name)
for pair in """AdaptiveAvgPool2dBackward=_adaptive_avg_pool2d_backward
    AdaptiveAvgPool3dBackward=_adaptive_avg_pool3d_backward AngleV2=angle ClampMaxTensor=clamp_max.Tensor
    ClampMinTensor=clamp_min.Tensor ClampTensor=clamp.Tensor GridSampler2D=grid_sampler_2d
    GridSampler2DBackward=grid_sampler_2d_backward GroupNorm=native_group_norm Im2colBackward=col2im
    GroupNormBackward=native_group_norm_backward IsClose=isclose IsFinite=isfinite IsNegInf=isneginf IsPosInf=isposinf
    Lerp=lerp.Tensor Lerps=lerp.Scalar LogAddExp=logaddexp LogAddExp2=logaddexp2 LogSumExp=logsumexp MaxDim=max.dim
    MedianDim=median.dim MinDim=min.dim NanMedian=nanmedian RoundDecimals=round.decimals XLogYTensor=xlogy.Tensor
    XLogYScalarOther=xlogy.Scalar_Other XLogYScalarSelf=xlogy.Scalar_Self
    MaxPool2dWithIndices=max_pool2d_with_indices""".split():
    like(*pair.split("="))


# Elementwise

for names, function in {
    **{f"{each}Tensor {each}Scalar": getattr(torch, each.lower()) for each in "Eq Ne Ge Gt Le Lt".split()},
    **{f"Bitwise{op}Tensor Bitwise{op}Scalar": getattr(torch, f"bitwise_{op.lower()}") for op in ("And", "Or", "Xor")},
    "Mul Muls": torch.mul,
    "Div Divs": torch.div,
    "FloorDivides": torch.floor_divide,
    "FmodScalar FmodTensor": torch.fmod,
    "LeftShift LeftShifts": torch.bitwise_left_shift,
    "RightShift": torch.bitwise_right_shift,
    "PowScalarTensor PowTensorScalar PowTensorTensor": torch.pow,
    "RemainderScalarTensor RemainderTensorScalar RemainderTensorTensor": torch.remainder,
}.items():
    kernel(names, "**>", function)
kernel("Add Adds AddV3", "***>", lambda x, y, alpha: x + (y if alpha == 1 else y * alpha))
kernel("Sub Subs", "***>", lambda x, y, alpha: x - (y if alpha == 1 else y * alpha))
kernel("Rsub Rsubs", "***>", lambda x, y, alpha: y - (x if alpha == 1 else x * alpha))
kernel("DivMod DivMods", "**n>", lambda x, y, mode: torch.div(x, y, rounding_mode=(None, "trunc", "floor")[mode]))
kernel("SWhere", "***>", lambda mask, x, y: torch.where(mask.bool(), x, y))
kernel("NanToNum", "*fff>", torch.nan_to_num)
kernel("Logit", "*d>", lambda x, eps: torch.logit(x, None if eps < 0 else eps))
kernel("LogSigmoidForward", "*>-", F.logsigmoid)
kernel("LogSigmoidBackward", "**->", lambda grad, x: grad * torch.sigmoid(-x))
kernel("HardswishBackwardV2", "**>", aten.hardswish_backward)
# The older kernel has no mode. op-plugin's page for npu_gelu says that it is the tanh form.
kernel("Gelu", "*>", lambda x: F.gelu(x, approximate="tanh"))
kernel("GeluBackward", "**>", lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"))
kernel("GeluV2", "*i>", lambda x, mode: F.gelu(x, approximate=("none", "tanh")[mode]))
kernel("GeluBackwardV2", "**s>", lambda grad, x, mode: aten.gelu_backward(grad, x, approximate=mode))


def gradients(function, grad, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        results = function(*leaves)
    pairs = zip(results, grad, strict=True) if isinstance(results, tuple) else [(results, grad)]
    results, grads = zip(*((each, sent.reshape(each.shape)) for each, sent in pairs if sent is not None), strict=True)
    return torch.autograd.grad(results, leaves, grads)


kernel("PreluBackward", "***>>", lambda grad, x, weight: gradients(torch.prelu, grad, x, weight.flatten()))


# Making, copying and moving

kernel("Cast", "*->", lambda x: x)
kernel("NpuFormatCast", "*>", lambda x: x)
kernel("InplaceCopy InplaceFillScalar InplaceFillTensor", ">*", lambda value: value)
kernel("InplaceZero", ">", lambda: 0)
kernel("InplaceOne", ">", lambda: 1)
kernel("InplaceFillDiagonal", "!*b", torch.Tensor.fill_diagonal_)
kernel("InplaceMaskedFillScalar InplaceMaskedFillTensor", "!**", lambda x, mask, by: x.masked_fill(mask.bool(), by))
kernel("InplaceMaskedScatter", "!**", torch.masked_scatter)
kernel("InplacePut", "!**b", torch.put)
kernel("Arange", "***>", lambda *ends: torch.arange(*ends, dtype=torch.double if float in map(type, ends) else None))
kernel("Linspace", "**i>", lambda *arguments: torch.linspace(*arguments, dtype=torch.float64))
kernel("Eye", "ii>", torch.eye)
kernel("Gather", "*i*>", lambda x, dim, index: x.gather(dim, index.long()))
kernel("Embedding", "**>", lambda weight, index: F.embedding(index, weight))
kernel("IndexAdd", "*i***>", lambda x, dim, index, source, alpha: x.index_add(dim, index, source, alpha=alpha))
kernel("IndexAddV2", "*i***->", KERNELS["IndexAdd"][1])
kernel("IndexFill", "*i**>", torch.index_fill)
kernel("IndexFillTensor", "*i**>", lambda x, dim, index, value: x.index_fill(dim, torch.tensor(index), value))
kernel("Nonzero", "*?", torch.nonzero)
kernel("NonzeroV2", "*?", lambda x: x.nonzero().T)
kernel("MaskedSelect", "**?", lambda x, mask: x.masked_select(mask.bool()))
kernel("SplitWithSize", "**i>", torch.split_with_sizes)
kernel("RepeatInterleave", "**->", torch.repeat_interleave)
kernel("RepeatInterleaveInt", "*i->", torch.repeat_interleave)
kernel("RepeatInterleaveIntWithDim", "*ii->", torch.repeat_interleave)
kernel("RepeatInterleaveWithDim", "**i->", torch.repeat_interleave)
kernel("RepeatInterleaveTensor", "*->", torch.repeat_interleave)
kernel("UnfoldGrad", "**iii>", aten.unfold_backward)
kernel("Bucketize", "**-b>", lambda x, edges, right: torch.bucketize(x, edges, right=right))
kernel("Bincount", "**i>", torch.bincount)
kernel("Unique2", "*---???", lambda x: torch.unique(x, return_inverse=True, return_counts=True))


@kernel("RepeatInterleaveGrad", "**i>")
def _repeats_summed(grad, repeats, dim):
    counts = repeats.expand(grad.shape[dim] // int(repeats)) if repeats.numel() == 1 else repeats
    return torch.stack([part.sum(dim) for part in grad.split(counts.tolist(), dim)], dim)


@kernel("SearchSorted SearchSorteds", "**-b*>")
def _searched(edges, x, right, sorter):
    return torch.searchsorted(edges, x, right=right, sorter=sorter)


@kernel("OneHot", "*-**-t")
def _one_hot(x, on, off, out):
    out.copy_(torch.where(x[..., None] == torch.arange(out.shape[-1]), on, off))


def _indices(indices):
    """A dimension that is not indexed has an empty tensor of floats."""
    return [None if each is None or (each.shape == (0,) and each.is_floating_point()) else each for each in indices]


kernel("Index", "**>", lambda x, indices: aten.index(x, _indices(indices)))
kernel("IndexPutImpl", "!**b", lambda x, indices, values, adds: aten.index_put(x, _indices(indices), values, adds))


@kernel("Scatter ScatterValue", "*i**i>")
def _scattered(x, dim, index, source, reduction):
    options = {"reduce": (None, "add", "multiply")[reduction]} if reduction else {}
    return x.scatter(dim, index.long(), source, **options)


# Reductions

kernel("ReduceSum", "**b->", torch.sum)
kernel("ReduceNansum", "**b->", torch.nansum)
kernel("Mean", "**b->", lambda x, dims, keep: (x * 1.0).mean(dims, keep))
kernel("Prod", "*->", torch.prod)
kernel("ProdDim", "*ib->", torch.prod)
kernel("All", "**b>", lambda x, dims, keep: x.all(dims or None, keep))
kernel("Any", "**b>", lambda x, dims, keep: x.any(dims or None, keep))
kernel("ArgMax", "*ib>", torch.argmax)
kernel("ArgMin", "*ib>", torch.argmin)
kernel("Aminmax", "**b>>", lambda x, dims, keep: (x.amin(dims, keep), x.amax(dims, keep)))
kernel("Cumsum", "*i->", torch.cumsum)
kernel("Cumprod", "**->", torch.cumprod)
kernel("Norm", "***b>", lambda x, order, dims, keep: torch.linalg.vector_norm(x, order, dims or None, keep))
kernel("LinalgVectorNorm", "***b->", KERNELS["Norm"][1])
kernel("Sort", "*-ib>>", lambda x, dim, down: torch.sort(x, stable=True, dim=dim, descending=down))
for names, results, function in (
    ("Std", ">", torch.std),
    ("VarCorrection", ">", torch.var),
    ("StdMeanCorrection", ">>", torch.std_mean),
    ("VarMean", ">>", torch.var_mean),
):
    kernel(names, f"**ib{results}", lambda x, dims, less, keep, f=function: f(x, dims, correction=less, keepdim=keep))
kernel("Softmax", "*i>", torch.softmax)
kernel("LogSoftmax", "*i>", torch.log_softmax)
kernel("SoftmaxBackward", "**i>", lambda grad, y, dim: aten._softmax_backward_data(grad, y, dim, y.dtype))
kernel("LogSoftmaxBackward", "**i>", lambda grad, y, dim: aten._log_softmax_backward_data(grad, y, dim, y.dtype))


# Products. The last argument says how far fp32 operands may be shortened.


def shortened(x, math_type):
    has_hf32 = "310" not in os.environ["CARDLESS_CHIP"]
    if x.dtype != torch.float32 or math_type not in (1, 2, 3):
        return x
    if math_type == 2 or not has_hf32:
        return x.half().float()
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((mantissa * 2**12).round() / 2**12, exponent)


def product(names, letters, function, *multiplied):
    def call(*values):
        return function(*(shortened(x, values[-1]) if n in multiplied else x for n, x in enumerate(values[:-1])))

    kernel(names, letters, call)


product("Matmul MatmulWeightNz Mm Mv BatchMatMul BatchMatMulWeightNz", "**>n", torch.matmul, 0, 1)
for names, function in {"Addmm AddmmWeightNz": torch.addmm, "Baddbmm": torch.baddbmm, "Addbmm": torch.addbmm}.items():
    product(names, "*****>n", lambda x, a, b, beta, alpha, f=function: f(x, a, b, beta=beta, alpha=alpha), 1, 2)
product("Addmv", "*****>n", lambda x, a, b, alpha, beta: torch.addmv(x, a, b, beta=beta, alpha=alpha), 1, 2)
product("Convolution", "******b*i>n", aten.convolution, 0, 1)
product("ConvTbc", "***i>n", torch.conv_tbc, 0, 1)
product("ConvTbcBackward", "****in>>>", aten.conv_tbc_backward, 0, 1, 2)


@kernel("ConvolutionBackward", "***-***b*i*n>>>")
def _convolution_backward(grad, x, weight, *options):
    *options, wanted, math_type = options
    operands = (shortened(each, math_type) for each in (grad, x, weight))
    found = aten.convolution_backward(*operands, None, *options, [*wanted[:2], False])
    return *found[:2], grad.transpose(0, 1).flatten(1).sum(1) if wanted[2] else None


# Normalization, pooling and losses

like("LayerNorm", "native_layer_norm")
like("FastLayerNorm", "native_layer_norm")
like("LayerNormBackward", "native_layer_norm_backward")
like("BatchNormBackward", "native_batch_norm_backward")


@kernel("BatchNorm", "***!!bdd>>>")
def _batch_norm(x, weight, bias, mean, variance, training, *options):
    y, *saved = aten.native_batch_norm(x, weight, bias, mean, variance, training, *options)
    return (mean, variance, y, *saved) if training else (None, None, y, None, None)


@kernel("BatchNormReduceBackward", "****-bbb>>>>")
def _batch_norm_sums(grad, x, mean, inverse, *wanted):
    grad, x = (each.transpose(0, 1).flatten(1) for each in (grad, x))
    total, centred = grad.sum(1), (grad * (x - mean[:, None])).sum(1)
    sums = total, centred, centred * inverse, total
    return [each if is_wanted else None for each, is_wanted in zip(sums, (wanted[0], *wanted), strict=True)]


for rank, tail in ((2, "-"), (3, "")):
    forward, backward = (getattr(aten, f"avg_pool{rank}d{suffix}") for suffix in ("", "_backward"))
    kernel(f"AvgPool{rank}d", f"****bbi{tail}>", lambda *given, f=forward: f(*given[:-1], given[-1] or None))
    kernel(f"AvgPool{rank}dBackward", f"*****bbi{tail}>", lambda *given, f=backward: f(*given[:-1], given[-1] or None))
kernel("MaxPool2dWithMask", "*****b>-", aten.max_pool2d)


@kernel("MaxPool2dWithMaskBackward MaxPool2dWithIndicesBackward", "**-****b>")
def _max_pool_backward(grad, x, *options):
    return gradients(lambda x: aten.max_pool2d(x, *options), grad, x)[0]


kernel("UpsampleNearest2d", "**>", aten.upsample_nearest2d)
kernel("UpsampleNearest2dV2", "**ff>", lambda x, size, *scales: aten.upsample_nearest2d(x, size))
kernel("UpsampleNearest2dBackward", "***dd>", lambda *given: aten.upsample_nearest2d_backward(*given[:3]))
kernel("NLLLoss", "***ii>>", lambda x, target, *options: aten.nll_loss_forward(x, target.long(), *options))
kernel("NLLLoss2d", "***ii>>", lambda x, target, *options: aten.nll_loss2d_forward(x, target.long(), *options))
kernel("NLLLossBackward", "****ii*>", lambda dy, x, target, *rest: aten.nll_loss_backward(dy, x, target.long(), *rest))
kernel("NLLLoss2dBackward", "****ii*>", aten.nll_loss2d_backward)
kernel("SmoothL1Loss", "**if>", aten.smooth_l1_loss)
kernel("SmoothL1LossBackward", "***if>", aten.smooth_l1_loss_backward)
kernel("L1LossBackward", "***i>", lambda grad, x, y, how: gradients(lambda x: aten.l1_loss(x, y, how), grad, x)[0])


@kernel("BinaryCrossEntropyWithLogitsBackward", "*****i>")
def _logits_backward(grad, x, *options):
    return gradients(lambda x: aten.binary_cross_entropy_with_logits(x, *options), grad, x)[0]


# Random numbers. The last two integers are the seed and the offset of the card's generator.


def stream(*key):
    return {"generator": torch.Generator().manual_seed(hash(key) % 2**63)}


def _drawn(method):
    return lambda x, *values: method(x, *values[:-2], **stream(*values[-2:]))


kernel("InplaceUniform", "tddii", _drawn(torch.Tensor.uniform_))
kernel("InplaceNormal", "tffii", _drawn(torch.Tensor.normal_))
kernel("InplaceRandom", "tiiii", _drawn(torch.Tensor.random_))
kernel("InplaceBernoulli InplaceBernoulliTensor", "t*ii", _drawn(torch.Tensor.bernoulli_))
kernel("Multinomial", "*ibii>", _drawn(torch.multinomial))
kernel("Randperm", "iii>", _drawn(torch.randperm))


@kernel("DropoutGenMask", "*diit")
def _draw_mask(shape, p, seed, offset, mask):
    kept = torch.rand(mask.numel(), 8, **stream(seed, offset)) >= p
    mask.copy_((kept << torch.arange(8)).sum(1))


kernel("DropoutGenMaskV2", "*dii-t", _draw_mask)


@kernel("DropoutDoMask", "**d>")
def _apply_mask(x, mask, p):
    kept = (mask[:, None] >> torch.arange(8) & 1).flatten()[: math.prod(x.shape)].view(x.shape)
    return x * kept / (1 - p) if p < 1 else x * 0


# An in-place kernel takes the same arguments, and writes to the first.
for name, (letters, function) in list(KERNELS.items()):
    if letters.count(">") == 1 and letters[0] == "*":
        KERNELS.setdefault(f"Inplace{name}", ("!" + letters[1:].replace(">", ""), function))
