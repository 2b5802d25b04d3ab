"""The images of Idefics3 and SmolVLM: square tiles and an overview, each with a fixed number of tokens."""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megarl.errors import UserError
from megarl.images import Image
from megarl.models.pretrained import Pretrained
from megarl.models.vision import Tower
from megarl.vision import files
from megarl.vision.base import TransformersVision

_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


class IdeficsTower(Tower):
    """SigLIP's vision transformer, and the connector that merges its patches into tokens."""

    def __init__(self, vision: "IdeficsVision", dtype: torch.dtype) -> None:
        from transformers.models.idefics3.modeling_idefics3 import (
            Idefics3Connector,
            Idefics3VisionTransformer,
        )

        super().__init__()
        config = copy.deepcopy(vision.config)
        config.vision_config.attention_dropout = 0.0
        build: Any = Idefics3VisionTransformer._from_config
        self.vision_model: Any = build(config.vision_config, dtype=dtype, attn_implementation="sdpa")
        self.connector = Idefics3Connector(config).to(dtype)
        self._vision = vision

    def forward(self, image: Image) -> Tensor:
        inputs = self._vision.processor([[files.pixels_of(image.read())]], return_tensors="pt")
        tiles = inputs["pixel_values"][0].to(self.vision_model.device, self.vision_model.dtype)
        features = self.connector(self.vision_model(tiles).last_hidden_state).flatten(0, 1)[:, None]
        assert len(features) == self._vision.tokens(image)
        return features

    def recompute_layers(self) -> None:
        self.vision_model.train().gradient_checkpointing_enable({"use_reentrant": False})


class IdeficsVision(TransformersVision):
    """An image is resized to `size`, and with `do_image_splitting` cut into tiles of `max_image_size`."""

    options = ("do_image_splitting", "max_image_size", "image_seq_len", *TransformersVision.options)

    def __init__(self, source: Pretrained, options: Mapping[str, Any]) -> None:
        super().__init__(source, {name: value for name, value in options.items() if name != "image_seq_len"})
        self.mark = self.placeholder
        self._edge = self.processor.max_image_size["longest_edge"]
        unit = self.config.vision_config.patch_size * self.config.scale_factor
        if self._edge % unit:
            raise UserError(f"data.image_kwargs: max_image_size must be a multiple of {unit}")
        if self.processor.do_image_splitting and self.processor.size["longest_edge"] % self._edge:
            # transformers would then count other tiles than it makes
            raise UserError("data.image_kwargs: size must be a multiple of max_image_size")
        self._tile_tokens = (self._edge // unit) ** 2
        if options.get("image_seq_len", self._tile_tokens) != self._tile_tokens:
            problem = f"tiles of {self._edge} pixels have {self._tile_tokens} tokens"
            raise UserError(f"data.image_kwargs: {problem}; leave image_seq_len out, as it follows from that")

    @cached_property
    def processor(self) -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil(**copy.deepcopy(self.settings) | {"do_resize": True})

    def tokens(self, image: Image) -> int:
        return (math.prod(self._tiles(image)) + 1) * self._tile_tokens

    def expansion(self, image: Image) -> str:
        (rows, columns), tile = self._tiles(image), self.placeholder * self._tile_tokens
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + _AROUND + _OVERVIEW + tile + _AROUND

    @property
    def most_tokens(self) -> int:
        return self.tokens(Image("", 1, 1))  # every image is scaled to `size`, and a square has most tiles

    def _tiles(self, image: Image) -> tuple[int, int]:
        """The rows and columns of tiles beside the overview, which are 0 for an image that is not split."""
        _, rows, columns = self.processor.get_number_of_image_patches(image.height, image.width)
        return rows, columns

    def _shared_settings(self) -> dict[str, Any]:
        return {"image_seq_len": self._tile_tokens}

    def _build(self, dtype: torch.dtype) -> Tower:
        return IdeficsTower(self, dtype)

    @property
    def _patches_per_token(self) -> int:
        return self.config.scale_factor**2

    def _attended_patches(self, tokens: int) -> int:
        return self._tile_tokens * self._patches_per_token

    @property
    def _layers(self) -> int:
        return self.config.vision_config.num_hidden_layers
