"""Models from the hub, with its real client against a server on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import overrides, small_job
from tests.support.tiny import make_model

FIRST, SECOND = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """After its first reply, `main` moves on to the second commit, if the server has one."""

    def do_GET(self):
        hub = self.server
        kind, revision, name = re.search(r"/(resolve|tree|revision)/(\w+)/?([^?]*)", self.path).groups()
        commit = hub.main if revision == "main" else revision
        hub.main = max(hub.commits)
        if hub.is_gated:
            return self.reply(
                403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": "Accept the licence."}
            )
        if kind != "resolve":
            files = [
                {"type": "file", "path": each.name, "size": 1, "oid": "0"}
                for each in hub.commits[commit].iterdir()
            ]
            return (
                self.reply(200, json.dumps(files).encode(), {})
                if hub.has_listing
                else self.reply(404, b"", {})
            )
        if not (path := hub.commits[commit] / name).is_file():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        return self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {
            commit: make_model(tmp_path / commit, "llama", seed, shard_size="100KB")
            for seed, commit in enumerate((FIRST, SECOND))
        }
        server.main, server.has_listing, server.is_gated = FIRST, True, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def train(hub, folder, ranks=1, status=0, path="owner/model", **changes):
    """The client reads its variables on import, so the ranks are told after they have been forked."""
    settings = small_job(path, folder, **dict(train__steps=1, train__lr=0) | changes)
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "cache")}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return run_ranks(
        ranks, "tests.support.own_hub", *overrides(settings), status=status, env=environment | variables
    )


def assert_is(commit, hub, folder):
    assert (
        oracle.worst_error(oracle.read_tensors(folder / "run/hf"), oracle.read_tensors(hub.commits[commit]))[
            0
        ]
        == 0
    )


def test_a_push_during_the_start_reaches_no_rank_and_no_resume(hub, tmp_path):
    train(hub, tmp_path, ranks=2)
    assert "Resuming after step 1" in train(hub, tmp_path, train__steps=2).stdout
    assert_is(FIRST, hub, tmp_path)
    assert f"owner/model@{FIRST}" in (tmp_path / "run/config.yaml").read_text()


@pytest.mark.slow
def test_a_name_that_ends_like_a_checkpoints_folder_is_pinned_too(hub, tmp_path):
    train(hub, tmp_path, path="owner/step_5")
    assert f"owner/step_5@{FIRST}" in (tmp_path / "run/config.yaml").read_text()


def test_a_revision_can_be_named_and_a_mirror_needs_no_listing(hub, tmp_path):
    hub.has_listing = False
    train(hub, tmp_path, path=f"owner/model@{SECOND}")
    assert_is(SECOND, hub, tmp_path)


def test_a_gated_models_refusal_gives_the_hubs_reason(hub, tmp_path):
    hub.is_gated = True
    assert "Accept the licence." in train(hub, tmp_path, status=2).stderr


def test_a_folder_that_one_rank_lacks_ends_the_job(models, tmp_path):
    """A variable stands for a path that one node has not mounted."""
    (tmp_path / "0").symlink_to(models["llama"])
    settings = small_job(tmp_path / "${oc.env:RANK}", tmp_path)
    job = run_ranks(2, "megarl.recipes.grpo", *overrides(settings), status=2, seconds=60)
    assert "no such folder" in job.stderr
