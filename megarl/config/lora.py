"""The `lora` section."""

from dataclasses import dataclass

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key
from megarl.errors import UserError

USUAL_ALPHA = 32.0


@dataclass
class LoraConfig:
    rank: int = fixed_key(0, "Above 0, only an adapter of this rank is trained.", NOT_NEGATIVE)
    alpha: float | None = fixed_key(
        None, f"A weight changes by `alpha / rank * B A`; {USUAL_ALPHA:g} by default.", POSITIVE
    )
    targets: list[str] = fixed_key(
        [],
        "How the adapted modules' names end, such as `q_proj`; all linear layers but routers and the head.",
    )
    path: str | None = key(None, "A PEFT adapter to start from, which supplies the three above.")

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)

    def validate(self) -> None:
        if not self.is_on and (self.alpha or self.targets):
            raise UserError("lora.alpha and lora.targets do nothing without lora.rank")
