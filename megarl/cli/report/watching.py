"""`megarl report --watch`: serves the report of live runs on loopback, under an unguessable path."""

import os
import secrets
import socket
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from megarl.cli.report.page import watched_page
from megarl.cli.report.runs import read_runs
from megarl.errors import UserError


def watch(runs: Sequence[Path], port: int) -> None:
    """Serves until it is interrupted. With `port=0`, the system chooses one."""
    folders = list(dict.fromkeys(Path(os.path.realpath(run)) for run in runs))
    read_runs(folders)  # so that a wrong folder is refused at once

    async def version(request: web.Request) -> web.Response:
        return web.Response(text=_version(folders), headers={"Cache-Control": "no-store"})

    async def page(request: web.Request) -> web.Response:
        try:
            body = watched_page(folders, _version(folders)).encode(errors="replace")
        except UserError as error:
            return web.Response(status=500, text=str(error))
        return web.Response(body=body, content_type="text/html", headers={"Cache-Control": "no-store"})

    app, path = web.Application(), f"/{secrets.token_urlsafe(16)}/"
    app.add_routes([web.get(path, page), web.get(f"{path}version", version)])
    try:
        listening = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"cannot listen on port {port}: {error}") from error
    print(f"Watching at http://127.0.0.1:{listening.getsockname()[1]}{path} until Ctrl-C.", flush=True)
    web.run_app(app, sock=listening, print=None, access_log=None)


def _version(folders: Sequence[Path]) -> str:
    """Changes whenever a run logs a step or changes its status."""
    stamps = []
    for file in (folder / name for folder in folders for name in ("metrics.jsonl", "status")):
        with suppress(OSError):
            stamps.append((file.stat().st_mtime_ns, file.stat().st_size))
    return f"{zlib.crc32(repr(stamps).encode()):08x}"
