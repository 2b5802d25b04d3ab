"""The images of Qwen3-VL and Qwen3.5, which keep their shape and use three-axis rope."""

import copy
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import AutoModel

from megarl.chat.dialects import Unreadable
from megarl.images import Image
from megarl.models.pretrained import Pretrained
from megarl.models.vision import Tower
from megarl.vision import files
from megarl.vision.base import OWN_FILE, TransformersVision

# transformers' defaults for how many rope frequencies follow time, height and width, by the model's type
_SECTIONS = {"qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}
_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # both are areas


class QwenTower(Tower):
    """Qwen's vision transformer, with its patch mergers."""

    def __init__(self, vision: "QwenVision", dtype: torch.dtype) -> None:
        super().__init__()
        config = copy.deepcopy(vision.config.vision_config)
        self.visual: Any = AutoModel.from_config(config, dtype=dtype, attn_implementation="sdpa")
        self._vision = vision

    def forward(self, image: Image) -> Tensor:
        inputs = self._vision.processor([files.pixels_of(image.read())], return_tensors="pt")
        inputs = inputs.to(self.visual.device)
        output = self.visual(inputs["pixel_values"].to(self.visual.dtype), inputs["image_grid_thw"])
        features = torch.stack([output.pooler_output, *output.get("deepstack_features", ())], 1)
        assert len(features) == self._vision.tokens(image)
        return features

    def recompute_layers(self) -> None:
        self.visual.train().gradient_checkpointing_enable({"use_reentrant": False})


class QwenVision(TransformersVision):
    """An image is resized to whole tokens, between `min_pixels` and `max_pixels`."""

    options = (*_BOUNDS, *TransformersVision.options)

    def __init__(self, source: Pretrained, options: Mapping[str, Any]) -> None:
        super().__init__(source, options)
        config, tower, family = self.config, self.config.vision_config, self.config.model_type
        ends = source.tokenizer.convert_ids_to_tokens(
            [config.vision_start_token_id, config.vision_end_token_id]
        )
        self.mark = self.placeholder.join(end or "" for end in ends)
        self._deepstack = list(tower.deepstack_visual_indexes) if family.startswith("qwen3_vl") else []
        self.levels = 1 + len(self._deepstack)
        self.has_sglang = family != "qwen3_vl_moe" or self.levels == 4  # SGLang 1.0.1 assumes that number
        default = _SECTIONS[family.removesuffix("_moe")]
        self._sections = list(config.text_config.rope_parameters.get("mrope_section", default))
        rope = source.architecture.attentions[0].rope
        assert rope
        # The axes take turns, until height and width have had their sections. The rest follow time.
        frequencies = range(len(rope.frequencies))
        self.rope_axes = tuple(n % 3 if n < 3 * self._sections[n % 3] else 0 for n in frequencies)
        self._side = tower.patch_size * tower.spatial_merge_size  # of one token, in pixels
        needed = {"patch_size": tower.patch_size, "temporal_patch_size": tower.temporal_patch_size}
        needed |= {"merge_size": tower.spatial_merge_size, "do_resize": True}
        defaults = {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2, "do_resize": True}
        for name, value in needed.items():
            if self.settings.get(name, defaults[name]) != value:
                raise Unreadable(f"the image processor of model.path does not have {name}={value}")
        self._urls: WeakKeyDictionary[Image, str] = WeakKeyDictionary()  # while an episode holds the image
        self._url_locks = [threading.Lock() for _ in range(16)]  # a group's requests all come at once

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Has only `size`, because transformers would let a stored `max_pixels` overrule a given `size`."""
        size: dict[str, Any] = {}
        for given in (self._stored, self._options):
            size |= given.get("size") or {}
            size |= {edge: given[name] for name, edge in _BOUNDS.items() if given.get(name) is not None}
        size = {_BOUNDS.get(name, name): value for name, value in size.items() if value is not None}
        size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280} | size
        size["shortest_edge"] = min(size["shortest_edge"], size["longest_edge"])
        others = {name: value for name, value in super().settings.items() if name not in _BOUNDS}
        return others | {"size": size}

    @cached_property
    def processor(self) -> Any:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        return Qwen2VLImageProcessorPil(**copy.deepcopy(self.settings))

    def grid(self, image: Image) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        bounds = (self.settings["size"][edge] for edge in _BOUNDS.values())
        height, width = smart_resize(image.height, image.width, self._side, *bounds)
        return height // self._side, width // self._side

    def tokens(self, image: Image) -> int:
        rows, columns = self.grid(image)
        return rows * columns

    def expansion(self, image: Image) -> str:
        return self.placeholder * self.tokens(image)

    @property
    def most_tokens(self) -> int:
        return max(1, self.settings["size"]["longest_edge"] // self._side**2)

    def sglang_files(self, text_config: Mapping[str, Any], placeholder_id: int) -> dict[str, Any]:
        """The server's processor accepts any size, because `sglang_url` has resized the image already."""
        config = self.config.to_dict()
        text = {name: value for name, value in text_config.items() if name != "architectures"}
        text["rope_parameters"] |= {"mrope_section": self._sections, "mrope_interleaved": True}
        config["text_config"] = text | {"model_type": config["text_config"]["model_type"]}
        config["vision_config"] |= {"deepstack_visual_indexes": self._deepstack}
        config |= {"image_token_id": placeholder_id, "video_token_id": placeholder_id + 1}
        config |= {"dtype": text["dtype"], "tie_word_embeddings": self._architecture.tied}
        config["architectures"] = [type(self.config).__name__.replace("Config", "ForConditionalGeneration")]
        config.pop("quantization_config", None)
        processor = self.settings | {"size": {"shortest_edge": 1, "longest_edge": 1 << 40}}
        classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor"}
        return {"config.json": config, OWN_FILE: processor | classes}

    def sglang_url(self, image: Image) -> str:
        """Resized here and sent losslessly, as the server has its own decoders and its own Pillow."""
        with self._url_locks[image.id % len(self._url_locks)]:
            if (url := self._urls.get(image)) is None:
                rows, columns = self.grid(image)
                size = columns * self._side, rows * self._side
                resized = files.pixels_of(image.read()).resize(size, self.processor.resample)
                url = self._urls[image] = files.data_url(files.as_file(resized))
        return url

    def _build(self, dtype: torch.dtype) -> Tower:
        return QwenTower(self, dtype)

    @property
    def _patches_per_token(self) -> int:
        return self.config.vision_config.spatial_merge_size**2

    def _attended_patches(self, tokens: int) -> int:
        return tokens * self._patches_per_token

    @property
    def _layers(self) -> int:
        return self.config.vision_config.depth
