"""The older kernels that are computed. torch_npu calls them for a tensor in an internal format, and under jit_compile.

Each function takes the inputs by position, and the attributes by name.
"""

import torch
import torch.nn.functional as F

from cardless.aclnn import shortened

aten = torch.ops.aten
FORMAT_CHANGES = {"Identity", "TransData"}
RESIZING = {"NonZero", "MaskedSelect", "RotatedNMS"}


def _axes(axes):
    return axes.flatten().tolist()


def _product(a, b, bias=None, *, transpose_x1=False, transpose_x2=False, adj_x1=False, adj_x2=False, **_):
    product = (a.mT if transpose_x1 or adj_x1 else a) @ (b.mT if transpose_x2 or adj_x2 else b)
    return product if bias is None else product + bias


def _strided(storage, sizes, strides, offset):
    return storage.flatten().as_strided(_axes(sizes), _axes(strides), int(offset))


def _view_copy(target, sizes, strides, offset, *source):
    _strided(target := target.clone(), sizes, strides, offset).copy_(_strided(*source))
    return target


def _slice(x, starts, sizes):
    return x[tuple(slice(start, start + size) for start, size in zip(_axes(starts), _axes(sizes), strict=True))]


def _cube(x):
    return shortened(x, 3 if torch.npu.conv.allow_hf32 else 0)


def _window(strides, pads, dilations, groups=1, **_):
    return {"stride": strides[2:], "padding": pads[::2], "dilation": dilations[2:], "groups": groups}


def _convolution(x, weight, bias=None, **attributes):
    return F.conv2d(_cube(x), _cube(weight), bias, **_window(**attributes))


def _input_gradient(shape, weight, grad, **attributes):
    return torch.nn.grad.conv2d_input(_axes(shape), _cube(weight), _cube(grad), **_window(**attributes))


def _weight_gradient(x, shape, grad, **attributes):
    return torch.nn.grad.conv2d_weight(_cube(x), _axes(shape), _cube(grad), **_window(**attributes))


def _frozen_norm_sums(grad, x, mean, variance, epsilon):
    unit = F.batch_norm(x, mean, variance, eps=epsilon)
    return (grad * unit).sum((0, 2, 3)), grad.sum((0, 2, 3))


def _layer_norm(x, weight, bias, *, begin_norm_axis, epsilon, **_):
    variance, mean = torch.var_mean(x.flatten(begin_norm_axis), -1, correction=0)
    shape = x.shape[begin_norm_axis:]
    return F.layer_norm(x, shape, weight.view(shape), bias.view(shape), epsilon), mean, variance


def _layer_norm_backward(grad, x, variance, mean, weight, epsilon=1e-5):
    inverse, wanted = (variance + epsilon).rsqrt(), [True] * 3
    return aten.native_layer_norm_backward(grad, x, weight.shape, mean, inverse, weight, weight, wanted)


KERNELS = {
    **{name: getattr(torch, name.lower()) for name in "Abs Add Cos Mul Neg Pow Relu Rsqrt Sigmoid Sin Sqrt".split()},
    **{name: getattr(torch, name.lower()) for name in "Greater Less Maximum Minimum Square Sub Tanh".split()},
    **dict.fromkeys(("MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2"), _product),
    "Cast": lambda x, dst_type: x,
    "TensorMove": lambda x: x,
    "Exp": lambda x, **_: x.exp(),
    "RealDiv": torch.div,
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "TensorEqual": torch.equal,
    "ClipByValueV2": torch.clamp,
    "ClipByValue": torch.clamp,
    "Axpy": lambda x, y, alpha: x + y * alpha,
    "AxpyV2": lambda x, y, alpha: x + y * alpha,
    "Fill": lambda shape, value: value,
    "ZerosLike": lambda x: 0,
    "OnesLike": lambda x: 1,
    "BroadcastTo": lambda x, shape: x.expand(_axes(shape)),
    "Transpose": lambda x, order: x.permute(_axes(order)),
    "AsStrided": _strided,
    "ViewCopy": _view_copy,
    "Slice": _slice,
    "ReduceSum": lambda x, axes, keep_dims: x.sum(_axes(axes)),
    "ReduceMean": lambda x, axes, keep_dims: x.mean(_axes(axes)),
    "ReluGrad": lambda grad, x: grad * (x > 0),
    "TanhGrad": lambda y, grad: aten.tanh_backward(grad, y),
    "SigmoidGrad": lambda y, grad: aten.sigmoid_backward(grad, y),
    "SoftmaxV2": lambda x, axes, **_: x.softmax(*axes),
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _input_gradient,
    "Conv2DBackpropFilter": _weight_gradient,
    "BNInfer": lambda x, weight, bias, *statistics, epsilon: F.batch_norm(x, *statistics, weight, bias, eps=epsilon),
    "BNInferGrad": lambda grad, weight, variance, epsilon: grad * (weight / (variance + epsilon) ** 0.5)[:, None, None],
    "BNTrainingUpdateGrad": _frozen_norm_sums,
    "LayerNorm": _layer_norm,
    "LayerNormGrad": _layer_norm_backward,
}
