"""The aclnn kernels that take lists of tensors, and the fused ones. aclnn.py explains the letters."""

import torch

from cardless.aclnn import aten, gradients, kernel, like


def each(names, letters, function):
    """A list among the arguments has one item for each tensor; anything else holds for them all."""

    def call(*values):
        lists = [value if isinstance(value, list) else [value] * len(values[0]) for value in values]
        return [function(*items) for items in zip(*lists, strict=True)]

    kernel(" ".join(f"Foreach{name}" for name in names.split()), letters, call)


for name in "Add Sub Mul Div Maximum Minimum".split():
    function = getattr(torch, name.lower())
    each(f"{name}ScalarV2 {name}ScalarList", "**>", lambda x, y, f=function: f(x, torch.tensor(y, dtype=x.dtype)))
    each(f"{name}List", "**>", function)
for name in "Abs Exp Neg Reciprocal Sign Sqrt".split():
    each(name, "*>", getattr(torch, name.lower()))
each("AddList AddListV2", "***>", lambda x, y, alpha: x + y * alpha)
each("SubList SubListV2", "***>", lambda x, y, alpha: x - y * alpha)
each("AddcmulScalarV2", "****>", lambda x, a, b, value: x + a * b * value)
each("AddcdivScalarV2", "****>", lambda x, a, b, value: x + a / b * value)
each("LerpScalar LerpList", "***>", torch.lerp)
each("Norm", "**>", torch.linalg.vector_norm)
each("Copy", "*>", lambda x: x)
each("ZeroInplace", "!", torch.zeros_like)
kernel("ForeachAddcmulScalarList", "****>", lambda *given: aten._foreach_addcmul(*given[:3], given[3].tolist()))
kernel("ForeachAddcdivScalarList", "****>", lambda *given: aten._foreach_addcdiv(*given[:3], given[3].tolist()))


def _scores(query, key, mask, scale, sparse_mode):
    if sparse_mode in (2, 3):  # causal, from the upper left or from the lower right; the mask is only a template
        rows, columns = query.shape[2], key.shape[2]
        mask = torch.ones(rows, columns, dtype=torch.bool).triu(1 + (columns - rows) * (sparse_mode == 3))
    scores = query @ _shared(key, query).mT * scale
    return scores if mask is None else scores.masked_fill(mask.bool(), -torch.inf)


def _shared(heads, query):
    return heads.repeat_interleave(query.shape[1] // heads.shape[1], 1)


def _attention(query, key, value, bias, mask, scale, kept, before, after, layout, sparse_mode):
    if bias is not None or kept != 1 or layout != "BNSD" or sparse_mode > 3 or before < query.shape[2]:
        raise NotImplementedError("only what scaled_dot_product_attention asks for, without dropout")
    scores = _scores(query, key, mask, scale, sparse_mode)
    largest = scores.amax(-1, keepdim=True)
    return (
        largest,
        (scores - largest).exp().sum(-1, keepdim=True),
        aten._safe_softmax(scores, -1) @ _shared(value, query),
    )


kernel("FlashAttentionScore", "****--*-ddii-s-i>>->", _attention)


@kernel("FlashAttentionScoreGrad", "*****--*-----ddii-s-i>>>")
def _attention_backward(query, key, value, grad, *options):
    return gradients(lambda *inputs: _attention(*inputs, *options)[2], grad, query, key, value)


def _rms_norm(x, weight, epsilon):
    inverse = (x.square().mean(tuple(range(-weight.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * inverse * weight, inverse


kernel("RmsNorm", "**d>>", _rms_norm)


@kernel("RmsNormGrad", "****>>")
def _rms_norm_backward(grad, x, inverse, weight):
    unit, scaled = x * inverse, grad * weight
    mean = (scaled * unit).mean(tuple(range(-weight.dim(), 0)), keepdim=True)
    return (scaled - unit * mean) * inverse, (grad * unit).sum_to_size(weight.shape)


def _swiglu(x, dim):
    gate, value = x.chunk(2, dim)
    return aten.silu(gate) * value


kernel("SwiGlu", "*i>", _swiglu)
kernel("SwiGluGrad", "**i>", lambda grad, x, dim: gradients(lambda x: _swiglu(x, dim), grad, x)[0])
kernel("TopkV2", "*iibb->>", aten.topk)
kernel("MaskedScale", "**d>", lambda x, mask, scale: x * mask * scale)
like("MultilabelMarginLoss", "multilabel_margin_loss_forward")


def _recurrent(operator, x, weights, state, batch_sizes, *settings):
    if batch_sizes is not None:
        raise NotImplementedError("a packed sequence")
    return operator.input(x, state, weights, *settings)


kernel("LSTM", "****bidbbb>>>", lambda *given: _recurrent(aten.lstm, *given))
kernel("GRU", "****bidbbb>>", lambda *given: _recurrent(aten.gru, *given))


@kernel("LstmBackward", "******-------*bidbbb->>>>")
def _lstm_backward(x, states, weights, *rest):
    def forward(x, hidden, cell, *weights):
        return _recurrent(aten.lstm, x, weights, [hidden, cell], *rest[3:])

    found = gradients(forward, rest[:3], x, *states, *weights)
    return *found[:3], found[3:]


@kernel("GRUBackward", "*****-----*bibb>>>")
def _gru_backward(x, weights, state, grad, state_grad, batch_sizes, has_biases, layers, *settings):
    def forward(x, state, *weights):
        return _recurrent(aten.gru, x, weights, state, batch_sizes, has_biases, layers, 0.0, False, *settings)

    found = gradients(forward, (grad, state_grad), x, state, *weights)
    return *found[:2], found[2:]


kernel("KlDiv", "**ib>", lambda x, y, how, is_log: aten.kl_div(x, y, how, log_target=is_log))


@kernel("KlDivBackward", "***ib>")
def _divergence_backward(grad, x, y, how, is_log):
    return gradients(lambda x: aten.kl_div(x, y, how, log_target=is_log), grad, x)[0]
