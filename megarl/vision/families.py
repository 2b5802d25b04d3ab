"""The model families that take images, and how a run's checkpoints get their `vision`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import PIL.Image

from megarl.chat.dialects import Unreadable
from megarl.config import Config
from megarl.errors import UserError, first_line
from megarl.images import Image
from megarl.models.pretrained import Pretrained
from megarl.vision.base import TransformersVision
from megarl.vision.idefics import IdeficsVision
from megarl.vision.qwen import QwenVision

FAMILIES: dict[str, type[TransformersVision]] = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), QwenVision),
    "idefics3": IdeficsVision,
}


def open_vision(source: Pretrained, options: Mapping[str, Any]) -> TransformersVision:
    """Raises `Unreadable`, with the reason, if the checkpoint cannot take images."""
    if (model_type := source.raw_config["model_type"]) not in FAMILIES:
        raise Unreadable(f"megarl gives images only to {', '.join(FAMILIES)}, and not to {model_type}")
    try:
        vision = FAMILIES[model_type](source, options)
        if options:
            vision.tokens(Image("", 48, 32))
            vision.processor([PIL.Image.new("RGB", (48, 32))])
    except Unreadable:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        if options:
            raise UserError(
                f"data.image_kwargs do not fit the image processor: {first_line(error)}"
            ) from error
        raise Unreadable(f"the image processor of model.path does not load: {first_line(error)}") from error
    return vision


def add_vision(source: Pretrained, config: Config) -> None:
    """Sets the `vision` of the model and its teacher. If either cannot take images, it sets `why_blind`."""
    options = config.data.image_kwargs
    try:
        if not config.model.vision:
            raise Unreadable("model.vision is false")
        vision = open_vision(source, options)
        if config.teacher.url and not vision.has_sglang:
            raise Unreadable("SGLang cannot serve this model's images, so teacher.url could not see them")
        if source.teacher:
            source.teacher.vision = _teachers_vision(source.teacher, vision, options)
    except Unreadable as reason:
        source.why_blind = str(reason)
        settings = {"data.image_key": config.data.image_key, "data.image_kwargs": options}
        for key, is_set in (settings | {"train.freeze_vision=false": not config.train.freeze_vision}).items():
            if is_set:
                raise UserError(f"{key} is for images, but {reason}") from reason
        return
    source.vision = vision
    if options:
        source.side_files |= vision.exported_files()
    if not config.train.freeze_vision:
        train_tower(source, vision)


def train_tower(source: Pretrained, vision: TransformersVision) -> None:
    """Puts the tower into the parameter table, from which loading, sync, checkpoints and export follow."""
    source.architecture = replace(source.architecture, tower=tuple(vision.shapes.items()))


def _teachers_vision(
    teacher: Pretrained, student: TransformersVision, options: Mapping[str, Any]
) -> TransformersVision:
    try:
        vision = open_vision(teacher, options)
    except Unreadable as reason:
        problem = str(reason).replace("model.path", "teacher.path")
        raise Unreadable(f"the teacher could not see it: {problem}") from reason
    if not vision.sees_like(student):
        raise Unreadable("the image processor of teacher.path gives an image other tokens than the student's")
    return vision
