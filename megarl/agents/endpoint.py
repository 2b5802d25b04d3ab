"""Where an agent finds the policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Endpoint:
    """The address at which an agent's episode reaches the policy.

    For example, `openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)`.
    """

    base_url: str  # it ends in /v1
    api_key: str  # it ends with the episode
    seed: int  # for the task. The episodes of a group get the same, so that they face the same problem.

    def variables(self) -> dict[str, str]:
        """The same, as the SDKs read it from the environment."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
            "MEGARL_SEED": str(self.seed),
        }
