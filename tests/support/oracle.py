"""GRPO and PPO in plain transformers and autograd: one process, one sample at a time, whole logits.

It shares no code with megarl, and reads only the documented format of saved rollouts. It trains in fp64,
so its results are the same on every processor, and a comparison shows megarl's rounding alone.
"""

import copy
import json
import math
import random
import re
import statistics
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from tests.support.tiny import VOCAB

# transformers' chunked delta rule sums decays in fp32, which puts the gradient of `A_log` off by over 1e-5
# from one in fp64. Its token-by-token rule is within 2e-6, and is the definition.
for _module in (modeling_qwen3_5, modeling_qwen3_5_moe):
    _module.torch_chunk_gated_delta_rule = _module.torch_recurrent_gated_delta_rule

_CONSTANTS = ("e_score_correction_bias", "layer_scalar")


class _WidenCasts(TorchFunctionMode):
    """transformers casts to fp32 in its norms, softmaxes, routers and rope, whatever the model's dtype."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, arguments), **{k: widened(v) for k, v in (options or {}).items()})


@contextmanager
def _in_fp64():
    torch.set_default_dtype(torch.float64)
    try:
        with _WidenCasts():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def load_model(folder, adapter=None):
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    settings = Path(folder, "preprocessor_config.json")
    sees = settings.exists() and json.loads(settings.read_text())
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder, **options)
    for module in model.modules():
        if hasattr(module, "time_step_limit"):  # transformers takes Mamba-2's time_step_min for the limit
            module.time_step_limit = tuple(model.config.time_step_limit)
    if sees:  # transformers takes every placeholder for an image, so images get an id beyond the vocabulary
        last = model.config.text_config.vocab_size - 1
        model.config.image_token_id = model.model.image_token_id = last + 1
        model.get_input_embeddings().register_forward_pre_hook(lambda _, given: given[0].clamp(max=last))
    if adapter is None:
        return model
    import peft

    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


@cache
def image_processor(folder):
    return AutoImageProcessor.from_pretrained(folder, backend="pil")


def read_rows(path):
    """A saved rollout's rows, with their images' paths made absolute."""
    rows = pq.read_table(path).to_pylist()
    for image in (image for row in rows for image in row.get("images") or ()):
        image["path"] = Path(path).parent / image["path"]
    return rows


def model_inputs(model, row):
    ids = torch.tensor([row["input_ids"]])
    if not row.get("images"):
        return {"input_ids": ids}
    processor, image_id = image_processor(model.name_or_path), model.config.image_token_id
    is_idefics, pixels = model.config.model_type == "idefics3", []
    for image in row["images"]:
        pixels.append(processor([PIL.Image.open(image["path"]).convert("RGB")], return_tensors="pt"))
        values, side = pixels[-1]["pixel_values"], model.config.vision_config.patch_size * 2
        count = values[0, :, 0].numel() // side**2 if is_idefics else len(values) // 4
        following = ids[0, image["offset"] :]
        following[(following == following[0]).nonzero()[:count, 0]] = image_id
    inputs = {name: torch.cat([each[name] for each in pixels], int(is_idefics)) for name in pixels[0]}
    return {
        "input_ids": ids,
        **inputs,
        **({} if is_idefics else {"mm_token_type_ids": (ids == image_id).int()}),
    }


def is_in_tower(name):
    return any(part in name for part in ("visual.", "vision_model.", "connector."))


def read_tensors(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def read_trained(folder):
    return {name: t for name, t in read_tensors(folder).items() if not name.endswith(_CONSTANTS)}


def unstacked(tensors):
    """Splits the stacks of gpt-oss and Gemma 4 into a tensor [outputs, inputs] for each expert."""
    result, is_gpt_oss = {}, any(name.endswith("_proj_bias") for name in tensors)
    for name, tensor in tensors.items():
        if not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)):
            result[name] = tensor
            continue
        parts = [stack[2]] if is_gpt_oss else stack[2].split("_")
        for number, matrix in enumerate(tensor):
            for part, rows in zip(
                parts, (matrix.t() if is_gpt_oss else matrix).chunk(len(parts)), strict=True
            ):
                result[f"{stack[1]}.{number}.{part}_proj.{'bias' if stack[3] else 'weight'}"] = rows
    return result


def as_checkpoint(model, tensors):
    """Tensors for a model's parameters, under the names that transformers saves them by."""
    holder = copy.deepcopy(model)
    for parameter, tensor in zip(holder.parameters(), tensors, strict=True):
        parameter.data = torch.zeros_like(parameter) if tensor is None else tensor.detach().clone()
    with tempfile.TemporaryDirectory() as folder:
        holder.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in read_trained(folder).items()}


