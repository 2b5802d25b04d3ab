"""What the families share: their config, their image processor's settings, and the tower's costs."""

import copy
import json
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from megarl.chat.dialects import Unreadable
from megarl.errors import UserError
from megarl.images import Image
from megarl.models.pretrained import Pretrained
from megarl.models.vision import Tower, Vision
from megarl.vision import files

OWN_FILE, SHARED_FILE = "preprocessor_config.json", "processor_config.json"


class TransformersVision(Vision):
    """A family's image input, on transformers' own tower and on its image processor for Pillow."""

    options: ClassVar[tuple[str, ...]] = (
        "size",
        "resample",
        "image_mean",
        "image_std",
    )  # `data.image_kwargs`

    def __init__(self, source: Pretrained, options: Mapping[str, Any]) -> None:
        """Raises `Unreadable` if the checkpoint lacks what images need, and `UserError` for bad `options`."""
        super().__init__(source.read_untrained)
        self._files = {
            name: json.loads(source.side_files.get(name, b"{}")) for name in (OWN_FILE, SHARED_FILE)
        }
        if not (stored := self._files[SHARED_FILE].get("image_processor") or self._files[OWN_FILE]):
            raise Unreadable(f"model.path has no settings of an image processor, as in {OWN_FILE}")
        if unknown := [name for name in options if name not in self.options]:
            raise UserError(f"data.image_kwargs has {unknown[0]!r}, but takes only {', '.join(self.options)}")
        self._stored, self._options = stored, dict(options)
        self._architecture = source.architecture
        self.config: Any = AutoConfig.for_model(**copy.deepcopy(source.raw_config))
        self.placeholder_id = self.config.image_token_id
        self.placeholder = source.tokenizer.convert_ids_to_tokens([self.placeholder_id])[0]
        if not self.placeholder or source.tokenizer.tokenize(self.placeholder * 2) != [self.placeholder] * 2:
            raise Unreadable("the tokenizer of model.path has no special token for its image_token_id")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The image processor's arguments: the checkpoint's, changed by `data.image_kwargs`."""
        stored = {name: value for name, value in self._stored.items() if value is not None}
        stored = {name: value for name, value in stored.items() if not name.endswith(("_type", "_class"))}
        return stored | self._options

    @property
    @abstractmethod
    def processor(self) -> Any: ...

    @abstractmethod
    def _build(self, dtype: torch.dtype) -> Tower: ...

    @property
    @abstractmethod
    def _patches_per_token(self) -> int: ...

    @abstractmethod
    def _attended_patches(self, tokens: int) -> int:
        """How many patches each patch of an image attends to."""

    @property
    @abstractmethod
    def _layers(self) -> int: ...

    def exported_files(self) -> dict[str, bytes]:
        """The processor's files with `data.image_kwargs` in them, so that an export sees what the run saw."""
        changed = copy.deepcopy(self._files)
        for settings in filter(None, [changed[OWN_FILE], changed[SHARED_FILE].get("image_processor")]):
            for name in self.options:
                settings.pop(name, None)
            settings |= self.settings
        changed[SHARED_FILE] |= self._shared_settings()
        return {name: json.dumps(content, indent=2).encode() for name, content in changed.items() if content}

    def _shared_settings(self) -> dict[str, Any]:
        """Settings of the processor that joins the tokenizer and the image processor."""
        return {}

    def sees_like(self, other: "TransformersVision") -> bool:
        """Whether both models get the same tokens and positions for every image."""
        sizes = [(64, 48), (333, 777), (1920, 1080), (9000, 6000)]
        ours, theirs = (
            [(each.expansion(image), each.grid(image)) for image in (Image("", *size) for size in sizes)]
            for each in (self, other)
        )
        return ours == theirs

    def open_image(self, path: str) -> Image:
        return self.accepted(files.checked(files.read_bytes(Path(path), Path()), path))

    def accepted(self, image: Image) -> Image:
        """Raises `Unreadable` if the processor would refuse the image, as Qwen's does a very thin one."""
        try:
            self.tokens(image)
        except ValueError as error:
            size = f"{image.width} x {image.height}"
            raise Unreadable(f"the model's processor refuses an image of {size}: {error}") from error
        return image

    def build_tower(self, dtype: torch.dtype, device: torch.device) -> Tower:
        with no_init_weights(), device:
            return self._build(dtype).eval()

    def products(self, tokens: int) -> float:
        hidden, width = self.config.vision_config.hidden_size, self.config.vision_config.intermediate_size
        per_patch = hidden * (4 * hidden + 2 * width + 2 * self._attended_patches(tokens))
        return tokens * self._patches_per_token * self._layers * per_patch

    def activations(self, tokens: int, keeps_layers: bool) -> float:
        hidden, width = self.config.vision_config.hidden_size, self.config.vision_config.intermediate_size
        layer = 12 * hidden + 2 * width  # the norms' and projections' inputs, and rope's copies in fp32
        per_patch = self._layers * layer if keeps_layers else layer + self._layers * hidden
        return tokens * self._patches_per_token * per_patch
