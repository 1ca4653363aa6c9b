import inspect

import pytest
import torch
from torch import float32, float64, int8, int32
from torch.nn import functional

import npu_testkit as nt
from npu_testkit._base import chips
from npu_testkit._sim.operators import catalogue
from tests.limits.calls import findings_of, nz, on

pytestmark = pytest.mark.simulator
npu = torch.ops.npu


def attention(q):
    return npu.npu_fusion_attention(q, q, q, 2, "BNSD")


def inference(q, layout="BNSD"):
    return npu.npu_fused_infer_attention_score(q, q, q, num_heads=2, input_layout=layout)


def int8_product(scale):
    return npu.npu_quant_matmul(on(32, 32, dtype=int8), on(32, 32, dtype=int8), scale, output_dtype=torch.half)


def rotate(dtype):
    return npu.npu_mrope(on(1, dtype=torch.int64), *(on(rows, 32, dtype=dtype) for rows in (1, 1, 4)), 32)


def scatter(reduce, dtype=float32):
    return on(4, dtype=dtype).scatter_reduce(0, on(2, dtype=torch.int64), on(2, dtype=dtype), reduce)


# The operator, a word of the limit, a call that breaks it, and the nearest call that does not.
PAIRS = [
    ("aten::gelu", "DT_DOUBLE", lambda: functional.gelu(on(4, dtype=float64)), lambda: on(4, dtype=float64).exp()),
    ("aten::stack", "8 dimensions", lambda: torch.stack([on(*[1] * 8)]), lambda: torch.stack([on(*[1] * 7)])),
    (
        "aten::zeros",
        "8 dimensions",
        lambda: torch.zeros([1] * 9, device="npu"),
        lambda: torch.zeros([1] * 8, device="npu"),
    ),
    (
        "aten::logit",
        "internal formats",
        lambda: torch.logit(on(16, 16), out=nz(16, 16)),
        lambda: torch.logit(on(16, 16), out=on(16, 16)),
    ),
    (
        "aten::matmul",
        "6 dimensions",
        lambda: torch.matmul(on(*[1] * 7), on(*[1] * 7), out=on(0)),
        lambda: torch.matmul(on(*[1] * 6), on(*[1] * 6), out=on(0)),
    ),
    (
        "aten::mm",
        "float64",
        lambda: torch.cdist(on(30, 3, dtype=float64), on(30, 3, dtype=float64)),
        lambda: torch.cdist(on(30, 3, dtype=float32), on(30, 3, dtype=float32)),
    ),
    ("aten::linalg_qr", "float16", lambda: torch.linalg.qr(on(2, 2)), lambda: torch.linalg.qr(on(2, 2, dtype=float32))),
    ("aten::relu", "float64", lambda: on(4, dtype=float64).relu_(), lambda: on(4).relu_()),
    (
        "aten::repeat_interleave",
        "float64",
        lambda: on(4, dtype=float64).repeat_interleave(2),
        lambda: on(*[2] * 8).repeat_interleave(2, dim=0),
    ),
    (
        "aten::index",
        "complex64",
        lambda: on(4, dtype=torch.complex64)[[0, 2]],
        lambda: on(4, dtype=torch.complex64)[1:3],
    ),
    ("aten::mm", "int32", lambda: on(2, 2, dtype=int32) @ on(2, 2, dtype=int32), lambda: on(2, 2) @ on(2, 2)),
    ("aten::matmul", "6 dimensions", lambda: on(*[2] * 7) @ on(2, 2), lambda: on(*[2] * 6) @ on(2, 2)),
    ("aten::clone", "8 dimensions", lambda: on(*[2] * 9).mT.contiguous(), lambda: on(*[2] * 9).mT.view(*[2] * 9).cpu()),
    ("aten::cat", "8 dimensions", lambda: torch.cat([on(*[1] * 9)] * 2), lambda: torch.cat([on(*[1] * 8)] * 2)),
    ("aten::mm", "one row", lambda: functional.linear(on(4, 64), nz(1, 64)), lambda: on(1, 64) @ nz(64, 2)),
    (
        "aten::scaled_dot_product_attention",
        "internal format",
        lambda: functional.scaled_dot_product_attention(nz(1, 2, 4, 16), on(1, 2, 4, 16), on(1, 2, 4, 16)),
        lambda: nz(4, 16).exp(),
    ),
    ("aten::fmax", "no kernel", lambda: torch.fmax(on(4), on(4)), lambda: torch.maximum(on(4), on(4))),
    ("aten::copysign", "no kernel", lambda: on(4).copysign(-1.0), lambda: torch.pixel_shuffle(on(1, 4, 2, 2), 2)),
    (
        "aten::linalg_inv_ex",
        "no kernel",
        lambda: torch.linalg.inv(torch.eye(2).npu()),
        lambda: torch.eye(2).npu().inverse(),
    ),
    ("aten::scatter_reduce", "only a sum", lambda: scatter("amax"), lambda: scatter("sum")),
    ("aten::_to_copy", "float8", lambda: on(4).to(torch.float8_e5m2), lambda: on(4, dtype=torch.float8_e5m2).clone()),
    ("torch_npu.npu_swiglu", "internal format", lambda: npu.npu_swiglu(nz(32, 32)), lambda: npu.npu_swiglu(on(32, 32))),
    ("torch_npu.npu_swiglu", "8 dimensions", lambda: npu.npu_swiglu(on(*[2] * 9)), lambda: npu.npu_swiglu(on(2))),
    (
        "torch_npu.npu_linear",
        "float64",
        lambda: npu.npu_linear(on(2, 2, dtype=float64), on(2, 2, dtype=float64)),
        lambda: npu.npu_linear(on(2, 2), on(2, 2)),
    ),
    ("torch_npu.npu_mrope", "float64", lambda: rotate(float64), lambda: rotate(torch.half)),
    ("torch_npu.npu_quant_matmul", "scale", lambda: int8_product(on(32)), lambda: int8_product(on(32).float())),
    ("torch_npu.npu_fusion_attention", "768", lambda: attention(on(1, 2, 4, 769)), lambda: attention(on(1, 2, 4, 768))),
    (
        "torch_npu.npu_fused_infer_attention_score",
        "512",
        lambda: inference(on(1, 2, 4, 1024)),
        lambda: inference(on(1, 4, 1024), "BSH"),
    ),
    (
        "torch_npu.npu_fused_infer_attention_score",
        "float32",
        lambda: inference(on(1, 2, 4, 16).float()),
        lambda: attention(on(1, 2, 4, 16).float()),
    ),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("operator", "word", "breaks", "keeps"), PAIRS, ids=[f"{p[0]}-{p[1]}" for p in PAIRS])
