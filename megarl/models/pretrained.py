"""A Hugging Face checkpoint on disk or on the hub: its configuration, tokenizer and tensors."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from megarl.errors import UserError
from megarl.models.families import read_architecture
from megarl.models.fields import Fields
from megarl.models.placement import Shard
from megarl.models.table import parameter_table

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


class Pretrained:
    """Opening one reads no weights, and downloads none."""

    def __init__(self, path: str) -> None:
        self._name = path
        self._is_local = Path(path).expanduser().is_dir()
        self.folder = Path(path).expanduser().resolve() if self._is_local else self._download(_SMALL_FILES)
        if not (self.folder / "config.json").is_file():
            raise UserError(f"model.path: {path} has no config.json, so it is not a Hugging Face checkpoint")
        # Both are kept, because the folder may be gone by the time the model is exported.
        self.raw_config, self.generation_config = map(
            self._read_json, ("config.json", "generation_config.json")
        )
        self.architecture = read_architecture(self.raw_config)
        self.config = Fields(self.raw_config).parsed  # transformers' own

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        # Without its files, transformers would make an empty tokenizer and say nothing.
        if not any(
            (self.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise UserError(f"model.path: {self._name} has no tokenizer files")
        try:
            return AutoTokenizer.from_pretrained(self.folder)
        except Exception as error:
            raise UserError(f"model.path: the tokenizer of {self._name} does not load: {error}") from error

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every id that the tokenizer, the configuration or the generation configuration ends on."""
        named = [
            self.tokenizer.eos_token_id,
            self.config.eos_token_id,
            self.generation_config.get("eos_token_id"),
        ]
        ids = [token for value in named for token in (value if isinstance(value, list) else [value])]
        return frozenset(token for token in ids if token is not None)

    @cached_property
    def digest(self) -> str:
        """Tells checkpoints of one shape apart, from 16 places in each file."""
        digest = hashlib.sha256()
        for path in sorted(set(self._files.values())):
            with path.open("rb") as file:
                for sixteenth in range(16):
                    file.seek(path.stat().st_size * sixteenth // 16)
                    digest.update(file.read(1 << 16))
        return digest.hexdigest()[:16]

    def _read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from error

    @torch.no_grad()
    def load(self, shards: Iterable[Shard], into: Mapping[str, Tensor]) -> None:
        """Reads only the slices that `shards` are made of."""
        with ExitStack() as stack:
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in set(self._files.values())}
            for shard in shards:
                if shard.padded:
                    into[shard.name].zero_()
                for tensor, start, stop, offset, expert in shard.pieces:
                    stored = files[self._files[tensor]].get_slice(tensor)
                    part = stored[:, start:stop] if shard.axis else stored[start:stop]
                    target = into[shard.name] if expert is None else into[shard.name][expert]
                    target.narrow(shard.axis, offset, stop - start).copy_(part)

    @cached_property
    def _files(self) -> dict[str, Path]:
        """Each tensor's file. The checkpoint must hold exactly the tensors that the table expects."""
        names = sorted(set(self._read_json(INDEX_FILE).get("weight_map", {}).values())) or [WEIGHTS_FILE]
        if not self._is_local:
            self.folder = self._download(_SMALL_FILES + names)
        files, shapes = {}, {}
        for path in (self.folder / name for name in names):
            try:
                with safe_open(path, "pt") as file:
                    for tensor in file.keys():  # noqa: SIM118 (it is no mapping)
                        files[tensor], shapes[tensor] = path, tuple(file.get_slice(tensor).get_shape())
            except (OSError, SafetensorError) as error:
                raise UserError(f"model.path: cannot read the weights in {path}: {error}") from error
        for entry in parameter_table(self.architecture):
            for tensor, shape in entry.tensors.items():
                if (found := shapes.pop(tensor, "missing")) != shape:
                    raise UserError(f"{self._name}: config.json implies {tensor} {shape}, but it is {found}")
        # Some checkpoints also store a tied head, or frequencies that follow from the configuration.
        if extra := [name for name in shapes if not name.endswith(("lm_head.weight", "inv_freq"))]:
            raise UserError(f"{self._name} holds {extra[0]}, for which its config.json has no place")
        if self.architecture.tied and "lm_head.weight" in files and not _head_is_embedding(files):
            raise UserError(
                f"{self._name} has a head of its own; set tie_word_embeddings to false in its config.json"
            )
        return files

    def _download(self, patterns: list[str]) -> Path:
        if self._name.startswith(("/", ".", "~")) or self._name.count("/") > 1:
            raise UserError(f"model.path: no such folder: {self._name}")
        try:
            return Path(snapshot_download(self._name, allow_patterns=patterns))
        except Exception as error:  # its errors share no base class
            reason = str(error).strip().splitlines()[0]
            raise UserError(
                f"model.path: {self._name} is not a folder, and the hub says: {reason}"
            ) from error


def _head_is_embedding(files: Mapping[str, Path]) -> bool:
    """Judged by the first rows. Training moves every row of an untied head."""
    openings = []
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        with safe_open(files[name], "pt") as file:
            stored = file.get_slice(name)
            openings.append(stored[: min(256, stored.get_shape()[0])])
    return torch.equal(*openings)
