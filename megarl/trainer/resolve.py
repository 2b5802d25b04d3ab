"""Resolves the configuration's `auto` values for the model and the machine, and checks it against both."""

import copy
import os
import re
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

import torch

from megarl.algorithms.importance import carries_own_weight, reads_sampler
from megarl.checkpoints.run_folder import RunFolder
from megarl.columns import (
    SAMPLER_TOP,
    SAMPLING_SUPPORT,
    SUPPORT_LOGPROBS,
    TEACHER_LOGPROBS,
    TEACHER_TOP,
    WEIGHT_VERSIONS,
)
from megarl.config import Config
from megarl.config.loading import suite_config
from megarl.config.rollout import USUAL_TOP_LOGPROBS
from megarl.data.sources import is_hub_name
from megarl.distributed import deepep
from megarl.distributed.layout import Layout
from megarl.distributed.startup import from_first_rank
from megarl.engines.sglang.installation import check_cuda_build
from megarl.engines.sglang.launch import check_allocator, find_python
from megarl.errors import UserError
from megarl.models.adapter import PEFT_CONFIG, Adapter
from megarl.models.architecture import Architecture
from megarl.models.fp8 import BLOCK
from megarl.models.hub import HubRepository, is_on_hub
from megarl.models.layouts import check_engine_layout, check_training_layout
from megarl.models.placement import stage_layers
from megarl.models.pretrained import Pretrained
from megarl.models.routes import ROUTES, routes_column
from megarl.rollout.saved import saved_columns, step_file
from megarl.teachers.source import check_teacher

_CPU_MEMORY_FRACTION = 0.7  # unused on a CPU, but safe if the saved configuration is rerun on GPUs
_FIRST_FILES = {
    "model.path": "config.json",
    "teacher.path": "config.json",
    "reward.model": "config.json",
    "lora.path": PEFT_CONFIG,
}
# A checkpoint, of which the run may have a copy if it is gone. `owner/step_5` is a name on the hub.
_STEP = re.compile(r"(^checkpoints|^[.~]*|/.*)/step_\d+/?$")
_USUAL_GAP = {"float32": 1e-3, "bfloat16": 0.1, "fp8": 0.2}


def pin_revisions(config: Config) -> tuple[Config, dict[str, str]]:
    """Pins each model from the hub to one commit, for all ranks and for every resume.

    Returns a copy of `config` that names `name@commit`, and those addresses by original name.
    """
    paths = {key: path for key in _FIRST_FILES if (path := attrgetter(key)(config))}

    def find_addresses() -> dict[str, str]:
        """Only rank 0 decides which names are hub names, as a node may lack a folder that others have."""
        on_hub = {key: path for key, path in paths.items() if is_on_hub(path) and not _STEP.search(path)}
        if "/" not in on_hub.get("lora.path", "/"):  # on the hub, every adapter has an owner
            del on_hub["lora.path"]
        parent = Path(config.run.init_from or config.run.dir).expanduser()
        pinned: dict[str, str] = {}
        for folder in (parent.parent.parent if _STEP.search(str(parent)) else parent, config.run.dir):
            pinned |= RunFolder(Path(folder).expanduser()).revisions_to_resume()
        return {
            path: pinned.get(path) or HubRepository(path, _FIRST_FILES[key], key).address
            for key, path in on_hub.items()
        }

    addresses, config = from_first_rank("revisions", find_addresses), copy.deepcopy(config)
    for key, path in paths.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, addresses.get(path, path))
    return config, addresses


def resolve(config: Config, source: Pretrained, world: int, on_cuda: bool) -> Config:
    """Returns a resolved copy with absolute paths. Only values that are measured on the GPUs stay `auto`."""
    config = resolve_for_any_machine(config, source, world, on_cuda)
    if config.model.layers == "auto" and config.model.dtype == "float32" and config.parallel.cp > 1:
        config.model.layers = "local"  # Transformer Engine has no fp32 attention with context parallelism
    models = [each.architecture for each in (source, source.teacher) if each]
    if not all(block.works_with_te for model in models for block in model.blocks):
        if config.model.layers == "te":
            raise UserError("this model's experts cannot use Transformer Engine; leave model.layers unset")
        config.model.layers = "local"
    if config.lora.is_on:
        config.model.layers = "local"
    config.model.layers = choose_layers(config.model.layers, on_cuda)
    cannot_run = deepep.device_problem("cuda" if on_cuda else "cpu", config.model.dtype)
    if config.parallel.dispatcher == "auto" and cannot_run:  # else DeepEP's check decides at each start
        config.parallel.dispatcher = "alltoall"
    if config.rollout.memory_fraction == "auto" and not on_cuda:  # on GPUs, each start measures their memory
        config.rollout.memory_fraction = _CPU_MEMORY_FRACTION
    if config.rollout.engine == "sglang" and config.generates:
        python = find_python(config.rollout)
        if on_cuda:
            check_allocator(os.environ)
            check_cuda_build(python)
            if config.rollout.layout.fp8 and torch.cuda.get_device_capability() < (8, 9):
                raise UserError(
                    "rollout.quantization=fp8 needs GPUs of compute capability 8.9 or more; "
                    "on older ones, SGLang repacks FP8 weights so that they cannot be updated"
                )
    return config


