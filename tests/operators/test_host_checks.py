"""What torch_npu's host code refuses, the stand-ins refuse too."""

import pytest
import torch

from npu_testkit._sim.operators import experts
from tests.operators.harness import ops

pytestmark = pytest.mark.simulator
X, IMAGE = torch.ones(4, 8), torch.ones(1, 2, 4, 4)
INDEX = torch.zeros(4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "cause"),
    [
        ("npu_slice", (X, [0, 0], [1, -1]), {}, "size must hold no negative"),
        ("npu_reshape", (X, [-1]), {}, "shape must hold no negative"),
        ("npu_indexing", (X, [0, 0], [5, 8], [1, 1]), {}, "must lie within"),
        ("npu_conv2d", (IMAGE, IMAGE, None, [1], [0, 0], [1, 1], 1), {}, "stride must have 2 entries"),
        ("npu_moe_gating_top_k", (X, 1), {"bias": X[0].half()}, "dtypes must be equal"),
        ("npu_moe_gating_top_k", (X, 1), {"bias": X[0, :1]}, r"bias must have shape \[8\]"),
        ("npu_moe_token_unpermute", (X, INDEX[None]), {}, "sorted_indices must have 1"),
        ("npu_anti_quant", (X, X[0]), {}, "dtype of x"),
        ("npu_anti_quant", (X[:, :1].char(), X[0]), {}, "expanded size"),
        ("npu_scatter_nd_update_", (X, INDEX[:, None] - 1, X), {}, "negative number"),
        ("npu_giou", (X, X), {}, "only trans=True"),
        ("npu_prefetch", (X, None, 8, 128), {}, "outside the tensor"),
        ("npu_grouped_matmul", ([X], [X.T[None]]), {"group_list": [4]}, "takes a tensor for group_list"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, options, cause):
    with pytest.raises(RuntimeError, match=cause):
        getattr(ops, name)(*arguments, **options)


def test_routing_on_the_310p_gives_running_totals_whatever_is_asked(monkeypatch):
    monkeypatch.setattr(experts, "is_on", "310P".__eq__)
    chosen = torch.tensor([[0], [1], [1], [2]], dtype=torch.int32)
    *_, counts, last = ops.npu_moe_init_routing_v2(X, chosen, expert_num=3, expert_tokens_num_type=1)
    assert (counts.tolist(), counts.dtype, last.shape, last.dtype) == ([1, 3, 4], torch.int32, (3,), torch.int32)


def test_the_first_argument_has_the_name_that_the_wheel_gives_it():
    assert ops.npu_swiglu(input=X).shape == (4, 4)
    assert not hasattr(torch.ops.npu, "_npu_paged_attention") and hasattr(torch.ops.atb, "_npu_paged_attention")
