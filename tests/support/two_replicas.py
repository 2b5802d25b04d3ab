"""Under torchrun: a slow and a fast replica collect one step, and note the seeds that each was given."""

import json
import sys
from pathlib import Path

from megarl.distributed import Layout, open_mesh
from megarl.rollout.groups import Acceptance
from megarl.rollout.store import open_store
from tests.support.scripted import ScriptedEngine, make_collector

folder, seeds = Path(sys.argv[1]), {}
with open_mesh(Layout(2)) as mesh, open_store(str(folder), folder, mesh) as store:
    for mode in ("shares", "claims"):
        engine = ScriptedEngine(
            (0, 1), lockstep=mode == "shares", delay=lambda request: 0.5 * (mesh.rank == 0)
        )
        with store.shelf(mode) as shelf:
            groups = make_collector(mesh, [[1, 0, 0]] * 4, Acceptance(), engine, concurrency=6).collect(
                12, 12, shelf
            )
            assert len(shelf.read_samples([info for group in groups for info in group.samples])) == 36
        seeds[mode] = {str(request.order): request.seed for request in engine.requests}
    (folder / f"{mesh.rank}.json").write_text(json.dumps(seeds))
