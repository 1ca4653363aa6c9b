"""Run Triton operators that three projects use on Ascend cards through assert_parity, in fp32 and bf16.

The folder must hold checkouts named sgl-kernel-npu, vllm-ascend and Liger-Kernel. With Huawei's compiler installed,
each launch is also compiled. The check fails on any verdict other than a pass or a fault that is listed in FAULTS.
"""

import argparse
import collections
import importlib
import sys
import time
import types
import warnings
from pathlib import Path

import torch
from torch.nn import functional as F

import npu_testkit as nt

EPS = 1e-6
PACKAGES = {
    "sgl_kernel_npu": "sgl-kernel-npu/python/sgl_kernel_npu/sgl_kernel_npu",
    "vllm_ascend": "vllm-ascend/vllm_ascend",
    "vllm_ascend.ops": "vllm-ascend/vllm_ascend/ops",
    "liger_kernel": "Liger-Kernel/src/liger_kernel",
    "liger_kernel.ops": "Liger-Kernel/src/liger_kernel/ops",
    "liger_kernel.ops.backends._ascend.ops": "Liger-Kernel/src/liger_kernel/ops/backends/_ascend/ops",
}
PREFIXES = {"sgl": "sgl_kernel_npu", "vllm": "vllm_ascend.ops.triton", "liger": "liger_kernel.ops.backends._ascend.ops"}
FAULTS = {
    # The last cumulative count is at NUM_EXPERTS - 1.
    "sgl.activation.swiglu_quant.swiglu_quant group_list_type=0": "out of bounds at index 2 of `group_list_ptr`",
    # Both cast the sums to the input's dtype, and store them through an fp32 block pointer.
    "sgl.fla.cumsum.chunk_local_cumsum": "element type",
    "vllm.fla.cumsum.chunk_local_cumsum": "element type",
}
"""Faults that were confirmed in the kernel's source: by operator, a part of the error that shows each."""


def load_projects(folder):
    """Make the kernels importable without the projects' native libraries, and without vLLM."""
    nt.compat.install()
    import torch.distributed.tensor  # noqa: F401  (Liger expects it to be loaded)
    import triton

    for name in (*PACKAGES, "vllm", "vllm.triton_utils"):
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = [str(folder / PACKAGES[name])] if name in PACKAGES else []
    vars(sys.modules["vllm.triton_utils"]).update(HAS_TRITON=True, triton=triton, tl=triton.language)
    importlib.import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()


def find(name):
    project, *modules, member = name.partition(" ")[0].split(".")
    found = getattr(importlib.import_module(".".join([PREFIXES[project], *modules])), member)
    return getattr(found, "apply", found)


def rms(x, weight=1):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def l2(x):
    return x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt()


def swiglu(x, limit=torch.inf):
    gate, up = x.chunk(2, -1)
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def swiglu_oai(x, width, alpha, limit):
    gate = x[:, ::2].clamp(max=limit)
    return (x[:, 1::2].clamp(-limit, limit) + 1) * gate * (gate * alpha).sigmoid()


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope(q, k, cos, sin):
    assert q.shape[::2] == k.shape[::2] and cos.shape == sin.shape == (1, *q.shape[2:])
    return tuple(rotated(x, cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]) for x in (q, k))


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gdn_gating(log_rate, a, b, bias):
    return (-wide(log_rate).exp() * F.softplus(wide(a) + wide(bias)))[None], b.sigmoid()[None]


def chunk_cumsum(x, size):
    return torch.cat([chunk.cumsum(1) for chunk in wide(x).split(size, 1)], 1)


def paged_attention(q, keys, values, lengths, table):
    outputs = []
    for query, length, pages in zip(q, lengths.tolist(), table, strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1) for cache in (keys, values))
        outputs.append(F.scaled_dot_product_attention(query[:, None], k, v, scale=0.1, enable_gqa=True)[:, 0])
    return torch.stack(outputs)


def decode(kernel, q, keys, values, lengths, table):
    out = torch.empty_like(q)
    kernel(q, keys, values, out, lengths, 0.1, keys.shape[1], table)
    return out


def sparsemax(x, dim):
    ordered = x.sort(dim, descending=True).values
    thresholds = (ordered.cumsum(dim) - 1) / torch.arange(1, x.shape[dim] + 1)
    return (x - thresholds.amax(dim, keepdim=True)).clamp(min=0)


