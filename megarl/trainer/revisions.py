"""Pins each model that comes from the hub to one commit, for all ranks and for every resume."""

import copy
import os
from pathlib import Path

from megarl.checkpoints.run_folder import RunFolder
from megarl.config import Config
from megarl.distributed.startup import from_first_rank
from megarl.models.adapter import PEFT_CONFIG
from megarl.models.hub import HubRepository, is_on_hub

_FIRST_FILES = {"model": "config.json", "teacher": "config.json", "lora": PEFT_CONFIG}


def pin_revisions(config: Config) -> tuple[Config, dict[str, str]]:
    """A copy that names `name@commit`, and that address for each name as it was given."""
    given = {section: path for section in _FIRST_FILES if (path := getattr(config, section).path)}

    def resolve() -> dict[str, str]:
        """Rank 0 alone says what is on the hub, as a node may lack a folder that the others have."""
        on_hub = {section: path for section, path in given.items() if is_on_hub(path)}
        if "/" not in on_hub.get("lora", "/"):  # on the hub, every adapter has an owner
            del on_hub["lora"]
        earlier = RunFolder(Path(os.path.expanduser(config.run.dir))).revisions_to_resume()
        return {
            path: earlier.get(path) or HubRepository(path, _FIRST_FILES[section], f"{section}.path").address
            for section, path in on_hub.items()
        }

    addresses, config = from_first_rank("revisions", resolve), copy.deepcopy(config)
    for section, path in given.items():
        getattr(config, section).path = addresses.get(path, path)
    return config, addresses
