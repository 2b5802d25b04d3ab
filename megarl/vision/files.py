"""Reads an image in any form that users give, and decodes it to the pixels that a viewer would show."""

import base64
import binascii
import io
import os
import re
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms, ImageOps

from megarl.chat.dialects import Unreadable
from megarl.images import Image, name_of, suffix_of

MAX_PIXELS, MAX_BYTES = 80_000_000, 48 << 20
_FORMATS = {"png": "PNG", "jpg": "JPEG", "webp": "WEBP"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR)[\w+/=\s]{40}")  # how the three formats begin
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_TOO_LARGE = f"an image is over the limit of {MAX_BYTES >> 20} MiB"


def is_inline(value: Any) -> bool:
    """Whether the value holds the image itself, as opposed to naming a file."""
    return not isinstance(value, str | os.PathLike) or bool(_encoded_part(str(value)))


def file_of(value: str | os.PathLike[str], folder: Path) -> Path:
    """The file that a path or a `file://` URL names. A relative path starts at `folder`."""
    name = os.fspath(value).strip()
    if name.lower().startswith("file://"):
        name = unquote(urlsplit(name).path)
    elif _URL.match(name):
        raise Unreadable(f"megarl fetches no URL, so save the image {name[:100]} and give its path")
    return Path(os.path.abspath(folder / os.path.expanduser(name)))


def read_bytes(value: Any, folder: Path | None) -> bytes:
    """The bytes of an image's file. Without `folder`, it opens no file, and takes only inline images."""
    if isinstance(value, PIL.Image.Image):
        _check_pixels(value)
        return as_file(value if value.mode in _PNG_MODES and not value.getexif() else as_shown(value))
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not isinstance(value, str | os.PathLike):
        raise Unreadable(f"an image must be a path, bytes, a data URL or a PIL image, not {value!r:.60}")
    if encoded := _encoded_part(str(value)):
        return _decode_base64(encoded)
    if folder is None:
        raise Unreadable(
            "send it inline in base64, as megarl opens no file or URL for a request", "image_url"
        )
    path = file_of(value, folder)
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):  # a pipe or a device would never end
            raise Unreadable(f"the image {path} is not a file")
        if status.st_size > MAX_BYTES:
            raise Unreadable(f"{_TOO_LARGE}: {path}")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Unreadable(f"cannot read the image {path!s:.300}: {reason}") from error


def checked(data: bytes, path: str = "") -> Image:
    """Checks the limits from the header, and then that the whole file decodes. Raises `Unreadable`."""
    label = f"the image {path}" if path else "an image"
    if len(data) > MAX_BYTES:
        raise Unreadable(_TOO_LARGE)
    if not suffix_of(data):
        raise Unreadable(f"{label} is not a PNG, JPEG or WebP file")
    try:
        with _open(data) as opened:
            _check_pixels(opened)
            width, height = opened.size
            opened.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            opened.load()
            is_on_its_side = opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except Unreadable:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise Unreadable(f"{label} is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise many types
        raise Unreadable(f"{label} is damaged: {error}".partition(" <_io.")[0]) from error
    return Image(name_of(data), *((height, width) if is_on_its_side else (width, height)), path)


def pixels_of(data: bytes) -> PIL.Image.Image:
    with _open(data) as opened:
        return as_shown(opened)


def as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    """The image in 8-bit sRGB: upright, and on white where it is transparent. It carries no metadata."""
    orientation, profile = image.getexif().get(ExifTags.Base.Orientation), image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        values = np.asarray(image)
        alpha = np.where(values == image.info.get("transparency", -1), 0, 255)
        image = PIL.Image.fromarray(np.dstack([values.clip(0, 65535) >> 8, alpha]).astype(np.uint8))
    colours = _in_srgb(image, profile)
    shown = PIL.Image.new("RGB", image.size, "white")
    shown.paste(colours, mask=image.convert("RGBA") if image.has_transparency_data else None)
    shown.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(shown)


def as_file(image: PIL.Image.Image, suffix: str = "png") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, _FORMATS[suffix], compress_level=1, quality=85)
    return buffer.getvalue()


def data_url(data: bytes) -> str:
    return f"data:image/{_FORMATS[str(suffix_of(data))].lower()};base64,{base64.b64encode(data).decode()}"


def preview_url(data: bytes, longest_side: int, suffix: str) -> str:
    """A data URL of the image as it is shown, scaled down to `longest_side`, in the format of `suffix`."""
    pixels = pixels_of(data)
    pixels.thumbnail((longest_side, longest_side))
    return data_url(as_file(pixels, suffix))


def _open(data: bytes) -> PIL.Image.Image:
    return PIL.Image.open(io.BytesIO(data), formats=list(_FORMATS.values()))


def _check_pixels(image: PIL.Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise Unreadable(
            f"an image of {image.width:,} x {image.height:,} is outside the limit of {MAX_PIXELS:,} pixels"
        )


def _in_srgb(image: PIL.Image.Image, profile: bytes | None) -> PIL.Image.Image:
    """Applies a colour profile, such as a phone's Display P3. As in a viewer, a broken one is ignored."""
    plain = image if image.mode in ("RGB", "CMYK", "L") else image.convert("RGBA").convert("RGB")
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        if source and "sRGB" not in ImageCms.getProfileDescription(source):
            plain = (
                ImageCms.profileToProfile(plain, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
                or plain
            )
    return plain.convert("RGB")


def _encoded_part(text: str) -> str | None:
    if prefix := _DATA_URL.match(text):
        return text[prefix.end() :] or "="
    return text if _BARE_BASE64.match(text) else None


def _decode_base64(text: str) -> bytes:
    if len(text) > MAX_BYTES * 1.4:
        raise Unreadable(_TOO_LARGE)
    try:
        return base64.b64decode(text + "==")
    except (binascii.Error, ValueError) as error:
        raise Unreadable(f"an image's base64 is damaged: {error}") from error
