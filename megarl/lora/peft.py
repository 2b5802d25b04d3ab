"""Chooses a LoRA adapter's targets, and reads and writes adapters in PEFT's format.

PEFT stacks a layer's experts: `A` is [experts * rank, inputs], and `B` is [outputs, rank * experts]. It wraps
the experts' module once for each adapted parameter, so if there are two, the first is under `base_layer`.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from megarl.config.model import USUAL_ALPHA, LoraConfig
from megarl.errors import UserError
from megarl.models.adapter import PEFT_CONFIG, PEFT_PREFIX, A, Adapter, AttachedAdapter, B, linear_entries
from megarl.models.architecture import Architecture
from megarl.models.entries import TableEntry
from megarl.models.hub import HubRepository
from megarl.models.placement import Shard
from megarl.models.table import SCORE
from megarl.models.tokenizer import TEMPLATE_FILE

WEIGHTS_FILE = "adapter_model.safetensors"
_ALWAYS_ALLOWED_RANK = 256
# Options that megarl implements or can ignore. Any other must be off, or have one of `_SUPPORTED_VALUES`.
_UNDERSTOOD = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("peft_type", "peft_version", "task_type"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "megatron_core"),
    *("qalora_group_size", "lora_dropout", "eva_config"),
}
_VISION_MODULE = re.compile(
    r"(^|\.)(vision_tower|visual|vision_model|multi_modal_projector|mm_projector|connector)\."
)
_SUPPORTED_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}

Members = list[tuple[TableEntry, list[str]]]  # a PEFT module's entry and tensors; for experts, one pair each


class PeftAdapter(Adapter):
    """An adapter as PEFT defines and stores it."""

    def attach(self, chunks: torch.nn.ModuleList, shards: Sequence[Shard]) -> AttachedAdapter:
        from megarl.lora.modules import AdapterModules  # imports Megatron

        return AdapterModules(self, chunks, shards)

    def write(
        self, factors: Mapping[str, Tensor], base: str, folder: Path, trunk: str, template: str | None
    ) -> None:
        def full_name(name: str) -> str:
            return name.replace("model.layers.", f"{trunk}.layers.")

        adapted = _modules(list({id(entry): entry for entry in self.entries.values()}.values()))
        adapted = {module: members for module, members in adapted.items() if members[0][1][0] in self.targets}
        stored, modules, parameters = {}, [], []
        for module, members in adapted.items():
            entry, key = members[0][0], module
            if entry.expert is not None:
                key, _, name = module.rpartition(".")
                key += ".base_layer" if name.endswith("up_proj") and f"{key}.down_proj" in adapted else ""
            if entry.expert is not None or entry.is_router:
                parameters.append(full_name(f"{module}.weight" if entry.is_router else module))
            else:
                modules.append(full_name(module))
            key = PEFT_PREFIX + full_name(key)
            stored[f"{key}.lora_A.weight"] = torch.cat([factors[names[0] + A] for _, names in members])
            by_expert = [torch.cat([factors[name + B] for name in names]) for _, names in members]
            stored[f"{key}.lora_B.weight"] = torch.stack(by_expert, 2).flatten(1)
        if self.model.scores:
            stored[PEFT_PREFIX + SCORE] = factors[SCORE]
        folder.mkdir(parents=True, exist_ok=True)
        save_file(stored, folder / WEIGHTS_FILE, metadata={"format": "pt"})
        options = _options(self, modules, parameters) | {"base_model_name_or_path": base}
        if not base.startswith("/") and "@" in base:  # PEFT has a field of its own for the hub's commit
            options["base_model_name_or_path"], options["revision"] = base.split("@")
        (folder / PEFT_CONFIG).write_text(json.dumps(options, indent=2) + "\n")
        if template:
            (folder / TEMPLATE_FILE).write_text(template, encoding="utf-8")


def open_adapter(config: LoraConfig, model: Architecture, seed: int) -> Adapter | None:
    """The adapter that `config` asks for: new, loaded from `lora.path`, or None without LoRA."""
    if not config.path:
        if not config.rank:
            return None
        if config.rank > (limit := max(model.hidden, _ALWAYS_ALLOWED_RANK)):
            raise UserError(f"lora.rank={config.rank} is too high for this model; use {limit} or less")
        targets = choose_targets(model, config.targets)
        return PeftAdapter(model, targets, config.rank, config.alpha or USUAL_ALPHA, 2 * config.rank, seed)
    adapter = read_adapter(_folder(config.path), model)
    named = choose_targets(model, config.targets) if config.targets else None
    for name, configured in {"rank": config.rank, "alpha": config.alpha, "targets": named}.items():
        if configured and configured != getattr(adapter, name):
            raise UserError(f"lora.{name} differs from that of the adapter in lora.path; leave it unset")
    return adapter


def choose_targets(model: Architecture, endings: Sequence[str]) -> frozenset[str]:
    """The tensors that `lora.targets` names. `gate_proj`, `up_proj` and `down_proj` include the experts'."""
    chosen, unused = set(), set(endings) - {"all-linear"}
    takes_all = not endings or "all-linear" in endings
    for entry in linear_entries(model):
        for place, tensor in enumerate(entry.tensors):
            names = [entry.module_of(tensor)]
            if entry.is_gate_up:  # as two tensors, or as one that interleaves them
                parts = ("gate", "up")[place :: len(entry.tensors)]
                names += [names[0].replace("gate_up", part) for part in parts]
            matching = {ending for ending in endings for name in names if f".{name}".endswith(f".{ending}")}
            unused -= matching
            if matching or (takes_all and not entry.is_router):
                chosen.add(tensor)
        if entry.expert is not None and 0 < len(chosen & entry.tensors.keys()) < len(entry.tensors):
            raise UserError("lora.targets: the experts' gate_proj and up_proj share an adapter, so name both")
    if unused:
        known = sorted({module.rpartition(".")[2] for module in _modules(linear_entries(model))})
        raise UserError(f"lora.targets: no module is named {min(unused)}; there are {', '.join(known)}")
    return frozenset(chosen)


