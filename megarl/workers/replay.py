"""`train.replay_routing`: makes the actor's MoE routers choose the experts that the engine chose."""

from collections.abc import Callable, Sequence

import torch

from megarl.batching.batch import Batch
from megarl.batching.prefix_trees import PrefixTrees
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.blocks.megatron_base import ForcedRoutes
from megarl.models.routes import ROUTES, routes_column


class RouteReplay:
    """Passes the engine's routes to this rank's MoE `layers`, and counts where their routers disagree.

    This rank's prefix trees hold the routes of those layers only.
    """

    def __init__(self, model: Architecture, layers: Sequence[int], mesh: Mesh) -> None:
        self._model, self.layers, self._mesh = model, layers, mesh
        self._counts: dict[int, torch.Tensor] = {}  # [mismatched, all] choices, by weight revision

    def check(self, batch: Batch) -> None:
        if routes_column(self._model) not in batch.rollout.columns:
            raise UserError(
                f"train.replay_routing needs samples with the column {ROUTES}, "
                "so they must have been sampled from this model with train.replay_routing=true"
            )

    def forced_routes(self, trees: PrefixTrees, revision: int) -> ForcedRoutes | None:
        """The routes in `trees`, or None if there are none, as on a pipeline stage without experts."""
        if ROUTES not in trees.columns:
            return None
        routes, uses, layout = trees.columns[ROUTES], trees.uses, self._mesh.layout
        if layout.sequence:
            routes, uses = (tensor.chunk(layout.tp)[self._mesh.at.tp] for tensor in (routes, uses))
        if revision not in self._counts:
            self._counts[revision] = torch.zeros(2, dtype=torch.int64, device=routes.device)
        by_layer = dict(zip(self.layers, routes.unbind(1), strict=True))
        return ForcedRoutes(by_layer, uses, self._counts[revision])

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that restores the counts to their current values."""
        before = {revision: counts.clone() for revision, counts in self._counts.items()}

        def restore() -> None:
            self._counts = {revision: counts.clone() for revision, counts in before.items()}

        return restore

    def take_mismatch(self, revision: int) -> float | None:
        """The fraction of forced choices that the weights at `revision` would not have made.

        None if those weights have run no pass since the last call. All ranks call this together.
        """
        counts, self._counts = self._counts.get(revision, torch.zeros(2)), {}
        totals = self._mesh.add_up(dict(zip(("mismatched", "all"), counts.tolist(), strict=True)))
        return totals["mismatched"] / totals["all"] if totals["all"] else None