def resolve_for_any_machine(config: Config, source: Pretrained, world: int, on_cuda: bool) -> Config:
    """The part of `resolve` that needs no GPU, so that `megarl check` can run it on a login node."""
    config = copy.deepcopy(config)
    model, rollout, architecture = config.model, config.rollout, source.architecture
    if model.dtype == "auto":
        model.dtype = "bfloat16" if on_cuda else "float32"
    sglang_is_blind = source.vision is not None and not source.vision.has_sglang
    if rollout.engine == "auto":
        rollout.engine = "sglang" if on_cuda and not sglang_is_blind else "local"
    if rollout.engine == "sglang" and sglang_is_blind and config.generates:
        raise UserError("SGLang cannot serve this model's images; use rollout.engine=local")
    engine_dtype = rollout.dtype or model.dtype
    if engine_dtype != model.dtype and rollout.engine == "sglang" and config.generates:
        raise UserError("rollout.dtype may differ from model.dtype only with rollout.engine=local")
    usual_gap = max(_USUAL_GAP[model.dtype], _USUAL_GAP["fp8" if rollout.layout.fp8 else engine_dtype])
    if _is_known_to_differ(config, source):
        usual_gap = max(usual_gap, _USUAL_GAP["bfloat16"])
    rollout.max_logprob_gap = rollout.max_logprob_gap or usual_gap
    if rollout.seeded is None:
        rollout.seeded = not on_cuda
    if rollout.replay:
        rollout.ranks = 0  # there is no engine
    if rollout.offload is None or rollout.ranks:
        rollout.offload = on_cuda and not rollout.ranks
    rollout.max_concurrency = rollout.max_concurrency or (64 if rollout.engine == "local" else 1024)
    layout = Layout.of(config.parallel, world - rollout.ranks)
    _check_dispatcher(config, architecture, layout, on_cuda)
    _check_trainers(architecture, layout, world)
    if source.adapter:
        _check_adapter_stages(source.adapter, layout)
    if config.train.replay_routing and not architecture.experts:
        raise UserError("train.replay_routing needs a model with experts")
    if config.generates and reads_sampler(config.algorithm) and not rollout.largest_support:
        rollout.top_logprobs = rollout.top_logprobs or USUAL_TOP_LOGPROBS
    if max(rollout.top_logprobs, config.teacher.top_k) > architecture.vocab:
        raise UserError(
            f"rollout.top_logprobs and teacher.top_k cannot exceed the vocabulary of {architecture.vocab}"
        )
    if rollout.replay:
        _check_replay(config, architecture)
    elif config.is_supervised:
        _limit_context(config, architecture.context)
    else:
        if rollout.ranks % rollout.tp:
            raise UserError(f"rollout.ranks={rollout.ranks} must be a multiple of rollout.tp={rollout.tp}")
        generating = rollout.ranks or world
        check_engine_layout(architecture, rollout.engine, rollout.layout, generating, rollout.max_context)
        if on_cuda and rollout.layout.fp8 and architecture.hidden % BLOCK:
            raise UserError(
                f"on a GPU, rollout.quantization=fp8 needs a hidden size that {BLOCK} divides, "
                f"and this model's is {architecture.hidden}"
            )
        _limit_lengths(config, architecture.context)
    if source.teacher:
        check_teacher(source.teacher, layout, rollout.max_context)
    if config.algorithm.importance == "auto":
        is_needed = engine_may_differ(config, source) and not carries_own_weight(config.algorithm)
        config.algorithm.importance = "truncate" if is_needed else "none"
    _make_paths_absolute(config)
    return config