def test_a_limit_is_found_once_and_only_when_it_is_broken(operator, word, breaks, keeps, mode):
    with mode():
        for _ in range(2):  # the second call takes the quick way
            assert findings_of(keeps) == []
            [finding] = findings_of(breaks)
            assert finding.operator == operator and word in finding.limit
            assert finding.source and finding.advice and finding.location.startswith(__file__)


@pytest.mark.parametrize(
    ("chip", "call", "word"),
    [
        ("910A", lambda: on(4).bfloat16(), "DT_BFLOAT16"),
        ("310P", lambda: attention(on(1, 2, 4, 16)), "no kernel"),
        ("310P", lambda: npu.npu_rms_norm(on(4, 8), on(8)), "32 bytes"),
        ("950", lambda: npu.npu_silu(on(4)), "aclnn"),
        ("950", lambda: nz(4, 16).sum(), "internal format"),
    ],
)
def test_limits_depend_on_the_chip(use_chip, chip, call, word):
    assert findings_of(call) == []
    use_chip(chip)
    assert word in findings_of(call)[0].limit


def test_a_chip_without_bf16_still_holds_and_moves_it(use_chip):
    use_chip("310P")
    values = on(4, dtype=torch.bfloat16)
    assert torch.equal(torch.empty_like(values).copy_(values.clone()).cpu(), values.cpu())
    with pytest.raises(nt.UnsupportedError, match="DT_BFLOAT16"):
        values + values.cpu().float().npu()
    with pytest.raises(nt.UnsupportedError, match="DT_BFLOAT16"):
        npu.npu_rms_norm(on(4, 64, dtype=float32), on(64, dtype=torch.bfloat16))


def test_what_the_cpu_refuses_too_raises():
    with pytest.raises(nt.UnsupportedError, match="weight and bias"):
        torch.nn.LayerNorm(8).bfloat16().npu()(on(2, 8, dtype=float32))
    assert torch.nn.LayerNorm(8).npu()(on(2, 8)).dtype == torch.float16
    with pytest.warns(nt.PortabilityWarning, match="falls back"), pytest.raises(RuntimeError, match="Half"):
        torch.linalg.eigh(on(2, 2))


def test_every_entry_names_operators_and_chips_that_exist():
    from npu_testkit._sim.limits import npu_operators, torch_operators

    labels = {family.label for family in chips.FAMILIES}
    for entry in (*torch_operators.DTYPES, *torch_operators.CONDITIONS):
        assert all(hasattr(torch.ops.aten, name) for name in entry.operators.split()) and set(entry.chips) <= labels
    for entry in (*npu_operators.DTYPES, *npu_operators.CONDITIONS):
        assert set(entry.operators.split()) <= catalogue.built_in().keys() and set(entry.chips) <= labels


def test_every_condition_reads_only_arguments_that_its_operators_have():
    from npu_testkit._sim.limits import npu_operators

    def example(parameter):
        if "Tensor" in parameter.annotation:
            return torch.ones(2, 2, 2, 2)
        return "BNSD" if parameter.annotation == "str" else 1

    for condition in filter(lambda condition: condition.broken_by, npu_operators.CONDITIONS):
        for name in condition.operators.split():
            parameters = inspect.signature(catalogue.built_in()[name].body).parameters
            verdict = condition.broken_by({key: example(parameter) for key, parameter in parameters.items()})
            assert isinstance(verdict, int), (name, condition.limit.text)


def test_batch_norm_refuses_parameters_that_are_narrower_than_its_input():
    layer = torch.nn.BatchNorm1d(2).npu()
    layer(on(4, 2))
    with pytest.raises(nt.UnsupportedError, match="weight and bias"):
        layer.bfloat16()(on(4, 2, dtype=float32))


@pytest.mark.parametrize("call", [lambda x: x > 0, torch.argmax, lambda x: torch.rand(2, dtype=x.dtype, device="npu")])
def test_a_chip_without_bf16_cannot_compare_or_draw_it(use_chip, call):
    x = on(4, dtype=torch.bfloat16)
    use_chip("310P")
    assert ["bfloat16" in finding.limit for finding in findings_of(lambda: call(x))] == [True]
    assert not findings_of(x.clone)
