"""Small models, and ways to make them wrong on the device alone."""

import dataclasses

import torch
from torch import nn


class Function(nn.Module):
    """A module from `forward(self, ...)` and its children."""

    def __init__(self, forward, **members):
        super().__init__()
        self.body = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, forward_factor, backward_factor):
        ctx.factor = backward_factor
        return values * forward_factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


def spoil(values, phase, factor=1.03):
    return values if values.is_cpu else Scale.apply(values, *((factor, 1) if phase == "forward" else (1, factor)))


def plant(model, name, phase, factor=1.03):
    model.get_submodule(name).register_forward_hook(lambda _module, _args, output: spoil(output, phase, factor))
    return model


def blamed(report):
    return [(divergence.name, divergence.phase) for divergence in report.divergences]


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def convnet():
    def residual(self, x):
        result = self.norm(self.conv(x))
        result += x
        return self.relu(result)

    block = Function(residual, conv=nn.Conv2d(4, 4, 3, padding=1), norm=nn.BatchNorm2d(4), relu=nn.ReLU(inplace=True))
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), block, nn.MaxPool2d(2), nn.Flatten())


@dataclasses.dataclass(frozen=True)
class Hidden:
    states: torch.Tensor


def language_model():
    """It has integer inputs, tied weights, dropout, attention, in-place changes to a view, and nested outputs."""

    def attend(self, x):
        scores = self.query(x) @ self.key(x).mT / 4
        return self.drop(scores.softmax(-1)) @ x

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = self.norm(x + self.attention(x))
        x = self.norm(x + self.feed(x))
        return {"logits": self.head(x), "hidden": [Hidden(x)], "count": tokens.numel()}

    model = Function(
        forward,
        embedding=nn.Embedding(20, 16),
        attention=Function(attend, query=nn.Linear(16, 16), key=nn.Linear(16, 16), drop=nn.Dropout(0.2)),
        norm=nn.LayerNorm(16),
        feed=nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Dropout(0.2, inplace=False)),
        head=nn.Linear(16, 20, bias=False),
    )
    model.head.weight = model.embedding.weight
    return model
