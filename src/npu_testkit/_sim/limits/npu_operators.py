"""The limits of torch_npu's own operators, each from that operator's page in the vendor's manual.

Where one of the vendor's tests does what a page forbids, the test counts. The limits that a stand-in needs for its
own maths, such as matching shapes, are in the stand-in, and raise.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32, int64, uint8

from npu_testkit._base.operands import HALVES, tensors_in
from npu_testkit._sim.limits.kinds import (
    A2_A3,
    ALL_DTYPES,
    COMPLEX,
    DOUBLE,
    FIRST_GENERATION,
    FLOATS,
    FP8,
    Condition,
    Limit,
    RefusedDtypes,
    dtype_name,
    either,
)

Call = Mapping[str, Any]
Chips = tuple[str, ...]

_PAGE = "the operator's page in torch_npu's manual"
_BEFORE_950 = (*FIRST_GENERATION, *A2_A3)
_PAD = "pad or split the tensor, or use torch's own operators for this shape"

_TRAINING = "npu_fusion_attention npu_fusion_attention_v3 npu_fusion_attention_grad"
_INFERENCE = (
    "npu_fused_infer_attention_score npu_fused_infer_attention_score_v2 npu_prompt_flash_attention "
    "npu_incre_flash_attention"
)
_DELTA_RULE = "npu_chunk_gated_delta_rule"
_INDEXERS = "npu_lightning_indexer npu_quant_lightning_indexer"
_DYNAMIC_QUANT = "npu_dynamic_quant npu_dynamic_quant_asymmetric"
_QUANT_SCATTER = "npu_quant_scatter npu_quant_scatter_"
_SCATTER = "scatter_update scatter_update_"
_SCATTER_ND = "npu_scatter_nd_update npu_scatter_nd_update_"


def _takes(operators: str, dtypes: Collection[torch.dtype], chips: Chips = ()) -> RefusedDtypes:
    """The dtypes of an operator's first tensor."""
    return RefusedDtypes(operators, ALL_DTYPES - set(dtypes), _PAGE, chips)


def _each(
    operators: str, names: str, text: str, advice: str, holds: Callable[[Tensor], object], chips: Chips = ()
) -> list[Condition]:
    def about(name: str) -> Condition:
        limit = Limit(f"{name} must {text}", _PAGE, advice)
        return Condition(operators, limit, lambda call: not all(map(holds, tensors_in(call[name]))), chips)

    return [about(name) for name in names.split()]


def _dtype(operators: str, names: str, dtypes: Collection[torch.dtype], chips: Chips = ()) -> list[Condition]:
    text = f"be {either(sorted(map(dtype_name, dtypes)))}"
    return _each(operators, names, text, "convert it", lambda tensor: tensor.dtype in dtypes, chips)


def _rank(operators: str, names: str, least: int, most: int = 8) -> list[Condition]:
    text = f"have {least if least == most else f'{least} to {most}'} dimension(s)"
    return _each(operators, names, text, "reshape it", lambda tensor: least <= tensor.dim() <= most)


def _size(
    operators: str, names: str, dim: int, *, least: int = 0, most: int = 0, multiple: int = 1, chips: Chips = ()
) -> list[Condition]:
    parts = [f"at least {least}"] * bool(least) + [f"at most {most}"] * bool(most)
    text = f"have shape[{dim}] {', '.join(parts + [f'a multiple of {multiple}'] * (multiple > 1))}"

    def holds(tensor: Tensor) -> bool:
        size = tensor.shape[dim]
        return least <= size <= (most or size) and size % multiple == 0

    return _each(operators, names, text, _PAD, holds, chips)


def _not_empty(operators: str, names: str) -> list[Condition]:
    return _each(operators, names, "not be empty", "skip the call for an empty tensor", Tensor.numel)


def _rule(operators: str, text: str, broken_by: Callable[[Call], object] | None, chips: Chips = ()) -> list[Condition]:
    return [Condition(operators, Limit(text, _PAGE, "use torch's own operators for this case"), broken_by, chips)]


def _heads(call: Call) -> int:
    return next(int(call[name]) for name in ("head_num", "num_heads", "num_query_heads") if name in call)


