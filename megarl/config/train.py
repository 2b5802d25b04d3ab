from dataclasses import dataclass

from megarl.config.keys import DECAY, NOT_NEGATIVE, POSITIVE, UNIT, fixed_key, key, one_of, switch_or


@dataclass
class TrainConfig:
    """The `train` section: the optimizer, its schedule, and how a step is batched."""

    steps: int = key(
        100, "Number of steps, each one rollout and its updates. 0 only evaluates.", NOT_NEGATIVE
    )
    lr: float = key(1e-6, "AdamW's learning rate.", NOT_NEGATIVE)
    schedule: str = key(
        "constant", "Learning rate schedule after the warm-up.", one_of("constant", "linear", "cosine")
    )
    warmup_steps: int = key(0, "Steps of linear learning rate warm-up.", NOT_NEGATIVE)
    final_lr_ratio: float = key(
        0.0, "Final learning rate of a linear or cosine schedule, as a fraction of `lr`.", UNIT
    )
    beta1: float = key(0.9, "AdamW's first-moment decay.", DECAY)
    beta2: float = key(0.999, "AdamW's second-moment decay.", DECAY)
    eps: float = key(1e-8, "AdamW's epsilon.", POSITIVE)
    weight_decay: float = key(0.0, "Decoupled weight decay; norms and biases are exempt.", NOT_NEGATIVE)
    max_grad_norm: float = key(1.0, "Clip the gradient to this norm; 0 turns clipping off.", NOT_NEGATIVE)
    max_skipped_updates: int = key(
        3,
        "An update with a non-finite gradient is skipped. Stop after more than this many in a row.",
        NOT_NEGATIVE,
    )
    prompts_per_update: int | None = key(
        None, "Prompts (groups) per optimizer step. The default is the whole rollout.", POSITIVE
    )
    epochs: int = key(1, "Passes over each rollout.", POSITIVE)
    micro_batch_tokens: int = key(4096, "Token budget of one micro-batch.", POSITIVE)
    optimizer_offload: bool = key(False, "Keep AdamW's state in host memory, and update on the CPU.")
    recompute: bool | str = key(
        False,
        "Activation recomputation. `true` keeps only each layer's input and recomputes the layer. "
        "`selective` recomputes MLPs and experts, but not attention.",
        switch_or("selective"),
    )
    overlap_grad_reduce: bool = key(False, "Reduce gradients over DP during the last backward pass.")
    share_prefixes: bool = key(True, "Compute a prefix that samples share only once (prefix trees).")
    replay_routing: bool = fixed_key(
        False, "MoE routing replay: the actor sends each token to the experts that the engine chose."
    )
    freeze_vision: bool = fixed_key(
        True, "Keep the vision tower and its projector fixed. With `false`, they are trained too."
    )
    skip_zero_advantage: bool = key(
        True, "Skip episodes with zero advantage, when that does not change the gradient."
    )


@dataclass
class CriticConfig:
    """The `critic` section: PPO's value model."""

    lr: float = key(
        1e-5, "The critic's learning rate. Its other optimizer settings come from `train`.", NOT_NEGATIVE
    )
    warmup_steps: int = key(0, "Initial steps in which only the critic is trained.", NOT_NEGATIVE)
    clip: float = fixed_key(0.5, "PPO's value clipping range, around the old value.", POSITIVE)


@dataclass
class SftConfig:
    """The `sft` section: supervised fine-tuning."""

    enabled: bool = fixed_key(False, "Train on the rows as conversations. The sft recipe sets this.")
    rows_per_step: int = key(32, "Conversations per step, over all ranks.", POSITIVE)


@dataclass
class PreferenceConfig:
    """The `preference` section: training on pairs of a chosen and a rejected reply."""

    trains: str | None = fixed_key(
        None,
        "What learns from the rows as pairs. The dpo and reward_model recipes set this.",
        one_of("policy", "reward_model"),
    )
    pairs_per_step: int = key(32, "Pairs per step, over all ranks.", POSITIVE)
    beta: float = fixed_key(
        0.1, "DPO's beta: the higher, the closer the policy stays to the reference.", POSITIVE
    )
