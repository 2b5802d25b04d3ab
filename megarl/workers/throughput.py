"""How much work an update was, and how fast it went."""

import numpy as np
import torch

from megarl.batching.batch import Batch
from megarl.models.architecture import Architecture
from megarl.models.flops import peak_flops, training_flops


def throughput(
    batch: Batch, model: Architecture, passes_per_second: float, is_frozen: bool = False
) -> dict[str, float]:
    """All ranks call this together."""
    all_trees = [micro.trees for update in batch.updates for micro in update.micro_batches]
    own = np.array([sum(trees.size for trees in all_trees), sum(trees.pairs for trees in all_trees)])
    computed, pairs = batch.reduce(own, np.add).tolist()
    total, device = int(batch.index.length.sum()), batch.mesh.device
    flops = (
        training_flops(model, computed, pairs, batch.trained, is_frozen) * passes_per_second / batch.mesh.size
    )
    metrics = {
        "tokens/total": total,
        "tokens/computed": computed,
        "speed/train_tokens_per_second": total * passes_per_second,
        "speed/tflops_per_rank": flops / 1e12,
    }
    if device.type == "cuda" and (peak := peak_flops(torch.cuda.get_device_name(device))):
        metrics["speed/mfu"] = flops / peak
    return metrics
