"""On several ranks at PP: exports a model in small files, and notes how many files each rank writes."""

import sys
from pathlib import Path
from unittest.mock import patch

import megarl
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh, world_size
from megarl.models.pretrained import Pretrained
from megarl.resharding import export

folder = Path(sys.argv[1])
with open_mesh(Layout(world_size(), pp=world_size())) as mesh:
    for model in map(Path, sys.argv[2:]):
        source = Pretrained(str(model))
        actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
        with patch.object(export, "save_file", wraps=export.save_file) as saving:
            export.export_model(
                actor.weights(0.02), source, folder / model.name, mesh, 100_000, {"note": "hi"}
            )
        (folder / f"{model.name}-{mesh.rank}").write_text(str(saving.call_count))