def jsd(log_q, log_p):
    log_mean = ((log_p.exp() + log_q.exp()) / 2).log()
    return (log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum() / 2 / len(log_q)


def first(kernel, *args):
    return kernel(*args)[0]


def narrowed(kernel, *args):
    """For an operator that computes in its input's dtype, and returns fp32."""
    return kernel(*args).to(args[0].dtype)


def on_copies(kernel, *args):
    """For an operator that works in place."""
    return kernel(*(arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args))


def operators(dtype):
    """Yield each operator's name, arguments and reference, and how to call it if it takes more than those."""

    def r(*shape):
        return torch.randn(shape).to(dtype)

    x, y, w, b, cube = r(53, 896), r(53, 896), r(896), r(896), r(2, 27, 256)
    gating = r(12), r(37, 12), r(37, 12), r(12)
    yield "sgl.activation.swiglu_oai.swiglu_oai_triton", (r(37, 256), 256, 1.7, 2.0), swiglu_oai
    for kind, groups in enumerate(([20, 53], [20, 33])):
        yield (
            f"sgl.activation.swiglu_quant.swiglu_quant group_list_type={kind}",
            (x, torch.tensor(groups), kind, False),
            lambda x, *_: swiglu(x),
            first,
        )
    yield "sgl.norm.l1_norm.l1_norm", (r(53, 8).abs(),), lambda x: x / x.sum(-1, keepdim=True), narrowed
    yield "sgl.norm.rmsnorm_bias.rmsnorm_bias", (x, w, b, EPS), lambda x, w, b, _: rms(x, w) + b
    yield (
        "sgl.norm.add_rmsnorm_bias.add_rmsnorm_bias",
        (x, y, w, b, EPS),
        lambda x, y, w, b, _: (rms(x + y, w) + b, x + y),
    )
    yield "sgl.norm.add_rmsnorm_bias.add_gemma_rms_norm", (x, w, y, EPS), lambda x, w, y, _: (rms(x + y, 1 + w), x + y)
    yield "sgl.norm.rmsnorm_split.fused_variance", (cube,), lambda x: x.square().mean(-1, keepdim=True)
    yield (
        "sgl.norm.rmsnorm_split.fused_rsqrt_mul",
        (cube, r(2, 27, 1).abs() + 1, r(256)),
        lambda x, variance, w: x * (variance + EPS).rsqrt() * w,
    )
    yield "sgl.norm.rmsnorm_without_weight.fused_rmsnorm_without_weight", (cube, EPS), lambda x, _: rms(x)
    yield "sgl.norm.scale_shift.fused_scale_shift", (cube, r(256), r(256)), lambda x, a, b: x * (1 + a) + b
    yield "sgl.moe.mul_add.mul_add", (x, y, 2.5), lambda x, y, factor: x * factor + y
    yield (
        "sgl.sample.argmax_softmax_prob.argmax_softmax_prob_fused",
        (r(5, 9000),),
        lambda x: (x.argmax(-1), wide(x).softmax(-1).amax(-1)),
    )
    yield "sgl.fla.l2norm.l2norm_fwd", (r(37, 128),), l2
    yield "sgl.fla.fused_gdn_gating.fused_gdn_gating_npu", gating, gdn_gating
    yield (
        "sgl.fla.kda_gate.fused_kda_gate_npu",
        (r(37, 256), r(2), 128),
        lambda x, log_rate, size: -wide(log_rate).exp()[:, None] * F.softplus(wide(x).unflatten(-1, (-1, size))),
    )
    yield "sgl.fla.cumsum.chunk_local_cumsum", (r(1, 150, 8), 64), chunk_cumsum
    lengths, table = torch.tensor([70, 128], dtype=torch.int32), torch.tensor([[3, 1], [0, 2]], dtype=torch.int32)
    caches = r(4, 64, 2, 128), r(4, 64, 2, 128)
    yield "sgl.attention.decode_attention.decode_gqa", (r(2, 8, 128), *caches, lengths, table), paged_attention, decode

    yield "vllm.muls_add.muls_add_triton", (x, y, 2.5), lambda x, y, factor: x * factor + y
    yield "vllm.rms_norm.triton_q_rms", (r(13, 8, 512), EPS), lambda x, _: rms(x)
    yield "vllm.fused_gdn_gating.fused_gdn_gating_patch", gating, gdn_gating
    yield "vllm.activation.swiglustep.swiglustep_forward_triton", (x, 1.0), swiglu
    yield (
        "vllm.activation.swiglu_quant.swiglu_quant",
        (x, torch.tensor([20, 33]), 1, False),
        lambda x, *_: swiglu(x),
        first,
    )
    yield "vllm.fla.l2norm.l2norm_fwd", (r(37, 128),), l2
    yield "vllm.fla.cumsum.chunk_local_cumsum", (r(1, 150, 8), 64), chunk_cumsum
    yield "vllm.batch_invariant.rmsnorm.rms_norm", (x, w), rms
    yield (
        "vllm.batch_invariant.mean.mean_dim",
        (r(5, 300, 3), 1),
        torch.mean,
        lambda kernel, x, dim: kernel(x, dim, False, x.dtype),
    )
    yield "vllm.batch_invariant.matmul.matmul_persistent", (r(70, 200), r(200, 90)), torch.matmul
    yield "vllm.batch_invariant.matmul.linear_persistent", (r(70, 200), r(90, 200)), F.linear
    yield (
        "vllm.rope.rope_forward_triton",
        (r(9, 8, 128), r(9, 2, 128), r(9, 64), r(9, 64)),
        lambda q, k, cos, sin: tuple(rotated(x, cos[:, None], sin[:, None]) for x in (q, k)),
        on_copies,
    )

    yield from liger_operators(dtype, 21, 896)


def liger_operators(dtype, rows, width):
    def r(*shape):
        return torch.randn(shape).to(dtype)

    def g(*shape, made=lambda x: x):
        return made(torch.randn(shape)).to(dtype).requires_grad_()

    x, y, w, b, labels = g(rows, width), g(rows, width), g(width), g(width), torch.randint(width, (rows,))
    logs = [g(rows, width, made=lambda x: x.log_softmax(-1)) for _ in range(2)]
    chances = g(rows, width, made=lambda x: x.softmax(-1)), r(rows, width).softmax(-1)
    yield "liger.swiglu.LigerSiLUMulFunction", (x, y), lambda x, y: F.silu(x) * y
    yield "liger.geglu.LigerGELUMulFunction", (x, y), lambda x, y: F.gelu(x, approximate="tanh") * y
    yield "liger.softmax.LigerSoftmaxFunction", (x,), lambda x: x.softmax(-1)
    yield "liger.sparsemax.LigerSparsemaxFunction", (x, -1), sparsemax, narrowed
    yield "liger.rms_norm.LigerRMSNormFunction", (x, w, EPS, 0.0, "llama", False), lambda x, w, *_: rms(x, w)
    yield (
        "liger.fused_add_rms_norm.LigerFusedAddRMSNormFunction",
        (x, y, w, EPS),
        lambda x, y, w, _: (rms(x + y, w), x + y),
    )
    yield (
        "liger.layer_norm.LigerLayerNormFunction",
        (x, w, b, EPS),
        lambda x, w, b, _: F.layer_norm(x, w.shape, w, b, EPS),
    )
    yield (
        "liger.group_norm.LigerGroupNormFunction",
        (g(rows, 8, width), g(8), g(8), 8, 2, EPS),
        lambda x, w, b, channels, groups, eps: F.group_norm(x, groups, w.view(channels), b, eps),
    )
    yield "liger.dyt.LigerDyTFunction", (x, g(1), w, b), lambda x, alpha, w, b: (alpha * x).tanh() * w + b
    yield (
        "liger.poly_norm.LigerPolyNormFunction",
        (x, g(3), g(), EPS, False),
        lambda x, w, b, *_: sum(rms(x**power, each) for power, each in zip((3, 2, 1), w, strict=True)) + b,
    )
    yield (
        "liger.embedding.LigerEmbeddingFunction",
        (g(50, width), labels % 50),
        lambda table, ids: F.embedding(ids, table),
    )
    yield (
        "liger.cross_entropy.LigerCrossEntropyFunction",
        (x, labels),
        F.cross_entropy,
        lambda kernel, x, labels: kernel(x.clone(), labels, None)[0],
    )
    yield (
        "liger.kl_div.LigerKLDivLossFunction",
        (logs[0], chances[1]),
        lambda log_q, p: (wide(p) * (wide(p).clamp(min=1e-10).log() - log_q)).sum() / len(p),
    )
    yield "liger.jsd.LigerJSDFunction", (logs[0], logs[1].detach()), jsd
    yield "liger.tvd.LigerTVDLossFunction", chances, lambda p, q: (p - q).abs().sum() / 2 / len(p), narrowed
    half = -(-width // 2)
    yield (
        "liger.rope.LigerRopeFunction",
        (g(2, 4, rows, 2 * half), g(2, 2, rows, 2 * half), *(r(1, rows, half).repeat(1, 1, 2) for _ in range(2))),
        rope,
    )


def check(name, args, reference, call=lambda kernel, *args: kernel(*args), *, probes):
    """Return the verdict, and the error if there is one."""
    try:
        kernel = find(name)
        nt.assert_parity(lambda *args: call(kernel, *args), args, reference=reference, probes=probes)
    except Exception as error:
        return "known fault" if name in FAULTS and FAULTS[name] in str(
            error
        ) else "FAILED", f"{type(error).__name__}: {error}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="run the operators whose names contain one of these")
    parser.add_argument("--probes", nargs="*", default=[])
    options = parser.parse_args()
    load_projects(options.folder.resolve())
    counts = collections.Counter()
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        for name, *rest in operators(dtype):
            if any(part in name for part in options.only):
                start = time.process_time()
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    verdict, error = check(name, *rest, probes=options.probes)
                notes = {str(warning.message) for warning in caught if "inconclusive" in str(warning.message)}
                counts.update([verdict, *["with an inconclusive compilation"] * bool(notes)])
                print(
                    f"{verdict:12}{time.process_time() - start:5.1f} s  {name} {dtype}", error[:900], *notes, flush=True
                )
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    return int(counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