def engine_may_differ(config: Config, source: Pretrained) -> bool:
    """Whether the engine may sample from another distribution than the trainer's. `config` is resolved."""
    rollout = config.rollout
    is_rounded = rollout.layout.fp8 or "bfloat16" in (config.model.dtype, rollout.dtype)
    if config.is_supervised:
        return False
    return is_rounded or _has_staleness(config) or _is_known_to_differ(config, source)


def _is_known_to_differ(config: Config, source: Pretrained) -> bool:
    return config.rollout.engine == "sglang" and bool(source.architecture.sglang.differs)


def greedy_repeats_warning(config: Config) -> str | None:
    """A warning, if an evaluation would take several greedy samples of each prompt."""
    evaluation = config.eval
    is_greedy = evaluation.temperature == 0 or evaluation.top_k == 1
    if not (config.data.eval and evaluation.group_size > 1 and is_greedy):
        return None
    return (
        f"evaluation is greedy, so the {evaluation.group_size} episodes of a prompt will be alike, "
        "and pass@k is pass@1. Raise eval.temperature"
    )


def staleness_warning(config: Config) -> str | None:
    """A warning, if stale tokens would be trained on as if they were fresh."""
    is_uncorrected = config.algorithm.importance == "none" and config.train.steps and _has_staleness(config)
    if not is_uncorrected or carries_own_weight(config.algorithm):
        return None
    return (
        "algorithm.importance=none with rollout.max_staleness trains on older versions' tokens as if they "
        "were fresh, so the gradient is biased. Leave algorithm.importance at auto"
    )


def lora_lr_warning(config: Config) -> str | None:
    """A warning, if an adapter would learn at a rate that is meant for all weights."""
    lowest = 5e-5 if config.sft.enabled else 1e-5
    if not (config.lora.is_on and config.train.steps and 0 < config.train.lr < lowest):
        return None
    return f"train.lr={config.train.lr:g} suits full fine-tuning; an adapter usually needs ten times that"


WARNINGS = (greedy_repeats_warning, staleness_warning, lora_lr_warning)


def choose_layers(choice: str, on_cuda: bool) -> str:
    if choice == "local":
        return choice
    problem = "there is no GPU"
    if on_cuda and torch.cuda.is_available():
        try:
            import transformer_engine.pytorch  # noqa: F401
        except (ImportError, OSError, RuntimeError) as error:
            problem = f"it does not import: {error}"
        else:
            return "te"
    if choice == "te":
        raise UserError(f"model.layers=te needs Transformer Engine, but {problem}")
    return "local"


def _has_staleness(config: Config) -> bool:
    """Whether the run trains on stale tokens, which a replay also does if its files have weight versions."""
    if config.rollout.max_staleness or not (config.rollout.replay and config.train.steps):
        return config.rollout.max_staleness > 0
    return WEIGHT_VERSIONS in saved_columns(step_file(Path(config.rollout.replay).expanduser(), 1))


def _check_trainers(model: Architecture, layout: Layout, world: int) -> None:
    generating = world - layout.world
    if generating >= world:
        raise UserError(
            f"rollout.ranks={generating} leaves no rank to train, of the {world} started; "
            "start more with torchrun, or set rollout.ranks=0 to have every rank do both"
        )
    try:
        check_training_layout(model, layout)
    except UserError as error:
        if not generating:
            raise
        remainder = f"rollout.ranks={generating} leaves {layout.world} of {world} ranks to train"
        raise UserError(f"{remainder}, and {error}") from error


def _check_dispatcher(config: Config, model: Architecture, layout: Layout, on_cuda: bool) -> None:
    if config.parallel.dispatcher != "deepep":
        return
    problem = (
        deepep.layout_problem(layout.ep, layout.etp)
        or deepep.device_problem("cuda" if on_cuda else "cpu", config.model.dtype)
        or (model.experts and deepep.model_problem(layout, model.hidden, model.experts.active))
    )
    if problem:
        raise UserError(deepep.refusal(problem))


def _check_adapter_stages(adapter: Adapter, layout: Layout) -> None:
    adapted = {entry.layer for entry in adapter.table}
    for layers in stage_layers(adapter.model, layout):
        if adapted.isdisjoint(layers):
            raise UserError(
                f"the pipeline stage of layers {layers[0]} to {layers[-1]} has no adapter, and so nothing to "
                "train; lower parallel.pp, or adapt more modules"
            )


