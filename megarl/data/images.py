"""Finds a row's images, in its messages or in a column, and puts each in its place in the messages."""

import mimetypes
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from megarl.chat.dialects import IMAGE_TYPES, MEDIA_FIELD, Unreadable, image_value, normalised, parse_text
from megarl.chat.message import ImageSource, Message, Part, Text, image_sources, with_images
from megarl.config.data import DataConfig
from megarl.data.choosing import is_empty
from megarl.images import MAX_IMAGES, Image, ImageLayout, suffix_of
from megarl.samples import Row

_MARK = "<image>"  # verl's and LLaVA's
_IMAGE_COLUMN = re.compile(r"image(_url|_path)?s?", re.IGNORECASE)
_MEDIA = re.compile("image|video|audio")
_MEDIA_MARK = re.compile(r"<(image([ _]?\d+)?|video|start_of_image|\|image_pad\||\|video_pad\|)>")
_BASE64 = ("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


class ImageLoader(Protocol):
    """Reads and checks images for the model. `vision/loading.py` has the implementation."""

    why_blind: str  # the reason, if the model takes no images

    @property
    def layout(self) -> ImageLayout | None: ...

    def for_row(self, value: Any, folder: Path, cache: Path) -> Image:
        """A path starts at `folder`, and an inline image is written to `cache`. Raises `Unreadable`."""


@dataclass
class RowImages:
    """Reads the images of one data file's rows."""

    config: DataConfig
    loader: ImageLoader | None = None
    folder: Path = Path()  # of the data file
    cache: Path = Path()
    column: str | None = None  # from which images have been read
    _passed_over: dict[str, Any] = field(default_factory=dict)  # cells of image columns that were no image
    _read: list[Image] = field(default_factory=list)

    def take_read(self) -> list[tuple[Image, int]]:
        """The images of the rows since the last call, each with its number of tokens."""
        read, self._read, layout = self._read, [], self.loader.layout if self.loader else None
        return [(image, layout.tokens(image)) for image in read] if layout else []

    def read(self, messages: list[Message], row: Row, prompt: str | None) -> tuple[list[Message], Row]:
        """Returns the messages with their images, and the row with their paths. Raises `Unreadable`."""
        layout = self.loader.layout if self.loader else None
        if not layout:
            if image_sources(messages):
                raise Unreadable(f"it holds a part of the type image, but {self._why_blind}")
            if messages:
                self._refuse_other_media(row, messages, [prompt])
            return messages, row
        assert self.loader
        loader, loaded = self.loader, dict[Any, Image]()

        def load(value: Any) -> Image:
            if not isinstance(value, str | bytes):
                raise Unreadable(f"an image must be a path, bytes or a data URL, not {value!r:.60}")
            if value not in loaded:
                loaded[value] = loader.for_row(value, self.folder, self.cache)
            return loaded[value]

        marks = re.compile(f"{re.escape(layout.mark)}|{_MARK}")
        slotted = [_with_slots(message, marks) for message in messages]
        column = self._column(row, prompt, has_slots=ImageSource(None) in image_sources(slotted))
        values = _values(row[column], column) if column else []
        if (number := max(len(values), len(image_sources(slotted)))) > MAX_IMAGES:
            raise Unreadable(f"it has {number:,} images, and the limit is {MAX_IMAGES:,}")
        if messages:
            self._refuse_other_media(row, slotted if values else messages, [prompt, column], bool(values))
            _check_order(row.get(str(prompt)))
            marks_are_text = "image_marks" in self.config.allow and not values
            messages = with_images(_filled(messages if marks_are_text else slotted, values, column), load)
        paths = [load(value).path for value in values]
        if not loaded:
            if messages and "unseen_images" not in self.config.allow:
                self._refuse_unseen_images(row, prompt)
            return messages, row
        self._read += loaded.values()
        with_paths = {name: _with_paths(cell, loaded) for name, cell in row.items()}
        if column and values:
            self.column = column
            with_paths[column] = paths if isinstance(row[column], list) or len(paths) > 1 else paths[0]
        return messages, with_paths

    @property
    def _why_blind(self) -> str:
        return self.loader.why_blind if self.loader else "the model takes no images"

    def _column(self, row: Row, prompt: str | None, has_slots: bool) -> str | None:
        """`data.image_key`, or a column of a usual name. `image` may also hold a container's name."""
        if key := self.config.image_key:
            return next((name for name in row if name.strip().lower() == key.lower()), None)
        named = [name for name in row if _IMAGE_COLUMN.fullmatch(name.strip()) and name != prompt]
        filled = [name for name in named if not is_empty(row[name])]
        found = [
            name
            for name in filled
            if has_slots
            or name == self.column
            or any(map(self._is_media, _items(row[name], name)))
            or _is_url(row[name])
        ]
        self._passed_over |= {name: row[name] for name in filled if name not in found}
        if found and (earlier := self._passed_over.get(found[0])):
            raise Unreadable(
                f"{found[0]!r} holds images, but an earlier row's {earlier!r:.60} is no image file"
            )
        if len(found) > 1:
            raise Unreadable(f"its images could be in any of {found}; choose with data.image_key")
        return next(iter(found), None)

    def _refuse_other_media(
        self, row: Row, messages: Sequence[Message], read: Sequence[str | None], has_images: bool = False
    ) -> None:
        """Refuses media that the model would not see. If the prompt has a mark, any column may hold them."""
        is_marked = any(_MEDIA_MARK.search(message.text) for message in messages)
        for name in row if is_marked else filter(MEDIA_FIELD.fullmatch, row):
            is_image = not re.match("video|audio", name, re.IGNORECASE)
            if name in read or (is_image and has_images and self.config.image_key and not is_marked):
                continue
            first = next(filter(None, _items(row[name], name)), None)
            if first and (self._is_media(first) or (is_marked and MEDIA_FIELD.fullmatch(name))):
                problem = "but megarl trains only on text and images;"
                if is_image:
                    sees = self.loader and self.loader.layout
                    problem = "so name it in data.image_key, or" if sees else f"but {self._why_blind};"
                fix = "rename that field if the model is not meant to see it"
                raise Unreadable(f"the prompt comes with {name!r}, {problem} {fix}")

    def _refuse_unseen_images(self, row: Row, prompt: str | None) -> None:
        """For a row whose prompt has no image, although the model could see one."""
        for name, cell in row.items():
            if name != prompt and self._holds_image(cell):
                raise Unreadable(
                    f"the model would not see the image in {name!r}; name that column in data.image_key, "
                    "or set data.allow=unseen_images if it is meant only for a reward or an environment"
                )

    def _holds_image(self, cell: Any) -> bool:
        if isinstance(cell, str):
            is_inline = cell.startswith(("data:image/", *_BASE64))
            return is_inline or (cell[-5:].lower().endswith(_SUFFIXES) and self._is_image_file(cell))
        if isinstance(cell, dict):
            return self._holds_image(cell.get("bytes") or cell.get("path"))
        if isinstance(cell, list):
            return any(map(self._holds_image, cell[:1]))
        return isinstance(cell, bytes) and suffix_of(cell) is not None

    def _is_media(self, value: Any) -> bool:
        """Whether a value is bytes, a media file's name, or a URL. A container image's name is not."""
        if isinstance(value, dict):
            return any(map(self._is_media, value.values()))
        if not isinstance(value, str):
            return isinstance(value, bytes)
        kind, _ = mimetypes.guess_type(value.strip()[:4096])  # from the suffix, or a data URL's prefix
        is_named = bool(kind and _MEDIA.match(kind)) or value.strip().lower().endswith(".webp")
        return is_named or value.startswith(_BASE64) or self._is_image_file(value)

    def _is_image_file(self, name: str) -> bool:
        path = os.path.join(self.folder, name)
        if len(name) > 255 or not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return suffix_of(file.read(16)) is not None


def _values(cell: Any, column: str) -> list[Any]:
    """The images in a cell: one, a list, or a list that a CSV file holds as text."""
    if isinstance(cell, str) and re.match(r"""\s*\[\s*["'{\]]""", cell):
        cell = parse_text(cell, column)
    return [] if is_empty(cell) else list(map(image_value, cell if isinstance(cell, list) else [cell]))


def _is_url(cell: Any) -> bool:
    return bool(re.match(r"""[\[\s"']*https?://""", str(cell)[:100]))


def _items(cell: Any, column: str) -> list[Any]:
    if isinstance(cell, str) and MEDIA_FIELD.fullmatch(column) and re.match(r"""\s*\[\s*["']""", cell):
        cell = parse_text(cell, column)
    return cell if isinstance(cell, list) else [cell]


def _check_order(prompt: Any) -> None:
    """Some data sets number their empty parts. A column's images fill those parts in order."""
    contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else []
    parts = [part for each in contents if isinstance(each, list) for part in each if isinstance(part, dict)]
    indices = [part.get("index") for part in parts if part.get("type") == "image"]
    if any(index not in (None, place) for place, index in enumerate(indices)):
        raise Unreadable(f"its image parts have the indices {indices}, but images are placed in order")


def _with_slots(message: Message, marks: re.Pattern[str]) -> Message:
    """Replaces each mark by a part without an image. In the assistant's words, a mark is only text."""

    def split(part: Part) -> Iterator[Part]:
        if not isinstance(part, Text):
            yield part
            return
        for number, text in enumerate(marks.split(part.text)):
            yield from [ImageSource(None)] * bool(number) + [Text(text)] * bool(text)

    if message.role == "assistant" or not marks.search(message.text):
        return message
    return replace(message, parts=normalised([piece for part in message.parts for piece in split(part)]))


def _filled(messages: list[Message], values: Sequence[Any], column: str | None) -> list[Message]:
    """Puts a column's images into the empty parts, or else before the text of the first user message."""
    given = [source.value for source in image_sources(messages)]
    slots = given.count(None)
    if slots and slots != len(values):
        where = f"{column!r} has {len(values)}" if column else "the row has none"
        fix = "" if values else ". If the marks are only text, set data.allow=image_marks"
        raise Unreadable(f"the prompt has marks or parts for {slots} images, but {where}{fix}")
    if slots:
        in_order = iter(values)
        return with_images(messages, lambda value: ImageSource(next(in_order) if value is None else value))
    if not values or given == values:
        return messages
    if given:
        raise Unreadable(
            f"it has images in its messages, and others in {column!r} without a place; add marks"
        )
    first = next((number for number, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        raise Unreadable(f"it has no user message, before whose text the images of {column!r} would go")
    parts = (*map(ImageSource, values), *(part for part in messages[first].parts if part != Text("")))
    return [*messages[:first], replace(messages[first], parts=parts), *messages[first + 1 :]]


def _with_paths(cell: Any, loaded: dict[Any, Image]) -> Any:
    """The cell, with the paths of the `loaded` images in any message parts that it has."""
    if isinstance(cell, list):
        return [_with_paths(item, loaded) for item in cell]
    if not isinstance(cell, dict):
        return cell
    if cell.get("type") in IMAGE_TYPES:
        with suppress(Unreadable, KeyError, TypeError):  # a column that is not the prompt may hold anything
            return loaded[image_value(cell)].as_dict()
    return {name: _with_paths(value, loaded) for name, value in cell.items()}