def _head_size(call: Call) -> int:
    hidden = "H" in call["input_layout"].upper().partition("_")[0]
    return int(call["query"].shape[-1] // (_heads(call) if hidden else 1))


def _row_bytes(tensor: Tensor) -> int:
    return tensor.shape[-1] * tensor.dtype.itemsize


DTYPES = (
    RefusedDtypes(
        """npu_gelu_backward npu_geglu npu_swiglu_backward npu_rms_norm_backward npu_gemma_rms_norm npu_deep_norm
        npu_add_rms_norm_cast npu_add_layer_norm npu_layer_norm_eval npu_apply_rotary_pos_emb _npu_rotary_embedding
        _npu_paged_attention _npu_flash_attention_unpad _npu_quant_rms_norm npu_moe_gating_top_k_softmax_v2
        npu_moe_token_permute npu_moe_token_unpermute npu_linear npu_bmmV2 npu_convolution npu_convolution_transpose
        npu_conv2d npu_conv3d npu_conv_transpose2d npu_conv2d_backward npu_iou npu_ptiou npu_diou npu_ciou
        npu_deformable_conv2d npu_ps_roi_pooling
        npu_roi_align npu_apply_adam npu_apply_adam_w npu_bert_apply_adam npu_dropout_with_add_softmax""",
        DOUBLE | COMPLEX,
        "torch_npu's manual, in which no fused arithmetic takes it",
    ),
    _takes(
        f"""{_TRAINING} batch_norm_reduce npu_rms_norm npu_add_rms_norm npu_group_norm_silu npu_group_norm_swish
        npu_fast_gelu fast_gelu npu_gelu npu_gelu_mul npu_silu npu_silu_ npu_mish npu_swiglu npu_clipped_swiglu
        npu_scaled_masked_softmax npu_rotary_mul npu_mrope npu_quantize npu_group_quant npu_swiglu_quant
        npu_moe_gating_top_k npu_moe_gating_top_k_softmax npu_moe_init_routing npu_moe_finalize_routing
        npu_cross_entropy_loss npu_softmax_cross_entropy_with_logits npu_top_k_top_p npu_transpose_batchmatmul""",
        FLOATS,
    ),
    _takes(
        f"""{_DYNAMIC_QUANT} npu_dynamic_block_quant npu_dynamic_mx_quant npu_interleave_rope npu_kv_rmsnorm_rope_cache
        npu_fused_linear_online_max_sum npu_weight_quant_batchmatmul npu_add_rms_norm_dynamic_quant
        npu_kronecker_quant npu_lightning_indexer npu_sparse_flash_attention""",
        HALVES,
    ),
    _takes(_DELTA_RULE, {bfloat16}),
    _takes(f"{_INFERENCE} npu_ffn", {*HALVES, *FP8, int8}),
    _takes("npu_rms_norm_quant npu_add_rms_norm_quant", HALVES, _BEFORE_950),
    _takes("npu_dequant_swiglu_quant", {*HALVES, int32}),
    _takes("npu_moe_init_routing_v2", {*FLOATS, *FP8, int8}),
    _takes("npu_grouped_matmul", {float16}, ("310P",)),
    _takes("npu_grouped_matmul", {*FLOATS, *FP8, int8, int32}),
    _takes("npu_quant_matmul npu_anti_quant", {int8}, ("310P",)),
    _takes(
        """npu_giou npu_bounding_box_encode npu_bounding_box_decode npu_yolo_boxes_encode npu_sign_bits_pack
        npu_batch_nms npu_rotated_iou npu_rotated_overlaps npu_grid_assign_positive""",
        {float16, float32},
    ),
    _takes("npu_trans_quant_param npu_fused_cross_entropy_loss_with_max_sum", {float32}),
    _takes("npu_moe_compute_expert_tokens npu_convert_weight_to_int4pack", {int32, float32}),
    _takes(_SCATTER, {*FLOATS, int8, int32}, _BEFORE_950),
    _takes(_SCATTER_ND, {*FLOATS, int8, int32, int64, torch.bool}, A2_A3),
    _takes(_SCATTER_ND, {float16, float32, torch.bool}, FIRST_GENERATION),
)

CONDITIONS = (
    # Attention and caches
    *_rule(_TRAINING, "this chip has no kernel for it", None, FIRST_GENERATION),
    *_rule(_TRAINING, "the head size must be at most 768", lambda call: _head_size(call) > 768),
    *_rule(_INFERENCE, "the head size must be at most 512", lambda call: _head_size(call) > 512),
    *_rule(f"{_TRAINING} {_INFERENCE}", "there can be at most 256 heads", lambda call: _heads(call) > 256),
    *_rule(
        _TRAINING,
        "the head size of value cannot be larger than that of key",
        lambda call: call["value"].shape[-1] > call["key"].shape[-1],
    ),
    *_rule(
        "npu_fused_infer_attention_score npu_fused_infer_attention_score_v2 npu_incre_flash_attention",
        "block_size must be a multiple of 16",
        lambda call: call["block_table"] is not None and call["block_size"] % 16,
    ),
    *_rule(
        "npu_fused_infer_attention_score npu_fused_infer_attention_score_v2",
        "with query_rope, the head size must be 128 or 512, and that of query_rope 64",
        lambda call: call["query_rope"] is not None
        and (_head_size(call) not in (128, 512) or _head_size({**call, "query": call["query_rope"]}) != 64),
    ),
    *_rule(
        "npu_prompt_flash_attention npu_incre_flash_attention",
        "key and value must have the same shape",
        lambda call: call["key"].shape != call["value"].shape,
    ),
    *_dtype(_TRAINING, "atten_mask", {torch.bool, uint8}),
    *_dtype("npu_fusion_attention npu_fusion_attention_v3", "sink", {float32}),
    *_dtype(_INFERENCE, "atten_mask", {torch.bool, int8, uint8}, (*A2_A3, "950")),
    *_dtype(
        """npu_fused_infer_attention_score npu_fused_infer_attention_score_v2 npu_incre_flash_attention
        _npu_paged_attention npu_lightning_indexer npu_quant_lightning_indexer npu_sparse_flash_attention""",
        "block_table",
        {int32},
    ),
    *_dtype("npu_scatter_pa_kv_cache", "slot_mapping", {int32, int64}),
    *_dtype("npu_kv_rmsnorm_rope_cache", "index", {int64}),
    *_dtype("npu_quant_lightning_indexer", "weights query_dequant_scale key_dequant_scale", {float16}, A2_A3),
    *_dtype(_INDEXERS, "actual_seq_lengths_query actual_seq_lengths_key", {int32}),
    *_size(_INDEXERS, "query key", -1, least=128, most=128),
    *_size(_INDEXERS, "query", -2, most=64),
    *_rule("npu_quant_lightning_indexer", "sparse_count must be at most 2048", lambda c: c["sparse_count"] > 2048),
    *_size("npu_sparse_flash_attention", "query key", -1, least=512, most=512),
    *_size("npu_sparse_flash_attention", "query_rope key_rope", -1, least=64, most=64),
    *_dtype("npu_sparse_flash_attention", "sparse_indices actual_seq_lengths_query actual_seq_lengths_kv", {int32}),
    *_dtype("npu_attention_update", "lse", {float32}),
    *_size("npu_attention_update", "local_out", -1, least=8, most=512, multiple=8),
    *_dtype(_DELTA_RULE, "key value beta", {bfloat16}),
    *_dtype(_DELTA_RULE, "initial_state", {bfloat16}, _BEFORE_950),
    *_dtype(_DELTA_RULE, "g", {float32}),
    *_dtype(_DELTA_RULE, "actual_seq_lengths", {int32}),
    *_size(_DELTA_RULE, "key value", 1, most=64),
    *_size(_DELTA_RULE, "key value", 2, most=128),
    # Norms, activations and rotary embeddings
    *_rule(
        "npu_rms_norm",
        "gamma must have the input's dtype, or float32",
        lambda call: call["gamma"].dtype not in (call["self"].dtype, float32),
    ),
    *_rule(
        "npu_rms_norm",
        "gamma must have the input's dtype",
        lambda call: call["gamma"].dtype != call["self"].dtype,
        FIRST_GENERATION,
    ),
    *_each("npu_rms_norm npu_rms_norm_quant", "gamma", "have rows of 32 bytes or more", _PAD,
           lambda tensor: _row_bytes(tensor) >= 32, ("310P",)),
    *_size("npu_add_rms_norm_quant", "x1", -1, least=32, chips=("310P",)),
    *_not_empty("npu_add_rms_norm", "x1"),
    *_not_empty("npu_rms_norm_quant", "x"),
    *_rank("npu_gelu_mul npu_group_norm_silu", "input", 2),
    *_size("npu_gelu_mul", "input", -1, most=1024),
    *_rank("npu_clipped_swiglu npu_swiglu_quant", "x", 2),
    *_dtype("npu_scaled_masked_softmax", "mask", {torch.bool}),
    *_size("npu_scaled_masked_softmax", "x", -1, most=4096),
    *_rank("npu_rotary_mul", "self r1 r2", 3, 4),
    *_rule("npu_rotary_mul", "rotary_mode must be half", lambda c: c["rotary_mode"] != "half", ("310P",)),
    *_rank("npu_interleave_rope", "x cos sin", 4, 4),
    *_size("npu_interleave_rope", "x", -1, least=64, most=64),
    *_rule(
        "npu_mrope",
        "a head, and its rotated part, must each be a multiple of 64 bytes",
        lambda call: call["head_size"] * call["query"].dtype.itemsize % 64 or _row_bytes(call["cos_sin_cache"]) % 64,
    ),
    # Products
    *_rank("npu_quant_matmul", "x1 x2", 2, 6),
    *_size("npu_quant_matmul", "x1 x2", -1, most=65535),
    *_dtype("npu_quant_matmul", "scale", {float32, bfloat16, int64, torch.uint64}),
    *_dtype("npu_quant_matmul", "pertoken_scale", {float32}),
    *_dtype("npu_quant_matmul", "x2", {int8}, ("310P",)),
    *_dtype("npu_quant_matmul", "bias", {int32}, ("310P",)),
    *_rule("npu_quant_matmul", "pertoken_scale is not supported", lambda c: c["pertoken_scale"] is not None, ("310P",)),
    *_rank("npu_weight_quant_batchmatmul", "x weight", 2, 2),
    *_size("npu_weight_quant_batchmatmul", "x weight", -1, most=65535),
    *_dtype("npu_weight_quant_batchmatmul", "antiquant_scale", {*HALVES, int64}),
    *_dtype("npu_grouped_matmul npu_grouped_matmul_swiglu_quant_v2", "group_list", {int64}),
    *_dtype("npu_grouped_matmul", "per_token_scale", {float32}, A2_A3),
    *_size("npu_grouped_matmul npu_grouped_matmul_swiglu_quant_v2", "x", -1, most=65535),
    *_size("npu_grouped_matmul_swiglu_quant_v2", "weight_scale", -1, most=10240, chips=A2_A3),
    *_size("npu_grouped_matmul_swiglu_quant_v2", "group_list", 0, most=1024),
    *_dtype("npu_grouped_matmul_swiglu_quant_v2", "x_scale", {float32}),
    *_size("npu_transpose_batchmatmul", "weight", -1, multiple=16, chips=A2_A3),
    *_size("npu_transpose_batchmatmul", "weight", -2, most=65535, multiple=16, chips=A2_A3),
    *_rank("npu_ffn", "x", 2),
    *_dtype("npu_ffn", "bias1 bias2", {float16, float32, int32}),
    # Quantisation
    *_rule("npu_dynamic_mx_quant", "only the 950 has a kernel for it", None, _BEFORE_950),
    *_rule(
        "npu_dynamic_block_quant",
        "a block must have 1 row and 128 columns",
        lambda call: (call["row_block_size"], call["col_block_size"]) != (1, 128),
        A2_A3,
    ),
    *_dtype(_DYNAMIC_QUANT, "smooth_scales", HALVES),
    *_dtype(f"{_DYNAMIC_QUANT} npu_swiglu_quant", "group_index", {int32}),
    *_size(_DYNAMIC_QUANT, "group_index", 0, most=1024),
    *_dtype("npu_anti_quant", "scale offset", {float32, bfloat16}),
    *_dtype("npu_add_rms_norm_quant", "scales1 scales2", {float32, bfloat16}, _BEFORE_950),
    *_dtype("npu_swiglu_quant", "smooth_scales offsets", {float32}),
    *_size("npu_swiglu_quant", "x", -1, most=8192),
    *_dtype("npu_dequant_swiglu_quant", "weight_scale activation_scale", {float32}),
    *_dtype("npu_dequant_swiglu_quant", "group_index", {int64}),
    *_size("npu_dequant_swiglu_quant", "x", -1, most=2 * 10496),
    *_rank(_QUANT_SCATTER, "self", 3),
    *_dtype(_QUANT_SCATTER, "indices", {int32}, _BEFORE_950),
    *_dtype(_QUANT_SCATTER, "updates", HALVES),
    *_size(_QUANT_SCATTER, "self", -1, multiple=32, chips=_BEFORE_950),
    # Mixtures of experts
    *_size("npu_moe_gating_top_k", "x", -1, most=2048),
    *_rank("npu_moe_gating_top_k_softmax", "x", 2, 3),
    *_dtype("npu_moe_init_routing", "row_idx", {int32}),
    *_dtype("npu_moe_init_routing npu_moe_init_routing_v2", "expert_idx", {int32}),
    *_dtype("npu_moe_init_routing_v2", "scale offset", {float32}, A2_A3),
    *_dtype("npu_moe_finalize_routing", "expanded_src_to_dst_row export_for_source_row", {int32}),
    # Losses and dropout
    *_dtype("npu_cross_entropy_loss", "target", {int64}, A2_A3),
    *_dtype("npu_cross_entropy_loss", "weight", {float32}),
    *_size("npu_cross_entropy_loss", "input", 0, least=1, most=200000),
    *_size("npu_fused_linear_online_max_sum", "input", 1, most=65534),
    *_dtype("npu_fused_linear_cross_entropy_loss_with_max_sum_backward", "input weight", HALVES),
    *_size("npu_fused_linear_cross_entropy_loss_with_max_sum_backward", "weight", 0, least=128),
    *_dtype("npu_top_k_top_p", "k", {int32}),
    *_rank("npu_dropout_with_add_softmax", "self x1", 4, 4),
    # Moving elements, and detection
    *_rank(_SCATTER, "self", 2),
    *_not_empty(_SCATTER, "self indices updates"),
    *_size("npu_yolo_boxes_encode", "self", 0, most=20480),
    *_size("npu_rotated_iou", "query_boxes", 1, most=1600),
    *_size("npu_ciou", "self gtboxes", 1, multiple=1024, chips=("950",)),
)  # fmt: skip
