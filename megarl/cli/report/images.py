"""Embeds the episodes' images in the report, each once and scaled down, within a budget."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from megarl.cli.report.episodes import LoggedEpisode
from megarl.images import KEPT_IMAGES
from megarl.vision.files import preview_url

_BUDGET = 64_000_000  # characters of data URLs
_LONGEST_SIDE = 1024  # in pixels


def image_files(episodes: Sequence[LoggedEpisode], trajectory_file: Path) -> list[Path]:
    pieces = (piece for episode in episodes for each in episode.messages for piece in each.get("pieces", ()))
    names = dict.fromkeys(piece["image"] for piece in pieces if isinstance(piece, dict))
    return [trajectory_file.parent.parent / KEPT_IMAGES / name for name in names]


def image_elements(by_step: Sequence[Sequence[Path]]) -> Iterator[str]:
    """The steps take turns, the latest first, so that each gets the images of its first episodes."""
    embedded, spent = set[str](), 0
    for path in filter(None, chain.from_iterable(zip_longest(*reversed(by_step)))):
        if path.name in embedded:
            continue
        try:
            url = preview_url(path.read_bytes(), _LONGEST_SIDE, "jpg")
        except (OSError, ValueError):  # the page says that the image is not in it
            continue
        if (spent := spent + len(url)) > _BUDGET:
            return
        embedded.add(path.name)
        yield f'<script type="text/plain" id="image-{path.name}">{url}</script>\n'