def trained_logits(model, row):
    with ExitStack() as hooks:
        if getattr(model, "replays", False):
            layers = model.model.layers if hasattr(model.model, "layers") else model.get_decoder().layers
            routes = torch.tensor(row["routed_experts"]).view(len(row["input_ids"]), len(layers), -1)
            for number, layer in enumerate(layers):
                if hasattr(block := layer.mlp if hasattr(layer, "mlp") else layer.mixer, "gate"):
                    forced = partial(_forced_routing, routes[:, number])
                    hooks.enter_context(block.gate.register_forward_hook(forced))
                elif router := getattr(block, "router", getattr(layer, "router", None)):
                    hooks.enter_context(
                        router.register_forward_hook(partial(_forced_routing, routes[:, number]))
                    )
        return model(**model_inputs(model, row)).logits[0, torch.tensor(row["labels"]) != -100]


def _forced_routing(chosen, router, inputs, result):
    """What transformers' routers return, had their top-k been `chosen`."""
    is_gemma = hasattr(router, "per_expert_scale")  # whose router returns probabilities
    logits = result[0].log() if is_gemma else result[0]
    scores = (
        logits.sigmoid()
        if hasattr(router, "e_score_correction_bias") or len(inputs) > 1
        else logits.softmax(-1)
    )
    weights = scores.gather(1, chosen)
    if getattr(router, "norm_topk_prob", True):
        weights = weights / weights.sum(1, keepdim=True)
    weights = weights * router.per_expert_scale[chosen] if is_gemma else weights
    return logits, weights * getattr(router, "routed_scaling_factor", 1), chosen


