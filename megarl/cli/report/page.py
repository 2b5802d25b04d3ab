"""Assembles the page from its assets and the runs' data."""

import base64
import hashlib
import html
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from string import Template

from megarl.cli.report.episodes import read_step
from megarl.cli.report.images import image_elements, image_files
from megarl.cli.report.runs import RunRecord, read_runs
from megarl.cli.report.selection import StepFile, find_step_files, select
from megarl.errors import UserError

# Concatenated into one module in this order, because a page opened from disk cannot import.
_SCRIPTS = ("elements", "data", "chart", "curves", "transcript", "table", "browser", "place", "main")


def write_report(runs: Sequence[Path], out: Path) -> None:
    """Writes the report atomically, so that it can be rewritten while someone reads it."""
    folders = list(dict.fromkeys(Path(os.path.realpath(run)) for run in runs))
    records = read_runs(folders)
    target = Path(os.path.realpath(out))
    partial = target.parent / f".report-{os.getpid()}.partial"
    try:
        if target.exists() and not target.is_file():
            raise UserError(f"cannot write {out}: it is not a file. Give a name such as report.html")
        with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
            file.writelines(_page(records, find_step_files(folders), None))
        partial.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def watched_page(folders: Sequence[Path], version: str) -> str:
    """A page that reloads itself once its server answers `version` with another text."""
    return "".join(_page(read_runs(folders), find_step_files(folders), version))


def _page(records: Sequence[RunRecord], found: list[StepFile], version: str | None) -> Iterator[str]:
    script, style = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS), _asset("page.css")
    before, after = _asset("page.html").split("$data")
    title = html.escape(", ".join(record.name for record in records))
    # Even if model text were injected as markup, this policy would block its scripts and requests.
    policy = f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:"
    policy += "; connect-src 'self'" if version else ""
    yield Template(before).substitute(title=title, policy=policy, style=style)

    # Each step is its own compressed element, which the page decodes only when someone looks at it.
    chosen, limit = select(found)
    included, images = [], []
    for file in chosen:
        logged = read_step(file.path, limit)
        images.append(image_files(logged.episodes, file.path))
        packed = base64.b64encode(zlib.compress(_json(logged.episodes).encode(), level=2)).decode()
        yield f'<script type="text/plain" id="step-{file.run}-{file.split}-{file.step}">{packed}</script>\n'
        position = {"run": file.run, "split": file.split, "step": file.step}
        included.append(position | {"note": logged.note, "count": len(logged.episodes)})
    yield from image_elements(images)
    files_found = Counter(file.run for file in found)
    index = {
        "written": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        "runs": [vars(record) | {"filesFound": files_found[run]} for run, record in enumerate(records)],
        "files": included,
        "version": version,
    }
    escaped = _json(index).replace("<", r"\u003c")  # no `</script>` and no `<!--`
    yield f'<script type="application/json" id="index">{escaped}</script>'
    yield Template(after).substitute(script=script)


def _json(value: object) -> str:
    return json.dumps(value, default=vars, separators=(",", ":"), allow_nan=False)


def _asset(name: str) -> str:
    return files("megarl.cli.report").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
