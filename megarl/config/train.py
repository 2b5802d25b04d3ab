"""The `train` and `critic` sections."""

from dataclasses import dataclass

from megarl.config.keys import DECAY, NOT_NEGATIVE, POSITIVE, UNIT, fixed_key, key, one_of, switch_or


@dataclass
class TrainConfig:
    steps: int = key(
        100, "The number of steps, each one rollout and its updates; 0 only evaluates.", NOT_NEGATIVE
    )
    lr: float = key(1e-6, "AdamW's learning rate.", NOT_NEGATIVE)
    schedule: str = key(
        "constant", "How the learning rate falls after the warm-up.", one_of("constant", "linear", "cosine")
    )
    warmup_steps: int = key(
        0, "The number of steps over which the learning rate rises linearly.", NOT_NEGATIVE
    )
    final_lr_ratio: float = key(
        0.0, "The final learning rate of a linear or cosine schedule, as a share of `lr`.", UNIT
    )
    beta1: float = key(0.9, "AdamW's first-moment decay.", DECAY)
    beta2: float = key(0.999, "AdamW's second-moment decay.", DECAY)
    eps: float = key(1e-8, "AdamW's epsilon.", POSITIVE)
    weight_decay: float = key(0.0, "Decoupled weight decay; norms and biases are exempt.", NOT_NEGATIVE)
    max_grad_norm: float = key(1.0, "Clip the gradient to this norm; 0 turns clipping off.", NOT_NEGATIVE)
    max_skipped_updates: int = key(
        3, "Stop when more gradients in a row than this are not finite.", NOT_NEGATIVE
    )
    prompts_per_update: int | None = key(None, "Groups in one optimizer step; all by default.", POSITIVE)
    epochs: int = key(1, "Passes over each rollout.", POSITIVE)
    micro_batch_tokens: int = key(4096, "The most tokens that one micro-batch computes.", POSITIVE)
    optimizer_offload: bool = key(False, "Keep AdamW's state in host memory, and update on the CPU.")
    recompute: bool | str = key(
        False,
        "Gradient checkpointing. With true, each layer keeps only its input and is computed again; "
        "with `selective`, only the MLPs and experts are, and attention is not.",
        switch_or("selective"),
    )
    overlap_grad_reduce: bool = key(False, "Reduce gradients over DP during the last backward pass.")
    share_prefixes: bool = key(True, "Compute a prefix that several samples share only once.")
    replay_routing: bool = fixed_key(False, "The actor sends each token to the experts that the engine used.")
    skip_zero_advantage: bool = key(
        True, "Leave out episodes with no advantage, where that changes no gradient."
    )


@dataclass
class CriticConfig:
    lr: float = key(
        1e-5, "The critic's learning rate. Its other settings are those under `train`.", NOT_NEGATIVE
    )
    warmup_steps: int = key(0, "Steps in which only the critic learns.", NOT_NEGATIVE)
    clip: float = fixed_key(
        0.5, "How far a value may move from the old one before its loss is clipped.", POSITIVE
    )
