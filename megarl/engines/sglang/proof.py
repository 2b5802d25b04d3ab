"""Shows by checksums that an SGLang replica holds the trainer's weights. All generating ranks call these.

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
    """Chooses each parameter's route, and leaves the blank server with the whole model.

    A wrong shape would kill the server. So one layer of each kind first passes its own loader, and our
    shards are compared with what that made.
    """
    targets, blank = sender.targets, _checksums(sender)
    ours = [name for target in targets.of_sync() for name in target.names]
    _check_quantization(sender, ours, list(blank))
    sender.tensor_names = list(blank)
    if differing := _laid_out_differently(sender, weights, blank):
        if sender.replicas.rank == 0:
            logger.warning(
                f"SGLang lays out {', '.join(sorted(differing))} differently than expected. Those are sent "
                "whole under their Hugging Face names, which makes each sync slower."
            )
        targets.send_by_name(differing)
    _scramble(sender, ours)
    sender.send(weights, 0, targets.of_sync())
    if mismatch := _first_mismatch(sender, weights, 0):
        raise RunError(f"weight sync does not work with this SGLang: {mismatch} differs after an update")


def verify_sync(sender: WeightSender, weights: ShardedWeights, version: int) -> None:
    """Checks the sync just made. In bf16, stale weights can hide below the logprob gap's noise."""
    if mismatch := _first_mismatch(sender, weights, version):
        raise RunError(f"after being sent version {version}, SGLang's {mismatch} differs from the trainer's")


def _check_quantization(sender: WeightSender, ours: Sequence[str], present: Sequence[str]) -> None:
    differing = sorted(name for name in set(ours) ^ set(present) if name.endswith(SCALE_SUFFIX))
    if name := sender.replicas.first(next(iter(differing), None)):
        verb = "quantises" if name in present else "does not quantise"
        raise RunError(
            f"SGLang {verb} {name.removesuffix(SCALE_SUFFIX)}, unlike megarl; "
            "remove any quantisation from rollout.sglang_args, or set rollout.quantization=none"
        )


def _laid_out_differently(sender: WeightSender, weights: ShardedWeights, blank: Checksums) -> set[str]:
    """The kinds of parameters that cannot be sent directly, on any rank."""
    targets = sender.targets
    layers = {targets.model.layers.index(layer) for layer in targets.model.layers}
    sample = [
        each for each in targets.parameters if each.layer in (None, *layers) and targets.is_direct(each)
    ]
    sender.send(weights, 0, [targets.of(sample, is_direct=False)])
    direct = targets.of(sample, is_direct=True)
    loaded = _checksums(sender, [name for name in direct.names if name in blank])
    # Llama's loader drops FP8's scales. They are laid out like their values, so those decide.
    dropped = {name for name in loaded if name.endswith(SCALE_SUFFIX) and loaded[name] == blank[name]}
    names = set(_differing(sender, weights, direct, loaded)) - dropped
    differing = {name.removesuffix(SCALE_SUFFIX) for name in names}
    kinds = {each.kind for each in sample if each.name in differing}
    return sender.replicas.reduce(kinds, operator.or_) or set()


def _first_mismatch(sender: WeightSender, weights: ShardedWeights, version: int) -> str | None:
    """The same on every rank.

    Direct parameters must equal our shards. The server's other tensors are scrambled, and sending what goes
    by name must restore them, which also shows a parameter that megarl never sends.
    """
    targets, others = sender.targets.of_sync(), set(sender.tensor_names)
    differing: list[str] = []
    for target in (each for each in targets if each.is_direct):
        differing += _differing(sender, weights, target, _checksums(sender, target.names))
        others -= set(target.names)
    if others:
        held = _checksums(sender, sorted(others))
        _scramble(sender, others)
        sender.send(weights, version, [each for each in targets if not each.is_direct])
        restored = _checksums(sender, sorted(others))
        differing += (name for name in held if held[name] != restored[name])
    return sender.replicas.first(next(iter(differing), None))


def _differing(
    sender: WeightSender, weights: ShardedWeights, target: Target, held: Checksums
) -> Iterator[str]:
    for tensors in sender.buckets(weights, target):
        yield from (name for name, tensor in tensors.items() if not _matches(tensor, held.get(name)))


def _matches(tensor: Tensor, checksum: str | None) -> bool:
    """SGLang keeps a few parameters in fp32, such as GLM's routers."""
    return sha256(tensor) == checksum or (tensor.itemsize == 2 and sha256(tensor.float()) == checksum)


def _scramble(sender: WeightSender, names: Collection[str]) -> None:
    if sender.server:
        others = sorted(set(sender.tensor_names) - set(names))
        sender.server.call("/weights_checker", action="reset_tensors", skip_tensor_list=others)


def _checksums(sender: WeightSender, names: Sequence[str] | None = None) -> Checksums:
    """The SHA-256 of those tensors, or of all, in this rank's part of the server."""
    server, replica = sender.server, sender.replicas.own
    ranks = server.call("/weights_checker", action="raw_checksum", names=names)["ranks"] if server else []
    by_rank = {each["parallelism_info"][0]["tp_rank"]: each["checksums"] for each in ranks}
    return dict(replica.broadcast(by_rank)[replica.rank])
