"""A Hugging Face checkpoint on disk or on the hub: its configuration, tokenizer and tensors."""

import hashlib
import json
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from megarl.errors import UserError
from megarl.models.adapter import Adapter
from megarl.models.entries import Shape
from megarl.models.families import read_architecture, text_config
from megarl.models.fields import Fields
from megarl.models.form import NamedTensors, StoredForm
from megarl.models.hub import HubRepository, is_on_hub
from megarl.models.placement import Shard
from megarl.models.stored import StoredTensors, TensorReader
from megarl.models.table import constants
from megarl.models.tokenizer import TOKENIZER_FILES, TokenizerFiles
from megarl.models.vision import Vision

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.py"]
_USUAL_SMALL_FILES = [
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *(*TOKENIZER_FILES, INDEX_FILE, "pytorch_model.bin.index.json"),
]


class Pretrained:
    """A Hugging Face checkpoint. Its weights are not read or downloaded until they are needed."""

    def __init__(self, path: str) -> None:
        self.name = path
        self.adapter: Adapter | None = None  # attached to every model built from this checkpoint
        self.teacher: Pretrained | None = None
        self.reward_model: Pretrained | None = None
        self.vision: Vision | None = None  # set if the run can give this model images
        self.why_blind = "the model takes no images"  # for error messages, if it cannot
        self._hub = HubRepository(path, "config.json", "model.path") if is_on_hub(path) else None
        self.folder = self._hub.folder if self._hub else Path(path).expanduser().resolve()
        if self._hub:
            self._hub.fetch(_SMALL_FILES, _USUAL_SMALL_FILES)
        if not (self.folder / "config.json").is_file():
            raise UserError(f"model.path: {path} has no config.json, so it is not a Hugging Face checkpoint")
        # These files are kept in memory, because the folder may be gone by the time the model is exported.
        self.generation_config = self._read_json("generation_config.json")
        self.describe(self._read_json("config.json"))
        self._stores_score = self.architecture.scores
        # Files that exports carry along: image and video processors, and the code that `auto_map` names.
        side_paths = list(self.folder.glob("*processor_config.json"))
        if "auto_map" in self.raw_config:
            side_paths += self.folder.glob("*.py")
        self.side_files = {path.name: path.read_bytes() for path in side_paths}

    def describe(self, raw_config: dict[str, Any]) -> None:
        self.raw_config, self.architecture = raw_config, read_architecture(raw_config)
        self.config = Fields(text_config(raw_config)).parsed  # transformers' config of the text model

    @property
    def address(self) -> str:
        """The absolute path or `name@commit`, which opens the same checkpoint from any working directory."""
        return self._hub.address if self._hub else str(self.folder)

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        return TokenizerFiles(self.folder, self.name, self.raw_config["model_type"])

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.tokenizer_files.tokenizer

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every end-of-sequence id in the tokenizer, config.json or generation_config.json."""
        declared = [self.tokenizer.eos_token_id, self.config.eos_token_id]
        declared += [config.get("eos_token_id") for config in (self.raw_config, self.generation_config)]
        ids = [token for value in declared for token in (value if isinstance(value, list) else [value])]
        return frozenset(token for token in ids if token is not None)

    @cached_property
    def digest(self) -> str:
        """A hash of 16 samples from each weight file, which tells checkpoints of the same shape apart."""
        digest = hashlib.sha256()
        for path in sorted(self._stored.paths):
            with path.open("rb") as file:
                for sixteenth in range(16):
                    file.seek(path.stat().st_size * sixteenth // 16)
                    digest.update(file.read(1 << 16))
        return digest.hexdigest()[:16]

    @cached_property
    def fine_digest(self) -> str:
        """`digest` extended by the first row of each tensor, to identify the base of a saved adapter."""
        digest = hashlib.sha256(self.digest.encode())
        with self._stored.opened() as reader:
            for name in self._stored.places:
                digest.update(reader.read(name, 0, 0, 1).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @property
    def trunk(self) -> str:
        """The module that holds the layers in transformers' model, which a vision-language model nests."""
        if "text_config" not in self.raw_config:
            return "model"
        return "model.text_model" if self.raw_config["model_type"] == "idefics3" else "model.language_model"

    def _read_json(self, name: str) -> dict[str, Any]:
        """Returns an empty dict if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object: {error}") from error

    @torch.no_grad()
    def load(self, shards: Iterable[Shard], into: Mapping[str, Tensor]) -> None:
        """Loads `shards` into the tensors of the same names, and reads only the slices that they need."""
        _ = self.form  # opens the files of the untrained tensors while they still exist
        with self._stored.opened() as reader:
            for shard in shards:
                stored = [piece for piece in shard.pieces if piece.tensor in self._stored.places]
                if shard.padded or not stored:  # as a new reward model's head is not
                    into[shard.name].zero_()
                for piece in stored:
                    values = reader.read(piece.tensor, shard.axis, piece.start, piece.stop)
                    shard.view_of(piece, into[shard.name]).copy_(values)

    @cached_property
    def constants(self) -> dict[str, Tensor]:
        """The values of the model's constants, such as routers' biases, by name and in fp32."""
        if not constants(self.architecture):
            return {}
        keys = self._stored.constant_keys
        with self._stored.opened() as reader:
            return {name: reader.whole(key).to(torch.float32, copy=True) for name, key in keys.items()}

    @cached_property
    def form(self) -> StoredForm:
        """The form for exports."""
        stored, reader = self._stored, self._untrained

        def untrained(dtype: torch.dtype, share: slice) -> NamedTensors:
            return ((key, reader.whole(key, dtype)) for key in stored.untrained[share])

        renamed = {name: place for name, place in stored.places.items() if place.key != name}
        return StoredForm(renamed, untrained)

    def read_untrained(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Reads a tensor that is not in the parameter table, such as one of a frozen vision tower."""
        return self._untrained.whole(self._stored.find(name, shape)).to(dtype)

    @cached_property
    def _untrained(self) -> TensorReader:
        """The files with untrained tensors stay open, as they may be deleted before the run has ended."""
        files = ExitStack()
        weakref.finalize(self, files.close)
        return files.enter_context(self._stored.opened(self._stored.untrained))

    @cached_property
    def _stored(self) -> StoredTensors:
        """The weight files, chosen as transformers does: safetensors first, and one file before an index."""
        for single in (WEIGHTS_FILE, "pytorch_model.bin"):
            self._fetch([single])
            sharded = sorted(set(self._read_json(f"{single}.index.json").get("weight_map", {}).values()))
            if names := ([single] if (self.folder / single).is_file() else sharded):
                self._fetch(names)
                break
        paths = [self.folder / name for name in names or [WEIGHTS_FILE]]
        return StoredTensors(paths, self.architecture, self.name, self.raw_config, self._stores_score)

    def _fetch(self, names: list[str]) -> None:
        if self._hub:
            self._hub.fetch(names)
