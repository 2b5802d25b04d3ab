from dataclasses import dataclass

from megarl.config.keys import POSITIVE, fixed_key, key
from megarl.errors import UserError


@dataclass
class TeacherConfig:
    """The `teacher` section: on-policy distillation from a frozen model."""

    path: str | None = key(
        None, "Teacher model, run frozen on the training ranks. It needs the actor's tokenizer."
    )
    url: str | None = key(None, "SGLang server to use as teacher instead, such as `http://host:30000`.")
    api_key_env: str | None = key(None, "Environment variable that holds the API key for `url`.")
    coef: float = fixed_key(
        1.0, "Adds `coef * (teacher logprob - old logprob)` to each token's advantage.", POSITIVE
    )

    @property
    def is_on(self) -> bool:
        return bool(self.path or self.url)

    def validate(self) -> None:
        if self.path and self.url:
            raise UserError("set teacher.path or teacher.url, not both")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise UserError("teacher.url must start with http:// or https://")
        if not self.is_on and self.coef != 1:
            raise UserError("teacher.coef does nothing without teacher.path or teacher.url")