def read_adapter(folder: Path, model: Architecture) -> Adapter:
    try:
        options = dict(json.loads((folder / PEFT_CONFIG).read_bytes()))
        stored = load_file(folder / WEIGHTS_FILE)
        rank, alpha = int(options["r"]), float(options["lora_alpha"])
    except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        raise UserError(f"lora.path: {folder} is not a PEFT LoRA adapter in safetensors: {error}") from error
    for name, value in options.items():
        if value and name not in _UNDERSTOOD and value not in _SUPPORTED_VALUES.get(name, ()):
            raise UserError(f"lora.path: the adapter has {name}={value}, which megarl does not implement")
    if not (rank > 0 and 0 < alpha < math.inf):
        raise UserError(f"lora.path: with r={rank} and lora_alpha={alpha:g}, the adapter could learn nothing")
    if options.get("use_rslora"):
        alpha *= rank**0.5
    _check_factors(stored, options)
    names = {key: _in_text_model(key) for key in stored}
    stored = {name: stored[key] for key, name in names.items() if not _VISION_MODULE.search(name)}
    factors = _take_separate_experts(stored, model, rank)
    gate_up_ranks = {2 * rank} if factors else set()
    for module, members in _modules(linear_entries(model)).items():
        if key := _stored_key(module, members, stored):
            a, b = (stored.pop(f"{key}.lora_{side}.weight").float() for side in "AB")
            module_rank = len(a) // len(members)
            if is_gate_up := module.endswith("gate_up_proj"):
                gate_up_ranks.add(module_rank)
            has_usual_rank = is_gate_up or module_rank == rank
            if not (_has_scale(options, module, module_rank, alpha / rank) and has_usual_rank):
                raise UserError(f"lora.path: {module} has a rank or alpha of its own, which is not supported")
            factors |= _unstack(a, b, members)
    if stored or not factors or len(gate_up_ranks) > 1:
        raise UserError(f"lora.path: {min(stored, default='the adapter')} fits no linear layer of model.path")
    targets = frozenset(name.removesuffix(B) for name in factors if name.endswith(B))
    template_path = folder / TEMPLATE_FILE
    template = template_path.read_text(encoding="utf-8") if template_path.is_file() else None
    gate_up_rank = min(gate_up_ranks, default=2 * rank)
    return PeftAdapter(
        model, targets, rank, alpha, gate_up_rank, start=factors, chat_template=template, folder=folder
    )


def _in_text_model(key: str) -> str:
    """A factor's name in transformers' text model. Nemotron's own code calls the trunk `backbone`."""
    return re.sub(
        r"^backbone\.", "model.", re.sub(r"(language|text)_model\.", "", key.removeprefix(PEFT_PREFIX))
    )


def _check_factors(stored: Mapping[str, Tensor], options: Mapping[str, Any]) -> None:
    for name in (name for name in stored if name.endswith(".lora_B.weight")):
        module = name.removeprefix(PEFT_PREFIX).removesuffix(".lora_B.weight")
        changes_model, a = bool(stored[name].any()), stored.get(name.replace(".lora_B.", ".lora_A."))
        if _VISION_MODULE.search(module):
            if changes_model:
                raise UserError(
                    f"lora.path: the adapter changes {module}, which is for images and would be lost "
                    "from the run's outputs. Merge the adapter with PEFT, and give that as model.path"
                )
        elif a is not None and not (changes_model or a.any()):
            raise UserError(
                f"lora.path: both factors of {module} are zero, so neither could ever get a gradient"
            )
        elif not _is_targeted(module, options):
            raise UserError(
                f"lora.path: {WEIGHTS_FILE} has factors for {module}, which PEFT would ignore, as "
                f"{PEFT_CONFIG} does not target it. Make the two agree"
            )


