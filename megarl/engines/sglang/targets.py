"""What each rank of an SGLang replica receives in a sync. Each kind of parameter is sent in one of two ways.

- **Direct:** the rank gets its own shard of SGLang's fused parameter, which SGLang stores as given.
- **By name:** the rank gets whole tensors under the checkpoint's names, which go through SGLang's loader.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from megarl.config.engine import EngineLayout
from megarl.engines.sglang.model import served_entries
from megarl.models.adapter import Adapter
from megarl.models.architecture import Architecture
from megarl.models.fp8 import SCALE_SUFFIX
from megarl.models.placement import Placement, Shard, ShardOwners, transformers_shard, whole_shards
from megarl.models.serving import ServedParameter, quantized_parameters, served_parameters, sglang_placement
from megarl.resharding.quantize import in_fp8


@dataclass(frozen=True)
class Target:
    """The parameters that are sent in one way, and the placement in which the ranks receive them."""

    placement: Placement
    is_direct: bool
    names: tuple[str, ...]  # of the parameters that it fills in SGLang, with their scales
    transposed: frozenset[str] = frozenset()  # the shards that SGLang's loader takes transposed


class Targets:
    """Builds a sync's targets for the generating `ranks`. Adapters that SGLang cannot serve are merged."""

    def __init__(
        self, model: Architecture, layout: EngineLayout, ranks: range, adapter: Adapter | None = None
    ) -> None:
        self.model, self._layout, self._ranks, self._adapter = model, layout, ranks, adapter
        self.parameters = served_parameters(model)
        self._quantized = set(quantized_parameters(model, layout))
        self._merged = adapter.entries.keys() - served_entries(adapter, layout).keys() if adapter else set()
        self._by_name = {p.kind for p in self.parameters if p.name.endswith(model.sglang.by_name)}
        self._by_name |= {p.kind for p in self.parameters if p.entries[0].is_in_tower}
        self._sync_targets: dict[bool, list[Target]] = {}

    def of_sync(self, only_merged: bool = False) -> list[Target]:
        """The targets for the whole model, or for only the parameters that an adapter is merged into."""
        if only_merged not in self._sync_targets:
            sent = [p for p in self.parameters if not (only_merged and self._merged.isdisjoint(p.tensors))]
            groups = [([p for p in sent if self.is_direct(p) == direct], direct) for direct in (True, False)]
            self._sync_targets[only_merged] = [self.of(*group) for group in groups if group[0]]
        return self._sync_targets[only_merged]

    def of(self, parameters: Sequence[ServedParameter], is_direct: bool) -> Target:
        quantized = [p for p in parameters if p in self._quantized]
        if is_direct:
            placement = sglang_placement(self.model, self._layout, self._ranks, parameters)
            shards_in_fp8 = {p.name for p in quantized}
        else:
            tp, ep = self._layout.tp, self._layout.ep
            whole = {p: _for_loader(p, ep) for p in parameters}
            by_ep = [tuple(shard for p in parameters for shard in whole[p][n]) for n in range(ep)]
            owners = (ShardOwners(by_ep[n * ep // tp], tuple(self._ranks[n::tp])) for n in range(tp))
            placement = Placement(tuple(owners))
            shards_in_fp8 = {tensor for p in quantized for tensor in p.tensors}
        if self._adapter:
            placement = self._adapter.merging(placement, self._adapter.entries.keys() - self._merged)
        names = [*(p.name for p in parameters), *(p.name + SCALE_SUFFIX for p in quantized)]
        firsts = [p.entries[0] for p in parameters if not is_direct]
        transposed = frozenset(str(e.transformers) for e in firsts if e.only_stacked and e.is_linear)
        return Target(in_fp8(placement, shards_in_fp8), is_direct, tuple(names), transposed)

    def is_direct(self, parameter: ServedParameter) -> bool:
        return parameter.kind not in self._by_name

    def send_by_name(self, kinds: Collection[str]) -> None:
        """Sends these kinds of parameters by name from now on."""
        self._by_name.update(kinds)
        self._sync_targets.clear()


def _for_loader(parameter: ServedParameter, ep: int) -> list[list[Shard]]:
    """The whole tensors for each EP rank. SGLang does not pick a rank's own experts from a stack."""
    entries, count = parameter.entries, len(parameter.entries) // ep
    if entries[0].only_stacked:
        return [[transformers_shard(entries[n * count : (n + 1) * count])] for n in range(ep)]
    return [[shard for entry in entries for shard in whole_shards(entry)]] * ep
