"""The URL and key with which an agent calls the policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Endpoint:
    """The address at which an agent's episode reaches the policy.

    For example, `openai.OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)`.
    """

    base_url: str  # ends in /v1
    api_key: str  # valid until the episode ends
    seed: int  # for the task; a group's episodes share it, so that they face the same problem

    def variables(self) -> dict[str, str]:
        """The endpoint as the environment variables that the SDKs read."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_BASE": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            "ANTHROPIC_API_KEY": self.api_key,
            "MEGARL_SEED": str(self.seed),
        }
