"""The `teacher` section."""

from dataclasses import dataclass

from megarl.config.keys import POSITIVE, fixed_key, key
from megarl.errors import UserError


@dataclass
class TeacherConfig:
    path: str | None = key(None, "A model with the same tokenizer, which the trainers run, frozen.")
    url: str | None = key(None, "Or a running SGLang server, such as `http://host:30000`.")
    api_key_env: str | None = key(None, "The environment variable that holds that server's key.")
    coef: float = fixed_key(1.0, "A token's advantage gains this times `log teacher - log old`.", POSITIVE)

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
