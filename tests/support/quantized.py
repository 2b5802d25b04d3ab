"""Block FP8 written out plainly, a block at a time and apart from megarl, and models wide enough for it."""

import torch

# Every split that the tests make in an engine falls between blocks. Attention's 384 rows, split over two
# trainer ranks, do not.
WIDE = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=2, initializer_range=0.05)
WIDE_KINDS = {
    "llama": dict(WIDE, num_attention_heads=6, num_key_value_heads=2, head_dim=128, hidden_size=384),
    "qwen3_moe": dict(WIDE, head_dim=128, num_attention_heads=2, moe_intermediate_size=384),
    "glm4_moe": dict(
        WIDE, head_dim=128, num_attention_heads=2, moe_intermediate_size=128, n_shared_experts=1
    ),
    "deepseek_v3": dict(
        WIDE,
        moe_intermediate_size=256,
        q_lora_rank=128,
        kv_lora_rank=128,
        qk_nope_head_dim=56,
        v_head_dim=64,
    ),
    "qwen3_5_moe": dict(
        WIDE,
        head_dim=128,
        num_attention_heads=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=256,
        full_attention_interval=2,
        linear_key_head_dim=64,
        linear_value_head_dim=32,
    ),
    "gemma4": dict(WIDE, num_hidden_layers=4, head_dim=128, global_head_dim=256, num_attention_heads=2),
    "minimax_m2": dict(WIDE, head_dim=128, num_attention_heads=2, intermediate_size=128),
    "nemotron_moe": dict(
        WIDE,
        head_dim=128,
        num_attention_heads=2,
        num_hidden_layers=4,
        moe_intermediate_size=128,
        moe_shared_expert_intermediate_size=256,
        mamba_head_dim=32,
    ),
}
WIDE_KINDS["qwen3_next"] = WIDE_KINDS["qwen3_5_moe"]


def quantize(matrix):
    """Its FP8 values, their scales, and the matrix that they stand for."""
    values, meant = torch.empty(matrix.shape, dtype=torch.float8_e4m3fn), torch.empty(matrix.shape)
    scales = torch.empty([-(-size // 128) for size in matrix.shape])
    for row in range(scales.shape[0]):
        for column in range(scales.shape[1]):
            block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
            scales[row, column] = scale = matrix[block].float().abs().max() / 448
            values[block] = (matrix[block].float() / scale).to(values.dtype)
            meant[block] = values[block].float() * scale
    return values, scales, meant
