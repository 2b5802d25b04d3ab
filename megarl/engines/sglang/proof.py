"""Verifies by checksums that SGLang holds the trainer's weights. All generating ranks call these functions.

SGLang's layouts vary with its back end, and it accepts names that it does not know. It also accepts
unquantised values for an FP8 parameter, and then computes nonsense.
"""

import logging
import operator
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from megarl.engines.sglang.targets import Target
from megarl.engines.sglang.weights import WeightSender, sha256
from megarl.errors import RunError
from megarl.models.fp8 import SCALE_SUFFIX
from megarl.resharding.transfer import ShardedWeights

logger = logging.getLogger(__name__)

Checksums = dict[str, str]


def prove_sync(sender: WeightSender, weights: ShardedWeights) -> None:
    """Chooses how each parameter is sent, loads the whole model into a new server, and verifies it.

    A wrong shape would kill the server. So one layer of each kind first goes through SGLang's own loader, and
    our shards are compared with the result.
    """
    targets, initial = sender.targets, _checksums(sender)
    sent_names = [name for target in targets.of_sync() for name in target.names]
    _check_quantization(sender, sent_names, list(initial))
    sender.tensor_names = list(initial)
    if differing := _laid_out_differently(sender, weights, initial):
        if sender.replicas.rank == 0:
            logger.warning(
                f"SGLang lays out {', '.join(sorted(differing))} differently than expected. Those are sent "
                "whole under their Hugging Face names, which makes each sync slower."
            )
        targets.send_by_name(differing)
    _scramble(sender, sent_names)
    sender.send(weights, 0, targets.of_sync())
    if mismatch := _first_mismatch(sender, weights, 0):
        raise RunError(f"weight sync does not work with this SGLang: {mismatch} differs after an update")


def verify_sync(sender: WeightSender, weights: ShardedWeights, version: int) -> None:
    """Checks the sync just made. In bf16, stale weights can hide below the logprob gap's noise."""
    if mismatch := _first_mismatch(sender, weights, version):
        raise RunError(f"after being sent version {version}, SGLang's {mismatch} differs from the trainer's")


def _check_quantization(sender: WeightSender, sent_names: Sequence[str], present: Sequence[str]) -> None:
    differing = sorted(name for name in set(sent_names) ^ set(present) if name.endswith(SCALE_SUFFIX))
    if name := sender.replicas.first(next(iter(differing), None)):
        verb = "quantises" if name in present else "does not quantise"
        raise RunError(
            f"SGLang {verb} {name.removesuffix(SCALE_SUFFIX)}, unlike megarl; "
            "remove any quantisation from rollout.sglang_args, or set rollout.quantization=none"
        )


def _laid_out_differently(sender: WeightSender, weights: ShardedWeights, initial: Checksums) -> set[str]:
    """The kinds of parameters that cannot be sent directly, on any rank."""
    targets = sender.targets
    layers = {targets.model.layers.index(layer) for layer in targets.model.layers}
    sample = [p for p in targets.parameters if p.layer in (None, *layers) and targets.is_direct(p)]
    sender.send(weights, 0, [targets.of(sample, is_direct=False)])
    direct = targets.of(sample, is_direct=True)
    loaded = _checksums(sender, [name for name in direct.names if name in initial])
    # Llama's loader drops FP8's scales. Scales are laid out like their values, so the values decide.
    dropped = {name for name in loaded if name.endswith(SCALE_SUFFIX) and loaded[name] == initial[name]}
    names = set(_mismatches(sender, weights, direct, loaded)) - dropped
    differing = {name.removesuffix(SCALE_SUFFIX) for name in names}
    kinds = {p.kind for p in sample if p.name in differing}
    return sender.replicas.reduce(kinds, operator.or_) or set()


def _first_mismatch(sender: WeightSender, weights: ShardedWeights, version: int) -> str | None:
    """The name of a server tensor that differs from the trainer's, or None. All ranks get the same.

    Direct parameters must equal our shards. The server's other tensors are scrambled, and resending the
    by-name parameters must restore them. That also exposes a parameter that megarl never sends.
    """
    targets, own_buffers = sender.targets.of_sync(), sender.targets.model.sglang.own_buffers
    others = {name for name in sender.tensor_names if not name.endswith(own_buffers)}
    differing: list[str] = []
    for target in [t for t in targets if t.is_direct]:
        differing += _mismatches(sender, weights, target, _checksums(sender, target.names))
        others -= set(target.names)
    if others:
        checksums = _checksums(sender, sorted(others))
        _scramble(sender, others)
        sender.send(weights, version, [target for target in targets if not target.is_direct])
        restored = _checksums(sender, sorted(others))
        differing += (name for name in checksums if checksums[name] != restored[name])
    return sender.replicas.first(next(iter(differing), None))


def _mismatches(
    sender: WeightSender, weights: ShardedWeights, target: Target, checksums: Checksums
) -> Iterator[str]:
    for tensors in sender.buckets(weights, target):
        yield from (name for name, tensor in tensors.items() if not _matches(tensor, checksums.get(name)))


def _matches(tensor: Tensor, checksum: str | None) -> bool:
    """SGLang keeps a few parameters in fp32, such as GLM's routers."""
    return sha256(tensor) == checksum or (tensor.itemsize == 2 and sha256(tensor.float()) == checksum)


def _scramble(sender: WeightSender, names: Collection[str]) -> None:
    if sender.server:
        others = sorted(set(sender.tensor_names) - set(names))
        sender.server.call("/weights_checker", action="reset_tensors", skip_tensor_list=others)


def _checksums(sender: WeightSender, names: Sequence[str] | None = None) -> Checksums:
    """The SHA-256 of the named tensors, or of all, on this rank's TP rank of the server."""
    server, replica = sender.server, sender.replicas.own
    ranks = server.call("/weights_checker", action="raw_checksum", names=names)["ranks"] if server else []
    by_rank = {rank["parallelism_info"][0]["tp_rank"]: rank["checksums"] for rank in ranks}
    return dict(replica.broadcast(by_rank)[replica.rank])
