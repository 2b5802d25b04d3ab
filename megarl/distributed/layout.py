"""How ranks are divided among the kinds of parallelism."""

from dataclasses import dataclass

from megarl.config.model import ParallelConfig


@dataclass(frozen=True)
class Coordinates:
    """A rank's index in each kind of parallelism."""

    tp: int
    cp: int
    dp: int
    pp: int
    etp: int
    ep: int


@dataclass(frozen=True)
class Layout:
    """The parallel sizes of `world` training ranks. It needs no process group, so it can plan any job."""

    world: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sequence: bool = False
    dispatcher: str = "auto"  # how tokens are sent to the ranks that hold their experts

    @classmethod
    def of(cls, config: ParallelConfig, world: int) -> "Layout":
        sequence = config.sequence and config.tp > 1
        etp = config.etp or config.tp
        return cls(
            world, config.tp, config.pp, config.vpp, config.cp, config.ep, etp, sequence, config.dispatcher
        )

    @property
    def dp(self) -> int:
        return self.world // (self.tp * self.cp * self.pp)

    def coordinates(self, rank: int) -> Coordinates:
        """Follows Megatron's default order for dense and expert layers: TP varies fastest, PP slowest."""
        pp, within = divmod(rank, self.world // self.pp)
        return Coordinates(
            tp=within % self.tp,
            cp=within // self.tp % self.cp,
            dp=within // (self.tp * self.cp),
            pp=pp,
            etp=within % self.etp,
            ep=within // self.etp % self.ep,
        )
