"""`train.replay_routing`: hands a forest's routes to the actor's routers, and counts where they disagree."""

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
    def __init__(self, model: Architecture, layers: Sequence[int], mesh: Mesh) -> None:
        """`layers` are this rank's layers of experts. Its forests hold the routes of those alone."""
        self._model, self.layers, self._mesh = model, layers, mesh
        self._counts: dict[int, torch.Tensor] = {}  # by the revision of the weights

    def check(self, batch: Batch) -> None:
        if routes_column(self._model) not in batch.rollout.columns:
            raise UserError(
                f"train.replay_routing needs samples with the column {ROUTES}, "
                "as this model's rollouts have when they are sampled with that key"
            )

    def of(self, trees: PrefixTrees, revision: int) -> ForcedRoutes | None:
        """None if the forest has no routes, as on a pipeline stage without experts."""
        if ROUTES not in trees.columns:
            return None
        routes, uses, layout = trees.columns[ROUTES], trees.uses, self._mesh.layout
        if layout.sequence:
            routes, uses = (each.chunk(layout.tp)[self._mesh.at.tp] for each in (routes, uses))
        if revision not in self._counts:
            self._counts[revision] = torch.zeros(2, dtype=torch.int64, device=routes.device)
        return ForcedRoutes(
            dict(zip(self.layers, routes.unbind(1), strict=True)), uses, self._counts[revision]
        )

    def mark(self) -> Callable[[], None]:
        """Returns a function that puts the counts back to what they are now."""
        before = {revision: counts.clone() for revision, counts in self._counts.items()}

        def undo() -> None:
            self._counts = {revision: counts.clone() for revision, counts in before.items()}

        return undo

    def take_mismatch(self, revision: int) -> float | None:
        """The share of replayed choices that those weights would not have made. All ranks call this together.

        None if they have made no pass since the last call.
        """
        counts, self._counts = self._counts.get(revision, torch.zeros(2)), {}
        totals = self._mesh.add_up(dict(zip(("others", "all"), counts.tolist(), strict=True)))
        return totals["others"] / totals["all"] if totals["all"] else None
