"""A recipe with its calls to SGLang written down, and with the sync left out at one step."""

import json
import os
import runpy
import sys
from pathlib import Path

import megarl
from megarl.concurrency import run_to_end
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.sglang.server import Server
from megarl.generation.collector import Collector
from tests.support.collectives import Collectives

recipe, stale_step = sys.argv.pop(1), int(sys.argv.pop(1))
arguments = sys.argv[1:]
folder, rank = Path(megarl.load_config(arguments).run.dir), os.environ["RANK"]
calls = []
real_collect = Collector.collect
real_request, real_load, real_steps = Server.request, SGLangEngine.load, megarl.Run.steps


async def request(self, path, body):
    details = [body[name] for name in ("load_format", "action") if (body or {}).get(name)]
    calls.append(" ".join([path, *details, *(body or {}).get("tags", [])]))
    (folder / f"key-{rank}").write_text(self._headers["Authorization"].split()[1])
    return await real_request(self, path, body)


def load(self, weights, version):
    if version + 1 != stale_step:
        real_load(self, weights, version)
    if self.server:
        ranks = run_to_end(real_request(self.server, "/weights_checker", {"action": "raw_checksum"}))["ranks"]
        (folder / f"checksums-{rank}.json").write_text(json.dumps([each["checksums"] for each in ranks]))


def steps(self, rollouts, **parts):
    for step in real_steps(self, rollouts, **parts):
        calls.append(f"step {step}")
        yield step


def collect(self, *arguments, **options):
    with Collectives() as collectives:
        groups = real_collect(self, *arguments, **options)
    on_host = {group.group_name == self._ranks.job.group.group_name for group in collectives.groups}
    (folder / f"on-host-{rank}.json").write_text(json.dumps(list(on_host)))
    return groups


Server.request, SGLangEngine.load, megarl.Run.steps, Collector.collect = request, load, steps, collect
runpy.run_module(f"megarl.recipes.{recipe}", run_name="__main__")
(folder / f"calls-{rank}.json").write_text(json.dumps(calls))
