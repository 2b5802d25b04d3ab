"""Prints docs/configuration.md from the configuration's dataclasses."""

import json
from itertools import groupby

from megarl.config import Config
from megarl.config.keys import walk

INTRODUCTION = """\
# Configuration

```bash
megarl torchrun --nproc-per-node 8 -m megarl.recipes.grpo base.yaml train.lr=2e-6 'data.train=[a.csv,b.csv]'
```

Arguments are YAML files and `key=value` pairs, and a later one wins. `null` unsets a key. Values may use
OmegaConf's interpolation, such as `${oc.env:HOME}`. `--help` lists the keys. A key that takes text keeps it
as typed, so `run.dir: 1.10` is not 1.1. In YAML, put text with a backslash or a `#` in single quotes.
Text that YAML would change, such as `"\\boxed{}"` or a bare ` ####`, is refused.

A mistake ends the process with status 2 and one message, before any weights load. Plain torchrun adds its
own summary and turns the status into 1.

A key marked † must keep its value when a run resumes, unless
[`run.allow_changes`](checkpoints.md#changing-a-run) names it.

`make format` generates this page from the sections in `megarl/config/`."""


def reference() -> str:
    lines = [INTRODUCTION]
    for section, keys in groupby(walk(Config()), lambda key: key[0].partition(".")[0]):
        lines += ["", f"## `{section}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, spec, default in keys:
            meaning, constraint = spec.metadata["meaning"], spec.metadata["constraint"]
            if constraint and constraint.wanted.startswith("one of"):
                meaning += f" Takes {constraint.wanted}."
            mark = " †" if spec.metadata["fixed"] else ""
            lines.append(f"| `{name}`{mark} | `{json.dumps(default)}` | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
