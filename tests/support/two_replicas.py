"""On several ranks: a slow and a fast replica collect one step, and note the seeds that each was given."""

import json
import sys
from pathlib import Path

from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.rollout.groups import Acceptance
from megarl.rollout.store import open_store
from tests.support.scripted import ScriptedEngine, collect

folder, seeds = Path(sys.argv[1]), {}
with open_mesh(Layout(2)) as mesh, open_store(str(folder), folder, mesh.job) as store:
    for mode in ("shares", "claims"):
        engine = ScriptedEngine(
            (0, 1), lockstep=mode == "shares", delay=lambda request: 0.5 * (mesh.rank == 0)
        )
        with store.files(mode) as files:
            infos = collect(
                mesh, files, [[1, 0, 0]] * 4, Acceptance(), 12, engine=engine, concurrency=6
            ).infos
            assert len(files.read(infos)) == 36
        seeds[mode] = {str(request.order): request.seed for request in engine.requests}
    (folder / f"{mesh.rank}.json").write_text(json.dumps(seeds))
