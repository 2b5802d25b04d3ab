"""Turns the images that rows, environments and agents give into checked `Image`s, each stored once."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import PIL.Image
import PIL.ImageDraw

from megarl.chat.dialects import Unreadable
from megarl.chat.message import Message, image_sources, with_images
from megarl.images import MAX_IMAGES, Image, name_of, write_atomically
from megarl.models.vision import Vision
from megarl.processes.claimed_folder import claimed_folder
from megarl.vision import files
from megarl.vision.base import TransformersVision

_REMEMBERED_CHECKS = 4096


class _OwningPath(str):
    """The path of an episode's image. The file is deleted when nothing in this process refers to the path.

    So it lasts while a message, a reward's arguments or a trajectory holds it. Copies are plain strings.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)


class ImageStore:
    """A run's `ImageLoader`. It keeps the images of running episodes in a temporary folder on this node.

    Any thread may call it. Its methods raise `Unreadable`, also for any image if the model takes none.
    """

    def __init__(self, vision: Vision | None = None, why_blind: str = "the model takes no images") -> None:
        assert vision is None or isinstance(vision, TransformersVision)
        self.layout, self.why_blind = vision, why_blind
        self._lock, self._resources, self._numbers = threading.RLock(), ExitStack(), count()
        self._folder: Path | None = None  # made for the first image
        self._checked: OrderedDict[str, Image] = OrderedDict()  # by name
        self._live = weakref.WeakValueDictionary[str, Image]()  # by a digest of the given value

    def close(self) -> None:
        self._resources.close()

    def for_row(self, value: Any, folder: Path, cache: Path) -> Image:
        if files.is_inline(value):
            data = files.read_bytes(value, None)
            return replace(self._check(data), data=data).copied_to(cache)
        path = str(files.file_of(value, folder))
        return replace(self._check(files.read_bytes(value, folder), path), path=path)

    def for_episode(self, messages: Sequence[Message]) -> list[Message]:
        """Stores the messages' images, which must be inline. It opens no file that a message names."""
        if (number := len(image_sources(messages))) > MAX_IMAGES:
            raise Unreadable(f"there are {number:,} images, and the limit is {MAX_IMAGES:,}")
        return with_images(messages, self._store)

    def _store(self, value: Any) -> Image:
        """An agent sends all earlier images again with each request, so those are only hashed."""
        if not isinstance(value, str | bytes):
            raise Unreadable("an image must be inline, in base64")
        given = value if isinstance(value, bytes) else value.encode(errors="replace")
        key = hashlib.sha256(given).hexdigest()
        with self._lock:
            if image := self._live.get(key):
                return image
        data = files.read_bytes(value, None)
        checked = self._check(data)
        with self._lock:
            if not (image := self._live.get(checked.name)):
                image = self._live[checked.name] = replace(checked, path=self._write(checked.name, data))
            self._live[key] = image
        return image

    def _write(self, name: str, data: bytes) -> _OwningPath:
        """A file's number keeps it apart from an earlier copy, whose deletion may be about to happen."""
        if not self._folder:
            self._folder = self._resources.enter_context(claimed_folder(Path(gettempdir()), "megarl-images-"))
        write_atomically(path := self._folder / f"{next(self._numbers)}-{name}", data)
        weakref.finalize(owning := _OwningPath(path), path.unlink, missing_ok=True).atexit = False
        return owning

    def _check(self, data: bytes, path: str = "") -> Image:
        if not self.layout:
            raise Unreadable(f"it has an image, but {self.why_blind}")
        with self._lock:
            if known := self._checked.get(name_of(data)):
                return known
        image = replace(self.layout.accepted(files.checked(data, path)), path="")
        with self._lock:
            self._checked[image.name] = image
            if len(self._checked) > _REMEMBERED_CHECKS:
                self._checked.popitem(last=False)
        return image


def sample_picture() -> Image:
    """A picture that is not square, and that differs from its own mirror images, for the start-up check."""
    picture = PIL.Image.linear_gradient("L").resize((448, 192)).convert("RGB")
    drawing = PIL.ImageDraw.Draw(picture)
    drawing.ellipse((20, 16, 110, 106), "red")
    drawing.rectangle((330, 100, 430, 180), "blue")
    drawing.text((140, 20), "HELLO 42", "yellow", font_size=48)
    data = files.as_file(picture)
    return replace(files.checked(data), data=data)
