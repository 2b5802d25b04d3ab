"""Prints docs/configuration.md from the configuration's dataclasses."""

import json
from itertools import groupby

from megarl.config import Config
from megarl.config.validation import walk

INTRODUCTION = """\
# Configuration

```bash
torchrun --nproc-per-node 8 -m megarl.recipes.grpo base.yaml train.lr=2e-6 'data.train=[a.jsonl,b.jsonl]'
```

Arguments are YAML files and `key=value` pairs, and a later one wins. `null` unsets a key. Values may use
OmegaConf's interpolation, such as `${oc.env:HOME}`. `--help` lists the keys.

A mistake ends the process with status 2 and one message, before any weights load. torchrun adds its own
summary and turns the status into 1.

`make format` generates this page from `megarl/config/schema.py`."""


def reference() -> str:
    lines = [INTRODUCTION]
    for section, keys in groupby(walk(Config()), lambda key: key[0].partition(".")[0]):
        lines += ["", f"## `{section}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, spec, default in keys:
            rule = spec.metadata["rule"]
            choices = f" Takes {rule.wanted}." if rule and rule.wanted.startswith("one of") else ""
            lines.append(f"| `{name}` | `{json.dumps(default)}` | {spec.metadata['meaning']}{choices} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
