"""Calling a stand-in with CPU tensors, and holding it against another formulation."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import npu_testkit as nt
from npu_testkit._sim.operators import catalogue, schemas


def on_device(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(nt.device(), copy=True), tree)


def on_cpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, tree)


class _Operators:
    def __getattr__(self, name):
        def call(*args, **kwargs):
            listed = catalogue.built_in().get(name)
            stay = {key: kwargs.pop(key) for key in (listed.host_arguments if listed else ()) if key in kwargs}
            args, kwargs = on_device((args, kwargs))
            result = getattr(getattr(torch.ops, schemas.namespace_of(name)), name)(*args, **kwargs, **stay)
            on_host = [place for place, leaf in enumerate(tree_leaves(result)) if torch.is_tensor(leaf) and leaf.is_cpu]
            assert on_host == list(listed.host_results if listed else ())
            return on_cpu(result)

        return call


ops = _Operators()


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def same(actual, expected):
    close(actual, expected, 0)


def agree_with_gradients(subject, reference, *inputs):
    """Compare a function's result and gradients with those of a reference that runs in fp64."""
    ours = [tensor.clone().requires_grad_() for tensor in inputs]
    theirs = [tensor.double().requires_grad_() for tensor in inputs]
    actual, expected = subject(*ours), reference(*theirs)
    close(actual, expected.float())
    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(expected, theirs, upstream.double())
    close(torch.autograd.grad(actual, ours, upstream), [gradient.float() for gradient in gradients])


def integers(low, high, *shape, dtype=torch.int8):
    return torch.randint(low, high, shape, dtype=dtype)


def packed_int4(values):
    """Pack by arithmetic: each value is a digit in base 16."""
    digits = (values.long() % 16).unflatten(-1, (-1, 8))
    return (digits * 16 ** torch.arange(8)).sum(-1).to(torch.int32)
