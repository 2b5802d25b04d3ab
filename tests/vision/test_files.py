"""An image file gives the pixels that a viewer shows, or a message that says what is wrong with it."""

import base64
import os
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms

from megarl.chat.dialects import Unreadable
from megarl.vision import files
from tests.support.pictures import encoded, picture

UPRIGHT = picture(0, 40, 24)
PIXELS = np.asarray(UPRIGHT).astype(int)
GREY = np.asarray(UPRIGHT.convert("L")).astype(int)
ALPHA = np.tile(np.linspace(0, 255, 40).astype(int), (24, 1))[..., None]
ON_WHITE = (PIXELS * ALPHA + 255 * (255 - ALPHA)) / 255
TRANSPARENT = PIL.Image.fromarray(np.dstack([PIXELS, ALPHA]).astype(np.uint8))
PALETTE = UPRIGHT.quantize(16)
PALETTE_ON_WHITE = np.where(np.asarray(PALETTE)[..., None] == 3, 255, np.asarray(PALETTE.convert("RGB")))
BEST_JPEG = dict(quality=100, subsampling=0)
# How a camera stores an upright picture under each EXIF orientation, from the standard's table.
STORED = {
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


def rotated(orientation, kind, **options):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    return encoded(PIL.Image.fromarray(STORED[orientation].astype(np.uint8)), kind, exif=exif, **options)


def with_red_and_blue_swapped():
    """A file whose colour profile says that its first channel is blue, and its last is red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    return encoded(PIL.Image.fromarray(PIXELS[..., ::-1].astype(np.uint8)), icc_profile=profile)


FILES = {  # the bytes, the pixels, and by how much a lossy format may miss them
    "png": (encoded(UPRIGHT), PIXELS, 0),
    "jpeg": (encoded(UPRIGHT, "JPEG", **BEST_JPEG), PIXELS, 4),
    "webp": (encoded(UPRIGHT, "WEBP", lossless=True), PIXELS, 0),
    "grey": (encoded(UPRIGHT.convert("L")), GREY[..., None], 0),
    "one bit": (encoded(PIL.Image.fromarray(GREY > 128)), 255 * (GREY > 128)[..., None], 0),
    "16-bit": (encoded(PIL.Image.fromarray((GREY * 257).astype(np.uint16))), GREY[..., None], 0),
    "palette": (encoded(PALETTE, transparency=3), PALETTE_ON_WHITE, 0),
    "transparent": (encoded(TRANSPARENT), ON_WHITE, 1),
    "transparent webp": (encoded(TRANSPARENT, "WEBP", lossless=True), ON_WHITE, 1),
    "cmyk": (encoded(UPRIGHT.convert("CMYK"), "JPEG", **BEST_JPEG), PIXELS, 4),
    "colour profile": (with_red_and_blue_swapped(), PIXELS, 2),
    "broken colour profile": (encoded(UPRIGHT, icc_profile=b"nonsense"), PIXELS, 0),
    "animated": (encoded(UPRIGHT, save_all=True, append_images=[picture(1, 40, 24)]), PIXELS, 0),
    "rotated png": (rotated(6, "PNG"), PIXELS, 0),
    "rotated webp": (rotated(8, "WEBP", lossless=True), PIXELS, 0),
    **{f"orientation {n}": (rotated(n, "JPEG", **BEST_JPEG), PIXELS, 4) for n in STORED},
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_that_a_viewer_shows_and_so_does_its_pil_image(name, tmp_path):
    data, expected, tolerance = FILES[name]
    (tmp_path / "file").write_bytes(data)
    for given in (data, PIL.Image.open(tmp_path / "file")):
        image = files.checked(stored := files.read_bytes(given, None))
        shown = files.pixels_of(stored)
        assert (image.width, image.height) == shown.size == (40, 24) and shown.mode == "RGB"
        assert np.abs(np.asarray(shown) - expected).max() <= tolerance


def test_every_form_gives_the_same_bytes(tmp_path):
    data = encoded(UPRIGHT)
    (path := tmp_path / "a b.PNG").write_bytes(data)
    text = base64.b64encode(data).decode()
    wrapped = base64.encodebytes(data).decode()
    inline = [f"data:image/png;base64,{text}", f"DATA:image/jpeg;base64,{wrapped}", text.rstrip("="), data]
    for given in ("a b.PNG", " ./a b.PNG", path, path.as_uri(), *inline):
        assert files.read_bytes(given, tmp_path) == data


def png_header(width, height):
    """A PNG of that size without its pixels, which fails differently if it is decoded."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDATxx")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (encoded(UPRIGHT)[:-200], "is damaged"),
        (encoded(picture(0, 400, 300), "JPEG")[:-2000], "is damaged"),
        (encoded(UPRIGHT, "WEBP")[:40], "is damaged"),
        (png_header(10, 10), "is damaged"),
        (png_header(9000, 9000), "9,000 x 9,000 is outside the limit of 80,000,000 pixels"),
        (png_header(100_000, 100_000), "over the limit of 80,000,000 pixels"),
        (encoded(UPRIGHT, "GIF"), "not a PNG, JPEG or WebP"),
        (b"", "not a PNG, JPEG or WebP"),
        ("data:image/png;base64,abcde", "base64 is damaged"),
        ("https://example.com/a.png", "fetches no URL"),
        ("missing.png", "cannot read the image .*missing.png: No such file"),
        ("pipe.png", "is not a file"),
        ("huge.png", "over the limit of 48 MiB"),
        (7, "must be a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_with_its_cause(given, message, tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with Path(tmp_path, "huge.png").open("wb") as sparse:
        sparse.truncate(1 << 30)
    with pytest.raises(Unreadable, match=message):
        files.checked(files.read_bytes(given, tmp_path))
