from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key
from megarl.errors import UserError

USUAL_ALPHA = 32.0


@dataclass
class LoraConfig:
    """The `lora` section: training a LoRA adapter on frozen base weights."""

    rank: int = fixed_key(0, "LoRA rank. A value above 0 trains only an adapter.", NOT_NEGATIVE)
    alpha: float | None = fixed_key(
        None, f"The adapter adds `alpha / rank * B A` to a weight. The default is {USUAL_ALPHA:g}.", POSITIVE
    )
    targets: list[str] = fixed_key(
        [],
        "Name suffixes of the modules to adapt, such as `q_proj`. By default, all linear layers except "
        "routers and the head.",
    )
    path: str | None = key(None, "PEFT adapter to start from. It sets `rank`, `alpha` and `targets`.")

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)

    def validate(self) -> None:
        if not self.is_on and (self.alpha or self.targets):
            raise UserError("lora.alpha and lora.targets do nothing without lora.rank")