def _limit_context(config: Config, positions: int) -> int:
    context = config.rollout.max_context = config.rollout.max_context or positions
    if context > positions:
        raise UserError(f"rollout.max_context={context} is beyond the model's {positions} positions")
    return context


def _limit_lengths(config: Config, positions: int) -> None:
    rollout, data, context = config.rollout, config.data, _limit_context(config, positions)
    if data.max_prompt_tokens is None and rollout.max_new_tokens >= context:
        raise UserError(
            f"rollout.max_new_tokens={rollout.max_new_tokens} leaves a prompt no room in {context} tokens"
        )
    if (data.max_prompt_tokens or 0) >= context:
        raise UserError(
            f"data.max_prompt_tokens={data.max_prompt_tokens} leaves a reply no room in {context} tokens"
        )


def _check_replay(config: Config, model: Architecture) -> None:
    folder = Path(str(config.rollout.replay)).expanduser()
    for step in range(1, config.train.steps + 1):
        if not (path := step_file(folder, step)).is_file():
            hint = f"; set train.steps={step - 1}" if step > 1 else "; name the `rollouts` folder of a run"
            raise UserError(f"rollout.replay: no such file: {path}{hint}")
        columns = saved_columns(path)
        if config.rollout.largest_support and SAMPLING_SUPPORT not in columns:
            raise UserError(
                f"{path} has no sampling support, so a replay cannot follow rollout.top_p or rollout.top_k; "
                "set rollout.top_p=1 rollout.top_k=null"
            )
        if config.teacher.url and TEACHER_LOGPROBS not in columns:
            raise UserError(f"{path} has no scores of a remote teacher; a replay can use teacher.path")
        names = {column.name for column in columns}
        if config.teacher.url and config.teacher.top_k and TEACHER_TOP[0] not in names:
            raise UserError(f"{path} has none of the teacher's likeliest tokens; set teacher.top_k=0")
        if reads_sampler(config.algorithm) and names.isdisjoint([SAMPLER_TOP[1], SUPPORT_LOGPROBS.name]):
            raise UserError(
                f"{path} has only the sampled tokens' logprobs, and algorithm.loss needs more; "
                "save it with rollout.top_logprobs"
            )
        if config.train.replay_routing and routes_column(model) not in columns:
            raise UserError(f"{path} has no {ROUTES} of this model; set train.replay_routing=false")


def _make_paths_absolute(config: Config) -> None:
    for name, written in config.eval.suites.items():
        _make_paths_absolute(suite := suite_config(config, name))
        converted = {
            "data": suite.data.eval,
            "reward_fn": suite.eval.reward_fn,
            "pass_fn": suite.eval.pass_fn,
        }
        written |= {key: value for key, value in converted.items() if key in written}
        for section, key in (("agent", "fn"), ("env", "cls")):
            if (written.get(section) or {}).get(key):
                written[section][key] = getattr(getattr(suite, section), key)

    def absolute(path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))

    def plugin(spec: str) -> str:
        file, _, name = spec.rpartition(":")
        return f"{absolute(file)}:{name}" if file.endswith(".py") else spec

    def folder_or_hub_name(name: str) -> str:
        return absolute(name) if os.path.isdir(absolute(name)) else name

    def data_entry(entry: str) -> str:
        return entry if is_hub_name(entry) else absolute(entry)

    def convert(function: Callable[[str], str], *keys: str) -> None:
        for section, name in (key.split(".") for key in keys):
            if value := getattr(getattr(config, section), name):
                value = list(map(function, value)) if isinstance(value, list) else function(value)
                setattr(getattr(config, section), name, value)

    config.run.dir = absolute(config.run.dir)
    convert(absolute, "rollout.replay", "rollout.store", "run.init_from")
    convert(folder_or_hub_name, "model.path", "lora.path", "teacher.path", "reward.model")
    convert(data_entry, "data.train", "data.eval")
    convert(plugin, "reward.fn", "reward.group_fn", "eval.reward_fn", "eval.pass_fn", "agent.fn", "env.cls")
    convert(plugin, "data.sampler", "algorithm.estimator", "algorithm.loss", "log.trajectories")
    convert(plugin, "log.trackers")
    if os.path.isfile(absolute(config.data.chat_template or ".")):
        convert(absolute, "data.chat_template")
    if config.env.cls == "tools" and (tools := config.env.args.get("tools")):
        config.env.args["tools"] = list(map(plugin, [tools] if isinstance(tools, str) else tools))