def _is_targeted(module: str, options: Mapping[str, Any]) -> bool:
    """Whether PEFT would load this module's factors. Experts and routers pass, as PEFT renames those."""

    def matches(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, module))
        return any(module == name or module.endswith(f".{name}") for name in names)

    if re.search(r"\.(experts|gate$|router)", module) or "target_modules" not in options:
        return True
    layers, layer = options.get("layers_to_transform"), re.search(r"\.(\d+)\.", module)
    layers = [layers] if isinstance(layers, int) else layers
    is_in_layers = not (layers and layer) or int(layer[1]) in layers
    is_excluded = matches(options.get("exclude_modules") or [])
    return matches(options["target_modules"] or []) and is_in_layers and not is_excluded


def _options(adapter: Adapter, modules: list[str], parameters: list[str]) -> dict[str, Any]:
    """PEFT's config. Servers expect modules' short names, so those are used unless they match too much."""
    all_modules = _modules(linear_entries(adapter.model))
    short = {module.rpartition(".")[2] for module in modules}
    if sorted(modules) == sorted(module for module in all_modules if module.rpartition(".")[2] in short):
        modules = sorted(short)
    options = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": adapter.rank, "lora_alpha": adapter.alpha}
    options["target_modules"] = modules
    if adapter.model.scores:
        options |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    if parameters:
        options["target_parameters"] = parameters
    if any(name.endswith("gate_up_proj") for name in parameters):
        pattern, rank = r".*\.gate_up_proj", adapter.gate_up_rank
        options |= {"rank_pattern": {pattern: rank}, "alpha_pattern": {pattern: adapter.scale * rank}}
    return options


def _modules(entries: list[TableEntry]) -> dict[str, Members]:
    modules: dict[str, Members] = defaultdict(list)
    for entry in entries:
        for names in [[name] for name in entry.tensors] if entry.expert is None else [list(entry.tensors)]:
            modules[entry.module_of(names[0])].append((entry, names))
    return modules


def _stored_key(module: str, members: Members, stored: Mapping[str, Tensor]) -> str | None:
    """The key prefix under which the file has factors of this module's shape, if any."""
    entry, names = members[0]
    outputs, inputs = sum(entry.tensors[name][0] for name in names), entry.tensors[names[0]][1]
    parent = module.rpartition(".")[0]
    for key in [module] if entry.expert is None else [f"{parent}.base_layer", parent]:
        a, b = (stored.get(f"{key}.lora_{side}.weight") for side in "AB")
        if a is not None and b is not None and (a.shape[1:], b.shape) == ((inputs,), (outputs, len(a))):
            return key
    return None


def _has_scale(options: Mapping[str, Any], module: str, rank: int, scale: float) -> bool:
    patterns = options.get("alpha_pattern") or {}
    alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    actual = next(alphas, options["lora_alpha"]) / (rank**0.5 if options.get("use_rslora") else rank)
    return bool(abs(actual - scale) <= 1e-9 * scale)


def _take_separate_experts(stored: dict[str, Tensor], model: Architecture, rank: int) -> dict[str, Tensor]:
    """Pops per-expert factors, as written before transformers 5. Gate and up are fused at twice the rank."""
    factors: dict[str, Tensor] = {}
    for entry in (entry for entry in linear_entries(model) if entry.expert is not None):
        keys = [[name.replace(".weight", f".lora_{side}.weight") for name in entry.tensors] for side in "AB"]
        (rows, columns), *_ = entry.tensors.values()
        shapes = dict.fromkeys(keys[0], (rank, columns)) | dict.fromkeys(keys[1], (rows, rank))
        if all(key in stored and stored[key].shape == shape for key, shape in shapes.items()):
            a, b = ([stored.pop(key).float() for key in side] for side in keys)
            factors |= _unstack(torch.cat(a), torch.block_diag(*b), [(entry, list(entry.tensors))])
    return factors


def _unstack(a: Tensor, b: Tensor, members: Members) -> dict[str, Tensor]:
    factors, b_by_member = {}, b.view(len(b), -1, len(members)).unbind(2)
    for (_, names), member_a, member_b in zip(members, a.chunk(len(members)), b_by_member, strict=True):
        factors[names[0] + A] = member_a
        factors |= {name + B: part for name, part in zip(names, member_b.chunk(len(names)), strict=True)}
    return factors


def _folder(path: str) -> Path:
    if Path(path).expanduser().is_dir():
        return Path(path).expanduser()
    if "/" not in path:  # on the hub, every adapter has an owner
        raise UserError(f"lora.path: no such folder: {path}")
    repository = HubRepository(path, PEFT_CONFIG, "lora.path")
    repository.fetch([WEIGHTS_FILE, TEMPLATE_FILE])
    return repository.folder
