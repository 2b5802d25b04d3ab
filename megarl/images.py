"""An image as the core sees it: a reference to a file, and the token ids that stand for the image.

In a prompt, each token of an image is that image's own negative id, in place of the model's placeholder.
So whatever compares token ids, such as a prefix tree or a KV cache, also compares the images, and a
placeholder that the model has sampled is an ordinary token. A `Sample` has real placeholders, with offsets.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from megarl.errors import RunError

Integers = NDArray[np.integer[Any]]

KEPT_IMAGES = "episode_images"
"""The folder in `run.dir` with the images that trajectories and saved rollouts refer to."""

MAX_IMAGES = 1000
"""The most images in one row, one observation or one request."""

IMAGE_NAME = re.compile(r"[0-9a-f]{32}\.(png|jpg|webp)\Z")
_SIGNATURES = {"png": rb"\x89PNG\r\n\x1a\n", "jpg": rb"\xff\xd8\xff", "webp": rb"(?s)RIFF....WEBP"}


@dataclass(frozen=True)
class Image:
    """A checked image, as a part of a message. Two images are equal if their files have the same bytes."""

    name: str  # `name_of` the file's bytes
    width: int  # in pixels, after any EXIF rotation
    height: int
    path: str = field(default="", compare=False)
    data: bytes | None = field(default=None, compare=False, repr=False)  # if set, `path` is not read

    @property
    def id(self) -> int:
        """The negative token id that stands for each of this image's tokens."""
        return -1 - int(self.name[:15], 16)

    def as_dict(self) -> dict[str, Any]:
        return {"type": "image", "image": self.path}

    def read(self) -> bytes:
        if self.data is not None:
            return self.data
        try:
            data = Path(self.path).read_bytes()
        except OSError as error:
            raise RunError(f"the image {self.path} can no longer be read: {error.strerror}") from error
        if name_of(data) != self.name:
            raise RunError(f"the image {self.path} has changed since the run checked it")
        return data

    def in_memory(self) -> "Image":
        return replace(self, data=self.read())

    def copied_to(self, folder: Path) -> "Image":
        """The same image as a file in `folder`, which is written unless it is there already."""
        path = folder / self.name
        if not path.exists():
            write_atomically(path, self.read())
        return replace(self, path=str(path), data=None)


class ImageLayout(Protocol):
    """How a model's prompt holds an image."""

    placeholder: str  # the token whose embedding an image's features replace
    placeholder_id: int
    mark: str  # what the model's chat template writes for an image. It has one placeholder.

    def expansion(self, image: Image) -> str:
        """The text that replaces the one placeholder in `mark`."""

    def tokens(self, image: Image) -> int:
        """The number of placeholders in the expansion."""

    def grid(self, image: Image) -> tuple[int, int] | None:
        """The rows and columns of the image's tokens under three-axis rope, or None for plain rope."""


@dataclass(frozen=True)
class PlacedImage:
    """An image in a sample. Its features go to the first `tokens` placeholders from `offset` on."""

    image: Image
    offset: int
    tokens: int

    def positions(self, input_ids: Integers) -> Integers:
        following = input_ids[self.offset :]
        return self.offset + np.flatnonzero(following == following[0])[: self.tokens]


@dataclass(frozen=True)
class PromptImages:
    """The images that the negative ids in some prompts stand for."""

    layout: ImageLayout
    by_id: Mapping[int, Image]

    @classmethod
    def of(cls, layout: ImageLayout, images: Iterable[Image]) -> "PromptImages":
        return cls(layout, {image.id: image for image in images})

    @classmethod
    def merged(cls, parts: Sequence["PromptImages"]) -> "PromptImages":
        """The parts are copied first, as an episode on another thread may be adding to one."""
        return cls.of(parts[0].layout, [image for part in parts for image in list(part.by_id.values())])

    def occurrences(self, ids: Integers) -> list[tuple[Image, Integers]]:
        """The images in `ids` in their order, each with the positions of its tokens."""
        found = []
        for image_id in np.unique(ids[ids < 0]).tolist():
            image, positions = self.by_id[image_id], np.flatnonzero(ids == image_id)
            found += [(image, each) for each in positions.reshape(-1, self.layout.tokens(image))]
        return sorted(found, key=lambda occurrence: occurrence[1][0])

    def placed(self, ids: Integers) -> tuple[Integers, tuple[PlacedImage, ...]]:
        """Returns `ids` with real placeholders, and where the images are. `with_image_ids` undoes this."""
        placed = (PlacedImage(image, int(at[0]), len(at)) for image, at in self.occurrences(ids))
        return np.where(ids < 0, self.layout.placeholder_id, ids).astype(np.int32), tuple(placed)


def with_image_ids(input_ids: Integers, images: Sequence[PlacedImage]) -> Integers:
    ids = input_ids.astype(np.int64) if images else input_ids
    for placed in images:
        ids[placed.positions(input_ids)] = placed.image.id
    return ids


def token_array(*parts: Sequence[int] | Integers) -> Integers:
    """Concatenates token ids. The result is int32, unless it has image ids, which need int64."""
    ids = np.concatenate([np.asarray(part, np.int64) for part in parts])
    return ids if ids.min(initial=0) < 0 else ids.astype(np.int32)


def suffix_of(data: bytes) -> str | None:
    """The file name suffix for the bytes of a PNG, JPEG or WebP file, and None for any other bytes."""
    return next((suffix for suffix, pattern in _SIGNATURES.items() if re.match(pattern, data)), None)


def name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:32]}.{suffix_of(data)}"


def keep_file(path: str, folder: Path) -> str:
    """Copies an image file to `folder` under the name of its digest, if need be. Returns that name."""
    if (named := IMAGE_NAME.search(path)) and (folder / named[0]).exists():
        return named[0]
    data = Path(path).read_bytes()
    if not (folder / (name := name_of(data))).exists():
        write_atomically(folder / name, data)
    return name


def image_parts(messages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The image parts of messages in the form that users' code gets."""
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for parts in lists for part in parts if part.get("type") == "image"]


def with_image_parts(messages: Iterable[Mapping[str, Any]], new: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Copies of messages in which each image part is replaced by the entry of `new` for its path."""

    def replaced(content: list[Any]) -> list[Any]:
        return [new[part["image"]] if part.get("type") == "image" else part for part in content]

    return [
        {**message, "content": replaced(message["content"])} if image_parts([message]) else dict(message)
        for message in messages
    ]


def write_atomically(path: Path, data: bytes) -> None:
    """Several ranks may write the same image at once, and none may see a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".unfinished-{secrets.token_hex(8)}")
    try:
        unfinished.write_bytes(data)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
