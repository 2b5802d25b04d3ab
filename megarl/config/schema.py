"""Every configuration key, with its default, its meaning and the values it accepts."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rule:
    """What a value must satisfy beyond its type. `None` is never checked."""

    wanted: str
    accepts: Callable[[Any], bool]


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
FRACTION = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
UNIT = Rule("from 0 to 1", lambda value: 0 <= value <= 1)
ABOVE_ONE = Rule("above 1", lambda value: 1 < value < math.inf)
DECAY = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def key(default: Any, meaning: str, rule: Rule | None = None) -> Any:
    metadata = {"meaning": meaning, "rule": rule}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class RunConfig:
    dir: str = key("runs/default", "Output folder. The same command resumes from its newest checkpoint.")
    seed: int = key(0, "Seeds the data order and every request.", NOT_NEGATIVE)
    max_hours: float | None = key(None, "Save and stop before this launch has run so long.", POSITIVE)
    max_step_hours: float = key(6.0, "End a job of several ranks when one step takes this long.", POSITIVE)
    heartbeat_timeout: float = key(
        600.0, "End the job when a rank is silent for this many seconds.", POSITIVE
    )


@dataclass
class ModelConfig:
    path: str = key("", "Hub name or folder of a Hugging Face checkpoint. Required.")
    dtype: str = key(
        "auto", "`auto` is bfloat16 on CUDA and float32 on CPU.", one_of("auto", "float32", "bfloat16")
    )
    layers: str = key(
        "auto", "`auto` is Transformer Engine (`te`) where it imports on CUDA.", one_of("auto", "te", "local")
    )


@dataclass
class DataConfig:
    train: list[str] = key([], "Prompt files or globs, one or a list. An environment or a replay needs none.")
    eval: list[str] = key([], "Prompt files or globs to evaluate on.")
    prompt_key: str | None = key(None, "Column that holds the prompt; the usual names by default.")
    answer_key: str | None = key(None, "Column that holds the reference answer; the usual names by default.")
    system_prompt: str | None = key(None, "Put before each prompt that has no system message.")
    prompt_template: str | None = key(None, "Rewrites the last message; `{prompt}` stands for its text.")
    chat_template: str | None = key(
        None, "A Jinja file or text to replace the model's, or `none` for raw text."
    )
    chat_template_kwargs: dict[str, Any] = key({}, "Variables for the chat template.")
    shuffle: bool = key(True, "Visit the rows in a new seeded order each epoch.")
    max_prompt_tokens: int | None = key(
        None, "Longer prompts are skipped. By default, the context less `rollout.max_new_tokens`.", POSITIVE
    )


@dataclass
class ParallelConfig:
    tp: int = key(1, "Tensor-parallel size.", POSITIVE)
    pp: int = key(1, "Pipeline-parallel size.", POSITIVE)
    vpp: int = key(1, "Model chunks on each pipeline rank; above 1 the schedule is interleaved.", POSITIVE)
    cp: int = key(1, "Context-parallel size.", POSITIVE)
    ep: int = key(1, "Expert-parallel size.", POSITIVE)
    etp: int | None = key(None, "Tensor-parallel size inside experts; `tp` by default.", POSITIVE)
    sequence: bool = key(True, "Use sequence parallelism when `tp` is above 1.")


@dataclass
class RolloutConfig:
    engine: str = key("auto", "`auto` is SGLang on CUDA, else local.", one_of("auto", "sglang", "local"))
    tp: int = key(1, "Ranks in one SGLang replica.", POSITIVE)
    prompts_per_step: int = key(8, "Groups trained on in a step, over all ranks.", POSITIVE)
    group_size: int = key(8, "Episodes sampled for each prompt.", POSITIVE)
    max_new_tokens: int = key(512, "Limit on the tokens sampled in one turn.", POSITIVE)
    max_context: int | None = key(None, "Limit on prompt plus response; the model's by default.", POSITIVE)
    temperature: float = key(1.0, "Sampling temperature; the trainer uses it too.", POSITIVE)
    dtype: str | None = key(
        None, "The local engine's precision; `model.dtype` by default.", one_of("float32", "bfloat16")
    )
    seeded: bool | None = key(
        None, "Let `run.seed` fix SGLang's samples, which slows its sampler on GPUs; on by default on CPU."
    )
    max_concurrency: int | None = key(
        None, "Episodes that a replica runs at once: by default 64 locally and 1,024 on SGLang.", POSITIVE
    )
    filter_groups: bool = key(False, "Dynamic filtering: drop groups whose scores are all equal.")
    max_refill: int = key(
        16, "A step fails after trying this many times `prompts_per_step` prompts.", POSITIVE
    )
    memory_fraction: float = key(0.7, "Share of a GPU for SGLang's weights and KV cache.", FRACTION)
    offload: bool | None = key(None, "Move the trainer to host memory during rollout; on by default on CUDA.")
    bucket_mb: float = key(512.0, "MiB of weights handed to an engine rank at a time.", POSITIVE)
    verify_every: int = key(50, "Compare SGLang's checksums every so many syncs; 0 never does.", NOT_NEGATIVE)
    max_logprob_gap: float | None = key(
        None, "Warn above this; 0.001 in float32 and 0.1 in bfloat16.", POSITIVE
    )
    stop_on_gap: bool = key(False, "Stop the run instead of warning.")
    timeout: float = key(
        1800.0, "Seconds that SGLang may take to start, or go without finishing a request.", POSITIVE
    )
    stall_timeout: float = key(300.0, "Seconds that a generating server may fail its health check.", POSITIVE)
    max_restarts: int = key(3, "Restarts of lost SGLang replicas within one step.", NOT_NEGATIVE)
    sglang_python: str | None = key(None, "Interpreter that has SGLang; found by itself if unset.")
    sglang_args: list[str] = key([], "Further command-line arguments for the SGLang server.")
    store: str | None = key(None, "Folder for samples in transit: `/dev/shm` on one node, else `run.dir`.")
    save: bool = key(False, "Keep each step's trained samples under `rollouts/`.")
    replay: str | None = key(None, "Train from this folder of kept samples, with no engine.")


@dataclass
class RewardConfig:
    fn: list[str] = key([], "A built-in name, `file.py:name` or `package.module:name`; or a list to sum.")
    weights: list[float] = key([], "One for each function; 1 by default.")
    timeout: float = key(60.0, "Seconds for grading one episode.", POSITIVE)
    workers: int | None = key(None, "Grading processes a replica: 2 to 8 by cores, or 32 if async.", POSITIVE)
    format_pattern: str = key(
        r"(<think>)?((?!</?think>).)*</think>((?!</?think>).)+", "What `format` must match, as a whole."
    )
    overlong_buffer: int | None = key(
        None, "`overlong` starts this many tokens before the limit; a fifth of it by default.", POSITIVE
    )


@dataclass
class AlgorithmConfig:
    estimator: str = key("grpo", "Advantage estimator, by name or `file.py:name`; `gae` in the ppo recipe.")
    gamma: float = key(1.0, "Discount for each sampled token; for each turn in `turn_returns`.", UNIT)
    lam: float = key(1.0, "GAE's lambda.", UNIT)
    loss: str = key("clipped", "Policy loss, by name or `file.py:name`.")
    aggregation: str = key(
        "token_mean", "How token losses are averaged.", one_of("token_mean", "episode_mean", "constant")
    )
    clip_low: float = key(0.2, "The ratio is clipped below at 1 minus this.", FRACTION)
    clip_high: float = key(0.2, "The ratio is clipped above at 1 plus this.", POSITIVE)
    dual_clip: float | None = key(
        None, "With a negative advantage, the ratio is clipped above at this.", ABOVE_ONE
    )
    entropy_coef: float = key(0.0, "Weight of the entropy bonus.", NOT_NEGATIVE)
    importance: str = key(
        "none",
        "Weigh tokens by the trainer's probability over the engine's.",
        one_of("none", "truncate", "mask"),
    )
    importance_cap: float = key(
        2.0, "Weights are truncated at this, or masked beyond it either way.", ABOVE_ONE
    )
    kl_coef: float = key(0.0, "Weight of the KL term; above 0 a reference model is loaded.", NOT_NEGATIVE)
    kl_in: str = key("loss", "Where the KL term goes.", one_of("loss", "reward"))
    kl_estimator: str | None = key(
        None, "By default k3 in the loss and k1 in the reward.", one_of("k1", "k2", "k3")
    )
    kl_target: float | None = key(None, "In the reward, adapt `kl_coef` towards this KL a token.", POSITIVE)
    kl_horizon: int = key(10_000, "Episodes over which it adapts.", POSITIVE)


@dataclass
class CriticConfig:
    lr: float = key(
        1e-5, "The critic's learning rate. Its other settings are those under `train`.", NOT_NEGATIVE
    )
    warmup_steps: int = key(0, "Steps in which only the critic learns.", NOT_NEGATIVE)
    clip: float = key(0.5, "How far a value may move from the old one before its loss is clipped.", POSITIVE)


@dataclass
class EnvConfig:
    cls: str | None = key(
        None, "Environment class: a built-in name, `file.py:name` or `package.module:name`."
    )
    args: dict[str, Any] = key({}, "Keyword arguments for its constructor.")
    max_turns: int = key(8, "An episode ends after this many turns.", POSITIVE)
    timeout: float = key(300.0, "Seconds for one call to the environment.", POSITIVE)


@dataclass
class TrainConfig:
    steps: int = key(100, "Rollouts to train on.", POSITIVE)
    lr: float = key(1e-6, "AdamW's learning rate.", NOT_NEGATIVE)
    schedule: str = key(
        "constant", "How the rate falls after the warm-up.", one_of("constant", "linear", "cosine")
    )
    warmup_steps: int = key(0, "Steps over which the rate rises.", NOT_NEGATIVE)
    final_lr_ratio: float = key(0.0, "The share of the rate towards which it falls.", UNIT)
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
    micro_batch_tokens: int = key(4096, "Tokens computed in one micro-batch.", POSITIVE)
    optimizer_offload: bool = key(False, "Keep AdamW's state in host memory, and update on the CPU.")
    recompute: bool = key(False, "Keep only each layer's input, and recompute the rest in backward.")
    overlap_grad_reduce: bool = key(False, "Reduce gradients over DP during the last backward pass.")
    share_prefixes: bool = key(True, "Compute the tokens that samples share once.")
    skip_zero_advantage: bool = key(
        True, "Leave out episodes with no advantage, where that changes no gradient."
    )


@dataclass
class EvalConfig:
    every: int = key(0, "Also evaluate every so many steps, beside the start and the end.", NOT_NEGATIVE)
    group_size: int = key(1, "Episodes sampled for each prompt.", POSITIVE)
    temperature: float = key(0.0, "Sampling temperature; 0 is greedy.", NOT_NEGATIVE)
    top_p: float = key(1.0, "Sample among the likeliest tokens that hold this much probability.", FRACTION)
    top_k: int | None = key(None, "Sample among this many of the likeliest tokens.", POSITIVE)
    max_new_tokens: int | None = key(None, "By default `rollout.max_new_tokens`.", POSITIVE)
    max_prompts: int | None = key(None, "Evaluate on a fixed, seeded subset of this size.", POSITIVE)


@dataclass
class CheckpointConfig:
    every: int = key(
        25, "Steps between checkpoints; the last step and a stop save too. 0 saves none.", NOT_NEGATIVE
    )
    keep: int = key(2, "Checkpoints kept.", POSITIVE)


@dataclass
class LogConfig:
    trajectories: list[str] = key(
        ["csv"], "`csv`, `jsonl`, `tensorboard`, `wandb` or `file.py:name`; or a list."
    )
    wandb_project: str | None = key(None, "Also send the metrics to this Weights & Biases project.")
    max_trajectories: int | None = key(None, "Episodes logged a step; all by default.", NOT_NEGATIVE)
    profile_steps: list[int] = key([], "Write a torch profiler trace of these steps under `profile/`.")


@dataclass
class Config:
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    env: EnvConfig = field(default_factory=EnvConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)

    @property
    def prompt_limit(self) -> int:
        """Once `rollout.max_context` is resolved."""
        assert self.rollout.max_context
        return self.data.max_prompt_tokens or self.rollout.max_context - self.rollout.max_new_tokens
