"""A recipe that exports the weights of every version that it sends, and notes what each server then holds."""

import json
import runpy
import sys
from pathlib import Path

import megarl
from megarl.engines.sglang.engine import SGLangEngine
from megarl.resharding.export import export_model

recipe = sys.argv.pop(1)
folder = Path(megarl.load_config(sys.argv[1:]).run.dir)
real_load, real_steps = SGLangEngine.load, megarl.Run.steps


def load(self, weights, version):
    real_load(self, weights, version)
    if self.server:
        ranks = self.server.call("/weights_checker", action="raw_checksum")["ranks"]
        held = [
            each["checksums"] for each in sorted(ranks, key=lambda r: r["parallelism_info"][0]["tp_rank"])
        ]
        (folder / f"held-{version}.json").write_text(json.dumps(held))


def steps(self, rollouts, **parts):
    for step in real_steps(self, rollouts, **parts):
        export_model(parts["actor"].weights(1), self.source, folder / f"version-{step - 1}", self.mesh)
        yield step


SGLangEngine.load, megarl.Run.steps = load, steps
runpy.run_module(f"megarl.recipes.{recipe}", run_name="__main__")