def token_scores(model, row, temperature):
    """The logprobs and entropies of a sample's trained positions."""
    labels = torch.tensor(row["labels"])
    logits = trained_logits(model, row) / temperature
    supports = [
        ids for ids, label in zip(row.get("kept_tokens", ()), row["labels"], strict=False) if label != -100
    ]
    outside = torch.zeros_like(logits, dtype=torch.bool)
    for position, ids in enumerate(supports):
        outside[position] = bool(ids)  # an empty list is the whole vocabulary
        outside[position, ids] = False
    log_p = logits.masked_fill(outside, -1e30).log_softmax(-1)
    return log_p.gather(1, labels[labels != -100, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def turns_of(row):
    """The number of trained tokens in each of a sample's turns."""
    return [len(list(run)) for trained, run in groupby(row["labels"], lambda label: label != -100) if trained]


def by_episode(rows):
    return [list(same) for _, same in groupby(rows, lambda row: row["episode_id"])]


def estimate(rows, options):
    """Sets each row's `advantage` and `target`, a token at a time."""
    episodes = by_episode(rows)
    rewards = [[reward for row in episode for reward in row["earned"].tolist()] for episode in episodes]
    turns = [[size for row in episode for size in turns_of(row)] for episode in episodes]
    to_go = [
        _discounted([sum(part.tolist()) for part in torch.tensor(r).split(t)], options.gamma)
        for r, t in zip(rewards, turns, strict=True)
    ]
    for number, episode in enumerate(episodes):
        group = [n for n, other in enumerate(episodes) if other[0]["group_id"] == episode[0]["group_id"]]
        if options.estimator == "grpo":
            returns = [sum(rewards[n]) for n in group]
            # Rewards are saved in fp32, so 1/6 + 1/2 and 1/3 + 1/3 differ. The division would magnify that.
            is_tied = math.isclose(min(returns), max(returns), rel_tol=5e-7)
            centred = sum(rewards[number]) - statistics.mean(returns)
            advantage = 0.0 if is_tied else centred / (statistics.stdev(returns) + 1e-6)
            advantages = [advantage] * len(rewards[number])
        elif options.estimator == "none":
            advantages = [0.0] * len(rewards[number])
        elif options.estimator == "turn_returns":
            baselines = [
                sum(sum(to_go[n][t : t + 1]) for n in group) / len(group) for t in range(len(turns[number]))
            ]
            advantages = [
                g - b
                for g, b, size in zip(to_go[number], baselines, turns[number], strict=True)
                for _ in range(size)
            ]
        else:
            values = [*(value for row in episode for value in row["value"].tolist()), 0]
            deltas = [r + options.gamma * values[t + 1] - values[t] for t, r in enumerate(rewards[number])]
            advantages = _discounted(deltas, options.gamma * options.lam)
        for row, part in zip(
            episode, torch.tensor(advantages).split([len(row["old"]) for row in episode]), strict=True
        ):
            row["advantage"], row["target"] = part, part + row.get("value", 0)
    if options.estimator == "gae":
        every = torch.cat([row["advantage"] for row in rows])
        for row in rows:
            row["advantage"] = (row["advantage"] - every.mean()) / (every.var() + 1e-8).sqrt()


def _discounted(terms, factor):
    return [sum(term * factor**k for k, term in enumerate(terms[t:])) for t in range(len(terms))]


class Critic(torch.nn.Module):
    def __init__(self, folder, adapter=None):
        super().__init__()
        self.language_model = load_model(folder, adapter)
        self.head = torch.nn.Linear(self.language_model.config.get_text_config().hidden_size, 1)
        for parameter in self.head.parameters():
            torch.nn.init.zeros_(parameter)

    def forward(self, row):
        trunk = self.language_model.model if row.get("images") else self.language_model.get_decoder()
        hidden = trunk(**model_inputs(self.language_model, row)).last_hidden_state[0]
        return self.head(hidden)[torch.tensor(row["labels"]) != -100, 0]

    def gradients(self):
        trunk = as_checkpoint(self.language_model, [p.grad for p in self.language_model.parameters()])
        trunk.pop("lm_head.weight", None)
        return trunk | {f"value_head.{name}": p.grad.clone() for name, p in self.head.named_parameters()}


@dataclass(frozen=True)
class Options:
    decay: float = 0.0
    kl: float = 0.0
    kl_in_reward: float = 0.0
    entropy: float = 0.0
    groups: int | None = None
    epochs: int = 1
    estimator: str = "grpo"
    gamma: float = 1.0
    lam: float = 1.0
    gspo: bool = False
    clip: float = 0.2
    value_clip: float = 0.5
    episode_mean: bool = False
    replay: bool = False  # the policy follows the rows' `routed_experts`
    adapter: Path | None = None  # which PEFT trains, and which the reference keeps
    teacher: Path | None = None
    teacher_coef: float = 1.0
    cap: float | None = None  # tokens are weighed by `min(old / sampler, cap)`
    freeze_vision: bool = True


@dataclass
class Trace:
    gradients: list = field(default_factory=list)  # of each optimizer step, before clipping
    critic_gradients: list = field(default_factory=list)
    metrics: list = field(default_factory=list)  # of each rollout
    logprobs: list = field(default_factory=list)  # of each rollout's samples, before it is trained on
    logits: torch.Tensor | None = None  # of the first rollout's trained positions
    weights: dict = field(default_factory=dict)
    versions: list = field(default_factory=list)  # with a `cap`, the model before each rollout


def train(folder, rollouts, temperature, lr, eps, **settings):
    options = Options(**settings)
    model, teacher = load_model(folder, options.adapter).double(), None
    if options.teacher:
        teacher = load_model(options.teacher).double()
    critic = Critic(folder, options.adapter).double() if options.estimator == "gae" else None
    for name, parameter in (*model.named_parameters(), *(critic.named_parameters() if critic else ())):
        parameter.requires_grad &= not (options.freeze_vision and is_in_tower(name))
    with _in_fp64():
        trace = _train(model, teacher, critic, rollouts, temperature, lr, eps, options)
    # Rounded once at the end, to the dtype of what the tests compare it with.
    return Trace(**tree_map_only((torch.Tensor, torch.nn.Module), lambda each: each.float(), vars(trace)))


def _train(model, teacher, critic, rollouts, temperature, lr, eps, options):
    trace, reference = Trace(), copy.deepcopy(model)
    model.replays = options.replay

    def adam_for(module):
        decays = [
            {"params": [p], "weight_decay": options.decay * (p.dim() > 1 and not name.endswith("bias"))}
            for name, p in module.named_parameters()
        ]
        return torch.optim.AdamW(decays, lr=lr, eps=eps)

    def learn(name, module, adam, rows, token_losses, note_gradients):
        ids = sorted({row["group_id"] for row in rows})
        size, seen = options.groups or len(ids), defaultdict(list)
        for start in list(range(0, len(ids), size)) * options.epochs:
            adam.zero_grad(set_to_none=False)
            chosen = by_episode([row for row in rows if row["group_id"] in ids[start : start + size]])
            losses = [torch.cat([token_losses(row, seen) for row in episode]) for episode in chosen]
            loss = (
                torch.stack([each.mean() for each in losses]) if options.episode_mean else torch.cat(losses)
            ).mean()
            loss.backward()
            note_gradients()
            seen["loss"].append(loss.detach()[None])
            seen["grad_norm"].append(torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)[None])
            adam.step()
        trace.metrics[-1] |= {
            f"{name}/{key}": torch.cat(values).mean().item() for key, values in seen.items()
        }

    adam, critic_adam = adam_for(model), critic and adam_for(critic)
    for path in rollouts:
        rows = read_rows(path)
        if options.cap:
            trace.versions.append(copy.deepcopy(model))
        with torch.no_grad():
            if trace.logits is None:
                trace.logits = torch.cat([trained_logits(model, row) for row in rows])
            for row in rows:
                row["old"], row["reference"] = (
                    token_scores(m, row, temperature)[0] for m in (model, reference)
                )
                earned = torch.tensor(row["rewards"])[torch.tensor(row["labels"]) != -100]
                row["earned"] = earned - options.kl_in_reward * (row["old"] - row["reference"])
                row |= {"value": critic(row)} if critic else {}
        estimate(rows, options)
        for row in rows if teacher else ():
            taught = token_scores(teacher, row, temperature)[0].detach()
            row["advantage"] = row["advantage"] + options.teacher_coef * (taught - row["old"])
        trace.logprobs.append([row["old"] for row in rows])
        trace.metrics.append({})
        if critic:
            targets, values = (torch.cat([row[key] for row in rows]) for key in ("target", "value"))
            trace.metrics[-1]["critic/explained_variance"] = (
                1 - ((targets - values).var() / targets.var()).item()
            )
            learn(
                "critic",
                critic,
                critic_adam,
                rows,
                partial(_value_losses, critic, options),
                lambda: trace.critic_gradients.append(critic.gradients()),
            )
        learn(
            "actor",
            model,
            adam,
            rows,
            partial(_policy_losses, model, temperature, options),
            lambda: trace.gradients.append(as_checkpoint(model, [p.grad for p in model.parameters()])),
        )
    trace.weights = as_checkpoint(model, model.parameters())
    return trace


def _policy_losses(model, temperature, options, row, seen):
    logprobs, entropy = token_scores(model, row, temperature)
    change = logprobs - row["old"]
    if options.gspo:  # the paper's token-level form, which allows an advantage for each token
        means = torch.cat([turn.mean().expand(len(turn)) for turn in change.split(turns_of(row))])
        change = means.detach() + logprobs - logprobs.detach()
    plain = change.exp() * row["advantage"]
    clipped = change.exp().clamp(1 - options.clip, 1 + options.clip) * row["advantage"]
    gap = row["reference"] - logprobs
    kl = gap.exp() - gap - 1
    measured = {"entropy": entropy, "clip_fraction": (clipped < plain).float()} | (
        {"kl": kl} if options.kl else {}
    )
    for name, values in measured.items():
        seen[name].append(values.detach())
    weight = 1
    if options.cap:
        sampler = torch.tensor(row["rollout_logprobs"])[torch.tensor(row["labels"]) != -100]
        weight = (row["old"] - sampler).exp().clamp(max=options.cap)
    return -weight * torch.min(plain, clipped) + options.kl * kl - options.entropy * entropy


def _value_losses(critic, options, row, seen):
    values = critic(row)
    held = row["value"] + (values - row["value"]).clamp(-options.value_clip, options.value_clip)
    return 0.5 * torch.max((values - row["target"]) ** 2, (held - row["target"]) ** 2)


def make_row(group, episode, prompt, response, reward, first_turn=0):
    """What must not matter is set to NaN and infinity."""
    context = len(prompt) - 1
    return dict(
        group_id=group,
        episode_id=episode,
        first_turn=first_turn,
        input_ids=(prompt + response)[:-1],
        labels=[-100] * context + response,
        rollout_logprobs=[float("nan")] * context + [-1.0] * len(response),
        rewards=[float("inf")] * context + [0.0] * (len(response) - 1) + [float(reward)],
    )


def random_rows(seed, groups=4, size=3):
    """Groups behind one system prompt, with replies that sometimes begin alike."""
    rng = random.Random(seed)

    def tokens(low, high):
        return [rng.randrange(VOCAB) for _ in range(rng.randint(low, high))]

    system, rows = tokens(3, 3), []
    for group in range(groups):
        prompt, opening = system + tokens(1, 9), tokens(2, 2)
        for _ in range(size):
            response = opening * rng.randint(0, 1) + tokens(1, 12)
            rows.append(make_row(group, len(rows), prompt, response, rng.random()))
    return rows


def multi_turn_rows(seed, groups=4, size=3):
    """Episodes of one to four turns, each of which either extends the last or starts from a new context."""
    rng, rows = random.Random(seed), []

    def tokens(most):
        return [rng.randrange(VOCAB) for _ in range(rng.randint(1, most))]

    for group in range(groups):
        prompt = tokens(6)
        for episode in range(group * size, (group + 1) * size):
            history = prompt
            for turn in range(rng.randint(1, 4)):
                extends = turn > 0 and rng.random() < 0.5
                context, reply = (history if extends else prompt) + tokens(3) * bool(turn), tokens(5)
                row, history = make_row(group, episode, context, reply, rng.random(), turn), context + reply
                if extends:
                    earlier = rows.pop()
                    row["first_turn"] = earlier["first_turn"]
                    for name in ("labels", "rollout_logprobs", "rewards"):
                        row[name][: len(earlier[name])] = earlier[name]
                rows.append(row)
    return rows


def write_rollouts(folder, *steps):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"step_{number:06}.parquet" for number in range(1, len(steps) + 1)]
    for path, rows in zip(paths, steps, strict=True):
        pq.write_table(pa.Table.from_pylist(rows), path)
    return paths


def worst_error(actual, expected):
    """The largest relative error of any tensor, and its name. The two must have the same names."""
    assert actual.keys() == expected.keys()
    errors = [
        (((actual[name].double() - want).norm() / want.norm().clamp(min=1e-20)).nan_to_num(9e9).item(), name)
        for name, want in expected.items()
    ]
    return max(errors)
